"""One parameter's state: creating it, converting it between formats and reading it out."""

import math
from collections.abc import Callable, Iterable, Mapping
from copy import copy as shallow_copy
from copy import deepcopy
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.rules import SGD
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT
from gpuopt.spec.rule import Slot
from gpuopt.spec.state import COUNT, Extent, StateArray, keys_in_any_format
from gpuopt.state.numbers import fit_number
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import checked_part, has_slot, missing_keys, scales_shape_in, slot_values

Entry: TypeAlias = dict[str, Any]


def fit_entry(param: Parameter, old: Mapping[str, Any], *, copy: bool = False) -> Entry:
    """`old` in the parameter's format and on its device, with what is missing created.

    `old` is left alone. Its arrays are reused where they fit, unless `copy` is set.
    """
    owned = keys_in_any_format(param.rule)
    entry = {key: value for key, value in old.items() if key not in owned}
    for array in param.state_arrays:
        if array.is_number:
            entry[array.key] = fit_number(param, old, array, copy)
    if not copy:
        _check_no_underflow(param, old)
    converted = _converted_slots(param, old)
    for array in param.state_arrays:
        if not array.is_number:
            entry[array.key] = fit_array(param, array, old, converted, copy)
    return entry


def fit_array(
    param: Parameter,
    array: StateArray,
    old: Mapping[str, Any],
    converted: Mapping[str, NDArray[Any]],
    copy: bool,
) -> Array:
    shape, local_shape = param.shapes_of(array)
    value = old.get(array.key)
    if array.extent is Extent.SAMPLE and value is not None:
        value = _shaped_as_samples(value, shape)
    if array.key in converted:
        local = _fitted_copy(param, converted[array.key].reshape(local_shape), array.dtype)
    elif value is None:
        local = param.full(local_shape, array.first_value, array.dtype)
    else:
        local, view = checked_part(
            param, array.key, value, shape, array.dtype == "uint8", array.dims
        )
        same_kind = arrays.library_of(value) is arrays.library_of(param.array)
        usable = view.writable and (view.dtype, view.device) == (array.dtype, param.view.device)
        if usable and same_kind and not copy and _is_stored_part(local, value):
            return value
        local = _fitted_copy(param, local, array.dtype)
    return param.spread(local, shape, array.dims)


def _shaped_as_samples(value: Any, shape: tuple[int, ...]) -> Any:
    """prodigyopt keeps them flat, and those of an all-zero weight as one zero."""
    saved = tuple(getattr(value, "shape", shape))
    if saved == shape or saved not in ((), (math.prod(shape),)):
        return value
    return value.reshape(shape) if saved or math.prod(shape) == 1 else None


def load_entry(
    param: Parameter, saved: Mapping[str, Any], copy_foreign: Callable[[Any], Any] = deepcopy
) -> Entry:
    """A checkpoint's entry as copies in the parameter's format.

    `copy_foreign` copies what others, such as a wrapper, keep in the entry.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"the saved state of {param.name} is a {type(saved).__name__}, not a dict")
    missing, _ = missing_keys(param, saved)
    optional = [slot.key for slot in param.rule.optional_slots]
    if COUNT.key in saved and (needed := [key for key in missing if key not in optional]):
        raise ValueError(
            f"the saved state of {param.name} has no {needed[0]!r}, only {list(saved)}"
        )
    if missing and len(missing) == len(param.rule.slots) and set(missing) <= set(optional):
        # Momentum has yet to start, and only the step that starts it may create its buffer.
        param = shallow_copy(param)
        param.rule = SGD()
    entry = fit_entry(param, saved, copy=True)
    for key in entry.keys() - param.state_keys():
        entry[key] = deepcopy(entry[key]) if key in optional else copy_foreign(entry[key])
    return entry


def replace_entry(entry: Entry, contents: Entry) -> None:
    """In place, since callers may hold the dict."""
    entry.clear()
    entry.update(contents)


def finish_loading(params: Iterable[Parameter]) -> None:
    """As after torch's load from the host, a step on any stream then finds the state."""
    for library, device in {(param.library, param.view.device) for param in params}:
        if device != arrays.CPU:
            library.wait(device)


def _fitted_copy(param: Parameter, source: Any, dtype: str) -> Array:
    return param.copy_of(param.library.sent_ahead(source, param.view.device), dtype)


def _is_stored_part(local: Array, value: Array) -> bool:
    return local is arrays.library_of(value).local(value)


def _check_no_underflow(param: Parameter, old: Mapping[str, Any]) -> None:
    """torch's loader casts an fp16 parameter's state to fp16, where small squares become zero."""
    means, squares = (
        [old[s.key] for s in param.rule.slots if s.signed == signed and old.get(s.key) is not None]
        for signed in (True, False)
    )
    statistics = (old.get(s.key) for s in param.rule.statistics(len(param.shape)))
    # Those overflow too, and what they were cannot be told from what is left.
    is_lost = "float16" in map(formats.dtype_name_of, statistics)
    if means and squares and str(getattr(squares[0], "dtype", "")).endswith("torch.float16"):
        is_lost = is_lost or bool(
            ((param.local_part(squares[0]) == 0) & (param.local_part(means[0]) != 0)).any()
        )
    if is_lost:
        raise ValueError(
            f"the state of {param.name} was cast to float16, which cannot hold its second moment, "
            "so the step would be wrong: load it with this optimizer's own load_state_dict"
        )


def needs_coding(param: Parameter, entry: Mapping[str, Any], slot: Slot) -> bool:
    """Whether the entry holds the slot in a way that takes more than a cast to fit."""
    codes, scales = slot.codes_key, slot.scales_key
    if (codes in entry) != (scales in entry):
        raise ValueError(f"the state of {param.name} needs both {codes!r} and {scales!r}")
    if param.format.state != EIGHT_BIT:
        return codes in entry and entry.get(slot.key) is None
    if entry.get(slot.key) is not None:
        return True
    own_blocks = formats.scales_shape(param.shape, param.format.block_dim)
    return codes in entry and scales_shape_in(entry, slot) != own_blocks


def _converted_slots(param: Parameter, old: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Host arrays, by key, for the slots that need coding."""
    found = {}
    for slot in param.rule.slots:
        if not needs_coding(param, old, slot):
            continue
        values = slot_values(param, old, slot)
        if param.format.state != EIGHT_BIT:
            found[slot.key] = values
            continue
        mean, square = param.rule.slots[0], param.rule.slots[-1]
        if param.rule.formula.has_moments and slot is mean and has_slot(old, square):
            values = encodings.mean_to_encode(values, slot_values(param, old, square))
        found[slot.codes_key], found[slot.scales_key] = encodings.encode_blocks(
            values.astype(np.float32), slot.coding, param.format.block_dim
        )
    return found
