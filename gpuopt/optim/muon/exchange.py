"""Brings the shards of each matrix to its owner, and the results back, by all-to-all."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpuopt.optim.muon.matrices import Stack


class Exchange:
    """One wave's. `shards` lie by owner, and what is `received` lies by sender.

    If the ranks meet on another device, `staging` has room there for those two, in that order.
    """

    def __init__(self, group: Any, owned: Sequence[Sequence[Stack]]) -> None:
        self._group = group
        me = dist.get_rank(group)
        self._mine = owned[me]
        self._to_owners = [sum(stack.size_on(me) for stack in stacks) for stacks in owned]
        self._from_ranks = [sum(s.size_on(rank) for s in self._mine) for rank in range(len(owned))]

    def gather(
        self, shards: Tensor, received: Tensor, whole: Tensor, staging: Sequence[Tensor] = ()
    ) -> None:
        self._all_to_all(received, shards, self._from_ranks, self._to_owners, staging)
        if self._mine:
            parts, places = self._parts_and_places(received, whole)
            torch._foreach_copy_(places, parts)

    def scatter(
        self, whole: Tensor, received: Tensor, shards: Tensor, staging: Sequence[Tensor] = ()
    ) -> None:
        if self._mine:
            torch._foreach_copy_(*self._parts_and_places(received, whole))
        self._all_to_all(shards, received, self._to_owners, self._from_ranks, staging[::-1])

    def _parts_and_places(
        self, received: Tensor, whole: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each shard as it travels, and its place in its matrices."""
        by_stack = []
        for stack, flat in zip(self._mine, whole.split([s.size for s in self._mine]), strict=True):
            assert stack.cut
            matrices = flat.view(stack.length, stack.recipe.rows, stack.recipe.columns)
            by_stack.append(matrices.split(list(stack.cut.extents), 1 if stack.cut.of_rows else 2))
        places = [place for of_rank in zip(*by_stack, strict=True) for place in of_rank]
        parts = received.split([place.numel() for place in places])
        return [part.view_as(place) for part, place in zip(parts, places, strict=True)], places

    def _all_to_all(
        self,
        into: Tensor,
        source: Tensor,
        taken: list[int],
        given: list[int],
        staging: Sequence[Tensor],
    ) -> None:
        if staging:
            sent, arrived = staging
            dist.all_to_all_single(arrived, sent.copy_(source), taken, given, self._group)
            into.copy_(arrived)
        else:
            dist.all_to_all_single(into, source, taken, given, self._group)
