"""Prodigy on all backends: against prodigyopt and NumPy, and in every format."""

import copy
import math
import pickle
import warnings

import prodigyopt
import pytest
import torch

import gpuopt
from gpuopt.optim import AdamW, Prodigy
from tests.backends.test_launches import recording
from tests.step.test_lamb import saved
from tests.support.cases import each_format
from tests.support.runs import assert_close, assert_params_close, params_of, randn, raw, snapshot
from tests.support.targets import CPU, NUMPY

SHAPES = [(40, 512), (3, 32), (7,), (), (0,)]
ESTIMATE = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")


def make(target, dtype=torch.float32, shapes=SHAPES, **arguments):
    params = [target.param(randn(*shape), dtype) for shape in shapes]
    return target.optimizer("Prodigy", params, **{"d0": 0.01} | arguments)


def reference(shapes=SHAPES, **arguments):
    params = [CPU.param(randn(*shape), torch.float64) for shape in shapes]
    return prodigyopt.Prodigy(params, **{"d0": 0.01} | arguments)


def set_grads(optimizer, step):
    """They keep their direction, so that the estimate grows, and are exact in every dtype."""
    for k, p in enumerate(params_of(optimizer)):
        values = randn(*p.shape, seed=k + 1) + 0.3 * randn(*p.shape, seed=100 * step + k + 50)
        p.grad = ((values * 16).round().clamp(-127, 127) / 16).to(p.device, p.dtype)


def run(optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_grads(optimizer, step)
        optimizer.step()
    return optimizer


def estimate(optimizer):
    return [[float(group[key]) for key in ESTIMATE] for group in optimizer.param_groups]


def assert_follows(ours, theirs):
    is_wide = params_of(ours)[0].dtype == torch.float64
    assert_params_close(ours, theirs)
    for found, wanted in zip(estimate(ours), estimate(theirs), strict=True):
        assert found == pytest.approx(wanted, rel=1e-12 if is_wide else 2e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"betas": (0.0, 0.9), "weight_decay": 0.3, "lr": 0.5, "eps": 0.1},
        {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 4.0, "beta3": 0.8},
        {"weight_decay": 0.3, "decouple": False, "growth_rate": 1.05, "eps": 0.01},
        {"slice_p": 11},
    ],
    ids=str,
)
def test_it_equals_prodigyopt(target, dtype, arguments):
    ours, theirs = run(make(target, dtype, **arguments), 4), run(reference(**arguments), 4)
    assert_follows(ours, theirs)
    assert theirs.param_groups[0]["d"] > 0.011 and ours.backend == target.backend
    exported = ours.export_state_dict()
    for found, wanted in zip(exported["state"].values(), theirs.state.values(), strict=True):
        assert found.keys() == wanted.keys() and found.pop("step") == 4
        for key in found if wanted["s"].numel() else ():
            assert_close(found[key], wanted[key], 1e-5 if dtype == torch.float32 else None)
    (group,) = exported["param_groups"]
    assert [type(group[key]) for key in ESTIMATE] == [float] * 5 + [int]


def test_the_gradient_is_never_written(target):
    optimizer = run(make(target, weight_decay=0.3, decouple=False), 1)
    grads = [raw(p.grad) for p in params_of(optimizer)]
    optimizer.step()
    assert [raw(p.grad) for p in params_of(optimizer)] == grads


def test_groups_share_the_estimate_and_keep_their_own_options(target):
    own = {"weight_decay": 0.2, "eps": 0.1, "safeguard_warmup": True, "slice_p": 3}
    pair = make(target), reference()
    for optimizer in pair:
        like = params_of(optimizer)[0]
        optimizer.add_param_group({"params": [randn(9, 40).to(like).requires_grad_()], **own})
        run(optimizer, 2)
        set_grads(optimizer, 2)
        params_of(optimizer)[1].grad = None
        optimizer.step()
    assert_follows(*pair)


def test_samples_follow_the_logical_order(target):
    ours, plain = (make(target, shapes=[(8, 32, 3, 3)], slice_p=5) for _ in range(2))
    (p,) = params_of(ours)
    p.data = p.data.contiguous(memory_format=torch.channels_last)
    assert snapshot(run(ours, 3)) == snapshot(run(plain, 3))


@pytest.mark.parametrize("cause", ["rate", "gradient"])
def test_nothing_moves_while_the_denominator_is_zero(target, cause):
    late, prompt = make(target, weight_decay=0.5), make(target, weight_decay=0.5)
    set_grads(late, 0)
    late.param_groups[0]["lr"] = float(cause != "rate")
    for p in params_of(late) if cause == "gradient" else ():
        p.grad.zero_()
    late.step()
    theirs = reference(weight_decay=0.5)
    theirs.load_state_dict(late.export_state_dict())
    late.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = 1.0
    assert snapshot(run(late, 3)) == snapshot(run(prompt, 3))
    assert_follows(late, run(theirs, 3))


def test_a_group_at_rate_zero_stands_still(target):
    optimizer = make(target, weight_decay=0.5)
    optimizer.add_param_group({"params": [target.param(randn(5))]})
    run(optimizer, 2).param_groups[1]["lr"] = 0
    before = snapshot(optimizer)
    after = snapshot(run(optimizer, 1, 2))
    assert after[-1] == before[-1] and after[0] != before[0]


def test_groups_that_disagree_are_refused_before_any_write():
    optimizer = make(CPU)
    optimizer.add_param_group({"params": [CPU.param(randn(5))]})
    before = snapshot(run(optimizer, 2)), estimate(optimizer)
    optimizer.param_groups[1]["lr"] = 0.5
    with pytest.raises(RuntimeError, match="one lr for all groups, or else 0"):
        optimizer.step()
    optimizer.param_groups[1] |= {"lr": 1.0, "d_coef": 2.0}
    with pytest.raises(ValueError, match="one d_coef for all groups"):
        optimizer.step()
    assert (snapshot(optimizer), estimate(optimizer)) == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_estimate_leaves_its_start_in_16_bits(dtype):
    optimizers = [make(CPU, d, [(256, 512)], d0=1e-6) for d in (dtype, torch.float32)]
    found, wanted = (float(run(o, 12).param_groups[0]["d"]) for o in optimizers)
    assert wanted > 1e-4 and 0.5 < found / wanted < 2


@pytest.mark.parametrize("slice_p", [1, 3])
@each_format()
def test_every_format_follows_numpy(kernel_target, dtype, options, slice_p):
    ours, expected = (
        run(make(t, dtype, slice_p=slice_p, **options), 1) for t in (kernel_target, NUMPY)
    )
    spacing = 0 if options.get("master_weights") else torch.finfo(dtype).eps
    for found, wanted in zip(ours.get_master_weights(), expected.get_master_weights(), strict=True):
        assert_close(found, wanted, 2e-6 + spacing)
        assert (~found.cpu().isclose(wanted, atol=2e-6)).sum() <= 0.01 * found.numel()
    assert estimate(ours)[0] == pytest.approx(estimate(expected)[0], rel=1e-6)
    entry = ours.state[params_of(ours)[0]]
    assert entry["s"].itemsize >= 2
    assert entry["p0"].cpu().flatten().tolist() == randn(40 * 512).to(dtype)[::slice_p].tolist()


def test_the_start_is_the_master_weight_at_the_first_gradient(target):
    optimizer = make(target, torch.bfloat16, [(3, 32)], master_weights=True)
    optimizer.set_master_weights([values := randn(3, 32, seed=9)])
    assert raw(run(optimizer, 2).state[params_of(optimizer)[0]]["p0"]) == raw(values)


def test_threads_and_instruction_sets_give_the_same_bits(monkeypatch):
    found, threads = [], torch.get_num_threads()
    for count, name in enumerate(gpuopt.extension.native.instruction_sets() * 2, 1):
        monkeypatch.setenv("GPUOPT_CPU_ISA", name)
        torch.set_num_threads(count)
        try:
            cases = (torch.float64, 1), (torch.float32, 2), (torch.bfloat16, 1)
            found.append(
                [snapshot(run(make(CPU, d, [(200_003,)], slice_p=s), 3)) for d, s in cases]
            )
        finally:
            torch.set_num_threads(threads)
    assert all(bits == found[0] for bits in found)


def test_it_clips_and_a_skipped_step_advances_nothing(target):
    ours, theirs = make(target, max_grad_norm=1.0, eps=1e-3), reference(eps=1e-3)
    for step in range(3):
        set_grads(theirs, step)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), 1.0)
        theirs.step()
    assert_follows(run(ours, 3), theirs)
    before = snapshot(ours), estimate(ours)
    params_of(ours)[0].grad[0, 0] = math.nan
    with warnings.catch_warnings(action="ignore"):
        ours.step()
    assert (snapshot(ours), estimate(ours)) == before and ours.skipped_steps == 1


def test_a_scaler_unscales_and_skips_float16():
    scaled, plain = (make(CPU, torch.float16, master_weights=True) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step, factor in ((0, 8), (0, math.inf), (1, 4), (2, 4)):
        scaler.scale(torch.ones(()))
        set_grads(scaled, step)
        for p in params_of(scaled):
            p.grad *= factor
        scaler.step(scaled)
        scaler.update()
    assert estimate(scaled) == estimate(run(plain, 3))


@each_format("fp32", "bf16-8bit")
def test_a_checkpoint_and_a_pickle_resume_to_the_bit(target, dtype, options):
    first = run(make(target, dtype, **options), 3)
    second = run(target.optimizer("Prodigy", copy.deepcopy(params_of(first)), **options), 0)
    with torch.inference_mode():
        second.load_state_dict(saved(first))
    third, kept = pickle.loads(pickle.dumps(first)), first.state_dict()
    assert snapshot(run(first, 1, 3)) == snapshot(run(second, 1, 3)) == snapshot(run(third, 1, 3))
    assert estimate(first) == estimate(second) == estimate(third)
    assert kept["param_groups"][0]["k"] == 3


@pytest.mark.parametrize(("steps", "slice_p"), [(0, 1), (3, 1), (3, 4)])
def test_checkpoints_move_both_ways_with_prodigyopt(target, steps, slice_p):
    ours, theirs = run(make(target), 3), reference(slice_p=slice_p)
    params_of(theirs)[1].data.zero_()  # Its start is then saved as one number.
    ours.load_state_dict(saved(run(theirs, steps)))
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        p.data.copy_(q)
    assert_follows(run(ours, 2, steps), run(theirs, 2, steps))
    theirs.state.clear()
    theirs.load_state_dict(ours.export_state_dict())
    assert_follows(run(ours, 1, 5), run(theirs, 1, 5))


def test_adams_checkpoint_and_prodigys_are_not_taken_for_each_other():
    prodigy = run(make(CPU), 1)
    adam = run(AdamW(params_of(prodigy)), 1)
    with pytest.raises(ValueError, match="checkpoint is of Adam"):
        prodigy.load_state_dict(saved(adam))
    with pytest.raises(ValueError, match="checkpoint is of Prodigy"):
        adam.load_state_dict(saved(prodigy))


def test_a_script_can_log_and_set_the_estimate():
    ours, theirs = make(CPU), reference()
    assert ours.param_groups[0]["d"] * ours.param_groups[0]["lr"] == 0.01
    for optimizer in (ours, theirs):
        run(optimizer, 2).param_groups[0].update(d=0.05, d_max=0.05)
    assert_follows(run(ours, 1, 2), run(theirs, 1, 2))


def test_edits_of_the_estimate_act_as_on_plain_numbers():
    pair = make(CPU), reference()
    for optimizer in pair:
        optimizer.add_param_group({"params": [randn(5).to(params_of(optimizer)[0])]})
        for group in run(optimizer, 3).param_groups:
            group["d"] *= 0.5
        first = run(optimizer, 1, 3).param_groups[0]
        first["d_max"], first["d"] = first["d"], first["d0"]
        run(optimizer, 1, 4)
    assert_follows(*pair)


def test_a_checkpoint_with_a_bad_estimate_changes_nothing():
    optimizer = run(make(CPU), 1)
    (bad := saved(optimizer))["param_groups"][0]["d_max"] = None
    before = snapshot(run(optimizer, 1, 1)), estimate(optimizer)
    with pytest.raises(TypeError, match="d_max must be one number"):
        optimizer.load_state_dict(bad)
    assert (snapshot(optimizer), estimate(optimizer)) == before


def test_it_saves_and_loads_with_meta_as_the_default_device():
    params = params_of(make(CPU))
    with torch.device("meta"):
        optimizer = Prodigy(params)
        optimizer.load_state_dict(optimizer.state_dict())
    assert run(optimizer, 1).param_groups[0]["k"] == 1


def test_launches_do_not_grow_with_tensors(gpu_target):
    optimizer = run(make(gpu_target, shapes=[(k,) for k in range(20)]), 1)
    with recording() as (launches, _):
        optimizer.step()
    assert len(launches) == 5


def test_what_it_cannot_do_is_refused_by_name():
    with pytest.raises(RuntimeError, match="Prodigy does not support complex"):
        run(make(CPU, torch.complex64), 1)
    for name in ("d0", "slice_p", "growth_rate"):
        with pytest.raises(ValueError, match=name):
            Prodigy(params_of(make(CPU)), **{name: 0})
    with pytest.raises(TypeError, match=r"only available for torch, as gpuopt\.optim\.Prodigy"):
        gpuopt.Optimizer(gpuopt.rules.Prodigy(), [torch.zeros(3).numpy()])
