"""One parameter's state: creating it, and converting it between formats and devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT
from gpuopt.spec.rule import Slot
from gpuopt.spec.state import Extent, StateArray, keys_in_any_format
from gpuopt.state import tiles
from gpuopt.state.blocks import Blocks, tiles_of
from gpuopt.state.numbers import fit_number
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import checked_part, has_slot, read_slot, scales_shape_in, slot_in

Entry: TypeAlias = dict[str, Any]


def fit_entry(param: Parameter, old: Mapping[str, Any]) -> Entry:
    """`old` in the parameter's format and places, with what is missing created.

    `old` is left alone. Its arrays are reused where they fit.
    """
    _check_no_underflow(param, old)
    fitting = Fitting(param, old, reusable=old)
    fitting.fill(old)
    return fitting.entry


class Fitting:
    """Making one checks `old` and allocates `entry`. Only `fill` writes the `spare` arrays.

    An array of `old` that fits is taken as it is, if `reusable` has it too.
    """

    def __init__(
        self,
        param: Parameter,
        old: Mapping[str, Any],
        reusable: Mapping[str, Any],
        spare: Mapping[str, Array] = {},
    ) -> None:
        self.param, owned = param, keys_in_any_format(param.rule)
        self.entry: Entry = {key: value for key, value in old.items() if key not in owned}
        self._recoded = [slot for slot in param.rule.slots if needs_coding(param, old, slot)]
        self._unfilled: list[StateArray] = []
        for array in param.state_arrays:
            if array.is_number:
                copy = old.get(array.key) is not reusable.get(array.key)
                self.entry[array.key] = fit_number(param, old, array, copy)
        for slot in self._recoded:
            slot_in(param, old, slot)  # For its checks.
        recoded = {key for s in self._recoded for key in (s.key, s.codes_key, s.scales_key)}
        for array in param.state_arrays:
            if array.is_number:
                continue
            source = None if array.key in recoded else saved_part(param, array, old)
            if source is not None and _can_stay(param, array, source, old, reusable):
                self.entry[array.key] = old[array.key]
                continue
            is_fresh = source is None and array.key not in recoded
            self.entry[array.key] = target = spare.get(array.key)
            if target is None:
                self.entry[array.key] = param.new_state(array, filled=is_fresh)
            if array.key not in recoded and not (is_fresh and target is None):
                self._unfilled.append(array)

    def _local(self, key: str) -> Array:
        return arrays.library_of(self.entry[key]).local(self.entry[key])

    def fill(self, old: Mapping[str, Any]) -> None:
        """`old` may have other copies of the same values than it had."""
        param = self.param
        for array in self._unfilled:
            if (source := saved_part(param, array, old)) is None:
                param.library.fill(self._local(array.key), array.first_value)
            else:
                tiles.copy(self._local(array.key), source)
        if param.format.state != EIGHT_BIT:
            for slot in self._recoded:
                read_slot(param, old, slot, self._local(slot.key))
        elif self._recoded:
            self._encode(old, self._recoded)

    def _encode(self, old: Mapping[str, Any], slots: Sequence[Slot]) -> None:
        param, rule = self.param, self.param.rule
        sources = {slot: slot_in(param, old, slot) for slot in rule.slots if has_slot(old, slot)}
        how = param.format.block_dim, param.library.threads()
        targets = {
            s: Blocks(self._local(s.codes_key), self._local(s.scales_key), s.coding, *how)
            for s in reversed(slots)
        }
        mean, square = rule.slots[0], rule.slots[-1]
        for tile in tiles_of(param.view.shape, param.order, *sources.values(), *targets.values()):
            may_overflow = rule.formula.has_moments and square in sources
            for slot, target in targets.items():
                values = sources[slot].read(tile)
                if slot is mean and may_overflow:
                    values = encodings.mean_to_encode(values, sources[square].read(tile))
                may_overflow &= target.write(tile, values)


def saved_part(param: Parameter, array: StateArray, old: Mapping[str, Any]) -> Array | None:
    """This rank's part of what `old` holds of the array, once it is checked."""
    shape, value = param.shapes_of(array)[0], old.get(array.key)
    if array.extent is Extent.SAMPLE and value is not None:
        value = _shaped_as_samples(value, shape)
    if value is None:
        return None
    return checked_part(param, array.key, value, shape, array.dtype == "uint8", array.dims)[0]


def _can_stay(
    param: Parameter,
    array: StateArray,
    part: Array,
    old: Mapping[str, Any],
    reusable: Mapping[str, Any],
) -> bool:
    value = old[array.key]
    is_stored = part is arrays.library_of(value).local(value)
    return is_stored and value is reusable.get(array.key) and param.can_use(array, value)


def _shaped_as_samples(value: Any, shape: tuple[int, ...]) -> Any:
    """prodigyopt keeps them flat, and those of an all-zero weight as one zero."""
    saved = tuple(getattr(value, "shape", shape))
    if saved == shape or saved not in ((), (math.prod(shape),)):
        return value
    return value.reshape(shape) if saved or math.prod(shape) == 1 else None


def replace_entry(entry: Entry, contents: Entry) -> None:
    """In place, since callers may hold the dict."""
    entry.clear()
    entry.update(contents)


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
