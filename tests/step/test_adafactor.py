"""Both Adafactors on all backends: against torch's and transformers', and in every format."""

import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import torch
import transformers

import gpuopt
from gpuopt.optim import Adafactor, AdamW, TransformersAdafactor
from tests.backends.test_launches import recording
from tests.step.test_lamb import saved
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

SHAPES = [(40, 512), (3, 32), (130, 16), (4, 8, 3, 3), (7,), ()]
MANUAL = {"lr": 0.05, "relative_step": False}
TORCHS, TRANSFORMERS = ("Adafactor", {"lr": 0.05}), ("TransformersAdafactor", MANUAL)
WITH_MEAN = ("TransformersAdafactor", {**MANUAL, "beta1": 0.8})
REFERENCES = {"Adafactor": torch.optim.Adafactor, "TransformersAdafactor": transformers.Adafactor}


def each(*cases):
    return pytest.mark.parametrize(("name", "arguments"), cases, ids=str)


def make(target, name, dtype=torch.float32, shapes=SHAPES, **arguments):
    return target.optimizer(name, [target.param(randn(*s), dtype) for s in shapes], **arguments)


def reference(name, shapes=SHAPES, dtype=torch.float32, **arguments):
    """In float64, but with the floor that belongs to `dtype`."""
    if name == "Adafactor":
        arguments = {"eps": (torch.finfo(dtype).eps, 1e-3)} | arguments
    return REFERENCES[name]([CPU.param(randn(*s), torch.float64) for s in shapes], **arguments)


def assert_state_close(ours, theirs):
    exported = ours.export_state_dict()["state"]
    for found, wanted in zip(exported.values(), theirs.state.values(), strict=True):
        assert found.keys() == wanted.keys()
        assert type(found["step"]) is type(wanted["step"])
        for key, value in wanted.items():
            tolerance = 1e-12 if ours.param_groups[0]["params"][0].itemsize == 8 else 2e-6
            assert_close(torch.as_tensor(found[key]), torch.as_tensor(value), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each(
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.9, "beta2_decay": -0.3, "d": 1.1, "weight_decay": 0.2}),
    ("Adafactor", {"lr": 0.1, "eps": (1.2, 2.0), "maximize": True, "beta2_decay": 0}),
    ("TransformersAdafactor", {}),
    ("TransformersAdafactor", {"warmup_init": True, "weight_decay": 0.3, "eps": (0.1, 2.0)}),
    ("TransformersAdafactor", {**MANUAL, "scale_parameter": False, "clip_threshold": 0.5}),
    ("TransformersAdafactor", {**MANUAL, "beta1": 0.7, "weight_decay": 0.3, "decay_rate": -1.5}),
)
def test_it_equals_its_reference(target, dtype, name, arguments):
    ours = run(make(target, name, dtype, **arguments), 3)
    theirs = run(reference(name, dtype=dtype, **arguments), 3)
    assert_params_close(ours, theirs)
    assert_state_close(ours, theirs)
    assert ours.backend == target.backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_kind_of_shape_equals_the_reference(kernel_target, dtype):
    narrow = [(700, width) for width in (1, 2, 4, 5, 8, 16, 32)]
    wide = [(1, 33), (9, 100), (65, 130), (200, 96), (2, 9000), (17, 4100)]
    stacks = [(40, 130, 1, 1), (700, 3, 3), (50, 7, 7), (30, 70, 3), (3, 2, 66, 40), (90, 2, 40)]
    shapes = [*narrow, *wide, *stacks, (17_000,), (1,)]
    ours = make(kernel_target, "Adafactor", dtype, shapes, lr=0.1, master_weights=True)
    theirs = reference("Adafactor", shapes, lr=0.1)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        q.data.copy_(p)
    run(ours, 2), run(theirs, 2)
    for found, wanted in zip(ours.get_master_weights(), params_of(theirs), strict=True):
        assert_close(found, wanted)
    assert_state_close(ours, theirs)


def test_a_long_row_is_summed_without_drift(kernel_target):
    width = 2**22 if kernel_target is CPU else 2**18
    p = kernel_target.param(torch.ones(1, width))
    p.grad = torch.full_like(p, 0.3)
    (optimizer := kernel_target.optimizer("Adafactor", [p])).step()
    assert optimizer.state[p]["row_var"].item() == pytest.approx(0.09, rel=4e-6)


@pytest.mark.parametrize("count", [1, 999, 10**6, 2**40])
def test_the_gain_follows_the_count_to_rounding(kernel_target, count):
    optimizer = run(make(kernel_target, "Adafactor", torch.float64, [(1,)]), 1)
    (p,) = params_of(optimizer)
    optimizer.state[p]["step"].fill_(count)
    optimizer.state[p]["variance"].zero_()
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert optimizer.state[p]["variance"].item() == pytest.approx((count + 1) ** -0.8, rel=1e-13)


def in_order(optimizer, orders):
    for p, order in zip(params_of(optimizer), orders, strict=True):
        p.data = torch.empty_permuted(p.shape, order, dtype=p.dtype, device=p.device).copy_(p)
    return optimizer


def step_with_gradients_alike(optimizer, step):
    set_grads(optimizer, step)
    for p in params_of(optimizer):
        p.grad = torch.empty_like(p).copy_(p.grad)
    optimizer.step()


CHANNELS_LAST = {
    (9, 600, 3, 3): (0, 2, 3, 1),
    (2, 1500, 3, 3): (0, 2, 3, 1),
    (8, 3, 7, 7): (0, 2, 3, 1),
    (4, 32, 1, 5): (0, 2, 3, 1),
    (4, 32, 5, 1): (0, 2, 3, 1),
    (4, 6, 2, 3, 3): (0, 2, 3, 4, 1),
    (4, 6, 2, 3): (1, 0, 2, 3),
}
STAGED = {(40, 64): (1, 0), (4, 3, 16, 16): (0, 2, 3, 1), (3, 4, 5): (1, 0, 2)}


@each(TORCHS, WITH_MEAN)
@pytest.mark.parametrize("orders", [CHANNELS_LAST, STAGED], ids=["interleaved", "staged"])
def test_the_logical_dimensions_are_factored_in_any_layout(target, name, arguments, orders):
    ours = run(make(target, name, shapes=orders, **arguments), 1)
    for step in (1, 2):  # The first of these finds state in the old order.
        step_with_gradients_alike(in_order(ours, orders.values()), step)
    ours.load_state_dict(saved(ours))
    step_with_gradients_alike(ours, 3)
    theirs = run(reference(name, orders, **arguments), 4)
    assert_params_close(ours, theirs)
    assert_state_close(ours, theirs)


@each(TORCHS, WITH_MEAN)
@each_format("fp32", "bf16-8bit", "bf16-master")
def test_channels_last_filters_are_not_staged(name, arguments, dtype, options, monkeypatch):
    pair = [make(t, name, dtype, CHANNELS_LAST, **arguments, **options) for t in (CPU, NUMPY)]
    for optimizer in pair:
        step_with_gradients_alike(in_order(optimizer, CHANNELS_LAST.values()), 0)
    for found, wanted in zip(*(o.get_master_weights() for o in pair), strict=True):
        assert (~found.isclose(wanted, atol=2e-6)).sum() <= 0.01 * found.numel()
    monkeypatch.setattr(gpuopt.dispatch.planning, "Admitted", None)
    step_with_gradients_alike(pair[0], 1)


def test_small_gradients_in_bfloat16_take_whole_steps(target):
    narrow = make(target, "Adafactor", torch.bfloat16, [(32, 64)], master_weights=True)
    wide = reference("Adafactor", [(32, 64)])
    (p,), (q,) = params_of(narrow), params_of(wide)
    p.grad = target.tensor(randn(32, 64, seed=1) * 1e-3, torch.bfloat16)
    q.data, q.grad = p.detach().cpu().double(), p.grad.cpu().double()
    narrow.step(), wide.step()
    assert_close(narrow.get_master_weights()[0], q)


@each(TORCHS, TRANSFORMERS)
@pytest.mark.parametrize("size", [0, 1e-20, 1e8])
def test_zero_rows_and_columns_stay_finite_beside_any_gradient(target, name, arguments, size):
    optimizer = make(target, name, shapes=[(9, 40)], **arguments)
    (p,) = params_of(optimizer)
    p.grad = target.tensor(randn(9, 40, seed=1) * size)
    p.grad[2], p.grad[:, 3] = 0, 0
    optimizer.step()
    theirs = reference(name, [(9, 40)], **arguments)
    params_of(theirs)[0].grad = p.grad.cpu().double()
    theirs.step()
    assert_params_close(optimizer, theirs)


@each(TORCHS, WITH_MEAN)
def test_empty_tensors_are_skipped(target, name, arguments):
    shapes = [(3, 4), (0,), (0, 4), (70, 0), (2, 0, 3)]
    ours, alone = (run(make(target, name, shapes=s, **arguments), 2) for s in (shapes, shapes[:1]))
    assert snapshot(ours)[0] == snapshot(alone)[0]
    assert all(x.isfinite().all() for entry in ours.state.values() for x in entry.values())


@each(TORCHS, WITH_MEAN)
@each_format()
def test_every_format_follows_numpy(kernel_target, name, arguments, dtype, options):
    ours, expected = (
        run(make(t, name, dtype, **arguments, **options), 1) for t in (kernel_target, NUMPY)
    )
    spacing = 0 if options.get("master_weights") else torch.finfo(dtype).eps
    for found, wanted in zip(ours.get_master_weights(), expected.get_master_weights(), strict=True):
        assert_close(found, wanted, 2e-6 + spacing)
        assert (~found.cpu().isclose(wanted, atol=2e-6)).sum() <= 0.01 * found.numel()
    statistics = [x for key, x in ours.state[params_of(ours)[0]].items() if "row" in key]
    assert [x.dtype for x in statistics] == [torch.promote_types(dtype, torch.float32)]


@each_format("fp32", "bf16-8bit")
def test_a_tensor_gets_the_same_bits_in_any_company_and_alignment(kernel_target, dtype, options):
    def stepped(offset, *others):
        memory = kernel_target.tensor(torch.cat([torch.zeros(offset), randn(33_088)]), dtype)
        params = [kernel_target.param(randn(*shape), dtype) for shape in others]
        params.insert(0, torch.nn.Parameter(memory[offset:].view(-1, 64)))
        name, arguments = WITH_MEAN
        return snapshot(run(kernel_target.optimizer(name, params, **arguments, **options), 2))[0]

    assert stepped(0) == stepped(1) == stepped(0, (201, 100), (3, 32))


def test_threads_and_instruction_sets_give_the_same_bits(monkeypatch):
    found, threads = [], torch.get_num_threads()
    shapes = [(700, 301), (9000, 16), (5000, 3, 3), (999, 5), *[(16, 768)] * 30]
    for count, name in enumerate(gpuopt.extension.native.instruction_sets() * 2, 1):
        monkeypatch.setenv("GPUOPT_CPU_ISA", name)
        torch.set_num_threads(count)
        try:
            dtypes = torch.float64, torch.float32, torch.bfloat16
            found.append([snapshot(run(make(CPU, "Adafactor", d, shapes), 2)) for d in dtypes])
        finally:
            torch.set_num_threads(threads)
    assert all(bits == found[0] for bits in found)


@each(TORCHS, WITH_MEAN)
def test_it_clips_and_a_skipped_step_advances_nothing(target, name, arguments):
    ours, theirs = make(target, name, max_grad_norm=1.0, **arguments), reference(name, **arguments)
    for step in range(2):
        set_grads(theirs, step)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), 1.0)
        theirs.step()
    assert_params_close(run(ours, 2), theirs)
    before = snapshot(ours)
    params_of(ours)[0].grad[0, 0] = math.nan
    with warnings.catch_warnings(action="ignore"):
        ours.step()
    assert snapshot(ours) == before and ours.skipped_steps == 1


@each(TORCHS, WITH_MEAN)
@each_format("fp32", "bf16-8bit")
def test_a_checkpoint_and_a_pickle_resume_to_the_bit(target, name, arguments, dtype, options):
    first = run(make(target, name, dtype, **arguments, **options), 2)
    second = target.optimizer(name, copy.deepcopy(params_of(first)), **arguments, **options)
    second.load_state_dict(saved(first))
    third = pickle.loads(pickle.dumps(first))
    assert snapshot(run(first, 1, 2)) == snapshot(run(second, 1, 2)) == snapshot(run(third, 1, 2))


@each(TORCHS, ("TransformersAdafactor", {}), WITH_MEAN)
def test_checkpoints_move_both_ways_with_the_reference(target, name, arguments):
    ours, theirs = make(target, name, **arguments), run(reference(name, **arguments), 2)
    ours.load_state_dict(saved(theirs))
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        p.data.copy_(q)
    assert_params_close(run(ours, 1, 2), run(theirs, 1, 2))
    theirs.state.clear()
    theirs.load_state_dict(ours.export_state_dict())
    assert_params_close(run(ours, 1, 3), run(theirs, 1, 3))


def test_other_rules_checkpoints_and_partial_ones_are_refused():
    params = params_of(make(CPU, "Adafactor"))
    optimizers = [run(kind(params), 1) for kind in (Adafactor, TransformersAdafactor, AdamW)]
    for into in optimizers:
        for source in (other for other in optimizers if other is not into):
            with pytest.raises(ValueError, match="the checkpoint is of"):
                into.load_state_dict(saved(source))
    for key in ("col_var", "step"):
        del (partial := saved(optimizers[0]))["state"][0][key]
        with pytest.raises(ValueError, match=f"has no '{key}'"):
            optimizers[0].load_state_dict(partial)


def test_transformers_schedule_logs_the_rate_and_does_not_steer_it():
    rates = []
    for optimizer in (make(CPU, "TransformersAdafactor"), reference("TransformersAdafactor")):
        schedule = transformers.optimization.AdafactorSchedule(optimizer, initial_lr=0.5)
        for step in range(3):
            run(optimizer, 1, step)
            schedule.step()
        rates.append((optimizer, float(schedule.get_last_lr()[0])))
    assert rates[0][1] == pytest.approx(rates[1][1], rel=1e-6)
    assert_params_close(rates[0][0], rates[1][0])


def test_launches_do_not_grow_with_tensors(gpu_target):
    optimizer = run(make(gpu_target, "Adafactor", shapes=[(k * 9, 40) for k in range(1, 12)]), 1)
    with recording() as (launches, _):
        optimizer.step()
    assert len(launches) == 7


@each(TORCHS, ("TransformersAdafactor", {"beta1": 0.8}))
def test_the_array_front_end_steps_saves_and_loads_it(name, arguments, tmp_path):
    theirs = make(CPU, name, **arguments)
    weights = [p.detach().numpy().copy() for p in params_of(theirs)]
    rules = [getattr(gpuopt.rules, name)(**arguments)] * len(weights) + [gpuopt.rules.SGD(lr=1)]
    weights.append(np.zeros(3))
    for step in range(3):
        ours = gpuopt.Optimizer(rules, weights)
        if step:
            ours.load(tmp_path / "saved.npz")
        ours.step([*(p.grad.numpy() for p in params_of(run(theirs, 1, step))), np.ones(3)])
        ours.save(tmp_path / "saved.npz")
    assert [w.tobytes() for w in weights[:-1]] == [*map(raw, params_of(theirs))]
    assert weights[-1].tolist() == [-3] * 3


def test_jax_refuses_it_by_name():
    import jax.numpy as jnp

    import gpuopt.jax

    with pytest.raises(TypeError, match="Adafactor is only available for torch"):
        gpuopt.jax.init(gpuopt.rules.Adafactor(), jnp.ones(3))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Adafactor", {"beta2_decay": 0.1}, "beta2_decay should be <= 0"),
        ("Adafactor", {"d": 0.5}, "d should be >= 1"),
        ("Adafactor", {"eps": 1e-3}, "eps must be a pair"),
        ("Adafactor", {"eps": (-1, 0)}, "epsilon1 should be >= 0"),
        ("TransformersAdafactor", {"lr": 0.1}, "Cannot combine manual"),
        ("TransformersAdafactor", {"relative_step": False}, "relative_step=False needs an lr"),
        ("TransformersAdafactor", {**MANUAL, "warmup_init": True}, "requires `relative_step"),
        ("TransformersAdafactor", {"beta1": 1.0}, "beta1 must be in"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(CPU, name, **arguments)


@each(TORCHS, TRANSFORMERS)
def test_complex_sparse_and_flattened_tensors_are_refused(name, arguments):
    with pytest.raises(RuntimeError, match=f"{name} does not support complex"):
        run(make(CPU, name, torch.complex64, **arguments), 1)
    optimizer = run(make(CPU, name, **arguments), 1)
    params_of(optimizer)[0].grad = params_of(optimizer)[0].grad.to_sparse(1)
    with pytest.raises(RuntimeError, match=f"{name} does not support sparse"):
        optimizer.step()
    optimizer.param_groups[0]["params"] = [CPU.param(randn(10))]
    with pytest.raises(ValueError, match="group 0 have been flattened"):
        run(optimizer, 1)


@each(TORCHS, TRANSFORMERS, ("Prodigy", {"betas": (0, 0.99)}))
def test_state_that_torchs_loader_cast_to_float16_is_refused(name, arguments):
    optimizer = run(make(CPU, name, torch.float16, **arguments), 2)
    torch.optim.Optimizer.load_state_dict(optimizer, saved(optimizer))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="was cast to float16"):
        optimizer.step()
    assert snapshot(optimizer) == before
