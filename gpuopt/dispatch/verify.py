"""Holds one variant of a backend against the NumPy reference, on small scratch tensors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import CPU, Array, Device, Library
from gpuopt.backends.protocol import Engine
from gpuopt.dispatch.engines import Engines
from gpuopt.dispatch.planning import Planner
from gpuopt.dispatch.request import Request, Wave
from gpuopt.dispatch.step import Step
from gpuopt.dispatch.variants import rules_for_every_loop
from gpuopt.options import Options
from gpuopt.spec import formats
from gpuopt.spec.rule import Measured
from gpuopt.spec.state import COUNT, StateArray
from gpuopt.spec.table import PIECE, Variant
from gpuopt.state import master
from gpuopt.state.entry import Entry, fit_entry
from gpuopt.state.parameter import Group, Parameter
from gpuopt.state.reading import read_slot


class _Scratch(NamedTuple):
    shape: tuple[int, ...]
    group: int  # As `rules_for_every_loop` lists them.
    step: int  # Early and later counts, since a rule may change with them.
    weight_offset: int = 0
    grad_offset: int = 0


# Together they reach every loop of the update and of the norm, in both kernel languages.
_TENSORS = (
    _Scratch((33, 128), 0, 11),  # The usual options' loop, a second chunk and a tail.
    _Scratch((20, 128), 1, 3),  # The general loop, and its tail.
    _Scratch((49, 128), 1, 7, grad_offset=1),
    _Scratch((3, 160), 0, 7, weight_offset=3),
    _Scratch((13, 128), 2, 5),
)
# Statistics take other paths for short, tall, narrow and odd matrices.
_FACTORED = (
    *(_Scratch((3, 6, 64), 0, 4, 0, offset) for offset in (0, 1)),
    *(_Scratch((1, 32, 33), 1, 1, 0, offset) for offset in (0, 1)),
    *(_Scratch((4, 32, 3, 3), 1, 2, 0, offset) for offset in (0, 1)),
    _Scratch((8, 32, 3, 3), 1, 2, 1),
    _Scratch((1, 96, 7), 0, 5),
    _Scratch((330, 64), 0, 0),
)
_SAMPLED = (_Scratch((11, 128), 0, 0), _Scratch((25, 128), 2, 0))  # A first step keeps the weight.
_SPARSE_ENTRIES = 7
_IDLE_COLUMN = 5  # No gradient, and squares that have decayed to denormals.
_STATISTICS = "a statistic"
FORMAT_CLASSES = ("float64", "float32", "16-bit", "8-bit")
_ARITHMETIC_TOLERANCE = {"float64": 1e-13, "float32": 4e-6}
# Arithmetic that differs in its last bit can tip a stochastic rounding, but only rarely.
_TIPPED_SHARE = 0.01


class Outcome(NamedTuple):
    error: float  # The largest, relative to the typical size of the values.
    problem: str | None


def _placed(values: NDArray[Any], offset: int, library: Library, device: Device) -> Array:
    padded = np.concatenate([np.zeros(offset, values.dtype), values.reshape(-1)])
    return arrays.converted(padded, library, values.dtype.name, device)[offset:].reshape(
        values.shape
    )


def _set_idle(values: NDArray[Any], value: float) -> None:
    values[..., _IDLE_COLUMN : _IDLE_COLUMN + 1] = value


def _tensors_for(variant: Variant) -> tuple[_Scratch, ...]:
    vector = [_Scratch((1100,), 0, 6)] * (variant.state != "uint8")  # It could hold no blocks.
    further = {Measured.FACTORS: (*_FACTORED, *vector), Measured.SAMPLES: _SAMPLED}
    return *_TENSORS, *further.get(variant.formula.measured, ())


def _pretend_estimate(all_totals: Sequence[Array], kept: list[NDArray[Any]]) -> None:
    """Prodigy's step between its sweeps, with numbers of its own."""
    (totals,) = all_totals
    kept.append(arrays.to_numpy(totals)[:, :2].copy())
    arrays.assign(totals, np.broadcast_to([0.4, 2, 0.5, 1, 0, 0], tuple(totals.shape)))


def _scratch_grad(
    variant: Variant,
    rng: np.random.Generator,
    shape: tuple[int, ...],
    offset: int,
    library: Library,
    device: Device,
) -> Array:
    rows = _SPARSE_ENTRIES if variant.sparse else shape[0]
    values = rng.standard_normal((rows, *shape[1:])).astype(formats.numpy_dtype(variant.grad))
    _set_idle(values, 0)
    placed = _placed(values, offset, library, device)
    if not variant.sparse:
        return placed
    import torch

    indices = _placed(rng.integers(shape[0], size=(1, rows)), 0, library, device)
    return torch.sparse_coo_tensor(
        indices, placed, shape, device=placed.device, check_invariants=False
    )


def _statistics_of(param: Parameter) -> list[StateArray]:
    keys = [statistic.key for statistic in param.rule.statistics(len(param.shape))]
    return [array for array in param.state_arrays if array.key in keys]


def _one_step(
    variant: Variant, backend: str, library: Library, device: Device, clipping: bool
) -> dict[str, NDArray[Any]]:
    """Every value after one step from random state, flat and by name."""
    rng = np.random.default_rng(0)
    rules = rules_for_every_loop(variant)
    rule = rules[0]
    state_dtype = None if variant.state == "float64" else formats.state_dtype_name(variant.state)
    groups = [Group(own, own.lr, state_dtype, variant.master) for own in rules]
    params, grads = [], []
    entries: list[Entry] = []
    for shape, group, count, weight_offset, grad_offset in _tensors_for(variant):
        weights = rng.standard_normal(shape).astype(formats.numpy_dtype(variant.weight))
        params.append(
            Parameter("scratch", _placed(weights, weight_offset, library, device), groups[group])
        )
        grads.append(_scratch_grad(variant, rng, shape, grad_offset, library, device))
        ranges = {slot.key: (-0.7, 0.7) if slot.signed else (1.0, 2.0) for slot in rule.slots}
        saved = {key: rng.uniform(*span, shape).astype(np.float32) for key, span in ranges.items()}
        for slot in rule.slots:
            _set_idle(saved[slot.key], 0 if slot.signed else 1e-40)
        for array in _statistics_of(params[-1]):
            saved[array.key] = rng.uniform(1, 2, params[-1].shapes_of(array)[0]).astype(np.float32)
        numbers = {array.key: 0.5 for array in params[-1].state_arrays if array.is_number}
        entries.append(fit_entry(params[-1], {**numbers, COUNT.key: count, **saved}))
        if variant.master:
            master.write_masters(
                params[-1:], entries[-1:], [rng.standard_normal(shape)], lambda _: entries[-1]
            )

    request = Request(
        groups,
        [tensor.group for tensor in _tensors_for(variant)],
        [p.array for p in params],
        grads,
        entries,
        str,
        entries.__getitem__,
    )
    if variant.formula.emits:  # Into the weights, where the reference leaves the direction too.
        base, views = params[0].view.address, enumerate(p.view for p in params)
        pieces = (PIECE.pack(k, 0, v.size, (v.address - base) // v.itemsize) for k, v in views)
        wave = Wave(device, b"".join(pieces), params[0].array, None, lambda: None)
        request.waves_of = lambda _: [wave]
    options = Options(backend=backend, max_grad_norm=20.0 if clipping else None)
    found: dict[str, list[NDArray[Any]]] = {}
    if variant.formula.measured is Measured.SAMPLES:
        request.after_measure = functools.partial(
            _pretend_estimate, kept=found.setdefault("sums", [])
        )
    step = Step(Planner(), Engines(), request, options)
    if (norm := step.measure_norm()) is not None:
        found["norm"] = [arrays.to_numpy(norm)]
    step.write()

    for param, entry in zip(params, entries, strict=True):
        found.setdefault("step", []).append(arrays.to_numpy(entry["step"]))
        found.setdefault("weight", []).append(arrays.to_numpy(master.read_master(param, entry)))
        for slot in rule.slots:
            values = np.empty(param.shape, np.float64)
            found.setdefault(slot.key, []).append(read_slot(param, entry, slot, values))
        for array in _statistics_of(param):
            found.setdefault(_STATISTICS, []).append(arrays.to_numpy(entry[array.key]))
    return {
        name: np.concatenate([x.reshape(-1).astype(np.float64) for x in parts])
        for name, parts in found.items()
    }


def _relative_spacing(variant: Variant, name: str) -> float:
    """How far apart stored values are, where that is coarser than the arithmetic."""
    if name in ("step", "norm", "sums") or (name == "weight" and variant.master):
        return 0
    dtype = variant.weight if name == "weight" else variant.state
    if name == _STATISTICS:
        dtype = formats.statistics_dtype(
            variant.formula.measured, variant.weight, variant.state, variant.master
        )
    return {"uint8": 2**-3, "bfloat16": 2**-7, "float16": 2**-10}.get(dtype, 0)


def compare(
    backend: str, library: Library, device: Device, variant: Variant, clipping: bool
) -> Outcome:
    actual = _one_step(variant, backend, library, device, clipping)
    expected = _one_step(
        variant, "numpy", library if variant.sparse else arrays.named("numpy"), CPU, clipping
    )
    tolerance = _ARITHMETIC_TOLERANCE["float64" if variant.weight == "float64" else "float32"]
    largest, problem = 0.0, None
    for name, reference in expected.items():
        size = np.abs(reference) + np.abs(reference).mean()
        errors = np.nan_to_num(np.abs(actual[name] - reference) / size, nan=np.inf)
        largest = max(largest, errors.max())
        if (
            errors.max() > tolerance + _relative_spacing(variant, name)
            or (errors > tolerance).mean() > _TIPPED_SHARE
        ):
            problem = (
                f"{name} differs by up to {errors.max():.1e} in {(errors > tolerance).sum()} values"
            )
    return Outcome(largest, problem)


def check(engine: Engine, variant: Variant, clipping: bool) -> None:
    backend, library, device = engine.backend, engine.library, engine.device
    if problem := compare(backend.name, library, device, variant, clipping).problem:
        raise RuntimeError(
            f"gpuopt's {backend.name} backend disagrees with NumPy on {device} for {variant}: "
            f"{problem}. Nothing was updated. Try another backend, and report `gpuopt info`."
        )
    backend.verified.add((device, variant, clipping))


def coarsest_format(variant: Variant) -> str:
    """Which of FORMAT_CLASSES bounds the variant's error."""
    if variant.state == "uint8":
        return "8-bit"
    narrow = variant.state in formats.HALF_WIDTH or (
        variant.weight in formats.HALF_WIDTH and not variant.master
    )
    return "16-bit" if narrow else variant.state
