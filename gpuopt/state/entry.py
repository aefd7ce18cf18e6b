"""One parameter's state: creating it, converting it between formats and reading it out."""

from collections.abc import Callable, Mapping
from copy import copy as shallow_copy
from copy import deepcopy
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import Array, Shape
from gpuopt.errors import ArrayTypeError, ArrayValueError, Naming
from gpuopt.rules import SGD
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT, LOW_BITS_KEY, MASTER_COPY_KEY
from gpuopt.spec.rule import Slot
from gpuopt.spec.table import NUMBER_DTYPES
from gpuopt.state.parameter import Parameter

Entry: TypeAlias = dict[str, Any]

# float32, which torch uses, stops counting at 2**24.
COUNT_DTYPE = "float64"


def has_slot(entry: Mapping[str, Any], slot: Slot) -> bool:
    return entry.get(slot.key) is not None or formats.codes_key(slot) in entry


def fit_entry(param: Parameter, old: Mapping[str, Any], *, copy: bool = False) -> Entry:
    """`old` in the parameter's format and on its device, with what is missing created.

    `old` is left alone. Its arrays are reused where they fit, unless `copy` is set.
    """
    owned = {LOW_BITS_KEY, MASTER_COPY_KEY}
    for slot in param.rule.slots:
        owned |= {slot.key, formats.codes_key(slot), formats.scales_key(slot)}
    entry = {key: value for key, value in old.items() if key not in owned}
    entry["step"] = _fit_count(param, old, copy)
    if key := param.rule.formula.product:
        entry[key] = _fit_product(param, old, key, copy)
    if not copy:
        _check_no_underflow(param, old)
    converted = _converted_slots(param, old)
    for buffer, local_shape in param.buffers():
        if buffer.key in converted:
            local = param.copy_of(converted[buffer.key].reshape(local_shape), buffer.dtype)
        elif old.get(buffer.key) is None:
            local = param.zeros(local_shape, buffer.dtype)
        else:
            value = old[buffer.key]
            local, view = checked_part(
                param, buffer.key, value, buffer.shape, buffer.dtype == "uint8"
            )
            same_kind = arrays.library_of(value) is arrays.library_of(param.array)
            usable = view.writable and (view.dtype, view.device) == (
                buffer.dtype,
                param.view.device,
            )
            if usable and same_kind and not copy and _is_stored_part(local, value):
                entry[buffer.key] = value
                continue
            local = param.copy_of(local, buffer.dtype)
        entry[buffer.key] = param.spread(local, buffer.shape)
    return entry


def load_entry(
    param: Parameter, saved: Mapping[str, Any], copy_foreign: Callable[[Any], Any] = deepcopy
) -> Entry:
    """A checkpoint's entry as copies in the parameter's format.

    `copy_foreign` copies what others, such as a wrapper, keep in the entry.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"the saved state of {param.name} is a {type(saved).__name__}, not a dict")
    missing = [slot.key for slot in param.rule.slots if not has_slot(saved, slot)]
    optional = [slot.key for slot in param.rule.optional_slots]
    if "step" in saved and (needed := [key for key in missing if key not in optional]):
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


def _is_stored_part(local: Array, value: Array) -> bool:
    return local is arrays.library_of(value).local(value)


def checked_part(
    param: Parameter, key: str, value: Array, shape: Shape, as_bytes: bool
) -> tuple[Array, arrays.View]:
    """This rank's part of a state array, once its shape and kind of dtype are right."""
    with Naming(f"state {key!r} of {param.name}"):
        arrays.library_of(value)
        if tuple(value.shape) != shape:
            raise ArrayValueError(
                f"an array has shape {tuple(value.shape)}, but the parameter needs {shape}"
            )
        if getattr(value, "is_sparse", False):  # torch's SGD keeps sparse momentum.
            value = value.to_dense()
        local = param.local_part(value)
        view = arrays.library_of(local).view(local)
        if as_bytes and view.dtype in ("float64", *formats.FLOAT32_MATH):
            local = param.copy_of(_bytes_after_a_cast(arrays.to_numpy(local)), "uint8")
            view = param.library.view(local)
        is_complex = param.view.dtype in formats.COMPLEX
        floats = formats.COMPLEX if is_complex else ("float64", *formats.FLOAT32_MATH)
        if view.dtype not in (("uint8",) if as_bytes else floats):
            raise ArrayTypeError(
                f"an array has dtype {view.dtype}, "
                f"not {'uint8' if as_bytes else ' or '.join(floats)}"
            )
    return local, view


def _check_no_underflow(param: Parameter, old: Mapping[str, Any]) -> None:
    """torch's loader casts an fp16 parameter's state to fp16, where small squares become zero."""
    means, squares = (
        [old[s.key] for s in param.rule.slots if s.signed == signed and old.get(s.key) is not None]
        for signed in (True, False)
    )
    if not (means and squares and str(getattr(squares[0], "dtype", "")).endswith("torch.float16")):
        return
    if ((param.local_part(squares[0]) == 0) & (param.local_part(means[0]) != 0)).any():
        raise ValueError(
            f"the state of {param.name} was cast to float16, where its second moment became zero, "
            "so the step would be huge: load it with this optimizer's own load_state_dict"
        )


def _bytes_after_a_cast(values: NDArray[Any]) -> NDArray[np.uint8]:
    """torch's loader casts all state to the parameter's dtype, which holds any byte exactly."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.uint8)
    if not np.array_equal(whole, values):
        raise ArrayValueError("an array has values that are not whole numbers from 0 to 255")
    return whole


def _fit_count(param: Parameter, old: Mapping[str, Any], copy: bool) -> Array:
    count = old.get("step")
    started = any(has_slot(old, slot) for slot in param.rule.slots)
    if param.rule.slots and not started:
        count = None  # Bias corrections and momentum's undamped first step count from here.
    elif started and count is None:
        if param.rule.needs_count:
            raise ValueError(f"the state of {param.name} has no 'step'")
        count = 1
    if count is None:
        return param.library.zeros((), COUNT_DTYPE, param.view.device)
    if _is_usable_number(param, "step", count, NUMBER_DTYPES) and not copy:
        return count
    value = _host_number(count)
    if not (0 <= value < 2**53 and value.is_integer()):
        raise ValueError(
            f"state 'step' of {param.name} is {value}, but must be a whole number from 0"
        )
    return _new_number(param, value)


def _fit_product(param: Parameter, old: Mapping[str, Any], key: str, copy: bool) -> Array:
    if not any(has_slot(old, slot) for slot in param.rule.slots):
        return _new_number(param, 1.0)
    if old.get(key) is None:
        raise ValueError(f"the state of {param.name} has no {key!r}")
    if _is_usable_number(param, key, old[key], ("float64", "float32")) and not copy:
        return old[key]
    return _new_number(param, _host_number(old[key]))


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


def _new_number(param: Parameter, value: float) -> Array:
    number = param.library.empty((), COUNT_DTYPE, param.view.device)
    with param.library.on(param.view.device):
        number[...] = value
    return number


def _converted_slots(param: Parameter, old: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Host arrays, by key, for the slots that need more than a cast or zeros."""
    found = {}
    in_8bit = param.format.state == EIGHT_BIT
    for slot in param.rule.slots:
        codes, scales = formats.codes_key(slot), formats.scales_key(slot)
        if (codes in old) != (scales in old):
            raise ValueError(f"the state of {param.name} needs both {codes!r} and {scales!r}")
        if not has_slot(old, slot):
            start = slot.first_value
            if not start:
                continue
            fill = complex(start, start) if param.view.dtype in formats.COMPLEX else start
            values = np.full(param.view.shape, fill, np.float32 if in_8bit else param.format.state)
        elif in_8bit == (old.get(slot.key) is None):
            continue
        else:
            values = slot_values(param, old, slot)
        if in_8bit:
            mean, *rest = param.rule.slots
            if param.rule.formula.has_moments and slot is mean and has_slot(old, rest[0]):
                values = encodings.mean_to_encode(values, slot_values(param, old, rest[0]))
            flat = values.astype(np.float32).reshape(-1)
            found[codes], found[scales] = encodings.encode_8bit(
                flat, slot.coding, encodings.HALFWAY
            )
        else:
            found[slot.key] = values
    return found


def host_part(
    param: Parameter, entry: Mapping[str, Any], key: str, shape: Shape, as_bytes: bool
) -> NDArray[Any]:
    return arrays.to_numpy(checked_part(param, key, entry[key], shape, as_bytes)[0])


def slot_values(param: Parameter, entry: Mapping[str, Any], slot: Slot) -> NDArray[Any]:
    """This rank's values of a slot on the host, from whichever encoding the entry holds."""
    if entry.get(slot.key) is not None:
        return host_part(param, entry, slot.key, param.shape, as_bytes=False)
    codes = host_part(param, entry, formats.codes_key(slot), param.shape, as_bytes=True)
    scales = host_part(
        param, entry, formats.scales_key(slot), formats.scales_shape(param.shape), as_bytes=True
    )
    return encodings.decode_8bit(codes.reshape(-1), scales.reshape(-1), slot.coding).reshape(
        codes.shape
    )
