"""Deals a step's matrices into waves, each of which fits the workspace, and among their owners."""

import itertools
from collections.abc import Iterator, Sequence

from gpuopt.optim.muon.iteration import Recipe
from gpuopt.optim.muon.matrices import Stack


def deal(stacks: Sequence[Stack], ranks: int, limit: int) -> Iterator[list[list[Stack]]]:
    """For each wave, the stacks that each rank owns: `limit` elements at most, or else one stack.

    Every rank must reach the same answer. Sorting gives the owners of a wave similar work.
    """
    owned: list[list[Stack]] = [[] for _ in range(ranks)]
    loads, sent = [0] * ranks, 0
    for stack in sorted(stacks, key=lambda stack: (-stack.weight_size, stack.recipes)):
        owner = loads.index(min(loads))
        # The first rank's shards are the largest, and with few rows it may hold them all.
        shard = stack.size_on(0)
        is_full = loads[owner] and loads[owner] + stack.size > limit
        if is_full or sent + shard > 2 * max(limit, stack.size, *loads):
            yield owned
            owned, loads, sent, owner = [[] for _ in range(ranks)], [0] * ranks, 0, 0
        owned[owner].append(stack)
        loads[owner] += stack.size
        sent += shard
    if any(owned):
        yield owned


def batches_of(stacks: Sequence[Stack]) -> tuple[list[tuple[Recipe, slice]], list[list[int]]]:
    """One owner's workspace: the elements of each recipe, and where each stack's parts start.

    Stacks of one recipe each keep the order that `deal` gave them.
    """
    parts = [(r, k, j) for k, stack in enumerate(stacks) for j, r in enumerate(stack.recipes)]
    parts.sort(key=lambda part: (-part[0].rows * part[0].columns, part[0]))
    batches, parts_at, end = [], [[0] * len(stack.recipes) for stack in stacks], 0
    for recipe, alike in itertools.groupby(parts, key=lambda part: part[0]):
        start = end
        for _, k, j in alike:
            parts_at[k][j] = end
            end += stacks[k].length * recipe.rows * recipe.columns
        batches.append((recipe, slice(start, end)))
    return batches, parts_at
