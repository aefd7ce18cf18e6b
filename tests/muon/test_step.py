"""Muon's step on all backends: against torch and NumPy, in every format and layout."""

import copy
import io
import pickle

import pytest
import torch

import gpuopt.optim
from gpuopt.optim.muon import iteration, stepping
from tests.backends.test_launches import recording
from tests.support.cases import each_format
from tests.support.runs import assert_close, params_of, randn, run, set_grads, snapshot
from tests.support.targets import CPU, NUMPY

SHAPES = [(16, 64), (64, 32), (16, 64), (5, 7)]


@pytest.fixture
def exact(monkeypatch):
    """Iterates in the weights' arithmetic, so that a test sees past the iteration's rounding."""
    monkeypatch.setattr(iteration, "dtype_for", lambda device, arithmetic: arithmetic)


@pytest.fixture
def small_waves(monkeypatch):
    monkeypatch.setattr(stepping, "CPU_WAVE", 1024)
    monkeypatch.setattr(stepping, "GPU_WAVE", 1024)


def mixed(target, dtype=torch.float32, **arguments):
    def params(*shapes):
        return [target.param(randn(*shape), dtype) for shape in shapes]

    groups = [
        {"params": params(*SHAPES)},
        {"params": params((8, 32), (9,)), "algorithm": "adamw", "lr": 0.01},
        {"params": params((7, 2, 8, 16)), "matrices": "stacked", "momentum": 0.5},
        {"params": params((6, 8, 2, 2)), "matrices": "flattened", "nesterov": False},
    ]
    return target.optimizer("Muon", groups, **{"lr": 0.1} | arguments)


def assert_weights_close(ours, expected, tolerance=2e-5):
    for found, wanted in zip(ours.get_master_weights(), expected.get_master_weights(), strict=True):
        assert_close(found, wanted, tolerance)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"nesterov": False, "momentum": 0.7, "weight_decay": 0.5},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (3.0, -3.2, 1.2)},
        {"momentum": 0.0, "eps": 100.0},
    ],
    ids=str,
)
def test_it_follows_torch(target, arguments):
    starts = [0.1 * randn(*shape) for shape in SHAPES[:3]]
    ours = target.optimizer("Muon", [target.param(x) for x in starts], lr=0.1, **arguments)
    theirs = torch.optim.Muon([CPU.param(x) for x in starts], lr=0.1, **arguments)
    for start, p, q in zip(starts, params_of(run(ours, 4)), params_of(run(theirs, 4)), strict=True):
        assert (p.cpu() - q).norm() < 0.03 * (q - start).norm()
        assert_close(ours.state[p]["momentum_buffer"], theirs.state[q]["momentum_buffer"])
        assert ours.state[p]["step"] == 4
    assert ours.backend == target.backend


@pytest.mark.parametrize(("shape", "factor"), [((8, 32), 0.5), ((32, 8), 1)])
def test_the_unclamped_scaling_shrinks_only_a_wide_matrixs_step(target, shape, factor):
    ours, clamped = (
        run(target.optimizer("Muon", [target.param(torch.zeros(shape))], adjust_lr_fn=name), 1)
        for name in ("spectral_unclamped", "original")
    )
    assert_close(params_of(ours)[0], factor * params_of(clamped)[0])
    if torch.__version__ <= "2.13.99":
        with pytest.raises(ValueError, match="spectral_unclamped"):
            ours.export_state_dict()


@pytest.mark.usefixtures("exact", "small_waves")
@each_format("fp64", "fp32", "bf16-master", "fp16-master")
def test_waves_follow_the_reference(kernel_target, dtype, options):
    ours, expected = (
        run(mixed(target, dtype, max_grad_norm=3.0, **options), 3)
        for target in (kernel_target, NUMPY)
    )
    assert len(ours._kept["matrices"]._waves) > 3
    assert_weights_close(ours, expected, 1e-12 if dtype == torch.float64 else 2e-5)
    assert_close(ours.grad_norm, expected.grad_norm)


@pytest.mark.usefixtures("small_waves")
@each_format("fp32-bf16", "fp32-8bit", "bf16", "bf16-8bit", "fp16")
def test_narrow_formats_stay_near_fp32(target, dtype, options):
    start = [p.detach().float() for p in params_of(mixed(CPU, dtype))]
    ours, wide = mixed(target, dtype, lr=0.5, **options), mixed(NUMPY, lr=0.5)
    wide.set_master_weights(start)
    for first, p, q in zip(start, params_of(run(ours, 3)), params_of(run(wide, 3)), strict=True):
        if p.ndim > 1 and p.shape != (8, 32):
            assert (p.cpu() - q).norm() < 0.06 * (q - first).norm()
    assert ("8bit" in ours.state_dtypes().values()) == (options.get("state_dtype") == "8bit")


def test_updates_below_bfloat16s_spacing_are_not_lost(target):
    p = target.param(torch.ones(32, 32), torch.bfloat16)
    optimizer = target.optimizer("Muon", [p], lr=1e-3, weight_decay=1.0)
    p.grad = torch.zeros_like(p)
    for _ in range(100):
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.999**100, abs=0.003)


@pytest.mark.usefixtures("exact")
def test_one_clip_covers_both_algorithms(target):
    ours, by_hand = mixed(target, max_grad_norm=0.5), mixed(NUMPY)
    group = by_hand.param_groups[1]
    adamw = torch.optim.AdamW([p.detach().clone() for p in group["params"]], 0.01, weight_decay=0.1)
    for step in range(3):
        run(ours, 1, step)
        set_grads(by_hand, step)
        norm = torch.nn.utils.clip_grad_norm_(params_of(by_hand), 0.5)
        for twin, p in zip(params_of(adamw), group["params"], strict=True):
            twin.grad = p.grad
        by_hand.step()
        adamw.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    assert_weights_close(ours, by_hand)
    for p, twin in zip(ours.param_groups[1]["params"], params_of(adamw), strict=True):
        assert_close(p, twin)
    p, q = params_of(ours)[0], params_of(by_hand)[0]
    assert_close(1e3 * ours.state[p]["momentum_buffer"], 1e3 * by_hand.state[q]["momentum_buffer"])


@pytest.mark.parametrize("culprit", [0, 4])
def test_a_non_finite_norm_skips_everything_once(target, culprit):
    optimizer, clean = (run(mixed(target, max_grad_norm=1.0), 1) for _ in range(2))
    before = snapshot(optimizer)
    params_of(optimizer)[culprit].grad[0, 0] = float("nan")
    optimizer.step()
    assert snapshot(optimizer) == before and optimizer.skipped_steps == 1
    assert snapshot(run(optimizer, 1, 1)) == snapshot(run(clean, 1, 1))


@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("fused", [None, True])
@each_format("fp32", "fp16-master")
def test_grad_scaler_unscales_and_skips(target, dtype, options, limit, fused):
    options = {"max_grad_norm": limit, "fused": fused, **options}
    scaled, plain = (mixed(target, dtype, **options) for _ in range(2))
    scaler = torch.amp.GradScaler(target.device, init_scale=128.0)
    for step, factor in enumerate([1, float("inf"), 1]):
        set_grads(scaled, step)
        loss = sum((p.float() * p.grad).sum() for p in params_of(scaled))
        scaled.zero_grad()
        scaler.scale(loss * factor).backward()
        scaler.step(scaled)
        scaler.update()
    assert_weights_close(scaled, run(run(plain, 1), 1, 2), 1e-6)
    assert scaled.skipped_steps == bool(fused or dtype == torch.float16)


@pytest.mark.usefixtures("exact")
def test_stacks_and_convolutions_step_as_their_matrices(target):
    experts, kernel = target.param(randn(3, 12, 8)), target.param(randn(20, 2, 2, 2))
    groups = [
        {"params": experts, "matrices": "stacked"},
        {"params": kernel, "matrices": "flattened"},
    ]
    matrices = [*map(NUMPY.param, experts), NUMPY.param(kernel.flatten(1))]
    run(target.optimizer("Muon", groups, lr=0.1), 1)
    for p, grad in zip(matrices, [*experts.grad, kernel.grad.flatten(1)], strict=True):
        p.grad = grad.cpu()
    NUMPY.optimizer("Muon", matrices, lr=0.1).step()
    for found, expected in zip([*experts, kernel.flatten(1)], matrices, strict=True):
        assert_close(found, expected)


LAYOUTS = {
    "transposed": (None, lambda t: t(randn(6, 10)).T),
    "strided": (None, lambda t: t(randn(10, 12))[:, ::2]),
    "misaligned": (None, lambda t: t(randn(61))[1:].view(10, 6)),
    "empty": (None, lambda t: t(randn(0, 6))),
    "channels_last": ("flattened", lambda t: t(randn(9, 2, 2, 3)).permute(0, 3, 1, 2)),
    "transposed stack": ("stacked", lambda t: t(randn(3, 4, 9)).mT),
}


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("grad_like_weights", [False, True])
def test_the_layout_in_memory_does_not_matter(target, layout, grad_like_weights):
    matrices, make = LAYOUTS[layout]
    p = make(target.tensor)
    q = p.cpu().clone(memory_format=torch.contiguous_format)
    ours = target.optimizer("Muon", [p], lr=0.1, matrices=matrices)
    expected = NUMPY.optimizer("Muon", [q], lr=0.1, matrices=matrices)
    for step in range(3):
        grad = params_of(run(expected, 1, step))[0].grad
        p.grad = torch.empty_like(p).copy_(grad) if grad_like_weights else target.tensor(grad)
        ours.step()
    assert_close(p, q, 2e-5)


@pytest.mark.usefixtures("exact")
def test_changes_between_steps_take_effect(kernel_target):
    def trained(target):
        optimizer = run(mixed(target), 1)
        first, second, *_ = params_of(optimizer)
        first.grad = None
        optimizer.param_groups[0].update(lr=target.tensor(0.3), momentum=0.5, ns_steps=2)
        optimizer.step()
        second.data = second.data.T.contiguous().T
        optimizer.add_param_group({"params": [target.param(randn(16, 64))], "maximize": True})
        optimizer.param_groups[2]["matrices"] = "flattened"
        run(optimizer, 2, 1).zero_grad()
        optimizer.step()
        return optimizer

    assert_weights_close(trained(kernel_target), trained(NUMPY))


def test_the_workspace_does_not_grow_with_the_number_of_matrices(small_waves):
    def workspace(*shapes):
        params = [CPU.param(randn(*shape)) for shape in shapes]
        optimizer = run(CPU.optimizer("Muon", params, matrices="stacked"), 1)
        return len(optimizer._workspaces._on_host)

    few = workspace(*[(16, 32)] * 4)
    assert few == workspace(*[(16, 32)] * 100) == workspace((100, 16, 32)) <= 24 * stepping.CPU_WAVE


@each_format("fp32", "bf16", "bf16-8bit", "bf16-master")
def test_a_resume_is_exact(target, dtype, options):
    first = run(mixed(target, dtype, max_grad_norm=1.0, seed=3, **options), 2)
    torch.save(first.state_dict(), file := io.BytesIO())
    second = mixed(target, dtype, lr=0.7, max_grad_norm=1.0, **options)
    for p, q in zip(params_of(second), params_of(first), strict=True):
        p.data.copy_(q)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    expected = snapshot(run(first, 2, 2))
    assert all(snapshot(run(other, 2, 2)) == expected for other in copies)


@pytest.mark.parametrize("export", ["state_dict", "export_state_dict"])
def test_checkpoints_go_to_torch_and_back(export):
    def make(kind, **arguments):
        return kind([CPU.param(randn(*shape)) for shape in SHAPES], **arguments)

    ours = run(make(gpuopt.optim.Muon, lr=0.3, momentum=0.6, ns_steps=4), 2)
    theirs, again = make(torch.optim.Muon), make(gpuopt.optim.Muon)
    theirs.load_state_dict(copy.deepcopy(getattr(ours, export)()))
    again.load_state_dict(run(theirs, 1, 2).state_dict())
    assert (again.param_groups[0]["lr"], again.param_groups[0]["ns_steps"]) == (0.3, 4)
    for p, q in zip(params_of(run(again, 1, 3)), params_of(run(ours, 2, 2)), strict=True):
        assert_close(again.state[p]["momentum_buffer"], ours.state[q]["momentum_buffer"])


def test_an_adamw_group_inherits_only_the_rate_and_the_decay():
    groups = [{"params": [CPU.param([1.0])], "algorithm": "adamw"}]
    optimizer = gpuopt.optim.Muon(groups, lr=0.5, weight_decay=0.3, eps=1.0, momentum=0.1)
    (group,) = optimizer.param_groups
    expected = {"lr": 0.5, "weight_decay": 0.3, "betas": (0.9, 0.999), "eps": 1e-8}
    assert {key: group[key] for key in expected} == expected
    assert run(type(optimizer)(optimizer.param_groups), 1).param_groups[0]["eps"] == 1e-8


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [randn(3)]}, r"parameter 0 of group 1 has shape \(3,\).*algorithm='adamw'"),
        ({"params": [randn(2, 3, 4)]}, "matrices='flattened' or 'stacked'"),
        ({"matrices": "experts"}, "matrices must be"),
        ({"algorithm": "lion"}, "algorithm must be"),
        ({"algorithm": "adamw", "momentum": 0.5}, "has no option momentum"),
        ({"betas": (0.9, 0.95)}, "has no option betas"),
        ({"use_muon": False}, "has no option use_muon"),
        ({"ns_coefficients": [(1, 2, 3)] * 4}, "each of ns_steps=5"),
        ({"ns_coefficients": (1, 2)}, "exactly 3 values"),
        ({"ns_steps": 100}, "less than 100"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_group_is_refused_and_not_added(group, message):
    optimizer = gpuopt.optim.Muon([randn(2, 2)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [randn(2, 2)], **group})
    assert len(optimizer.param_groups) == 1


def test_what_cannot_step_is_refused_before_anything_is_written():
    def refused(p, grad, kind, message):
        optimizer = mixed(CPU)
        set_grads(optimizer, 0)
        optimizer.add_param_group({"params": [p], "matrices": "stacked"})
        p.grad, before = grad, snapshot(optimizer)
        with pytest.raises(kind, match=message):
            optimizer.step()
        assert snapshot(optimizer) == before

    refused(z := randn(2, 2, dtype=torch.complex64), z + 1, RuntimeError, "complex parameters")
    refused(randn(2, 2), randn(2, 2).to_sparse(), RuntimeError, "sparse gradients")
    refused(randn(3, 2, 4).transpose(0, 1), randn(2, 3, 4), ValueError, "interleaved in memory")


def test_groups_of_the_other_algorithm_neither_load_nor_export():
    p = CPU.param(randn(2, 2))
    muon, adamw = (gpuopt.optim.Muon([{"params": p, "algorithm": a}]) for a in ("muon", "adamw"))
    for source, destination in ((muon, adamw), (adamw, muon)):
        with pytest.raises(ValueError, match="the checkpoint is of"):
            destination.load_state_dict(run(source, 1).state_dict())
    with pytest.raises(ValueError, match="has no algorithm='adamw' to export to"):
        adamw.export_state_dict()


def test_autocast_and_inference_mode_change_no_bit():
    optimizer = mixed(CPU, torch.float32)
    with torch.autocast("cpu", torch.float16), torch.inference_mode():
        run(optimizer, 1)
    assert snapshot(run(optimizer, 1, 1)) == snapshot(run(mixed(CPU), 2))


def test_all_waves_share_one_table_and_two_prepares(gpu_target, small_waves):
    optimizer = run(mixed(gpu_target), 1)
    with recording() as (launches, uploads):
        optimizer.param_groups[0]["momentum"] = 0.9
        run(optimizer, 1)
    assert sorted(uploads) in (["settings"], ["rows", "settings"])
    assert len(launches) == 3 + 2 * len(optimizer._kept["matrices"]._waves) > 9


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_product_that_runs_out_of_memory_changes_nothing(target, steps_before, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("no room for the products' workspace")

    optimizer = run(mixed(target), steps_before)
    before = snapshot(optimizer)
    monkeypatch.setattr(torch, "bmm", fail)
    if target is NUMPY:  # It has no products of torch's to fail.
        assert snapshot(run(optimizer, 1)) != before
        return
    with pytest.raises(torch.OutOfMemoryError):
        run(optimizer, 1)
    assert snapshot(optimizer) == before


def test_coefficients_that_would_overflow_change_nothing(target):
    optimizer = run(mixed(target), 1)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["ns_coefficients"] = 1e39, 1, 1
    with pytest.raises(ValueError, match="ns_coefficients must lie within"):
        run(optimizer, 1)
    assert snapshot(optimizer) == before
