"""Which elements of a matrix each rank holds."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from gpuopt.arrays import Shape
from gpuopt.errors import ArrayValueError
from gpuopt.state.parameter import Parameter

Runs: TypeAlias = tuple[range, ...]  # Of one dimension's indices, in the order that a shard has.


class Cut(NamedTuple):
    groups: tuple[Any, ...]  # One for each axis of the mesh that cuts the matrix.
    # By rank, and then by dimension. Ranks count through the groups, the last one fastest.
    runs: tuple[tuple[Runs, ...], ...]

    @classmethod
    def whole(cls, shape: Shape) -> "Cut":
        return cls((), (tuple((range(size),) for size in shape),))

    def shape_on(self, rank: int) -> Shape:
        return tuple(sum(map(len, runs)) for runs in self.runs[rank])


def ranks_of(groups: Sequence[Any]) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(dist.get_world_size(group)) for group in groups)))


def own_rank(groups: Sequence[Any]) -> int:
    return ranks_of(groups).index(tuple(map(dist.get_rank, groups)))


@functools.lru_cache(maxsize=4096)
def _runs(size: int, cuts: tuple[tuple[int, int, int], ...]) -> Runs:
    """Each cut is a split factor, a number of parts and the part to take, as DTensor deals them."""

    def chunk(indices: torch.Tensor, parts: int, k: int) -> torch.Tensor:
        most = -(-len(indices) // parts)
        return indices[k * most : (k + 1) * most]

    indices = torch.arange(size, device="cpu")
    for factor, parts, k in cuts:
        indices = torch.cat([chunk(chunk(indices, factor, j), parts, k) for j in range(factor)])
    starts = [0, *((indices.diff() != 1).nonzero().flatten() + 1).tolist(), len(indices)]
    pairs = itertools.pairwise(starts)
    return tuple(range(int(indices[a]), int(indices[a]) + b - a) for a, b in pairs if a < b)


def cut_of(param: Parameter, first_dim: int) -> Cut | None:
    """Dimensions before `first_dim` only stack matrices, so a cut there leaves them whole."""
    if param.local is param.array:
        return None
    mesh, ndim = param.array.device_mesh, len(param.shape)
    axes = {
        axis: (placement.dim % ndim, int(getattr(placement, "split_factor", 1)), mesh.size(axis))
        for axis, placement in enumerate(param.array.placements)
        if mesh.size(axis) > 1
        and not placement.is_replicate()
        and placement.dim % ndim >= first_dim
    }
    if not axes:
        return None
    groups = tuple(map(mesh.get_group, axes))

    def runs_on(rank: tuple[int, ...], dim: int) -> Runs:
        along = zip(axes.values(), rank, strict=True)
        return _runs(param.shape[dim], tuple((*rest, k) for (d, *rest), k in along if d == dim))

    dims = range(first_dim, ndim)
    cut = Cut(groups, tuple(tuple(runs_on(r, dim) for dim in dims) for r in ranks_of(groups)))
    in_order = param.array.is_contiguous() and param.order == tuple(range(ndim))
    if not in_order or param.view.shape[first_dim:] != cut.shape_on(own_rank(groups)):
        raise ArrayValueError(
            "an array has shards that are not contiguous, or not cut as torch.chunk cuts, so Muon "
            "cannot put them together"
        )
    return cut
