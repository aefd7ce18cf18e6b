"""Long runs in narrow formats."""

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import rules
from gpuopt.spec import formats
from tests.support.cases import ONE_PER_FORMULA, each_format, each_rule
from tests.support.runs import params_of, randn, run


def long_run(target, optimizer, steps, grad_at):
    (p,) = params_of(optimizer)
    for step in range(steps):
        p.grad = target.tensor(grad_at(step), p.dtype)
        optimizer.step()
    assert optimizer.backend == target.backend


@each_format("bf16", "bf16-8bit")
def test_small_updates_and_slow_moments_are_not_lost(target, dtype, options):
    p = target.param(torch.ones(32, 32), dtype)
    optimizer = target.optimizer("AdamW", [p], lr=1e-4, **options)
    long_run(target, optimizer, 1000, lambda step: torch.ones(32, 32))
    assert p.float().mean().item() == pytest.approx(0.899, abs=0.004)
    second_moment = optimizer.export_state_dict()["state"][0]["exp_avg_sq"]
    assert second_moment.mean().item() == pytest.approx(0.632, abs=0.015)


def test_fp16_survives_a_small_then_a_zero_gradient(target):
    p = target.param(torch.ones(1024), torch.float16)
    optimizer = target.optimizer("Adam", [p])
    for gradient in (1e-3, 0):
        p.grad = torch.full_like(p, gradient)
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.99833, abs=5e-5)


def test_centered_rmsprop_on_bf16_parameters_stays_finite(target):
    p = target.param(torch.ones(1024), torch.bfloat16)
    optimizer = target.optimizer("RMSprop", [p], centered=True)
    long_run(target, optimizer, 1000, lambda step: 1 + 0.3 * randn(1024, seed=step))
    assert p.isfinite().all()
    assert optimizer.state_dtypes() == {p: "float32"}


@each_rule(ONE_PER_FORMULA)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_master_equals_an_fp32_run(target, name, arguments, dtype):
    narrow = target.param(randn(1100), dtype)
    wide = target.param(narrow, torch.float32)
    optimizer = run(
        target.optimizer(name, [narrow], master_weights=True, state_dtype="float32", **arguments), 3
    )
    run(target.optimizer(name, [wide], **arguments), 3)
    assert torch.equal(optimizer.get_master_weights()[0], wide)
    assert ((narrow - wide).abs() <= (wide.to(dtype) - wide).abs()).all()


@each_format("bf16-master", "fp16-master")
def test_weights_written_behind_the_master_win(target, dtype, options):
    p = target.param(randn(8, 32), dtype)
    optimizer = run(target.optimizer("Adam", [p], **options), 2)
    p.data.copy_(randn(8, 32, seed=5))
    p.data[:3] = 0
    written = p.detach().float()
    optimizer.param_groups[0]["lr"] = 0.0
    run(optimizer, 1)
    start = optimizer.get_master_weights()[0]
    assert ((start - written).abs() <= written.abs() * torch.finfo(dtype).eps / 2).all()


@each_format("fp32", "bf16-master", "fp16-master")
def test_master_weights_can_be_set_before_the_first_step(target, dtype, options):
    p, exact = target.param(torch.zeros(5, 3), dtype), target.tensor(randn(5, 3))
    optimizer = target.optimizer("SGD", [p], lr=1.0, momentum=0.5, dampening=0.5, **options)
    optimizer.set_master_weights([exact])
    assert torch.equal(p, exact.to(dtype))
    run(optimizer, 1)
    assert torch.equal(optimizer.get_master_weights()[0], exact - p.grad)


@pytest.mark.parametrize("size", [1.0, 1e-7])
def test_8bit_state_copes_with_an_outlier_column(target, size):
    columns = torch.ones(128)
    columns[5] = 1000
    results = []
    for state_dtype in ("float32", "8bit"):
        p = target.param(torch.zeros(8, 128))
        optimizer = target.optimizer("Adam", [p], state_dtype=state_dtype)
        trail = []
        optimizer.register_step_post_hook(
            lambda *_, p=p, trail=trail: trail.append(p.detach().clone())
        )
        long_run(
            target, optimizer, 300, lambda step: (0.3 + randn(8, 128, seed=step)) * columns * size
        )
        results.append((torch.stack(trail).diff(dim=0).abs().max(), p.abs().mean()))
    (wide_update, wide_travel), (update, travel) = results
    assert update < 1.5 * wide_update
    assert abs(travel / wide_travel - 1) < 0.05


def test_one_infinite_gradient_costs_8bit_state_one_weight(target):
    def stepped(bad):
        p = target.param(torch.zeros(2, 32))
        optimizer = run(target.optimizer("Adam", [p], state_dtype="8bit"), 1)
        p.grad[1, 7] = bad
        optimizer.step()
        run(optimizer, 1, first=2)
        return p.detach()

    harmed, clean = stepped(float("inf")), stepped(0.0)
    assert (~harmed.isfinite()).nonzero().tolist() == [[1, 7]]
    harmed[1, 7] = clean[1, 7]
    assert torch.equal(harmed, clean)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adagrad", "RMSprop"])
@pytest.mark.parametrize("spike", [4e20, 1e21, 3e38])
def test_a_gradient_whose_square_overflows_harms_no_weight_in_8_bits(target, name, spike):
    moves = {}
    for state_dtype in ("float32", "8bit"):
        p = target.param(torch.zeros(65, 32))  # Whole tiles, and a tail.
        optimizer, trail = target.optimizer(name, [p], state_dtype=state_dtype), []
        for step in range(60):
            p.grad = target.tensor(randn(65, 32, seed=step))
            p.grad[:, 7] *= 0 if step == 10 else 1
            p.grad[:, 7] += spike if step == 10 else 0
            optimizer.step()
            trail.append(p.detach().clone())
        moves[state_dtype] = torch.stack(trail).diff(dim=0).abs()
    assert moves["8bit"].max() < 1.5 * moves["float32"].max()
    others = torch.arange(32) != 7
    assert 0.9 < moves["8bit"][..., others].mean() / moves["float32"][..., others].mean() < 1.1


def test_an_infinite_second_moment_converts_to_8_bits_and_back(target):
    wide = run(target.optimizer("Adam", [target.param(torch.zeros(2, 32))]), 1)
    params_of(wide)[0].grad[1, 7] = 1e30
    wide.step()
    narrow = target.optimizer("Adam", params_of(wide), state_dtype="8bit")
    narrow.load_state_dict(wide.state_dict())
    expected = wide.export_state_dict()["state"]
    expected[0]["exp_avg"][1, 7] = 0
    torch.testing.assert_close(narrow.export_state_dict()["state"], expected, rtol=2**-4, atol=1e-5)


def test_which_tensors_get_8bit_state(target):
    shapes = {
        (4, 64): "8bit",
        (4, 8, 2, 2): "8bit",
        (4, 48): "bfloat16",
        (64,): "bfloat16",
        (): "bfloat16",
        (1_000_003,): "8bit",
    }
    permuted = {
        torch.zeros(48, 64).T: "8bit",
        torch.zeros(64, 48).T: "bfloat16",
        torch.zeros(5, 32, 3, 3).to(memory_format=torch.channels_last): "8bit",
        torch.zeros(5, 8, 2, 2).to(memory_format=torch.channels_last): "bfloat16",
    }
    params = [target.param(x) for x in (*map(torch.zeros, shapes), *permuted)]
    found = target.optimizer("Adam", params, state_dtype="8bit").state_dtypes()
    assert list(found.values()) == [*shapes.values(), *permuted.values()]


def test_a_flat_8bit_buffer_has_a_short_last_block(target, monkeypatch):
    monkeypatch.setattr(formats, "FLAT_8BIT_MINIMUM", 1000)
    p = target.param(torch.zeros(1059))
    optimizer = target.optimizer("SGD", [p], lr=1.0, momentum=0.5, state_dtype="8bit")
    p.grad = torch.ones_like(p)
    optimizer.step()
    optimizer.step()
    assert (p == -2.5).all()
    assert optimizer.state[p]["momentum_buffer_scales"].shape == (34,)


@pytest.mark.parametrize(
    ("dtype", "options", "held"),
    [
        (torch.float32, {}, 16),
        (torch.float32, {"state_dtype": torch.bfloat16}, 12),
        (torch.bfloat16, {}, 8),
        (torch.bfloat16, {"master_weights": True, "state_dtype": torch.float32}, 14),
        (torch.bfloat16, {"state_dtype": "8bit"}, 6.0625),
    ],
)
def test_bytes_held_per_parameter(target, dtype, options, held):
    p = target.param(torch.zeros(16, 64), dtype)
    optimizer = run(target.optimizer("Adam", [p], **options), 1)
    tensors = [p, p.grad, *(value for key, value in optimizer.state[p].items() if key != "step")]
    assert sum(t.untyped_storage().nbytes() for t in tensors) / p.numel() == held


STEP_SIZE_RULES = [
    *(rule() for rule in rules.RULES if rule not in (rules.Adam, rules.SparseAdam)),
    rules.SGD(momentum=0.9),
    rules.SGD(momentum=0.99, nesterov=True),
    rules.RMSprop(lr=1e-4, momentum=0.9),
    rules.RMSprop(lr=1e-3, centered=True),
    rules.Adam(amsgrad=True),
    rules.Adam(amsgrad="inplace"),
]


@pytest.mark.parametrize("rule", STEP_SIZE_RULES, ids=lambda rule: rule.formula.name)
@pytest.mark.parametrize(("mean", "spread"), [(0.1, 1), (1, 0.01)], ids=["noisy", "steady"])
def test_mean_step_size_over_10000_steps_is_within_3_percent_of_fp32(rule, mean, spread):
    # On the CPU backend alone: the others encode to the same bits.
    shape, chosen = (16, 64), [("float32", None), ("bfloat16", None), ("float16", None)]
    for state_dtype in ("bfloat16", "8bit"):
        try:
            formats.check_state_dtype(rule, state_dtype)
            chosen += [("float32", state_dtype), ("bfloat16", state_dtype)]
        except ValueError:
            pass
    grads = np.random.default_rng(0).normal(mean, spread, (10_000, *shape)).astype(np.float32)
    travel = {}
    for dtype, state_dtype in dict.fromkeys(chosen):
        w = np.zeros(shape, formats.numpy_dtype(dtype))
        optimizer = gpuopt.Optimizer(rule, [w], state_dtype=state_dtype, backend="cpu")
        trail = np.zeros((len(grads) + 1, *shape), w.dtype)
        for step, grad in enumerate(grads, start=1):
            optimizer.step([grad])
            trail[step] = w
        travel[dtype, state_dtype] = np.abs(np.diff(trail.astype(np.float32), axis=0)).mean()
    ratios = {
        key: round(float(value / travel["float32", None]), 4) for key, value in travel.items()
    }
    print(ratios)
    assert all(abs(ratio - 1) < 0.03 for ratio in ratios.values()), ratios
