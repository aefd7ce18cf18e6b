"""Reads the arrays of an entry of state, in whichever format they are."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import Array, Shape
from gpuopt.errors import ArrayTypeError, ArrayValueError, Naming
from gpuopt.spec import formats
from gpuopt.spec.rule import Dims, Slot
from gpuopt.state import tiles
from gpuopt.state.blocks import Blocks, Floats
from gpuopt.state.parameter import Parameter


def has_slot(entry: Mapping[str, Any], slot: Slot) -> bool:
    return entry.get(slot.key) is not None or slot.codes_key in entry


def missing_keys(param: Parameter, entry: Mapping[str, Any]) -> tuple[list[str], bool]:
    """The slots and statistics that an entry lacks, and whether it has any."""
    present = {slot.key: has_slot(entry, slot) for slot in param.rule.slots}
    for statistic in param.rule.statistics(len(param.shape)):
        present[statistic.key] = entry.get(statistic.key) is not None
    return [key for key, is_there in present.items() if not is_there], any(present.values())


def checked_part(
    param: Parameter, key: str, value: Array, shape: Shape, as_bytes: bool, dims: Dims | None = None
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
        local = param.local_part(value, dims)
        if arrays.library_of(local).is_fake(local) and not param.library.is_fake(param.local):
            raise ArrayTypeError("an array is fake, and has no values to read")
        view = arrays.library_of(local).view(local)
        if as_bytes and view.dtype in ("float64", *formats.FLOAT32_MATH):
            local = _bytes_after_a_cast(arrays.to_numpy(local))
            view = arrays.library_of(local).view(local)
        is_complex = param.view.dtype in formats.COMPLEX
        floats = formats.COMPLEX if is_complex else ("float64", *formats.FLOAT32_MATH)
        if view.dtype not in (("uint8",) if as_bytes else floats):
            raise ArrayTypeError(
                f"an array has dtype {view.dtype}, "
                f"not {'uint8' if as_bytes else ' or '.join(floats)}"
            )
    return local, view


def _bytes_after_a_cast(values: NDArray[Any]) -> NDArray[np.uint8]:
    """torch's loader casts all state to the parameter's dtype, which holds any byte exactly."""
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.uint8)
    if not np.array_equal(whole, values):
        raise ArrayValueError("an array has values that are not whole numbers from 0 to 255")
    return whole


def _part(
    param: Parameter, entry: Mapping[str, Any], key: str, shape: Shape, as_bytes: bool
) -> Array:
    return checked_part(param, key, entry[key], shape, as_bytes)[0]


def scales_shape_in(entry: Mapping[str, Any], slot: Slot) -> Shape:
    return tuple(getattr(entry[slot.scales_key], "shape", ()))


def slot_in(param: Parameter, entry: Mapping[str, Any], slot: Slot) -> Floats | Blocks:
    """This rank's part of a slot, in whichever encoding the entry holds."""
    if entry.get(slot.key) is not None:
        return Floats(_part(param, entry, slot.key, param.shape, as_bytes=False))
    codes = _part(param, entry, slot.codes_key, param.shape, as_bytes=True)
    block_dim = formats.saved_block_dim(param.shape, scales_shape_in(entry, slot))
    shape = formats.scales_shape(param.shape, block_dim)
    scales = _part(param, entry, slot.scales_key, shape, as_bytes=True)
    is_cut = tuple(codes.shape) != param.shape
    if is_cut and math.prod(codes.shape) != math.prod(scales.shape) * formats.SCALE_BLOCK:
        along = len(param.shape) - 1 if block_dim is None else block_dim
        raise ValueError(
            f"the saved 8-bit blocks of {param.name} run along dimension {along}, where its "
            "sharding splits them: load them unsharded, and pass export_state_dict() on"
        )
    return Blocks(codes, scales, slot.coding, block_dim, param.library.threads())


def read_slot(param: Parameter, entry: Mapping[str, Any], slot: Slot, into: Array) -> Array:
    """Returns `into`, a local array of floats, with the slot's values."""
    if entry.get(slot.key) is not None:
        tiles.copy(into, _part(param, entry, slot.key, param.shape, as_bytes=False))
    elif isinstance(source := slot_in(param, entry, slot), Blocks):
        source.decode(into, param.order)
    return into
