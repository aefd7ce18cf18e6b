"""A new thread has no current CUDA context, which the driver's own calls need."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpuopt import backends


@pytest.mark.parametrize("first_call", ["launch", "build"])
def test_a_step_is_a_new_threads_first_cuda_call(gpu_target, first_call, monkeypatch):
    p = gpu_target.param(torch.zeros(5000))
    p.grad = torch.ones_like(p)
    optimizer = gpu_target.optimizer("SGD", [p], lr=1.0)
    # After these the table is on the device, so no upload by torch sets the context up for us.
    optimizer.step()
    optimizer.step()
    if first_call == "build":
        monkeypatch.setattr(backends.named(gpu_target.backend), "_launchers", {})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(optimizer.step).result()
    assert (p == -3).all()
