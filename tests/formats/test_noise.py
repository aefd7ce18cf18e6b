"""The random bits behind stochastic rounding: different where they must be, and equal elsewhere."""

import numpy as np
import pytest
import torch

from gpuopt.spec import encodings
from tests.support.cases import each_format
from tests.support.runs import randn, raw, snapshot
from tests.support.targets import CPU

SAMPLES = np.arange(1 << 18)
SIGMA = len(SAMPLES) ** -0.5


def words(seed=0, shard=0, step=1, shift=0, gradient=1.0, value=0, indices=SAMPLES, weight=0):
    values = (np.full(len(indices), x, np.float32) for x in (gradient, weight))
    drawn = encodings.draw(encodings.shard_seed(seed, shard), step, indices + shift, *values)
    return encodings.noise(drawn, value)


def test_vectors():
    place = {"seed": 2**40 + 5, "shard": 1, "step": 7, "indices": np.array([0, 1, 2**32 + 1])}
    assert [words(**place, gradient=-0.3, value=value).tolist() for value in range(4)] == [
        [0xD72FEB95, 0xAC944D10, 0xAC944D10],
        [0xBCB773E1, 0x9D0BFAD0, 0x9D0BFAD0],
        [0x53ABD12B, 0x19E40EF0, 0x19E40EF0],
        [0x4A61D14F, 0x38AFFC30, 0x38AFFC30],
    ]


@pytest.mark.parametrize("value", range(4))
def test_noise_is_uniform(value):
    counts = np.bincount(words(value=value) >> 24)
    assert abs(counts.var() / counts.mean() - 1) < 4 * (2 / 256) ** 0.5


@pytest.mark.parametrize("value", range(4))
def test_noise_is_uncorrelated_between_steps_neighbours_slots_and_gradients(value):
    others = [{"seed": 1}, {"seed": 2**32}, {"shard": 1}, {"step": 2}, {"step": 3}]
    others += [{"shift": shift} for shift in (1, 2, 3, 8, 32, 768, 65536)]
    others += [{"gradient": g} for g in (0, -1, 0.5, 2, 3, 1 + 2**-7, 1 + 2**-23)]
    others += [{"weight": w} for w in (1, -1, 1 - 2**-8, 1 - 2**-7, 1 - 2**-11)]
    others += [{"value": other} for other in range(4) if other != value]
    uniform = np.array([words(**{"value": value, **other}) for other in [{}, *others]]) / 2**32
    for rounds_up in (uniform, uniform < 0.5, uniform < 0.02):
        assert np.abs(np.corrcoef(rounds_up) - np.eye(len(uniform))).max() < 5 * SIGMA


def test_one_element_sees_uniform_uncorrelated_noise_over_steps():
    draws = np.array([words(step=t, indices=SAMPLES[:1])[0] for t in range(1, 20_001)]) / 2**32
    assert abs(draws.mean() - 0.5) < 4 * (12 * len(draws)) ** -0.5
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 4 * len(draws) ** -0.5


@pytest.mark.parametrize("restart", ["new optimizer", "cleared state"])
def test_training_in_short_rounds_moves_every_weight(target, restart):
    p = target.param(torch.ones(2048), torch.bfloat16)
    optimizer = target.optimizer("SGD", [p], lr=1e-4)
    for step in range(1000):
        if step % 10 == 0 and restart == "new optimizer":
            optimizer = target.optimizer("SGD", [p], lr=1e-4)
        elif step % 10 == 0:
            optimizer.state.clear()
        p.grad = target.tensor(1 + 0.5 * randn(2048, seed=step), p.dtype)
        optimizer.step()
    assert p.float().mean().item() == pytest.approx(0.9, abs=0.002)
    assert p.float().std().item() < 0.025
    assert 0.78 < p.min() < p.max() < 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "lr", "gradient_at"),
    [
        ("AdamW", 1e-3, torch.zeros_like),
        ("SGD", 1e-5, torch.ones_like),
        ("SGD", 2e-5, lambda p: p.detach() - 1.5),  # Its bits fall as the weight's rise.
    ],
    ids=["decay", "constant", "quadratic"],
)
def test_restarts_with_a_repeating_gradient_let_no_weight_run_away(name, lr, gradient_at, dtype):
    # On the CPU backend alone: the others draw the same words.
    narrow, wide = (CPU.param(torch.full((8192,), 0.75), kind) for kind in (dtype, torch.float32))
    for p in (narrow, wide):
        for _ in range(500):
            optimizer = CPU.optimizer(name, [p], lr=lr)
            for _ in range(10):
                p.grad = gradient_at(p)
                optimizer.step()
    assert ((narrow.float() - 0.75) / (wide - 0.75)).max() < 1


@each_format("bf16", "bf16-8bit", "fp16", "fp32-bf16")
def test_replicas_agree_wherever_their_optimizers_list_them(target, dtype, options):
    def replica(others_before):
        params = [target.param(randn(3, 32, seed=k), dtype) for k in range(others_before, -1, -1)]
        optimizer = target.optimizer("AdamW", params, **options)
        for step in range(3):
            for p in params:
                p.grad = target.tensor(randn(3, 32, seed=10 + step), dtype)
            optimizer.step()
        return snapshot(optimizer)[-1]

    assert replica(others_before=0) == replica(others_before=2)


def test_one_optimizer_per_parameter_rounds_each_independently(target):
    def rounded_down(gradient):
        p = target.param(torch.ones(16384), torch.bfloat16)
        p.grad = torch.full_like(p, gradient)
        target.optimizer("SGD", [p], lr=2**-9 / gradient).step()  # Halfway to the next bf16.
        return (p < 1).float()

    outcomes = torch.stack([rounded_down(gradient) for gradient in (1, 2, 0.5, 3)]).cpu()
    assert (outcomes.corrcoef() - torch.eye(4)).abs().max() < 4 / 128


def test_a_negative_zero_in_a_sparse_gradient_rounds_as_in_its_dense_form(target):
    def stepped(densify):
        p = target.param(torch.ones(2, 64), torch.bfloat16)
        optimizer = target.optimizer("SGD", [p], lr=0.01, momentum=0.9)
        for value in (1.0, -0.0):
            rows = torch.sparse_coo_tensor(
                [[1]], torch.full((1, 64), value), p.shape, check_invariants=True
            )
            grad = target.tensor(rows, p.dtype)
            p.grad = grad.to_dense() if densify else grad
            optimizer.step()
        return raw(p)

    assert stepped(densify=False) == stepped(densify=True)
