"""A close look at one parameter: its memory, its format and arrays that pair with it."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpuopt import arrays
from gpuopt.arrays import CPU, Array, Shape
from gpuopt.errors import ArrayValueError, Naming
from gpuopt.spec import formats, table
from gpuopt.spec.rule import Dims, Number, Rule
from gpuopt.spec.state import StateArray, state_arrays


class Group(NamedTuple):
    """What some parameters share. `lr` replaces the rule's, since schedulers change it often."""

    rule: Rule
    lr: Number
    state_dtype: str | None = None
    master_weights: bool = False
    state_device: str | None = None


def is_under_fsdp1(array: Array) -> bool:
    """FSDP1's shards are plain flat tensors, known only by this mark."""
    return getattr(array, "_fsdp_flattened", False)


class Parameter:
    def __init__(self, name: str, array: Array, group: Group) -> None:
        self.name, self.array, self.rule = name, array, group.rule
        with Naming(name):
            self._owner = arrays.library_of(array)
            self.local = self._owner.local(array)
            self.library = arrays.library_of(self.local)
            self.view = self.library.view(self.local)
            self.shape: Shape = tuple(array.shape)
            group.rule.check_parameter(self.shape, self.view.dtype)
            self.shard, cuts = self._owner.shards(array)
            natural = tuple(range(len(self.view.shape)))
            dense_order = self.view.memory_order()
            if not self.view.writable:
                raise ArrayValueError("an array is read-only, but a step updates it in place")
            if dense_order is None and _overlaps_itself(self.view):
                raise ArrayValueError(
                    "an array has elements that overlap in memory, as after a broadcast"
                )
            self.stride = max((s.stride for s in self.rule.statistics(len(self.shape))), default=1)
            if self.stride > 1 and cuts:
                raise ArrayValueError("an array is sharded, so it cannot have a slice_p above 1")
            if dense_order != natural and not self._kernels_take(dense_order, cuts):
                dense_order = None
            # The order of its state in memory, and of its own elements once staged.
            self.order = dense_order or natural
            self.format = self._choose_format(group, dense_order, cuts)
            if self.format.state == formats.EIGHT_BIT and self.format.block_dim is None:
                self.order = natural
                _check_cuts_keep_blocks(self.shape, cuts)
            is_on_a_gpu = self.view.device != CPU and not self.library.is_fake(self.local)
            self.has_state_on_host = group.state_device == "cpu" and is_on_a_gpu
            if is_under_fsdp1(array):
                _check_fsdp1_can_save(self.format)
        self.state_arrays = state_arrays(self.rule, self.format, len(self.shape))

    def _kernels_take(self, order: Shape | None, cuts: dict[int, int]) -> bool:
        """Samples follow the logical order. Small matrices may interleave, as in channels_last."""
        if order is None or not self.rule.formula.is_factored:
            return self.stride == 1
        *_, height, width = self.view.shape
        is_small = height <= table.SHORT_HEIGHT and width <= table.NARROW_WIDTH
        is_upright = (len(order) - 2, len(order) - 1) in itertools.pairwise(order)
        return is_small and is_upright and not cuts and self.view.size < 2**30

    def _choose_format(
        self, group: Group, order: Shape | None, cuts: dict[int, int]
    ) -> formats.Format:
        block_dim = None
        # An empty shard has no layout of its own, so a DTensor's global one decides.
        if self.array.is_contiguous() if cuts else order == tuple(range(len(self.view.shape))):
            sharded = bool(cuts) or is_under_fsdp1(self.array)
            blocks = formats.holds_blocks(self.shape, sharded=sharded)
        elif cuts or order is None:
            blocks = False
        else:  # Such as channels_last. A block must lie together in memory.
            block_dim = next(dim for dim in reversed(order) if self.shape[dim] != 1)
            blocks = self.shape[block_dim] % formats.SCALE_BLOCK == 0
        format = formats.choose_format(
            group.rule, self.view.dtype, group.state_dtype, group.master_weights, blocks=blocks
        )
        return format._replace(block_dim=block_dim) if format.state == formats.EIGHT_BIT else format

    def local_part(self, value: Array, dims: Dims | None = None) -> Array:
        return self._owner.local_like(value, self.array, dims)

    def gathered(self, local: Array) -> Array:
        """All ranks' parts of an array that is spread like the parameter."""
        return self._owner.whole(self.spread(local, self.shape))

    def with_rule(self, rule: Rule) -> "Parameter":
        """In the same format."""
        other = copy.copy(self)
        other.rule, other.state_arrays = rule, state_arrays(rule, self.format, len(self.shape))
        return other

    def state_keys(self) -> list[str]:
        return [array.key for array in self.state_arrays]

    def shapes_of(self, array: StateArray) -> tuple[Shape, Shape]:
        """Over all ranks, and on this one."""
        return array.shape(self.shape, self.format), array.shape(self.view.shape, self.format)

    def order_of(self, shape: Shape, order: Shape | None = None) -> Shape:
        """The memory order of a local array: low bits add a dimension, and scales follow blocks."""
        order = self.order if order is None else order
        if self.rule.formula.is_factored and len(order) - len(shape) in (0, 1):
            return tuple(dim for dim in order if dim < len(shape))  # A statistic may lack one.
        follows_blocks = self.format.block_dim is not None and len(shape) == len(order)
        if shape[: len(order)] != self.view.shape and not follows_blocks:
            return tuple(range(len(shape)))
        return order + tuple(range(len(order), len(shape)))

    def full(self, shape: Shape, value: complex, dtype: str) -> Array:
        return self.library.full(shape, value, dtype, self.view.device, self.order_of(shape))

    def pins(self, array: StateArray) -> bool:
        return self.has_state_on_host and array.follows_state_device

    def new_state(self, array: StateArray, *, filled: bool) -> Array:
        """If `filled`, it holds its first value."""
        shape, own = self.shapes_of(array)
        if self.pins(array):
            value = array.first_value if filled else None
            local = self.library.new_pinned(
                own, value, array.dtype, self.view.device, self.order_of(own)
            )
        elif filled:
            local = self.full(own, array.first_value, array.dtype)
        else:
            local = self.library.empty(own, array.dtype, self.view.device, self.order_of(own))
        return self.spread(local, shape, array.dims)

    def _usable_view(self, array: StateArray, value: Any) -> arrays.View | None:
        if arrays.library_for(value.__class__) is not self._owner:
            return None
        try:
            view = self.library.view(self._owner.local(value))
        except TypeError:  # It has no memory to write.
            return None
        in_place = (
            self.library.is_pinned(view) if self.pins(array) else view.device == self.view.device
        )
        return view if in_place and view.writable and view.dtype == array.dtype else None

    def can_use(self, array: StateArray, value: Any) -> bool:
        """Whether a step can write `value`, which has the array's shape, where it is."""
        return self._usable_view(array, value) is not None

    def lies_as_new(self, array: StateArray, value: Array) -> bool:
        """Whether `value` could have come from `new_state`."""
        shape, local_shape = self.shapes_of(array)
        if (view := self._usable_view(array, value)) is None or tuple(value.shape) != shape:
            return False
        is_spread = self._owner.is_spread_like(value, self.array, array.dims)
        return is_spread and bool(view.address) and view.has_order(self.order_of(local_shape))

    def empty_beside_state(self, shape: Shape, dtype: str) -> Array:
        """For a copy that the user gets. With state on the host, the GPU has no room for it."""
        device = CPU if self.has_state_on_host else self.view.device
        return self.library.empty(shape, dtype, device, self.order_of(shape))

    def copy_of(self, source: Any, dtype: str, order: Shape | None = None) -> Array:
        order = self.order_of(tuple(source.shape), order)
        return arrays.converted(source, self.library, dtype, self.view.device, order)

    def spread(self, local: Array, shape: Shape, dims: Dims | None = None) -> Array:
        return self._owner.spread_like(local, self.array, shape, dims)


def _overlaps_itself(view: arrays.View) -> bool:
    reach = view.itemsize
    for stride, size in sorted((abs(s), n) for s, n in zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _check_fsdp1_can_save(format: formats.Format) -> None:
    """It gathers state as arrays of one dtype, each with an element for each weight."""
    if format.master and (format.weight, format.state) != ("float16", "float32"):
        raise ArrayValueError(
            f"an array is under FSDP1, which cannot save master_weights for {format.weight} "
            f"weights with {format.state} state: use FSDP2, or float32 weights with FSDP1's mixed "
            "precision"
        )


def _check_cuts_keep_blocks(shape: Shape, cuts: dict[int, int]) -> None:
    last = len(shape) - 1
    for dim, parts in cuts.items():
        block = formats.SCALE_BLOCK * (parts if dim == last else 1)
        if dim > 0 and shape[last] % block:
            raise ArrayValueError(
                f"an array of shape {shape} is cut into {parts} along dimension {dim}, which "
                f"would split the blocks of {formats.SCALE_BLOCK} in state_dtype='8bit': "
                "use 'bfloat16' for it"
            )


def reserve_pinned(pairs: Iterable[tuple[Parameter, Mapping[str, Any] | None]]) -> object:
    """All the pinned memory that these parameters need beyond their entries', or an error."""
    sizes = [
        math.prod(param.shapes_of(array)[1]) * formats.numpy_dtype(array.dtype).itemsize
        for param, entry in pairs
        for array in (param.state_arrays if param.has_state_on_host else ())
        if param.pins(array) and not param.can_use(array, (entry or {}).get(array.key))
    ]
    return arrays.named("torch").reserve_pinned(sizes) if sizes else None
