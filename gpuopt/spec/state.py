"""The one list of a tensor's arrays of state, which a rule and a format declare together."""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np

from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT, LOW_BITS_KEY, Format
from gpuopt.spec.rule import Dims, Formula, Rule, Slot, Statistic
from gpuopt.spec.table import STATISTICS, Field

# float32, which torch uses, stops counting at 2**24.
NUMBER_DTYPE = "float64"


class Extent(enum.Enum):
    """What an array has one value for."""

    TENSOR = enum.auto()
    BLOCK = enum.auto()
    LINE = enum.auto()  # A row or a column.
    SAMPLE = enum.auto()
    ELEMENT = enum.auto()
    HALF_ELEMENT = enum.auto()  # Two bytes for each, since collectives have no 16-bit integers.


class StateArray(NamedTuple):
    key: str
    field: int  # Where a row holds its address.
    extent: Extent
    dtype: str
    first_value: complex = 0
    plain_key: str | None = None  # If it holds codes: the key under which floats replace them.
    dims: Dims | None = None  # Of lines.
    stride: int = 1  # Of samples.
    follows_state_device: bool = True  # The small ones, which kernels revisit, stay by the weight.

    @property
    def is_number(self) -> bool:
        return self.extent is Extent.TENSOR

    def shape(self, of_weight: tuple[int, ...], format: Format) -> tuple[int, ...]:
        if self.extent is Extent.BLOCK:
            return formats.scales_shape(of_weight, format.block_dim)
        if self.extent is Extent.HALF_ELEMENT:
            return *of_weight, 2
        if self.stride > 1:
            return (-(-math.prod(of_weight) // self.stride),)
        # Outside a mesh, shards are flat and empty.
        if self.dims is not None and len(of_weight) > 1:
            return tuple(1 if dim is None else of_weight[dim] for dim in self.dims)
        return () if self.is_number else of_weight


COUNT = StateArray("step", Field.COUNT, Extent.TENSOR, NUMBER_DTYPE, follows_state_device=False)


def state_arrays(rule: Rule, format: Format, ndim: int = 0) -> tuple[StateArray, ...]:
    """All that a step writes beside the weight, in the order of a checkpoint's keys."""
    return _declared(rule.formula, rule.slots, rule.statistics(ndim), format)


@functools.lru_cache(maxsize=256)
def _declared(
    formula: Formula, slots: tuple[Slot, ...], statistics: tuple[Statistic, ...], format: Format
) -> tuple[StateArray, ...]:
    found = [COUNT]
    if formula.memo:
        found.append(COUNT._replace(key=formula.memo, field=Field.MEMO, first_value=1))
    found += [array for k, slot in enumerate(slots) for array in _of_slot(k, slot, format)]
    dtype = formats.statistics_dtype(formula.measured, *format[:3])
    for field, (key, dims, stride) in enumerate(statistics, Field.SLOTS + STATISTICS):
        of_factors = Extent.ELEMENT if dims is None else Extent.LINE
        extent = of_factors if formula.is_factored else Extent.SAMPLE
        statistic = StateArray(key, field, extent, dtype, dims=dims, stride=stride)
        found.append(statistic._replace(follows_state_device=not formula.is_factored))
    found.sort(key=lambda array: array.field)
    if format.master_key == LOW_BITS_KEY:
        found.append(StateArray(LOW_BITS_KEY, Field.MASTER, Extent.HALF_ELEMENT, "uint8"))
    elif format.master_key:
        found.append(StateArray(format.master_key, Field.MASTER, Extent.ELEMENT, "float32"))
    return tuple(found)


def keys_in_any_format(rule: Rule) -> set[str]:
    """Those of the slots and the master weights, which a change of format replaces."""
    coded = (key for slot in rule.slots for key in (slot.key, slot.codes_key, slot.scales_key))
    return {*formats.MASTER_KEYS, *coded}


def _of_slot(k: int, slot: Slot, format: Format) -> list[StateArray]:
    value = slot.first_value
    if format.state != EIGHT_BIT:
        first = complex(value, value) if value and format.weight in formats.COMPLEX else value
        return [StateArray(slot.key, Field.SLOTS + k, Extent.ELEMENT, format.state, first)]
    code = scale = 0
    if value:
        coded = encodings.encode_8bit(np.array([value], np.float32), slot.coding, encodings.HALFWAY)
        code, scale = (x.item() for x in coded)
    return [
        StateArray(slot.codes_key, Field.SLOTS + k, Extent.ELEMENT, "uint8", code, slot.key),
        StateArray(slot.scales_key, Field.SCALES + k, Extent.BLOCK, "uint8", scale),
    ]
