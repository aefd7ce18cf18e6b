"""Lamb on all backends: against timm and NumPy, in every format, and through its users' tools."""

import copy
import io
import math
import pickle
import warnings

import pytest
import torch

import gpuopt
from gpuopt.optim import AdamW, Lamb
from perf.step.timm_lamb import timm_lamb
from tests.backends.test_launches import recording
from tests.support.cases import each_format
from tests.support.runs import (
    assert_close,
    assert_params_close,
    params_of,
    randn,
    raw,
    run,
    set_grads,
    snapshot,
)
from tests.support.targets import CPU, NUMPY

SHAPES = [(40, 512), (3, 32), (7,), (), (0,)]
# Odd betas, so that no mean of round test values is zero, where rounding would pick the sign.
CAUTIOUS = {"caution": True, "betas": (0.6317, 0.8213)}


def make(target, dtype=torch.float32, shapes=SHAPES, **arguments):
    params = [target.param(randn(*shape), dtype) for shape in shapes]
    return target.optimizer("Lamb", params, **{"lr": 0.05} | arguments)


def timms(shapes=SHAPES, **arguments):
    params = [CPU.param(randn(*shape), torch.float64) for shape in shapes]
    return timm_lamb(params, **{"lr": 0.05, "foreach": False} | arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"bias_correction": False, "grad_averaging": False, "betas": (0.5, 0.8), "eps": 0.1},
        {"weight_decay": 0},
        {"weight_decay": 0, "always_adapt": True},
        {"weight_decay": 0.3, "trust_clip": True, "eps": 1.0},
        {"weight_decay": 0.3, **CAUTIOUS},
        {"weight_decay": 0.3, **CAUTIOUS, "decoupled_decay": True},
        {"weight_decay": 0.3, "decoupled_decay": True, "corrected_weight_decay": True},
    ],
    ids=str,
)
def test_it_equals_timms(target, dtype, arguments):
    ours = make(target, dtype, max_grad_norm=None, **arguments)
    theirs = timms(max_grad_norm=None, **arguments)
    for step in range(4):
        for optimizer in (ours, theirs):
            run(optimizer, 1, step).param_groups[0]["lr"] *= 0.8
    assert_params_close(ours, theirs)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(ours.state[p]["exp_avg_sq"], theirs.state[q]["exp_avg_sq"])
    assert ours.backend == target.backend


def test_it_clips_by_default_as_timms_does(target):
    ours = run(make(target, eps=1e-3), 3)
    assert_params_close(ours, run(timms(eps=1e-3), 3))
    assert ours.grad_norm > 100


def test_the_count_is_the_groups_and_advances_without_gradients(target):
    ours, theirs = make(target), timms()
    for optimizer in (ours, theirs):
        for step, idle in enumerate([slice(1, 3), slice(None), slice(0, 1), slice(0)]):
            set_grads(optimizer, step)
            for p in params_of(optimizer)[idle]:
                p.grad = None
            optimizer.step()
    assert ours.param_groups[0]["step"] == 4
    assert_params_close(ours, theirs)


def test_zero_weights_and_zero_updates_have_a_ratio_of_one(target):
    ours, theirs = (
        make(target, weight_decay=0, always_adapt=True),
        timms(weight_decay=0, always_adapt=True),
    )
    for optimizer in (ours, theirs):
        set_grads(optimizer, 0)
        params_of(optimizer)[1].data.zero_()
        params_of(optimizer)[2].grad.zero_()
        optimizer.step()
    assert_params_close(ours, theirs)


def test_an_update_that_its_decay_nearly_cancels_keeps_its_length(target):
    p = target.param([1.0])
    p.grad = -torch.ones_like(p)
    target.optimizer("Lamb", [p], lr=0.25, weight_decay=1.0001, eps=0).step()
    assert p.item() == pytest.approx(0.75, abs=1e-6)


@each_format()
def test_every_format_follows_numpy(kernel_target, dtype, options):
    ours, reference = (run(make(t, dtype, **options), 1) for t in (kernel_target, NUMPY))
    spacing = 0 if options.get("master_weights") else torch.finfo(dtype).eps
    for found, wanted in zip(
        ours.get_master_weights(), reference.get_master_weights(), strict=True
    ):
        assert_close(found, wanted, 2e-6 + spacing)
        assert (~found.cpu().isclose(wanted, atol=2e-6)).sum() <= 0.01 * found.numel()


@each_format("fp32", "bf16-8bit")
def test_a_tensor_gets_the_same_bits_in_any_company_and_alignment(kernel_target, dtype, options):
    def stepped(offset, *others):
        memory = kernel_target.tensor(torch.cat([torch.zeros(offset), randn(33_088)]), dtype)
        p = torch.nn.Parameter(memory[offset:].view(-1, 32))
        params = [p, *(kernel_target.param(randn(*shape), dtype) for shape in others)]
        arguments = {"max_grad_norm": None, "caution": True, **options}
        return snapshot(run(kernel_target.optimizer("Lamb", params, **arguments), 2))[0]

    assert stepped(0) == stepped(1) == stepped(0, (20_001,), (3, 32))


def test_threads_and_instruction_sets_give_the_same_bits(monkeypatch):
    found, threads = [], torch.get_num_threads()
    for count, name in enumerate(gpuopt.extension.native.instruction_sets() * 2, 1):
        monkeypatch.setenv("GPUOPT_CPU_ISA", name)
        torch.set_num_threads(count)
        try:
            dtypes = torch.float64, torch.float32, torch.bfloat16
            found.append(
                [snapshot(run(make(CPU, d, [(200_003,)], caution=True), 2)) for d in dtypes]
            )
        finally:
            torch.set_num_threads(threads)
    assert all(bits == found[0] for bits in found)


def test_master_weights_get_the_bits_of_float32(kernel_target):
    mastered = make(kernel_target, torch.bfloat16, master_weights=True, state_dtype="float32")
    plain = kernel_target.optimizer(
        "Lamb", [*map(torch.nn.Parameter, mastered.get_master_weights())], lr=0.05
    )
    for optimizer in (mastered, plain):
        optimizer.max_grad_norm = None
        run(optimizer, 3)
    assert [*map(raw, mastered.get_master_weights())] == [*map(raw, params_of(plain))]


def test_a_skipped_step_advances_nothing(target):
    optimizer = run(make(target), 1)
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad[0, 0] = math.nan
    with warnings.catch_warnings(action="ignore"):
        optimizer.step()
    assert snapshot(optimizer) == before
    assert optimizer.param_groups[0]["step"] == optimizer.skipped_steps == 1


@pytest.mark.parametrize("limit", [None, 1.0])
def test_a_scaler_unscales_and_skips_float16(limit):
    scaled, plain = (
        make(CPU, torch.float16, master_weights=True, max_grad_norm=limit) for _ in range(2)
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step, factor in ((0, 8), (0, math.inf), (1, 4)):
        scaler.scale(torch.ones(()))
        set_grads(scaled, step)
        for p in params_of(scaled):
            p.grad *= factor
        scaler.step(scaled)
        scaler.update()
    assert scaled.param_groups[0]["step"] == 2
    for found, wanted in zip(
        scaled.get_master_weights(), run(plain, 2).get_master_weights(), strict=True
    ):
        assert_close(found, wanted)


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@each_format("fp32", "bf16-8bit")
def test_a_checkpoint_and_a_pickle_resume_to_the_bit(target, dtype, options):
    first = run(make(target, dtype, **options), 2)
    second = target.optimizer("Lamb", copy.deepcopy(params_of(first)), **options)
    second.load_state_dict(saved(first))
    third = pickle.loads(pickle.dumps(first))
    assert snapshot(run(first, 1, 2)) == snapshot(run(second, 1, 2)) == snapshot(run(third, 1, 2))


@pytest.mark.parametrize("steps", [0, 2])
def test_checkpoints_move_both_ways_with_timm(target, steps):
    ours, theirs = run(make(target), 1), run(timms(), steps)
    for source, into, first in ((theirs, ours, 2), (ours, theirs, 3)):
        into.load_state_dict(saved(source))
        for p, q in zip(params_of(into), params_of(source), strict=True):
            p.data.copy_(q)
        assert_params_close(run(ours, 1, first), run(theirs, 1, first))


def test_an_export_of_narrow_state_loads_into_timm(target):
    ours, theirs = run(make(target, state_dtype="8bit"), 2), timms()
    exact = make(target)
    for into in (exact, theirs):
        into.load_state_dict(ours.export_state_dict())
    assert_params_close(run(exact, 1, 2), run(theirs, 1, 2))


def test_adams_checkpoint_and_lambs_are_not_taken_for_each_other():
    lamb = run(make(CPU), 1)
    adam = run(AdamW(params_of(lamb)), 1)
    with pytest.raises(ValueError, match="checkpoint is of Adam"):
        lamb.load_state_dict(saved(adam))
    with pytest.raises(ValueError, match="checkpoint is of LAMB"):
        adam.load_state_dict(saved(lamb))
    uncounted = saved(lamb)
    del uncounted["param_groups"][0]["step"]
    with pytest.raises(ValueError, match="a group has no 'step'"):
        lamb.load_state_dict(uncounted)


def test_launches_do_not_grow_with_tensors(gpu_target):
    optimizer = run(make(gpu_target, shapes=[(k,) for k in range(20)], max_grad_norm=None), 1)
    with recording() as (launches, _):
        optimizer.step()
    assert len(launches) == 5


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(RuntimeError, match="Lamb does not support complex"):
        run(make(CPU, torch.complex64), 1)
    with pytest.raises(ValueError, match="corrected_weight_decay needs a positive lr"):
        make(CPU, lr=0, corrected_weight_decay=True)
    with pytest.raises(TypeError, match=r"only available for torch, as gpuopt\.optim\.Lamb"):
        gpuopt.Optimizer(gpuopt.rules.Lamb(), [torch.zeros(3).numpy()])
    flattened = Lamb([CPU.param(randn(2, 3)), CPU.param(randn(4))])
    flattened.param_groups[0]["params"] = [CPU.param(randn(10))]
    with pytest.raises(ValueError, match="group 0 have been flattened"):
        run(flattened, 1)


@pytest.mark.parametrize("limit", [None, 5.0])
def test_a_rebuilt_optimizer_keeps_its_limit(limit):
    first = make(CPU, max_grad_norm=limit)
    assert Lamb(first.param_groups).max_grad_norm == limit
    assert Lamb(params_of(first), **first.defaults).max_grad_norm == limit


def test_it_steps_after_a_load_in_inference_mode():
    first, second = (run(make(CPU), 1) for _ in range(2))
    with torch.inference_mode():
        second.load_state_dict(saved(first))
    assert snapshot(run(second, 2, 1)) == snapshot(run(first, 2, 1))


def test_it_can_be_built_with_meta_as_the_default_device():
    params = params_of(make(CPU))
    with torch.device("meta"):
        optimizer = Lamb(params)
    assert run(optimizer, 1).param_groups[0]["step"] == 1


def test_a_lone_vector_is_not_taken_for_flattened_tensors():
    optimizer = copy.deepcopy(make(CPU, shapes=[(7,)]))
    optimizer.add_param_group({"params": [CPU.param(randn(2, 3))]})
    run(optimizer, 1).param_groups[0]["params"] = [CPU.param(randn(9))]
    assert run(optimizer, 1).param_groups[0]["step"] == 2
