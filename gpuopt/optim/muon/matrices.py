"""Finds the matrices in a parameter's memory, and how ranks have cut them."""

import math
from typing import Any, NamedTuple

import torch.distributed as dist

from gpuopt import rules
from gpuopt.errors import ArrayValueError
from gpuopt.optim.muon.iteration import Recipe
from gpuopt.spec import formats
from gpuopt.state.parameter import Parameter


class Cut(NamedTuple):
    """Each rank of `group` holds some rows of a matrix, or some columns."""

    group: Any
    of_rows: bool
    extents: tuple[int, ...]  # By rank.


class Stack(NamedTuple):
    """Matrices that follow one another in a parameter's memory."""

    position: int
    first: int
    length: int
    recipe: Recipe
    cut: Cut | None

    @property
    def size(self) -> int:
        return self.length * self.recipe.rows * self.recipe.columns

    def matrix_size_on(self, rank: int) -> int:
        rows, columns = self.recipe.rows, self.recipe.columns
        if self.cut is None:
            return rows * columns
        return self.cut.extents[rank] * (columns if self.cut.of_rows else rows)

    def size_on(self, rank: int) -> int:
        return self.length * self.matrix_size_on(rank)


def _cut_of(param: Parameter, first_dim: int, columns: int) -> Cut | None:
    """Dimensions before `first_dim` only stack matrices, so a cut there leaves them whole."""
    if param.local is param.array:
        return None
    from torch.distributed.tensor import Shard

    mesh, placements, ndim = param.array.device_mesh, param.array.placements, len(param.shape)
    cuts = [
        (axis, placement)
        for axis, placement in enumerate(placements)
        if mesh.size(axis) > 1
        and not placement.is_replicate()
        and placement.dim % ndim >= first_dim
    ]
    if not cuts:
        return None
    axis, placement = cuts[0]
    if len(cuts) > 1 or type(placement) is not Shard:
        raise ArrayValueError(
            f"an array has placements {placements}, but Muon takes a matrix with at most one "
            "plain Shard: put it in a group with algorithm='adamw'"
        )
    dim, group = placement.dim % ndim, mesh.get_group(axis)
    whole, ranks = param.shape[dim], mesh.size(axis)
    most = -(-whole // ranks)
    extents = [min(most, max(0, whole - rank * most)) for rank in range(ranks)]
    in_order = param.array.is_contiguous() and param.order == tuple(range(ndim))
    if not in_order or param.view.shape[dim] != extents[dist.get_rank(group)]:
        raise ArrayValueError(
            "an array has shards that are not contiguous, or not cut as torch.chunk cuts, so Muon "
            "cannot put them together"
        )
    unit = 1 if dim == first_dim else columns // whole
    return Cut(group, dim == first_dim, tuple(extent * unit for extent in extents))


def _lies_transposed(param: Parameter, first_dim: int) -> bool:
    """The order among the columns, or among the matrices, changes nothing."""
    roles = [
        "stack" if dim < first_dim else "rows" if dim == first_dim else "columns"
        for dim in param.order
        if param.view.shape[dim] != 1
    ]
    for order in (["stack", "rows", "columns"], ["stack", "columns", "rows"]):
        if roles == sorted(roles, key=order.index):
            return order[1] == "columns"
    raise ArrayValueError("an array has its matrices interleaved in memory: make it contiguous")


def stacks_of(position: int, param: Parameter, limit: int) -> list[Stack]:
    """This rank's matrices, in stacks of at most `limit` elements, or else of one matrix."""
    rule = param.rule
    assert isinstance(rule, rules.Muon)
    _, rows, columns = rule.as_matrices(param.shape)
    if len(param.view.shape) != len(param.shape) or not all(param.shape):
        return []  # Outside its mesh, or empty.
    first_dim = len(param.shape) - 2 if rule.matrices == "stacked" else 0
    cut, factor = _cut_of(param, first_dim, columns), rule.rate_factor(rows, columns)
    if not cut and _lies_transposed(param, first_dim):
        rows, columns = columns, rows
    recipe = Recipe(rows, columns, rule.triples, rule.eps, factor)
    count, most = math.prod(param.view.shape[:first_dim]), max(1, limit // (rows * columns))
    if param.format.state == formats.EIGHT_BIT:  # A stack must begin with a block.
        one = Stack(position, 0, 1, recipe, cut)
        sizes = [one.size_on(rank) for rank in range(len(cut.extents) if cut else 1)]
        unit = formats.SCALE_BLOCK // math.gcd(formats.SCALE_BLOCK, *sizes)
        most = max(unit, most - most % unit)
    return [
        Stack(position, first, min(most, count - first), recipe, cut)
        for first in range(0, count, most)
    ]
