"""A skipped step is right, but the user must hear of it."""

import warnings

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import arrays
from gpuopt.backends.cpu import CpuEngine
from gpuopt.dispatch import skips


def messages_from(optimizer, p, gradients, scaler=None):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for gradient in gradients:
            optimizer.zero_grad()
            loss = (p * gradient).sum()
            if scaler:
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            else:
                loss.backward()
                optimizer.step()
            p.sum().item()  # A GPU has caught up.
    return [str(w.message) for w in heard if "skipped" in str(w.message)]


def test_skips_are_reported_at_growing_intervals(target):
    p = target.param([1.0])
    optimizer = target.optimizer("Adam", [p], max_grad_norm=1.0)
    assert messages_from(optimizer, p, [1.0] * 10) == []
    heard = messages_from(optimizer, p, [float("nan")] * 30)
    assert 2 <= len(heard) <= 5
    assert all("NaN or infinity" in message for message in heard)


@pytest.mark.parametrize("fused", [True, None])
def test_skips_that_a_scaler_expects_are_not_reported(target, fused):
    p = target.param([1.0])
    optimizer = target.optimizer("Adam", [p], max_grad_norm=1.0, fused=fused)
    scaler = torch.amp.GradScaler(target.device)
    assert messages_from(optimizer, p, [float("inf")] * 3 + [1.0] * 16, scaler) == []
    assert messages_from(optimizer, p, [1.0] * 16) == []
    assert "skipped 1 of" in messages_from(optimizer, p, [float("inf")] + [1.0] * 16)[0]


def test_the_array_front_end_warns_too():
    optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(), np.ones(1), max_grad_norm=1.0)
    with pytest.warns(RuntimeWarning, match="skipped 1 of 1 steps"):
        optimizer.step(np.full(1, np.nan))


def test_a_count_that_is_slow_to_arrive_is_not_waited_for(monkeypatch):
    library, answers = arrays.named("numpy"), iter([None, None, 3])
    monkeypatch.setattr(library, "read_later", lambda *_: answers.__next__)
    engine = CpuEngine(library, arrays.Device(2, 0), np.zeros(()), np.zeros((), np.int64))
    watcher = skips.SkipWatcher()
    for _ in range(2):
        watcher.after_step(engine, scaled=False)
    with pytest.warns(RuntimeWarning, match="skipped 3 of 3 steps"):
        watcher.after_step(engine, scaled=False)
