"""Step counts, the clip and skipped steps."""

import pytest
import torch

from tests.support.cases import TORCH_RULES, each_format, each_rule
from tests.support.runs import (
    assert_close,
    assert_params_close,
    params_of,
    randn,
    run,
    set_grads,
    snapshot,
    yardstick,
)
from tests.support.targets import CPU


def test_a_late_parameter_has_its_own_count(target):
    early, late = target.param([0.0]), target.param([0.0])
    optimizer = target.optimizer("Adam", [early, late], lr=0.25)
    early.grad = target.tensor([3.0])
    for _ in range(4):
        optimizer.step()
    assert late not in optimizer.state
    late.grad = target.tensor([3.0])
    optimizer.step()
    assert late.item() == pytest.approx(-0.25)
    assert [optimizer.state[p]["step"].item() for p in (early, late)] == [5, 1]


def test_counts_go_past_2_to_the_24(target):
    p = target.param([0.0])
    optimizer = run(target.optimizer("Adam", [p]), 1)
    optimizer.state[p]["step"] = 2**24
    run(optimizer, 1)
    assert optimizer.state[p]["step"].item() == 2**24 + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.int64])
def test_a_count_of_another_dtype_advances_in_place(target, dtype):
    p = target.param([0.0])
    optimizer = run(target.optimizer("Adam", [p]), 1)
    count = optimizer.state[p]["step"] = target.tensor(7, dtype)
    run(optimizer, 1)
    assert count.item() == 8


def test_momentum_that_starts_late_or_pauses_follows_torch(target):
    p = target.param(randn(5))
    optimizers = (
        target.optimizer("SGD", [p], lr=0.1, dampening=0.5),
        yardstick("SGD", [p], lr=0.1, dampening=0.5),
    )
    for optimizer in optimizers:
        for step, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5]):
            optimizer.param_groups[0]["momentum"] = momentum
            run(optimizer, 1, first=step)
    assert_params_close(*optimizers)


@each_rule(TORCH_RULES)
@pytest.mark.parametrize("limit", [0.5, float("inf")])
def test_clip_equals_clip_grad_norm_then_a_step(target, name, arguments, limit):
    params = [target.param(randn(2100)), target.param(randn(9), torch.float64)]
    ours = target.optimizer(
        name, [{"params": [p]} for p in params], max_grad_norm=limit, **arguments
    )
    reference = yardstick(name, params, **arguments)
    for step in range(2):
        run(ours, 1, first=step)
        set_grads(reference, step)
        norm = torch.nn.utils.clip_grad_norm_(params_of(reference), limit)
        reference.step()
        assert_close(ours.grad_norm, norm)
    assert_params_close(ours, reference)
    assert ours.grad_norm.device == ours.skipped_steps.device == params[0].device


@each_format()
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_a_non_finite_norm_changes_nothing(target, dtype, options, bad):
    params = [target.param(randn(2, 32), dtype), target.param(randn(3), dtype)]
    optimizer = run(target.optimizer("AdamW", params, max_grad_norm=1.0, **options), 1)
    before, first_norm = snapshot(optimizer), optimizer.grad_norm
    params[1].grad[2] = bad
    optimizer.step()
    assert snapshot(optimizer) == before
    assert optimizer.skipped_steps == 1
    assert not optimizer.grad_norm.isfinite()
    assert first_norm.isfinite()


@pytest.mark.parametrize(
    ("dtype", "size", "value"),
    [
        (torch.float16, 4096, 1500.0),
        (torch.float32, 2**24, 0.1),
        (torch.float32, 100, 1e20),
        (torch.float32, 100, 1e38),
        (torch.float32, 100, 1e-25),
    ],
)
def test_extreme_norms_are_measured_and_clipped(target, dtype, size, value):
    p = target.param(torch.zeros(size), dtype)
    p.grad = torch.full_like(p, value)
    optimizer = target.optimizer("SGD", [p], lr=1.0, max_grad_norm=1.0, master_weights=True)
    optimizer.step()
    norm = p.grad[0].item() * size**0.5
    assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-9, abs=0)
    assert optimizer.skipped_steps == 0
    assert optimizer.get_master_weights()[0].double().norm().item() == pytest.approx(
        min(1, norm), rel=1e-5, abs=0
    )


@each_format()
@pytest.mark.parametrize("name", ["AdamW", "Adadelta"])
def test_zero_gradients_at_rate_zero_change_no_weight(target, dtype, options, name):
    if name == "Adadelta" and options.get("state_dtype") == "8bit":
        name = "RMSprop"  # Adadelta refuses it.
    p = target.param(randn(2, 32) * 1e-3, dtype)
    before, p.grad = p.detach().clone(), torch.zeros_like(p)
    optimizer = target.optimizer(name, [p], lr=0, max_grad_norm=1.0, **options)
    optimizer.step()
    optimizer.step()
    assert torch.equal(p, before)
    assert not any(
        v.any() for key, v in optimizer.export_state_dict()["state"][0].items() if key != "step"
    )


def two_groups_with_gradients():
    params = [CPU.param([0.0]) for _ in range(2)]
    for p in params:
        p.grad = torch.full_like(p, 10)
    return CPU.optimizer("SGD", [{"params": p} for p in params], lr=1.0, max_grad_norm=1.0), params


@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_a_step_on_one_group_at_a_time_is_refused(stage, has_stepped):
    """As under DeepSpeed's ZeRO, where each group would be clipped by its own norm."""
    optimizer, params = two_groups_with_gradients()
    if has_stepped:
        optimizer.step()
    before = [p.item() for p in params]
    if stage == 2:
        optimizer.param_groups = optimizer.param_groups[:1]
    else:
        optimizer.param_groups[1]["params"] = []
    with pytest.raises(RuntimeError, match="max_grad_norm needs all groups in one step"):
        optimizer.step()
    assert [p.item() for p in params] == before
    optimizer.max_grad_norm = None
    optimizer.step()
    assert [p.item() for p in params] == pytest.approx([before[0] - 10, before[1]])


def test_a_group_may_be_dropped_for_good():
    optimizer, params = two_groups_with_gradients()
    del optimizer.param_groups[1]
    optimizer.step()
    optimizer.param_groups = list(optimizer.param_groups)
    optimizer.step()
    assert [p.item() for p in params] == pytest.approx([-2, 0])


def test_parameters_may_move_to_another_group():
    optimizer, params = two_groups_with_gradients()
    first, second = optimizer.param_groups
    first["params"], second["params"] = params, []
    for _ in range(2):
        optimizer.step()
    assert [p.item() for p in params] == pytest.approx([-(2**0.5)] * 2)


def test_a_load_while_the_groups_are_empty_does_not_hide_them():
    optimizer, params = two_groups_with_gradients()
    for group in optimizer.param_groups:
        group["params"] = []
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[0]["params"] = params[:1]
    with pytest.raises(RuntimeError, match="needs all groups in one step"):
        optimizer.step()
