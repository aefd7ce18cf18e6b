"""Step counts, the clip, skipped steps and GradScaler."""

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


@each_rule(TORCH_RULES[1::3])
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


def scaled_step(scaler, optimizer, p, gradient, unscale=False):
    optimizer.zero_grad()
    scaler.scale((p.float() * gradient).sum()).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [True, None])
@pytest.mark.parametrize("unscale", [False, True])
def test_after_a_skipped_first_step_the_next_is_the_first(target, fused, unscale):
    p = target.param([1.0])
    optimizer = target.optimizer("SGD", [p], lr=0.5, momentum=0.9, dampening=0.5, fused=fused)
    scaler = torch.amp.GradScaler(target.device)
    scaled_step(scaler, optimizer, p, float("inf"), unscale)
    assert p.item() == 1
    scaled_step(scaler, optimizer, p, 1.0, unscale)
    assert p.item() == 0.5
    assert optimizer.skipped_steps == (1 if fused else 0)


@pytest.mark.parametrize("scale", [None, 4.0])
def test_any_nonzero_found_inf_skips(target, scale):
    optimizer = run(target.optimizer("Adam", [target.param(randn(3))], fused=True), 1)
    before = snapshot(optimizer)
    optimizer.found_inf, optimizer.grad_scale = target.tensor(2.0), scale and target.tensor(scale)
    optimizer.step()
    assert snapshot(optimizer) == before


def test_the_clip_sees_unscaled_gradients(target):
    p = target.param(torch.zeros(4))
    optimizer = target.optimizer("SGD", [p], lr=1.0, max_grad_norm=2.0)
    scaled_step(torch.amp.GradScaler(target.device), optimizer, p, 3.0)
    assert optimizer.grad_norm.item() == 6
    assert p.tolist() == pytest.approx([-1] * 4)
    assert (p.grad == 3 * 65536).all()


def test_grad_scaler_trains_fp16_parameters_with_master_weights(target):
    p = target.param(torch.ones(8), torch.float16)
    optimizer = target.optimizer("Adam", [p], lr=1e-4, eps=1e-12, master_weights=True)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0**38)
    for _ in range(8):
        scaled_step(scaler, optimizer, p, 1e-6)
    taken = 8 - optimizer.skipped_steps.item()
    assert 0 < taken < 8
    assert optimizer.get_master_weights()[0].tolist() == pytest.approx(
        [1 - 1e-4 * taken] * 8, abs=1e-6
    )


def test_the_scaler_hands_over_only_where_it_helps(target):
    def hands_over(dtype=torch.float32, **options):
        return target.optimizer(
            "Adam", [target.param([1.0], dtype)], **options
        )._step_supports_amp_scaling

    assert not hands_over()
    assert not hands_over(torch.bfloat16)
    assert hands_over(torch.float16) and hands_over(fused=True) and hands_over(max_grad_norm=1.0)


@each_format()
@pytest.mark.parametrize("name", ["AdamW", "Adadelta"])
def test_zero_gradients_at_rate_zero_change_no_weight(target, dtype, options, name):
    p = target.param(randn(2, 32) * 1e-3, dtype)
    before, p.grad = p.detach().clone(), torch.zeros_like(p)
    optimizer = target.optimizer(name, [p], lr=0, max_grad_norm=1.0, **options)
    optimizer.step()
    optimizer.step()
    assert torch.equal(p, before)
    assert not any(
        v.any() for key, v in optimizer.export_state_dict()["state"][0].items() if key != "step"
    )
