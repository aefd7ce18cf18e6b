"""Short optimizer runs, and comparisons of their results."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_grads(optimizer, step):
    """Gradients that depend only on the step and the shapes, and are exact in every dtype."""
    for k, p in enumerate(params_of(optimizer)):
        values = randn(
            *p.shape,
            seed=1000 * step + k + 1,
            dtype=torch.complex64 if p.is_complex() else torch.float32,
        )
        if not p.is_complex():
            values = (values * 32).round().clamp(-127, 127) / 32
        p.grad = values.to(p.device, p.dtype)


def run(optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_grads(optimizer, step)
        optimizer.step()
    return optimizer


class _NAdamInFloat64(torch.optim.NAdam):
    """torch keeps `mu_product` in the default dtype, whatever the parameters'."""

    def _init_group(self, *arguments):
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return super()._init_group(*arguments)
        finally:
            torch.set_default_dtype(default)


def torch_class(name):
    return _NAdamInFloat64 if name == "NAdam" else getattr(torch.optim, name)


def yardstick(name, params, **arguments):
    """torch's plain loop in float64, on copies."""
    copies = [
        p.detach().to("cpu", torch.complex128 if p.is_complex() else torch.float64, copy=True)
        for p in params
    ]
    plain = {} if name == "SparseAdam" else {"foreach": False}
    return torch_class(name)([torch.nn.Parameter(p) for p in copies], **plain, **arguments)


def assert_close(actual, expected, tolerance=None):
    tolerance = tolerance or (1e-12 if actual.dtype in (torch.float64, torch.complex128) else 2e-6)
    torch.testing.assert_close(
        actual.detach().to("cpu", expected.dtype),
        expected.detach().cpu(),
        rtol=tolerance,
        atol=tolerance,
    )


def assert_params_close(optimizer, reference, tolerance=None):
    for actual, expected in zip(params_of(optimizer), params_of(reference), strict=True):
        assert_close(actual, expected, tolerance)


class Bits(bytes):
    """Prints briefly. In CI pytest diffs both sides of a failed `==`, which takes minutes."""

    def __repr__(self):
        return f"<{len(self)} bytes, CRC {zlib.crc32(self):08x}>"


def raw(tensor):
    values = tensor.detach().cpu().contiguous().reshape(-1)
    return Bits(values.view(torch.uint8).numpy().tobytes())


def snapshot(optimizer):
    """Every bit of the weights and state."""
    return [
        {"weight": raw(p), **{key: raw(value) for key, value in optimizer.state.get(p, {}).items()}}
        for p in params_of(optimizer)
    ]


def python(*arguments, env=(), timeout=540, check=True, cwd=ROOT):
    """Runs Python as a user would, without the stand-in drivers of this process."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=os.environ | dict(env),
    )
    assert not check or result.returncode == 0, f"{result.stdout[-3000:]}\n{result.stderr[-6000:]}"
    return result
