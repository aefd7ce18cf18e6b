"""The iteration's error against float64, in each dtype that some device takes."""

import pytest
import torch

from gpuopt import rules
from gpuopt.optim.muon import iteration, stepping
from tests.support.runs import randn
from tests.support.targets import CPU

SPECTRA = {
    "gaussian": None,
    "1/k": lambda k: 1 / k,
    "1/k^2": lambda k: 1 / k**2,
    "rank 4": lambda k: (k <= 4).float(),
}
# Steep at first, as in the Polar Express family.
SCHEDULE = [
    (8.1, -22.5, 16.1),
    (4.0, -2.8, 0.5),
    (3.9, -2.8, 0.5),
    (3.3, -2.4, 0.5),
    (2.3, -1.7, 0.4),
]


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
def dtype(request, monkeypatch):
    monkeypatch.setattr(iteration, "dtype_for", lambda *_: request.param)
    return request.param


def with_spectrum(name, rows, columns):
    gaussian = randn(rows, columns)
    u, s, v = torch.linalg.svd(gaussian, full_matrices=False)
    return u * SPECTRA[name](torch.arange(1.0, len(s) + 1)) @ v if SPECTRA[name] else gaussian


def update(make, grad, **arguments):
    p = torch.zeros_like(grad)
    p.grad = grad.clone()
    make([p], lr=1.0, **arguments).step()
    return -p.double()


def ours(params, **arguments):
    return CPU.optimizer("Muon", params, **arguments)


def error(found, grad, **arguments):
    exact = torch.from_numpy(rules.Muon(**arguments).orthogonalized(grad.double().numpy()))
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e6])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_error_is_no_worse_than_torchs(dtype, spectrum, scale):
    for grad in (wide := scale * with_spectrum(spectrum, 128, 512), wide.T.contiguous()):
        assert error(update(ours, grad), grad) <= error(update(torch.optim.Muon, grad), grad)


@pytest.mark.parametrize("shape", [(64, 64), (32, 64), (96, 24), (1, 40), (40, 1)], ids=str)
def test_singular_values_come_near_to_one(dtype, shape):
    grad = randn(*shape)
    found = update(ours, grad)
    assert error(found, grad) < (0.03 if dtype == torch.bfloat16 else 0.005)
    values = torch.linalg.svdvals(found / rules.Muon().rate_factor(*shape))
    assert values.median() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize("steps", [0, 1, 2, 3, 4, 6, 9])
def test_any_number_of_steps(dtype, steps):
    grad = randn(256, 128)
    assert error(update(ours, grad, ns_steps=steps), grad, ns_steps=steps) < 0.03


@pytest.mark.parametrize("spectrum", ["gaussian", "1/k"])
def test_a_triple_for_each_iteration(dtype, spectrum):
    grad = with_spectrum(spectrum, 128, 256)
    found = update(ours, grad, ns_coefficients=SCHEDULE)
    assert error(found, grad, ns_coefficients=SCHEDULE) < 0.06 < error(found, grad)


@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_a_zero_gradient_gives_a_zero_update(dtype, eps):
    assert not update(ours, torch.zeros(8, 32), eps=eps).any()


def test_the_reference_applies_the_polynomial_to_each_singular_value():
    u, s, v = torch.linalg.svd(grad := randn(5, 9, dtype=torch.float64), full_matrices=False)
    s /= s.norm()
    for a, b, c in SCHEDULE:
        s = a * s + b * s**3 + c * s**5
    assert error(u * s @ v, grad, ns_coefficients=SCHEDULE) < 1e-10


def test_the_norm_of_a_large_matrix_does_not_fall_short(monkeypatch):
    monkeypatch.setattr(iteration, "dtype_for", lambda *_: torch.float32)
    normalised = update(ours, randn(2048, 1) * randn(1, 4096, seed=1), ns_steps=0)
    assert normalised.norm().item() == pytest.approx(1, abs=2e-6)


def test_padded_matrices_step_as_each_would_alone(dtype, monkeypatch):
    monkeypatch.setattr(stepping, "CPU_WAVE", 16 * 3 * 32 * 48)  # Three of them to a batch.
    shapes = [(17, 33), (20, 47), *[(31, 40)] * 5, (32, 48), (47, 20), (3, 5), (2, 700)]
    grads = [10.0**k * randn(*shape).roll(k) for k, shape in enumerate(shapes)]
    grads[1][0, 0] = torch.nan
    params = [torch.zeros_like(grad) for grad in grads]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad.clone()
    ours(params, lr=1.0).step()
    assert params[1].isnan().all()
    del params[1], grads[1]
    for p, grad in zip(params, grads, strict=True):
        assert torch.equal(-p.double(), update(ours, grad))
        assert error(-p.double(), grad) < (0.03 if dtype == torch.bfloat16 else 0.005)


def test_the_products_do_not_grow_with_the_number_of_small_shapes(monkeypatch):
    calls, iterate = [], iteration.iterate
    monkeypatch.setattr(iteration, "iterate", lambda *a: calls.append(a) or iterate(*a))
    params = [torch.zeros(rows, columns) for rows in range(17, 32) for columns in range(33, 48)]
    for p in params:
        p.grad = torch.ones_like(p)
    ours(params).step()
    assert len(calls) == 2  # A batch is a sixteenth of a wave.
