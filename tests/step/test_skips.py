"""A skipped step is right, but the user must hear of it."""

import warnings

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import arrays, backends
from gpuopt.dispatch import skips
from tests.support.runs import randn, run, snapshot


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
    engine = backends.named("cpu").engine(
        library, arrays.Device(2, 0), np.zeros(()), np.zeros((), np.int64)
    )
    watcher = skips.SkipWatcher()
    for _ in range(2):
        watcher.after_step(engine, scaled=False)
    with pytest.warns(RuntimeWarning, match="skipped 3 of 3 steps"):
        watcher.after_step(engine, scaled=False)


@pytest.mark.parametrize("other", [gpuopt.rules.SGD(), gpuopt.rules.Lion()], ids=["SGD", "Lion"])
def test_a_skipped_step_of_another_rule_keeps_the_old_rules_state(target, other):
    w, adam = target.tensor([1.0, 2.0]), gpuopt.rules.Adam()
    optimizer = gpuopt.Optimizer(adam, w, max_grad_norm=1.0, backend=target.backend)
    optimizer.step(target.tensor([3.0, 4.0]))
    before, optimizer.rule = optimizer.state_dict(), other
    optimizer.step(target.tensor([1.0, float("nan")]))
    optimizer.rule = adam
    np.testing.assert_equal(optimizer.state_dict(), before)
    assert optimizer.skipped_steps == 1
    optimizer.rule = other
    optimizer.step(target.tensor([1.0, 1.0]))
    assert "exp_avg_sq" not in optimizer.state.entries[0]


@pytest.mark.parametrize("cause", ["norm", "scaler"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("Adam", {"state_dtype": "8bit"}),
        ("Adam", {"master_weights": False}),
        ("SGD", {"momentum": 0.9}),
    ],
)
def test_a_skipped_step_converts_no_state(target, name, change, cause):
    p, limit = target.param(randn(2, 32), torch.bfloat16), 1.0 if cause == "norm" else None
    optimizer = run(target.optimizer(name, [p], max_grad_norm=limit, master_weights=True), 2)
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(change)
    p.grad[0, 0] = float("inf")
    if cause == "scaler":
        optimizer.found_inf = target.tensor(1.0)
    optimizer.step()
    assert snapshot(optimizer) == before and optimizer.skipped_steps == 1
