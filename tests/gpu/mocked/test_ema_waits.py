"""The host runs ahead of an average's steps, also of one that is offloaded."""

import torch

from tests.gpu.mocked.counts import waits_in
from tests.gpu.test_ema import with_buffers
from tests.step.test_ema import make, run


def test_neither_a_step_nor_an_offload_waits(gpu_target):
    params = with_buffers(gpu_target)
    ema = run(make(gpu_target, params), params, 1)

    def offloaded_steps():
        for _ in range(3):
            ema.to(device="cuda", non_blocking=True)
            ema.step(params)
            ema.to(device="cpu", non_blocking=True)

    assert waits_in(lambda: ema.step(params)) == 0
    assert waits_in(offloaded_steps) == 0
    assert waits_in(ema.state_dict) == 1
    assert torch.equal(ema.shadow_params[-1], params[-1].cpu())
