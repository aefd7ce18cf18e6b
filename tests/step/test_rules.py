"""Every backend against NumPy in float64, and NumPy against torch and the formulas."""

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import rules
from gpuopt.arrays import library_of
from gpuopt.dispatch import variants, verify
from gpuopt.dispatch.dispatcher import Dispatcher
from gpuopt.dispatch.request import Request
from gpuopt.options import Options
from gpuopt.state.parameter import Group
from tests.support.cases import ONE_PER_FORMULA, TORCH_RULES, each_rule
from tests.support.runs import assert_close, assert_params_close, params_of, randn, run, yardstick
from tests.support.targets import NUMPY

SHAPES = [(33, 32), (5,)]


def weights():
    return [randn(*shape, seed=k) for k, shape in enumerate(SHAPES)]


@each_rule()
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["fp32", "fp64"])
def test_backend_follows_numpy_in_float64(target, name, arguments, dtype):
    ours = target.optimizer(name, [target.param(w, dtype) for w in weights()], **arguments)
    reference = NUMPY.optimizer(
        name, [NUMPY.param(w, torch.float64) for w in weights()], **arguments
    )
    for step in range(8 if name == "RAdam" else 3):  # RAdam turns adaptive at its sixth.
        for optimizer in (ours, reference):
            run(optimizer, 1, first=step)
            optimizer.param_groups[0]["lr"] *= 0.7
    assert ours.backend == target.backend
    assert_params_close(ours, reference)
    for p, q in zip(params_of(ours), params_of(reference), strict=True):
        assert ours.state[p].keys() == reference.state[q].keys()
        for key, value in reference.state[q].items():
            assert_close(ours.state[p][key], value)


@each_rule(TORCH_RULES)
def test_numpy_follows_torch(name, arguments):
    ours = run(
        NUMPY.optimizer(name, [NUMPY.param(w, torch.float64) for w in weights()], **arguments), 20
    )
    theirs = run(yardstick(name, weights(), **arguments), 20)
    assert_params_close(ours, theirs)
    for p, q in zip(params_of(ours), params_of(theirs), strict=True):
        for key, value in theirs.state[q].items():
            assert_close(ours.state[p][key], value)


@pytest.mark.parametrize("variant", variants.pairwise_cover(), ids=str)
def test_every_pair_of_rule_and_formats_agrees_with_numpy(kernel_target, variant):
    probe = kernel_target.tensor([0.0])
    library = library_of(probe)
    outcome = verify.compare(
        kernel_target.backend, library, library.view(probe).device, variant, True
    )
    assert outcome.problem is None


GRADS = [0.9, -0.4, 0.05, 0.6, -0.01]
RATES = [0.1, 0.1, 0.03, 0.2, 0.05]


def rate_inside(w, g, lr, s, t):
    s["v"] = 0.9 * s.get("v", 0) + lr * g
    return w - s["v"]


def decoupled(w, g, lr, s, t):
    return w * (1 - lr * 0.3) - lr * g


def adagrad_root(w, g, lr, s, t):
    s["s"] = s.get("s", 0) + g**2
    return w - lr * g / (s["s"] + 0.1) ** 0.5


def fixed_rate_adadelta(w, g, lr, s, t):
    s["s"] = 0.9 * s.get("s", 0) + 0.1 * g**2
    return w - g * lr / (s["s"] + 0.1) ** 0.5


def adam_root(w, g, lr, s, t):
    s["m"], s["v"] = 0.9 * s.get("m", 0) + 0.1 * g, 0.5 * s.get("v", 0) + 0.5 * g**2
    return w - lr * s["m"] / (1 - 0.9**t) / (s["v"] / (1 - 0.5**t) + 0.1) ** 0.5


def amsgrad_in_place(w, g, lr, s, t):
    s["m"] = 0.9 * s.get("m", 0) + 0.1 * g
    s["v"] = max(s.get("v", 0), 0.5 * s.get("v", 0) + 0.5 * g**2)
    return w - lr * s["m"] / (1 - 0.9**t) / ((s["v"] / (1 - 0.5**t)) ** 0.5 + 0.1)


@pytest.mark.parametrize(
    ("rule", "formula"),
    [
        (rules.SGD(momentum=0.9, lr_in_momentum=True), rate_inside),
        (rules.SGD(weight_decay=0.3, decoupled_weight_decay=True), decoupled),
        (rules.Adagrad(eps=0.1, eps_inside_sqrt=True), adagrad_root),
        (rules.RMSprop(alpha=0.9, eps=0.1, eps_inside_sqrt=True), fixed_rate_adadelta),
        (rules.Adam(betas=(0.9, 0.5), eps=0.1, eps_inside_sqrt=True), adam_root),
        (rules.Adam(betas=(0.9, 0.5), eps=0.1, amsgrad="inplace"), amsgrad_in_place),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_variant_follows_its_formula(target, rule, formula):
    w, expected, memory = target.tensor([1.5], torch.float64), 1.5, {}
    optimizer = gpuopt.Optimizer(rule, [w], backend=target.backend)
    for t, (g, lr) in enumerate(zip(GRADS, RATES, strict=True), start=1):
        optimizer.lr = lr
        optimizer.step([target.tensor(np.array([g]))])
        expected = formula(expected, g, lr, memory, t)
        assert w.item() == pytest.approx(expected, rel=1e-13)


def test_nesterov_stores_the_look_ahead_point_of_the_textbook_form(target):
    mu, x, v = 0.9, 1.5, 0.0
    w = target.tensor([x], torch.float64)
    rule = rules.SGD(momentum=mu, nesterov=True, lr_in_momentum=True)
    optimizer = gpuopt.Optimizer(rule, [w], backend=target.backend)
    for lr in RATES:
        optimizer.lr = lr
        optimizer.step([w**3])
        v = mu * v + lr * (x - mu * v) ** 3
        x -= v
        assert (w + mu * optimizer.state.entries[0]["velocity"]).item() == pytest.approx(
            x, rel=1e-13
        )


def test_an_infinite_weight_without_decay_stays_infinite(target):
    p = target.param([-float("inf"), 1.0])
    p.grad = target.tensor([0.0, 1.0])
    optimizer = target.optimizer("Adam", [p], lr=0.5)
    optimizer.step()
    assert p.tolist() == pytest.approx([-float("inf"), 0.5])
    assert optimizer.state[p]["exp_avg"][0] == 0


@pytest.mark.parametrize("amsgrad", [True, "inplace"])
def test_the_maximum_keeps_nan(target, amsgrad):
    p = target.param([1.0])
    p.grad = target.tensor([float("nan")])
    optimizer = target.optimizer("Adam", [p], amsgrad=amsgrad)
    optimizer.step()
    assert all(value.isnan() for key, value in optimizer.state[p].items() if key != "step")


def test_denormal_moments_count_when_epsilon_is_zero(target):
    p = target.param([1.0])
    p.grad = target.tensor([1e-19])
    target.optimizer("Adam", [p], lr=0.5, eps=0).step()
    assert p.item() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("size", [5e-19, 1e-22])
def test_centered_rmsprop_stays_finite_where_squares_underflow(target, size):
    p = target.param(torch.ones(64))
    optimizer = target.optimizer("RMSprop", [p], centered=True, alpha=0.98)
    run(optimizer, 1)
    optimizer.state[p]["square_avg"].zero_()
    optimizer.state[p]["grad_avg"].fill_(size)
    before, p.grad = p.detach().clone(), torch.full_like(p, size)
    optimizer.step()
    assert torch.equal(p, before)


def test_the_smallest_epsilon_still_guards_a_zero_gradient(target):
    p = target.param([1.0])
    p.grad = torch.zeros_like(p)
    target.optimizer("Adam", [p], eps=torch.finfo(torch.float32).tiny).step()
    assert p.item() == 1


def test_lions_sign_of_zero_is_zero_and_of_nan_is_nan(target):
    p = target.param([1.0] * 5)
    p.grad = target.tensor([0.0, -0.0, float("nan"), 1e-39, -7.0])
    target.optimizer("Lion", [p], lr=0.5).step()
    assert p.tolist() == pytest.approx([1, 1, float("nan"), 0.5, 1.5], nan_ok=True)


@pytest.mark.parametrize("gradient", [1e-39, 2e38])
def test_adamax_divides_by_a_maximum_of_any_size(target, gradient):
    p = target.param([1.0])
    p.grad = target.tensor([gradient])
    target.optimizer("Adamax", [p], lr=0.5, eps=0).step()
    assert p.item() == pytest.approx(0.5, rel=1e-3)


def test_one_step_serves_rows_of_every_rule(gpu_target):
    """Triton prepares all the formulas of a table in one kernel."""
    chosen = [getattr(rules, name)(**arguments) for name, arguments in ONE_PER_FORMULA]

    def stepped(target):
        params, entries = [target.tensor(randn(40)) for _ in chosen], [{} for _ in chosen]
        groups, dispatcher = [Group(rule, rule.lr) for rule in chosen], Dispatcher()
        for step in range(2):
            grads = [target.tensor(randn(40, seed=step + 1)) for _ in chosen]
            request = Request(
                groups, range(len(groups)), params, grads, entries, str, entries.__getitem__
            )
            dispatcher.step(request, Options(backend=target.backend))
        return torch.stack(params)

    assert_close(stepped(gpu_target), stepped(NUMPY))
