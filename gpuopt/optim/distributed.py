"""Sums over ranks that hold different gradients, such as the norm. See docs/distributed.md."""

import functools
import itertools
import math
import operator
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gpuopt import arrays
from gpuopt.arrays.torch import GPU_KIND
from gpuopt.dispatch.request import SharedNorm
from gpuopt.state.parameter import is_under_fsdp1


class _Span(NamedTuple):
    """A set of ranks, and the groups whose all-reduces, one after another, sum over it."""

    ranks: frozenset[int]
    groups: Sequence[Any]


def _mesh_of(param: torch.Tensor) -> Any:
    module = sys.modules.get("torch.distributed.tensor")
    return param.device_mesh if module and isinstance(param, module.DTensor) else None


def _mesh_span(mesh: Any) -> _Span:
    ranks = frozenset(mesh.mesh.flatten().tolist())
    if dist.get_rank() not in ranks:
        raise ValueError(
            f"A sum over ranks needs each parameter's mesh to include this rank: {mesh}"
        )
    if len(ranks) == dist.get_world_size():
        return _Span(ranks, [dist.group.WORLD])
    return _Span(ranks, mesh.get_all_groups())


def _agreed_order(span: _Span) -> tuple[int, int, list[str]]:
    """Ranks may list their parameters in any order, but must reduce in the same one."""
    stride = min((b - a for a, b in itertools.pairwise(sorted(span.ranks))), default=0)
    return -len(span.ranks), stride, [group.group_name for group in span.groups]


def _independent(spans: Sequence[_Span]) -> list[_Span]:
    """Drops each span that lies inside another. The rest must cross only at this rank."""
    kept: list[_Span] = []
    for span in sorted(spans, key=_agreed_order):
        if any(span.ranks <= other.ranks for other in kept):
            continue
        for other in kept:
            if len(span.ranks & other.ranks) > 1:
                raise ValueError(
                    f"One step cannot sum over both ranks {sorted(other.ranks)} and "
                    f"{sorted(span.ranks)}: pass a clip_group that contains every device mesh"
                )
        kept.append(span)
    return kept


def _size(spans: Sequence[_Span]) -> int:
    return math.prod(len(span.ranks) for span in spans)


def _shard_count(param: Any) -> int:
    placements = enumerate(param.placements)
    return math.prod(param.device_mesh.size(k) for k, p in placements if not p.is_replicate())


def meeting_device(group: Any) -> str | None:
    """Where ranks meet, or None if one backend serves every device.

    Only the group may decide: a rank's norm is on the CPU under offload, whatever the others' is.
    """
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get("cpu") == backends.get("cuda"):
        return None
    return "cuda" if "cuda" in backends else "cpu"


def groups_that_cut(params: Sequence[Any]) -> dict[Any, list[int]]:
    """The positions of the tensors that each process group shards, in an order that ranks share."""
    found: dict[Any, list[int]] = {}
    for position, param in enumerate(params):
        for dim, placement in enumerate(param.placements if _mesh_of(param) is not None else ()):
            if not placement.is_replicate() and param.device_mesh.size(dim) > 1:
                found.setdefault(param.device_mesh.get_group(dim), []).append(position)
    spans = (_Span(frozenset(dist.get_process_group_ranks(group)), [group]) for group in found)
    return {span.groups[0]: found[span.groups[0]] for span in sorted(spans, key=_agreed_order)}


def check_ranks_agree(
    group: Any, listed: Sequence[object], device: torch.device, what: str
) -> None:
    """Shards are matched by their place in the list. This waits for the other ranks."""
    digest = zlib.crc32(repr(listed).encode())
    extremes = torch.tensor([digest, -digest], device=meeting_device(group) or device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if extremes.sum():
        raise ValueError(
            f"the ranks give {what}, or list them in different orders: build the groups from a "
            "list, not from a set"
        )


def summed(values: torch.Tensor, group: Any, device_type: str | None) -> torch.Tensor:
    """In place, or in a copy if the group's `meeting_device` is another."""
    if device_type not in (None, values.device.type):
        values = values.to(device_type)
    dist.all_reduce(values, group=group)
    return values


def _add_up(groups: Sequence[tuple[Any, str | None]], values: torch.Tensor) -> torch.Tensor:
    for group, device_type in groups:
        values = summed(values, group, device_type)
    return values


def _combine(groups: Sequence[tuple[Any, str | None]], norm: torch.Tensor, found_inf: Any) -> None:
    squares = norm.square()
    if isinstance(found_inf, torch.Tensor):  # One rank's overflow must make all of them skip.
        overflowed = arrays.library_of(found_inf).local(found_inf).reshape(()) != 0
        squares.masked_fill_(overflowed.to(squares.device), math.inf)
    norm.copy_(_add_up(groups, squares).sqrt_())


def check_clip_group(clip_group: Any) -> None:
    is_group = dist.is_available() and isinstance(clip_group, dist.ProcessGroup)
    if not is_group and clip_group not in (None, "local", "world"):
        raise ValueError(
            f"clip_group must be 'local', 'world' or a process group, not {clip_group!r}"
        )


def copyable(clip_group: Any) -> Any:
    if clip_group is None or isinstance(clip_group, str):
        return clip_group
    if clip_group is dist.group.WORLD:
        return "world"
    raise TypeError("an optimizer whose clip_group is a process group cannot be copied or pickled")


def _ask_for_clip_group(user: str) -> ValueError:
    return ValueError(
        f"{user} needs clip_group, since this optimizer cannot tell whether it sees every "
        "gradient. Pass clip_group='local' if it does (DDP, or tensor parallelism), or else "
        "'world' or the process group to sum over (ZeRO, pipeline stages)"
    )


def _holds_fsdp1_shards(params: Sequence[Any]) -> bool:
    """FSDP1 shards unless its strategy is NO_SHARD, under which parameters keep their shape."""
    managed = list(filter(is_under_fsdp1, params))
    if flat := [p for p in managed if hasattr(p, "_unpadded_unsharded_size")]:
        return any(p.shape != p._unpadded_unsharded_size for p in flat)
    return bool(managed) and all(p.ndim == 1 for p in managed)


def shared_norm(
    params: Sequence[torch.Tensor], clip_group: Any, user: str = "max_grad_norm"
) -> SharedNorm | None:
    """Every rank adds its squares, a replica's divided by the number of copies."""
    meshes = [_mesh_of(param) for param in params]
    spans = _independent([_mesh_span(mesh) for mesh in dict.fromkeys(meshes) if mesh is not None])
    mesh_ranks = _size(spans)
    plain_weight = 1 / mesh_ranks
    if clip_group is None:
        if mesh_ranks < dist.get_world_size():
            raise _ask_for_clip_group(user)
    elif clip_group == "local":
        if _holds_fsdp1_shards(params):
            raise ValueError(
                "clip_group='local' would clip each of FSDP1's shards by its own norm: pass "
                "'world', or the process group that it shards over"
            )
    else:
        group = dist.group.WORLD if clip_group == "world" else clip_group
        ranks = frozenset(dist.get_process_group_ranks(group))
        across = _Span(ranks, [group])
        spans = _independent([*(span for span in spans if not span.ranks <= ranks), across])
        # Last, since the group's other ranks may have other meshes, or none.
        spans.sort(key=lambda span: span is across)
        # A plain tensor differs between the group's ranks, and is copied across the others.
        plain_weight = len(ranks) / _size(spans)
    if _size(spans) == 1:
        return None
    weights = [
        plain_weight if mesh is None else _shard_count(p) / mesh_ranks
        for p, mesh in zip(params, meshes, strict=True)
    ]
    groups = [(group, meeting_device(group)) for span in spans for group in span.groups]
    gpus = (arrays.Device(GPU_KIND, param.device.index) for param in params if param.is_cuda)
    combine, add_up = functools.partial(_combine, groups), functools.partial(_add_up, groups)
    return SharedNorm(weights, combine, arrays.named("torch"), next(gpus, arrays.CPU), add_up)


class SharedNormCache:
    def __init__(self, user: str = "max_grad_norm") -> None:
        """`user` is what errors say needs the sum."""
        self._user = user
        self._key: list[Any] = []
        self._plain: list[torch.Tensor] = []
        self._shared: SharedNorm | None = None

    def get(self, params: list[torch.Tensor], clip_group: Any) -> SharedNorm | None:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        key = [clip_group, dist.group.WORLD, *params]
        if len(key) != len(self._key) or not all(map(operator.is_, key, self._key)):
            self._shared, self._key = shared_norm(params, clip_group, self._user), key
            self._plain = [p for p in params if _mesh_of(p) is None]
        if clip_group is None and any(p.requires_grad or p.grad is not None for p in self._plain):
            raise _ask_for_clip_group(self._user)
        return self._shared
