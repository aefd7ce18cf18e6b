"""The careful path into a step: checks tensors by name, fits their state and stages odd layouts.

The native planner hands a tensor over only when it is new or does not fit what it knew.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Array, Shape, SparseRows, View
from gpuopt.arrays.overlap import first_overlap, may_be_overwritten
from gpuopt.backends.protocol import Cut, Staged
from gpuopt.errors import ArrayTypeError, ArrayValueError, Naming
from gpuopt.spec import formats
from gpuopt.state.entry import fit_entry
from gpuopt.state.parameter import Parameter

_WEIGHT = "weight"


class Admitted:
    """One tensor's arrays as a kernel needs them. Nothing of the caller's has been written."""

    def __init__(self, param: Parameter, grad: Array, old_entry: Mapping[str, Any] | None) -> None:
        self.param = param
        self.keys: Array | None = None
        self.order = param.order
        with Naming(f"the gradient of {param.name}"):
            self.grad, self.grad_view = self._checked_grad(grad)
        old_entry = old_entry or {}
        self.entry = fit_entry(param, old_entry)
        self.changes_state = self.entry.keys() != old_entry.keys() or any(
            value is not old_entry[key] for key, value in self.entry.items()
        )
        self.written = {_WEIGHT: param.local}
        for key in param.state_keys():
            self.written[key] = arrays.library_of(self.entry[key]).local(self.entry[key])
        self.views = {key: arrays.library_of(a).view(a) for key, a in self.written.items()}
        self.pinned_keys = {array.key for array in param.state_arrays if param.pins(array)}
        self._write_backs: list[tuple[Array, Array]] = []

    @property
    def weight(self) -> Array:
        return self.written[_WEIGHT]

    def _checked_grad(self, grad: Array) -> tuple[Array, View]:
        param = self.param
        arrays.library_of(grad)
        if tuple(grad.shape) != param.shape:
            raise ArrayValueError(
                f"an array has shape {tuple(grad.shape)}, but the parameter has {param.shape}"
            )
        if rows := arrays.library_of(grad).sparse_rows(grad):
            self._check_sparse(rows)
            grad, self.keys = rows
            self.order = tuple(range(len(param.shape)))
        else:
            grad = param.local_part(grad)
        view = arrays.library_of(grad).view(grad)
        self._grad_dtype = formats.kernel_grad_dtype(param.view.dtype, view.dtype)
        if view.device != param.view.device:
            raise ArrayValueError(
                f"an array is on {view.device}, but the parameter is on {param.view.device}"
            )
        return grad, view

    def _check_sparse(self, rows: SparseRows) -> None:
        param, rule = self.param, self.param.rule
        if not rule.accepts_sparse:
            raise RuntimeError(
                f"{type(rule).__name__} does not support sparse gradients, and {param.name} has "
                "one: use SparseAdam, SGD or Adagrad, or an embedding with sparse=False"
            )
        if rule.decays:
            raise RuntimeError(
                f"weight_decay option is not compatible with sparse gradients, and {param.name} "
                "has one: put it in a group with weight_decay=0"
            )
        if param.local is not param.array:
            raise ArrayTypeError("an array is sparse, which a DTensor's cannot be")
        if param.format.block_dim is not None:
            raise ArrayValueError(
                "an array is sparse, so with state_dtype='8bit' its parameter must be contiguous"
            )
        width = rows.values.shape[1]
        if param.format.state == formats.EIGHT_BIT and width % formats.SCALE_BLOCK:
            raise ArrayValueError(
                f"an array has sparse rows of {width}, which would split the blocks of "
                "state_dtype='8bit'"
            )

    def stage(self, *, grad_is_aliased: bool) -> None:
        """Replaces each array that does not lie in the parameter's order by a copy that does."""
        param = self.param
        numbers = [array.key for array in param.state_arrays if array.is_number]
        for key, view in self.views.items():
            if key in numbers:
                continue
            if not _lies_in(view, param.order_of(view.shape, self.order)):
                self.pinned_keys.discard(key)  # The copy is on the GPU.
                copy = param.copy_of(self.written[key], view.dtype, self.order)
                self._write_backs.append((self.written[key], copy))
                self.written[key] = copy
        dtype = self._grad_dtype
        order = self.order if self.keys is None else (0, 1)
        if grad_is_aliased or dtype != self.grad_view.dtype or not _lies_in(self.grad_view, order):
            self.grad = arrays.converted(self.grad, param.library, dtype, param.view.device, order)

    def staged(
        self, position: int, group: int, seed: int, norm_weight: float, cut: Cut | None
    ) -> Staged:
        arrays = self.written, self.grad, self.keys
        return Staged(self.param, position, group, seed, norm_weight, self.order, *arrays, cut)

    def write_back(self) -> None:
        for original, copy in self._write_backs:
            arrays.assign(original, copy)


def _lies_in(view: View, order: Shape) -> bool:
    return bool(view.address) and view.has_order(order)


def check_disjoint(names: Sequence[str], views: Sequence[View]) -> None:
    if pair := first_overlap(tuple(views)):
        raise ValueError(
            f"{names[pair[0]]} and {names[pair[1]]} overlap in memory, so a step would write the "
            "same bytes twice: pass a shared array once"
        )


def stage_all(tensors: Sequence[Admitted]) -> None:
    """Also refuses written arrays that overlap, and copies gradients that they would overwrite."""
    labels = [
        t.param.name if key == _WEIGHT else f"state {key!r} of {t.param.name}"
        for t in tensors
        for key in t.views
    ]
    written = [view for t in tensors for view in t.views.values()]
    check_disjoint(labels, written)
    aliased = may_be_overwritten([tensor.grad_view for tensor in tensors], written)
    for tensor, grad_is_aliased in zip(tensors, aliased, strict=True):
        tensor.stage(grad_is_aliased=grad_is_aliased)
