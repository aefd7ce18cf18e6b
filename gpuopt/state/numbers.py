"""The state that is one number for a tensor: its step count, and a rule's running product."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.errors import ArrayValueError, Naming
from gpuopt.spec.table import NUMBER_DTYPES
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import has_slot

# float32, which torch uses, stops counting at 2**24.
COUNT_DTYPE = "float64"


def fit_count(param: Parameter, old: Mapping[str, Any], copy: bool) -> Array:
    count = old.get("step")
    started = any(has_slot(old, slot) for slot in param.rule.slots)
    if param.rule.slots and not started:
        count = None  # Bias corrections and momentum's undamped first step count from here.
    elif started and count is None:
        if param.rule.needs_count:
            raise ValueError(f"the state of {param.name} has no 'step'")
        count = 1
    if count is None:
        return param.full((), 0, COUNT_DTYPE)
    if _is_usable_number(param, "step", count, NUMBER_DTYPES) and not copy:
        return count
    value = _host_number(count)
    if not (0 <= value < 2**53 and value.is_integer()):
        raise ValueError(
            f"state 'step' of {param.name} is {value}, but must be a whole number from 0"
        )
    return param.full((), value, COUNT_DTYPE)


def fit_product(param: Parameter, old: Mapping[str, Any], key: str, copy: bool) -> Array:
    if not any(has_slot(old, slot) for slot in param.rule.slots):
        return param.full((), 1, COUNT_DTYPE)
    if old.get(key) is None:
        raise ValueError(f"the state of {param.name} has no {key!r}")
    if _is_usable_number(param, key, old[key], ("float64", "float32")) and not copy:
        return old[key]
    return param.full((), _host_number(old[key]), COUNT_DTYPE)


def _is_usable_number(param: Parameter, key: str, number: Any, dtypes: tuple[str, ...]) -> bool:
    """Whether a kernel can advance it where it is. Raises if it is no number at all."""
    if isinstance(number, Real):
        return False
    with Naming(f"state {key!r} of {param.name}"):
        local = arrays.library_of(number).local(number)
        view = arrays.library_of(local).view(local)
        if view.size != 1:
            raise ArrayValueError(f"an array has shape {view.shape}, but must be one number")
    aligned = view.address != 0 and view.address % view.itemsize == 0
    return aligned and view.writable and view.device == param.view.device and view.dtype in dtypes


def _host_number(number: Any) -> float:
    if isinstance(number, Real):
        return float(number)
    return float(arrays.to_numpy(arrays.library_of(number).local(number)).item())
