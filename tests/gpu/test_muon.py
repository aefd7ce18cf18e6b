"""Muon with the device's own products."""

import functools

import pytest
import torch

from tests.gpu.hardware import captured, waiting_is_an_error
from tests.gpu.test_graphs import assert_replays_follow
from tests.muon.test_iteration import SPECTRA, error, update, with_spectrum
from tests.support.cases import each_format
from tests.support.runs import randn, run, snapshot


def warmed_up(target, dtype, options):
    matrices = [target.param(randn(*shape), dtype) for shape in [(32, 128), (32, 128), (64, 64)]]
    rest = {"params": [target.param(randn(5), dtype)], "algorithm": "adamw"}
    arguments = {"lr": target.tensor(0.05), "max_grad_norm": 1.0, **options}
    return run(target.optimizer("Muon", [{"params": matrices}, rest], **arguments), 2)


@each_format("fp32", "bf16-8bit")
def test_a_steady_step_never_waits(gpu_target, dtype, options):
    watched, reference = (warmed_up(gpu_target, dtype, options) for _ in range(2))
    for _ in range(8):  # Enough for the count of skips to be read back once.
        reference.step()
        with waiting_is_an_error():
            watched.step()
    assert snapshot(watched) == snapshot(reference)


@each_format("fp32", "bf16-8bit")
def test_a_captured_step_follows_the_rate(gpu_target, dtype, options):
    eager, graphed = (warmed_up(gpu_target, dtype, options) for _ in range(2))
    replay = captured(graphed.step)
    for optimizer in (eager, graphed):
        optimizer.param_groups[0]["lr"].fill_(0.02)
    assert_replays_follow(eager, graphed, replay)


@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_no_worse_than_torchs(gpu_target, spectrum):
    makers = functools.partial(gpu_target.optimizer, "Muon"), torch.optim.Muon
    for scale in (1e-4, 1.0, 1e6):
        for grad in (wide := scale * with_spectrum(spectrum, 128, 512), wide.T.contiguous()):
            ours, torchs = (error(update(m, gpu_target.tensor(grad)).cpu(), grad) for m in makers)
            assert ours <= torchs, (scale, grad.shape)
