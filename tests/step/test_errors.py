"""Bad input gets an error that names its cause, and changes nothing."""

import numpy as np
import pytest
import torch

import gpuopt
import gpuopt.optim
from gpuopt import rules
from tests.support.runs import randn, run, snapshot
from tests.support.targets import CPU


@pytest.mark.parametrize("bad", [-1e-3, float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("SGD", "lr"),
        ("SGD", "momentum"),
        ("SGD", "dampening"),
        ("Adagrad", "lr_decay"),
        ("Adagrad", "initial_accumulator_value"),
        ("Adadelta", "rho"),
        ("RMSprop", "alpha"),
        ("Adam", "eps"),
        ("AdamW", "weight_decay"),
    ],
)
def test_bad_hyperparameters_are_named(name, key, bad):
    with pytest.raises(ValueError, match=key):
        getattr(rules, name)(**{key: bad})
    with pytest.raises(ValueError, match=key):
        CPU.optimizer(name, [CPU.param([1.0])], **{key: bad})
    with pytest.raises(ValueError, match=key):
        CPU.optimizer(name, [{"params": [CPU.param([1.0])], key: bad}])


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("RMSprop", {"alpha": 1.5}, "Invalid alpha value"),
        ("SGD", {"dampening": 1.5}, "Invalid dampening value"),
        ("Adam", {"backend": "metal"}, "unknown backend 'metal'"),
        ("Adam", {"differentiable": True}, "differentiable"),
        ("Adam", {"max_grad_norm": 0}, "max_grad_norm"),
        ("Adam", {"max_grad_norm": float("nan")}, "max_grad_norm"),
        ("Adam", {"clip_group": "global"}, "clip_group"),
        ("Adam", {"seed": -1}, "seed"),
        ("Adam", {"state_dtype": torch.float16}, "state_dtype"),
        ("Adam", {"master_weights": "no"}, "master_weights"),
        ("Adam", {"amsgrad": "yes"}, "amsgrad"),
        ("Adam", {"maximize": "false"}, "maximize"),
        ("Adam", {"lr": "1e-3"}, "lr"),
        ("Adam", {"lr": torch.tensor(-1.0)}, "lr"),
        ("Adam", {"betas": (0.9,)}, "betas"),
        ("Adam", {"max_norm": 1.0}, "max_norm"),
        ("Adam", {"amsgrad": True, "state_dtype": "8bit"}, "amsgrad"),
        ("Adamax", {"state_dtype": "8bit"}, "Adamax"),
        ("Adadelta", {"state_dtype": "8bit"}, "Adadelta"),
        ("RMSprop", {"centered": True, "state_dtype": "bfloat16"}, "centered"),
    ],
)
def test_bad_options_are_named(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(gpuopt.optim, name)([CPU.param([1.0])], **arguments)


@pytest.mark.parametrize("second", [{}, {"max_grad_norm": 2.0}])
def test_whole_optimizer_keywords_are_refused_in_one_group(second):
    groups = [{"params": [CPU.param([1.0])], **keys} for keys in ({"max_grad_norm": 1.0}, second)]
    with pytest.raises(ValueError, match="max_grad_norm can only be set for the whole"):
        gpuopt.optim.Adam(groups)


@pytest.mark.parametrize(
    "name", sorted({*gpuopt.optim.__all__} - {"EMA", "FusedOptimizer", "muon_groups"})
)
def test_an_unknown_keyword_is_blamed_on_the_class_that_was_called(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword argument 'clip'"):
        getattr(gpuopt.optim, name)([CPU.param([1.0])], clip=1.0)


def test_the_environment_replaces_auto_only(monkeypatch):
    monkeypatch.setenv("GPUOPT_BACKEND", "numpy")
    assert run(gpuopt.optim.SGD([CPU.param([1.0])]), 1).backend == "numpy"
    assert run(gpuopt.optim.SGD([CPU.param([1.0])], backend="cpu"), 1).backend == "cpu"
    monkeypatch.setenv("GPUOPT_BACKEND", "fast")
    with pytest.raises(ValueError, match="unknown GPUOPT_BACKEND 'fast'"):
        run(gpuopt.optim.SGD([CPU.param([1.0])]), 1)


def _negative_rate(optimizer, p):
    optimizer.param_groups[1]["lr"] = -1.0


def _nan_beta(optimizer, p):
    optimizer.param_groups[1]["betas"] = (0.9, float("nan"))


def _late_clip_in_a_group(optimizer, p):
    optimizer.param_groups[1]["max_grad_norm"] = 5.0


def _reshaped(optimizer, p):
    p.data = p.data.view(2, 3)


def _integer(optimizer, p):
    p.requires_grad_(False).data = p.data.int()


def _broadcast(optimizer, p):
    p.data = p.data[:1].expand(6)


def _overlapping(optimizer, p):
    p.data = optimizer.param_groups[0]["params"][0].data[2:]


def _overlapping_with_gaps(optimizer, p):
    first = optimizer.param_groups[0]["params"][0]
    base = torch.cat([first.data, first.data.new_ones(8)])
    first.data, p.data = base[:8], base[4::2]


def _shared_state(optimizer, p):
    optimizer.state[p]["exp_avg"] = optimizer.state[p]["exp_avg_sq"]


def _short_state(optimizer, p):
    optimizer.state[p]["exp_avg"] = optimizer.state[p]["exp_avg"][:4]


def _lost_count(optimizer, p):
    del optimizer.state[p]["step"]


def _sparse(optimizer, p):
    p.grad = p.grad.to_sparse()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_negative_rate, "learning rate: -1.0"),
        (_nan_beta, r"betas\[1\]"),
        (_late_clip_in_a_group, "max_grad_norm can only be set for the whole"),
        (_reshaped, r"gradient of parameter 'b' has shape \(6,\), but the parameter has \(2, 3\)"),
        (_integer, "parameter 'b' has dtype int32"),
        (_broadcast, "parameter 'b' has elements that overlap"),
        (_overlapping, "parameter 'a' and parameter 'b' overlap"),
        (_overlapping_with_gaps, "parameter 'a' and parameter 'b' overlap"),
        (
            _shared_state,
            "state 'exp_avg' of parameter 'b' and state 'exp_avg_sq' of parameter 'b' overlap",
        ),
        (_short_state, r"state 'exp_avg' of parameter 'b' has shape \(4,\)"),
        (_lost_count, "parameter 'b' has no 'step'"),
        (_sparse, "parameter 'b' has one: use SparseAdam"),
    ],
)
def test_a_step_that_raises_changes_nothing(target, damage, message):
    a, b, new = target.param(randn(8)), target.param(randn(6)), target.param(randn(2))
    optimizer = run(target.optimizer("Adam", [{"params": [("a", a)]}, {"params": [("b", b)]}]), 1)
    optimizer.add_param_group({"params": [("new", new)]})
    new.grad = torch.ones_like(new)
    damage(optimizer, b)
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            optimizer.step()
    assert snapshot(optimizer) == before
    assert new not in optimizer.state


def test_other_devices_are_refused():
    p = torch.zeros(3, device="meta", requires_grad=True)
    p.grad = torch.zeros_like(p)
    with pytest.raises(TypeError, match="parameter 0 of group 0 is on meta"):
        gpuopt.optim.SGD([p]).step()


def test_narrow_state_is_refused_for_float64(target):
    with pytest.raises(ValueError, match="is float64, which cannot have state_dtype='8bit'"):
        run(
            target.optimizer(
                "Adam", [target.param(randn(2, 32), torch.float64)], state_dtype="8bit"
            ),
            1,
        )


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ([np.ones(3, np.int64)], r"params\[0\] has dtype int64"),
        ([np.ones(3, ">f4")], "byte-swapped float32"),
        ({"w": read_only(np.ones(3))}, r"params\['w'\] is read-only"),
        ([np.ones(3)] * 2, r"params\[0\] and params\[1\] overlap"),
        ([np.ma.ones(3)], "masked array"),
        ([1.0], r"params\[0\] is a float, not an array"),
        ([], "no arrays"),
    ],
)
def test_bad_arrays_are_refused_at_once(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gpuopt.Optimizer(rules.Adam(), params)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
@pytest.mark.parametrize(
    ("grads", "message"),
    [
        (
            {"w": np.ones(3), "rest": [np.ones(2)]},
            r"grads\['rest'\] has 1 items, but the parameters have 2",
        ),
        ({"w": np.ones(3)}, r"grads has keys \['w'\]"),
        ([np.ones(3)], "grads has type list"),
        (
            {"w": np.ones(4), "rest": [np.ones(2)] * 2},
            r"gradient of params\['w'\] has shape \(4,\)",
        ),
        (
            {"w": np.ones(3, int), "rest": [np.ones(2)] * 2},
            r"gradient of params\['w'\] has dtype int64",
        ),
        ({"w": [1.0] * 3, "rest": [np.ones(2)] * 2}, r"grads\['w'\] is a list"),
    ],
)
def test_bad_gradients_change_nothing(backend, grads, message):
    params = {"w": np.ones(3), "rest": [np.ones(2), np.ones(2)]}
    optimizer = gpuopt.Optimizer(rules.SGD(lr=0.5), params, backend=backend)
    optimizer.step({"w": np.ones(3), "rest": [np.ones(2)] * 2})
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(grads)
    assert all((x == 0.5).all() for x in (params["w"], *params["rest"]))
    assert all(entry["step"] == 1 for entry in optimizer.state.entries)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_an_array_made_read_only_later_is_refused(backend):
    w = np.ones(3)
    optimizer = gpuopt.Optimizer(rules.SGD(), [w], backend=backend)
    optimizer.step([np.zeros(3)])
    read_only(w)
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step([np.ones(3)])


def test_another_rules_variant_is_refused_in_a_group():
    with pytest.raises(ValueError, match="SGD has no option eps_inside_sqrt"):
        gpuopt.optim.SGD([{"params": [CPU.param([1.0])], "eps_inside_sqrt": True}])


def test_a_stray_error_is_not_blamed_on_a_parameter(monkeypatch):
    monkeypatch.setattr("gpuopt.spec.formats.holds_blocks", None)
    with pytest.raises(TypeError, match=r"^'NoneType' object is not callable"):
        gpuopt.Optimizer(rules.SGD(), [np.ones(3)])


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor])
def test_only_a_rounding_error_below_zero_counts_as_zero(target, key, kind):
    p, rounding = target.param([1.0]), kind(float(np.float32(-1e-3 * 2**-24)))
    p.grad = torch.ones_like(p)
    optimizer = target.optimizer("SGD", [p], lr=0.5)
    optimizer.param_groups[0][key] = rounding
    optimizer.step()
    assert p.item() == (1 if key == "lr" else 0.5)
    on_arrays = gpuopt.Optimizer(rules.SGD(**{"lr": 0.5, key: rounding}), w := np.ones(1))
    on_arrays.step(np.ones(1))
    assert w == p.item()
    optimizer.param_groups[0][key] = -1e-7
    with pytest.raises(ValueError, match=key):
        optimizer.step()
