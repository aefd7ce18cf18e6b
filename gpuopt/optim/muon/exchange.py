"""Turns the shards and parts of weights into whole matrices on their owners, and back.

Shards travel by one all-to-all for each axis of the mesh that cuts them, so no further process
group is needed. Each hop brings a shard to the rank that has its owner's place on that axis.
"""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gpuopt.optim.distributed import meeting_device
from gpuopt.optim.muon.matrices import Box, Stack, boxes_of
from gpuopt.optim.muon.shards import own_rank, ranks_of


class _Hop(NamedTuple):
    group: Any
    meets_on: str | None
    given: list[int]  # By peer.
    taken: list[int]

    def run(self, source: Tensor, into: Tensor, staging: Sequence[Tensor], *, back: bool) -> None:
        sizes = (self.given, self.taken) if back else (self.taken, self.given)
        if self.meets_on in (None, source.device.type):
            dist.all_to_all_single(into, source, *sizes, self.group)
            return
        sent, arrived = staging[0][: len(source)], staging[1][: len(into)]
        dist.all_to_all_single(arrived, sent.copy_(source), *sizes, self.group)
        into.copy_(arrived)


class _Rearrangement(NamedTuple):
    pairs: list[tuple[Box, Box]]

    def run(self, source: Tensor, into: Tensor, staging: Sequence[Tensor], *, back: bool) -> None:
        if self.pairs:
            boxes = [*zip(*self.pairs, strict=True)][:: -1 if back else 1]
            torch._foreach_copy_(_views(into, boxes[1]), _views(source, boxes[0]))


def _views(flat: Tensor, boxes: Sequence[Box]) -> list[Tensor]:
    start = flat.storage_offset()
    return [flat.as_strided(shape, strides, start + offset) for shape, strides, offset in boxes]


class Exchange:
    """One wave's. This rank's shards start out by owner, and its parts end up at `parts_at`."""

    def __init__(
        self, groups: Sequence[Any], owned: Sequence[Sequence[Stack]], parts_at: Sequence[list[int]]
    ) -> None:
        ranks, me = ranks_of(groups), own_rank(groups)
        self._moves: list[_Hop | _Rearrangement] = []
        self.sizes: list[int] = []  # Of the array before each move.

        def size(parcel: tuple[int, int]) -> int:
            return sum(stack.size_on(parcel[0]) for stack in owned[parcel[1]])

        def starts(parcels: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
            return dict(
                zip(parcels, itertools.accumulate(map(size, parcels), initial=0), strict=False)
            )

        held = [(me, owner) for owner in range(len(ranks))]  # Each parcel's sender and owner.
        for axis, group in enumerate(groups):
            ordered = sorted(held, key=lambda parcel: parcel[1])
            if axis:
                old, new = starts(held), starts(ordered)
                boxes = [[Box((size(p),), (1,), at[p]) for at in (old, new)] for p in held]
                self._add(_Rearrangement([(a, b) for a, b in boxes]), sum(map(size, held)))
            peers = range(dist.get_world_size(group))
            leaving = [[p for p in ordered if ranks[p[1]][axis] == k] for k in peers]
            # A peer holds what this rank does, but from the senders at its own place on the axis.
            arriving = [
                [
                    (_moved(ranks, sender, axis, k), owner)
                    for sender, owner in leaving[ranks[me][axis]]
                ]
                for k in peers
            ]
            given, taken = ([sum(map(size, own)) for own in side] for side in (leaving, arriving))
            self._add(_Hop(group, meeting_device(group), given, taken), sum(given))
            held = [parcel for parcels in arriving for parcel in parcels]
        pairs, at = [], 0
        for sender, _ in held:
            for stack, places in zip(owned[me], parts_at, strict=True):
                pairs += boxes_of(stack, sender, at, places)
                at += stack.size_on(sender)
        self._add(_Rearrangement(pairs), at)

    def _add(self, move: _Hop | _Rearrangement, size_before: int) -> None:
        self._moves.append(move)
        self.sizes.append(size_before)

    @property
    def meeting_devices(self) -> set[str | None]:
        return {move.meets_on for move in self._moves if isinstance(move, _Hop)}

    def gather(self, stops: Sequence[Tensor], whole: Tensor, staging: Sequence[Tensor]) -> None:
        """`stops` have `sizes`. Where ranks meet on another device, `staging` has two there."""
        for move, pair in zip(self._moves, itertools.pairwise([*stops, whole]), strict=True):
            move.run(*pair, staging, back=False)

    def scatter(self, whole: Tensor, stops: Sequence[Tensor], staging: Sequence[Tensor]) -> None:
        way_back = itertools.pairwise([whole, *reversed(stops)])
        for move, pair in zip(reversed(self._moves), way_back, strict=True):
            move.run(*pair, staging, back=True)


def _moved(ranks: list[tuple[int, ...]], rank: int, axis: int, place: int) -> int:
    return bisect.bisect_left(ranks, (*ranks[rank][:axis], place, *ranks[rank][axis + 1 :]))
