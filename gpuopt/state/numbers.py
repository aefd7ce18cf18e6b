"""The state that is one number for a tensor: its step count, and its formula's memo."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.errors import ArrayValueError, Naming
from gpuopt.spec.state import COUNT, StateArray
from gpuopt.spec.table import NUMBER_DTYPES
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import missing_keys


def fit_number(param: Parameter, old: Mapping[str, Any], array: StateArray, copy: bool) -> Array:
    number, is_count = old.get(array.key), array is COUNT
    missing, started = missing_keys(param, old)
    if started and number is None:
        if param.rule.needs_count:
            raise ValueError(f"the state of {param.name} has no {array.key!r}")
        number = 1
    # Bias corrections and momentum's undamped first step count from when the slots are made.
    elif number is None or (missing and not started):
        return param.full((), array.first_value, array.dtype)
    dtypes = NUMBER_DTYPES if is_count else ("float64", "float32")
    if _is_usable_number(param, array.key, number, dtypes) and not copy:
        return number
    value = _host_number(number)
    if is_count and not (0 <= value < 2**53 and value.is_integer()):
        raise ValueError(
            f"state {array.key!r} of {param.name} is {value}, but must be a whole number from 0"
        )
    return param.full((), value, array.dtype)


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
