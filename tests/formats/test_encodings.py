"""The stored formats. These vectors are fixed: checkpoints depend on them."""

import numpy as np
import pytest
import torch

from gpuopt.spec import encodings
from gpuopt.spec.rule import Coding
from tests.support.cases import each_format
from tests.support.runs import raw, snapshot
from tests.support.targets import NUMPY

DOWN, UP = np.array(0, np.uint32), np.array(2**32 - 1, np.uint32)
NON_NEGATIVE, SIGNED, FINE = Coding
INF, NAN = float("inf"), float("nan")


def floats(*values):
    return np.array(values, np.float32)


def bits(stored):
    return stored.view(np.uint16).tolist()


def test_bf16_vectors():
    x = floats(1.0, 1.001, -1.001, 3.4e38, INF, NAN)
    assert bits(encodings.round_bf16(x, DOWN)) == [0x3F80, 0x3F80, 0xBF80, 0x7F7F, 0x7F80, 0x7FC0]
    assert bits(encodings.round_bf16(x, UP)) == [0x3F80, 0x3F81, 0xBF81, 0x7F7F, 0x7F80, 0x7FC0]


def test_fp16_vectors():
    x = floats(1.0, 1.0001, -1e-8, 2**-24, 65503, 65519, 65520, -INF, NAN)
    assert bits(encodings.round_fp16(x, DOWN)) == [
        0x3C00,
        0x3C00,
        0x8000,
        1,
        0x7BFE,
        0x7BFF,
        0x7C00,
        0xFC00,
        0x7E00,
    ]
    assert bits(encodings.round_fp16(x, UP)) == [
        0x3C00,
        0x3C01,
        0x8001,
        1,
        0x7BFF,
        0x7BFF,
        0x7C00,
        0xFC00,
        0x7E00,
    ]


def test_master_vectors():
    x = np.array([0x3F807FFF, 0x3F808000, 0xBF818000, 0x3FFFFFFF], np.uint32).view(np.float32)
    weight, low = encodings.split_master(x)
    assert bits(weight) == [0x3F80, 0x3F81, 0xBF82, 0x4000]
    assert bits(low) == [0x7FFF, 0x8000, 0x8000, 0xFFFF]
    assert np.array_equal(encodings.join_master(weight, low), x)
    special = floats(0, -0.0, INF, -INF)
    assert encodings.join_master(special.astype(weight.dtype), low).tobytes() == special.tobytes()


@pytest.mark.parametrize(
    ("coding", "values", "codes", "scale"),
    [
        (
            SIGNED,
            [1.875, -1.0, 0.5625, 2**-13, 2**-16, 0, INF],
            [0x77, 0xF0, 0x69, 0x08, 0x01, 0, 0xFF],
            113,
        ),
        (NON_NEGATIVE, [6.0, 1.0, 2**-27, 2**-30, 0, NAN], [0xF4, 0xE0, 0x08, 0x01, 0, 0xFF], 99),
        (NON_NEGATIVE, [0], [0], 16),
        (FINE, [1.875, -1.0, 2**-7, 0, NAN], [0x7C, 0xE0, 1, 0, 0xFF], 113),
    ],
)
def test_8bit_vectors(coding, values, codes, scale):
    x = floats(*values)
    for noise in (DOWN, UP):
        stored = encodings.encode_8bit(x, coding, noise)
        assert (stored[0].tolist(), stored[1].tolist()) == (codes, [scale])
    np.testing.assert_array_equal(
        encodings.decode_8bit(*stored, coding), np.where(np.isfinite(x), x, NAN)
    )


def test_8bit_extremes_stay_positive_and_finite():
    for noise in (DOWN, UP):
        decoded = encodings.decode_8bit(
            *encodings.encode_8bit(floats(1.59e38, 1e-30), NON_NEGATIVE, noise), NON_NEGATIVE
        )
        assert np.isfinite(decoded).all() and (decoded > 0).all()
    assert encodings.encode_8bit(floats(1.6e38), SIGNED, DOWN)[0].tolist() == [0xFF]


def awkward_values():
    """Every binade, both signs, the edges of each format, and blocks of very mixed sizes."""
    rng = np.random.default_rng(0)
    centres = rng.uniform(-120, 124, (64, 1))
    x = np.exp2(np.maximum(centres - rng.exponential(8, (64, 32)), -125)) * rng.choice(
        [-1, 1], (64, 32)
    )
    x[:8] = rng.standard_normal((8, 32)) * np.logspace(-8, 4, 8)[:, None]
    x[8, :12] = [0, INF, -INF, NAN, 3.4e38, -3.39e38, 65504, 65510, 65520, 2**-14, 2**-25, 1.9]
    x[9, :2], x[10], x[11, 0] = (INF, 1), 0, -1.59e38
    # By size, since a GPU encodes in another way wherever a warp holds no very large value.
    return torch.from_numpy(x[np.abs(x).max(axis=1).argsort()].astype(np.float32))


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"state_dtype": "8bit"}),
        (torch.float16, {"state_dtype": "bfloat16"}),
        (torch.bfloat16, {"master_weights": True}),
        (torch.float16, {"master_weights": True}),
    ],
)
@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_equal_values_encode_to_equal_bits_on_every_backend(
    kernel_target, name, dtype, options, grad_dtype
):
    def encoded(target):
        # From zero, momentum stores g and the weight -g, and Adagrad stores g * g.
        p = target.param(torch.zeros(64, 32), dtype)
        p.grad_dtype = grad_dtype
        p.grad = target.tensor(awkward_values(), grad_dtype)
        if name == "Adagrad":
            p.grad[p.grad.abs() < 2**-60] = 0
        arguments = {"lr": 1.0, "momentum": 0.5} if name == "SGD" else {"lr": 0.0}
        optimizer = target.optimizer(name, [p], seed=2**40, **arguments, **options)
        optimizer.step()
        stored = (
            {"weight": p.detach(), **optimizer.state[p]} if name == "SGD" else optimizer.state[p]
        )
        if "master_low_bits" in stored:  # Like a NaN's payload, they mean nothing beside a NaN.
            stored["master_low_bits"][p.isnan()] = 0
        return {
            k: raw(v.nan_to_num(-7, INF, -INF) if v.is_floating_point() else v)
            for k, v in stored.items()
            if name == "SGD" or "sum" in k
        }

    assert encoded(kernel_target) == encoded(NUMPY)


@pytest.mark.parametrize("grad_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fine_codes_are_equal_on_every_backend(kernel_target, grad_dtype):
    def codes_and_scales(target):
        p = target.param(torch.zeros(64, 32), grad_dtype)
        optimizer = target.optimizer("Muon", [p], momentum=0.5, ns_steps=0, state_dtype="8bit")
        for factor in (1, 0):  # The second step decodes, and halves exactly.
            p.grad = target.tensor(awkward_values(), grad_dtype) if factor else torch.zeros_like(p)
            optimizer.step()
        return [raw(optimizer.state[p][f"momentum_buffer_{key}"]) for key in ("codes", "scales")]

    assert codes_and_scales(kernel_target) == codes_and_scales(NUMPY)


@each_format("bf16", "bf16-8bit", "fp32-8bit", "fp16")
@pytest.mark.parametrize("eps", [1e-8, 2.0**-33, 1e-30])
def test_the_loop_for_usual_options_gives_the_bits_of_the_general_one(
    gpu_target, dtype, options, eps
):
    def stepped(offset):
        p = gpu_target.tensor(torch.zeros(2048 + offset), dtype)[offset:].view(64, 32)
        optimizer = gpu_target.optimizer("AdamW", [p], eps=eps, **options)
        for step in range(3):
            p.grad = gpu_target.tensor(awkward_values().roll(step, 1), dtype)
            optimizer.step()
        return snapshot(optimizer)

    assert stepped(offset=0) == stepped(offset=1)


SAMPLES = np.arange(1 << 18)
SIGMA = len(SAMPLES) ** -0.5


def decode_8bit(x, noise, coding):
    x[::32] = 1  # Sets the scale.
    return np.delete(
        encodings.decode_8bit(*encodings.encode_8bit(x, coding, noise), coding), np.s_[::32]
    )


@pytest.mark.parametrize(
    ("value", "spacing", "round_trip"),
    [
        (1.0001, 2**-7, encodings.round_bf16),
        (-1.0003, 2**-10, encodings.round_fp16),
        (1.3e-7, 2**-24, encodings.round_fp16),
        (1e-8, 2**-24, encodings.round_fp16),
        (-0.51, 2**-4, lambda x, noise: decode_8bit(x, noise, SIGNED)),
        (1e-5, 2**-16, lambda x, noise: decode_8bit(x, noise, SIGNED)),
        (-0.51, 2**-6, lambda x, noise: decode_8bit(x, noise, FINE)),
        (0.99, 2**-4, lambda x, noise: decode_8bit(x, noise, NON_NEGATIVE)),
    ],
)
def test_rounding_is_unbiased(value, spacing, round_trip):
    x = np.full(len(SAMPLES), value, np.float32)
    rounded = round_trip(x.copy(), encodings.noise(encodings.draw(1, 1, SAMPLES, x), 0)).astype(
        np.float64
    )
    assert np.ptp(rounded) == spacing
    assert abs(rounded.mean() - float(x[0])) < 2.5 * spacing * SIGMA
