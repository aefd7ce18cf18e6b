"""State dicts: resuming, converting, and moving to and from torch.optim."""

import copy
import io
import pickle

import pytest
import torch

from tests.support.cases import TORCH_RULES, each_format, each_rule
from tests.support.runs import (
    assert_close,
    assert_params_close,
    params_of,
    randn,
    run,
    snapshot,
    yardstick,
)
from tests.support.targets import CPU, NUMPY

VARIANT_FLAGS = ("amsgrad", "centered", "nesterov", "decoupled_weight_decay")


def model(target, dtype=torch.float32):
    return [target.param(randn(3, 32), dtype), target.param(randn(5, seed=1), dtype)]


def clones(target, optimizer):
    return [target.param(p) for p in params_of(optimizer)]


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


@each_format()
def test_a_run_resumes_to_the_bit(target, dtype, options):
    first = run(target.optimizer("AdamW", model(target, dtype), lr=0.01, seed=11, **options), 2)
    second = target.optimizer(
        "AdamW", [target.param(torch.zeros_like(p)) for p in params_of(first)], **options
    )
    # The optimizer first: master weights must not depend on the order.
    second.load_state_dict(through_a_file(first.state_dict()))
    for p, q in zip(params_of(second), params_of(first), strict=True):
        p.data.copy_(q)
    assert snapshot(second) == snapshot(first)
    assert snapshot(run(second, 2, first=2)) == snapshot(run(first, 2, first=2))


@each_rule()
@pytest.mark.parametrize("steps", [1, 2])
def test_every_rule_resumes_to_the_bit(name, arguments, steps):
    for dtype in (torch.float32, torch.bfloat16):
        first = run(CPU.optimizer(name, model(CPU, dtype), **arguments), steps)
        second = CPU.optimizer(name, clones(CPU, first), **arguments)
        second.load_state_dict(through_a_file(first.state_dict()))
        assert snapshot(second) == snapshot(first)
        assert snapshot(run(second, 1, first=2)) == snapshot(run(first, 1, first=2))


@each_format()
def test_a_checkpoint_moves_between_backends_as_copies(target, dtype, options):
    source = run(NUMPY.optimizer("Adam", model(NUMPY, dtype), **options), 2)
    before = snapshot(source)
    loaded = target.optimizer("Adam", clones(target, source), **options)
    loaded.load_state_dict(source.state_dict())
    assert snapshot(loaded) == before
    run(loaded, 1)
    assert loaded.backend == target.backend
    assert snapshot(source) == before


@each_rule(TORCH_RULES)
def test_checkpoints_move_both_ways_with_torch(target, name, arguments):
    whole = run(yardstick(name, model(target), **arguments), 6)
    first = run(getattr(torch.optim, name)(model(target), **arguments), 2)
    flags = {k: v for k, v in arguments.items() if k in VARIANT_FLAGS}
    flags |= {"momentum": 0.1} if flags.get("nesterov") else {}
    ours = target.optimizer(name, clones(target, first), max_grad_norm=1e9, **flags)
    ours.load_state_dict(through_a_file(first.state_dict()))
    run(ours, 2, first=2)
    assert (ours.backend, ours.max_grad_norm) == (target.backend, 1e9)
    for saved in (ours.state_dict(), ours.export_state_dict()):
        last = getattr(torch.optim, name)(clones(target, ours))
        last.load_state_dict(through_a_file(saved))
        assert_params_close(run(last, 2, first=4), whole)


@pytest.mark.parametrize("saved", ["float32", "bfloat16", "8bit"])
@pytest.mark.parametrize("wanted", ["float32", "bfloat16", "8bit"])
def test_loading_converts_to_the_optimizers_own_format(target, saved, wanted):
    source = run(
        CPU.optimizer("Adam", model(CPU, torch.bfloat16), state_dtype=saved, master_weights=True), 3
    )
    loaded = target.optimizer(
        "Adam", clones(target, source), state_dtype=wanted, master_weights=False
    )
    loaded.load_state_dict(source.state_dict())
    fresh = run(CPU.optimizer("Adam", clones(CPU, source), state_dtype=wanted), 1)

    def layout(optimizer):
        return [
            {k: (v.dtype, v.shape) for k, v in entry.items()} for entry in optimizer.state.values()
        ]

    assert layout(loaded) == layout(fresh)
    rtol = {"float32": 0, "bfloat16": 2**-8, "8bit": 2**-4}[wanted]
    expected = source.export_state_dict()["state"]
    torch.testing.assert_close(
        loaded.export_state_dict()["state"],
        expected,
        rtol=rtol,
        atol=rtol * 1e-4,
        check_device=False,
    )


@each_format("bf16", "bf16-8bit", "bf16-master", "fp32-8bit")
def test_narrow_formats_reach_torch_through_the_export(target, dtype, options):
    ours = run(target.optimizer("AdamW", model(target, dtype), lr=0.1, **options), 2)
    theirs = torch.optim.AdamW([torch.nn.Parameter(w) for w in ours.get_master_weights()])
    theirs.load_state_dict(ours.export_state_dict())
    for actual, expected in zip(
        run(ours, 1, first=2).get_master_weights(), params_of(run(theirs, 1, first=2)), strict=True
    ):
        assert_close(
            actual,
            expected,
            2**-7 if "master_weights" not in options and dtype == torch.bfloat16 else None,
        )


def test_momentum_exported_before_its_first_step_is_still_undamped(target):
    p = target.param([1.0])
    ours = target.optimizer("SGD", [p], lr=0.5, momentum=0.9, dampening=0.5, max_grad_norm=1.0)
    p.grad = target.tensor([float("inf")])
    ours.step()
    theirs = torch.optim.SGD([p])
    theirs.load_state_dict(ours.export_state_dict())
    p.grad.fill_(1)
    theirs.step()
    assert p.item() == 0.5


@pytest.mark.parametrize("state_dtype", ["float32", "8bit"])
def test_a_contiguous_checkpoint_suits_a_channels_last_model(target, state_dtype):
    first = run(
        target.optimizer(
            "Adam", [target.param(randn(3, 8, 2, 2))], lr=0.1, state_dtype=state_dtype
        ),
        2,
    )
    p = target.param(params_of(first)[0].to(memory_format=torch.channels_last))
    second = target.optimizer("Adam", [p], state_dtype=state_dtype)
    second.load_state_dict(first.state_dict())
    assert torch.equal(params_of(run(first, 1, first=2))[0], params_of(run(second, 1, first=2))[0])


@each_format("fp32", "bf16-8bit")
def test_state_of_another_shape_is_named_and_nothing_is_loaded(target, dtype, options):
    def named(rows):
        return [
            ("bias", target.param(randn(5), dtype)),
            ("embedding", target.param(randn(rows, 32), dtype)),
        ]

    saved = run(target.optimizer("Adam", named(3), lr=0.5, **options), 2).state_dict()
    grown = run(target.optimizer("Adam", named(4), **options), 1)
    before = snapshot(grown)
    with pytest.raises(ValueError, match=r"'embedding'.*\(3, 32\).*\(4, 32\)"):
        grown.load_state_dict(saved)
    assert snapshot(grown) == before
    assert grown.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        (("Adam", {"amsgrad": True}), ("Adam", {}), "amsgrad=True"),
        (("Adam", {"amsgrad": "inplace"}), ("Adam", {"amsgrad": True}), "amsgrad='inplace'"),
        (("Adam", {}), ("Adam", {"eps_inside_sqrt": True}), "eps_inside_sqrt"),
        (("Adam", {"weight_decay": 0.1}), ("AdamW", {}), "decoupled_weight_decay"),
        (
            ("SGD", {"momentum": 0.9, "lr_in_momentum": True}),
            ("SGD", {"momentum": 0.9}),
            "lr_in_momentum",
        ),
        (("RMSprop", {"centered": True}), ("RMSprop", {}), "centered"),
        (("RMSprop", {}), ("Adadelta", {}), "is of RMSprop"),
    ],
)
def test_a_checkpoint_of_another_variant_is_refused_by_name(saved, own, message):
    state_dict = run(CPU.optimizer(saved[0], model(CPU), **saved[1]), 1).state_dict()
    with pytest.raises(ValueError, match=message):
        CPU.optimizer(own[0], model(CPU), **own[1]).load_state_dict(state_dict)


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("Adam", {"amsgrad": "inplace"}),
        ("Adagrad", {"eps_inside_sqrt": True}),
        ("SGD", {"decoupled_weight_decay": True}),
    ],
)
def test_the_export_refuses_variants_that_torch_lacks(name, flag):
    with pytest.raises(ValueError, match=next(iter(flag))):
        CPU.optimizer(name, model(CPU), **flag).export_state_dict()


@each_format("fp32", "bf16-8bit", "bf16-master")
@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "pickle"],
)
def test_a_duplicate_keeps_its_options_and_shares_nothing(target, dtype, options, duplicate):
    original = run(
        target.optimizer("AdamW", model(target, dtype), max_grad_norm=0.5, seed=3, **options), 1
    )
    twin, before = duplicate(original), snapshot(original)
    run(twin, 1, first=1)
    assert twin.options == original.options
    assert snapshot(original) == before
    assert snapshot(run(original, 1, first=1)) == snapshot(twin)


def test_state_dict_hooks_run():
    optimizer, calls = run(CPU.optimizer("Adam", model(CPU)), 1), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(state_dict=optimizer.state_dict())
    assert calls == ["saving", "loaded"]


FOREIGN_GROUPS = {
    "DeepSpeed": {"bias_correction": True},
    "DeepSpeed on the CPU": {"bias_correction": True, "amsgrad": False},
    "transformers": {"correct_bias": True},
    "apex": {"bias_correction": True, "step": 2},
    "timm": {"caution": False, "foreach": None, "maximize": False},
}


def foreign_checkpoint(source, extra, keys=("exp_avg", "exp_avg_sq")):
    saved = source.state_dict()
    group = {
        k: saved["param_groups"][0][k] for k in ("params", "lr", "betas", "eps", "weight_decay")
    }
    count = {} if "step" in extra else {"step": 2}
    state = {
        index: count | dict(zip(keys, (entry["exp_avg"], entry["exp_avg_sq"]), strict=True))
        for index, entry in saved["state"].items()
    }
    return {"state": state, "param_groups": [group | extra]}


@pytest.mark.parametrize("library", FOREIGN_GROUPS)
def test_another_librarys_adamw_resumes(library):
    source = run(torch.optim.AdamW(model(CPU), lr=0.1, betas=(0.7, 0.8), weight_decay=0.2), 2)
    ours = CPU.optimizer("AdamW", clones(CPU, source))
    ours.load_state_dict(foreign_checkpoint(source, FOREIGN_GROUPS[library]))
    assert_params_close(run(ours, 2, first=2), run(source, 2, first=2))


@pytest.mark.parametrize(
    ("name", "extra", "keys", "cause"),
    [
        ("AdamW", {}, ("state1", "state2"), "has no 'exp_avg'.*'state1'"),
        ("AdamW", {"step": 2}, ("state1", "state2"), "has no 'exp_avg'.*'state1'"),
        ("AdamW", {"correct_bias": False}, ("exp_avg", "exp_avg_sq"), "correct_bias=False"),
        ("AdamW", {"max_coeff": 10.0}, ("exp_avg", "exp_avg_sq"), "is of LAMB"),
        ("AdamW", {}, ("exp_avg", "exp_inf"), "not of AdamW: its state has 'exp_inf'"),
        ("Lion", {}, ("exp_avg", "exp_avg_sq"), "not of Lion: its state has 'exp_avg_sq'"),
        ("SGD", {}, ("exp_avg", "exp_avg_sq"), "not of SGD: its state has 'exp_avg'"),
    ],
)
def test_another_librarys_checkpoint_is_refused_for_the_true_reason(name, extra, keys, cause):
    saved = foreign_checkpoint(run(torch.optim.AdamW(model(CPU)), 2), extra, keys)
    with pytest.raises(ValueError, match=cause):
        CPU.optimizer(name, model(CPU)).load_state_dict(saved)
