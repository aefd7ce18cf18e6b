"""Small matrices of nearby shapes share their products, padded with zeros that stay zero."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuopt.optim.muon import iteration
from gpuopt.optim.muon.iteration import Recipe

# Beyond these, the products of one shape cost more than calling them does.
_MOST_ELEMENTS, _LONGEST_SHORT_SIDE = 1 << 15, 96


def _rounded(size: int) -> int:
    """Up to 8, 16, 32, 48, 64, 96, 128, 192 and so on."""
    unit = 8 if size <= 16 else max(16, 1 << ((size - 1).bit_length() - 2))
    return -(-size // unit) * unit


def padded(recipe: Recipe) -> Recipe | None:
    """It follows from the matrix's own shape, so the result does not depend on its companions."""
    shape = recipe.rows, recipe.columns
    rows, columns = map(_rounded, shape)
    is_small = recipe.rows * recipe.columns <= _MOST_ELEMENTS and min(shape) <= _LONGEST_SHORT_SIDE
    if not is_small or (rows, columns) == shape:
        return None
    return recipe._replace(rows=rows, columns=columns, factor=1)


class Member(NamedTuple):
    recipe: Recipe
    start: int  # In the wave's directions and results.
    length: int


class PaddedBatch(NamedTuple):
    recipe: Recipe
    members: list[Member]

    @property
    def size(self) -> int:
        return sum(m.length for m in self.members) * self.recipe.rows * self.recipe.columns

    def _views(self, in_wave: Tensor, in_batch: Tensor) -> list[tuple[Tensor, Tensor]]:
        strides = self.recipe.rows * self.recipe.columns, self.recipe.columns, 1
        pairs, wave_at, at = [], in_wave.storage_offset(), in_batch.storage_offset()
        for (rows, columns, *_), start, length in self.members:
            shape = length, rows, columns
            own = in_wave.as_strided(shape, (rows * columns, columns, 1), wave_at + start)
            pairs.append((own, in_batch.as_strided(shape, strides, at)))
            at += length * strides[0]
        return pairs

    def iterate(
        self, directions: Tensor, results: Tensor, scratch: Sequence[Tensor], *shared: Tensor
    ) -> None:
        """`scratch` takes the padded directions and results. `shared` is for the iteration."""
        inputs, outputs = (region[: self.size] for region in scratch)
        for own, with_zeros in self._views(directions, inputs.zero_()):
            with_zeros.copy_(own)
        iteration.iterate(self.recipe, inputs, outputs, *shared)
        for member, (own, found) in zip(self.members, self._views(results, outputs), strict=True):
            torch.mul(found, member.recipe.factor, out=own)


def padded_batches(batches: Sequence[tuple[Recipe, slice]], limit: int) -> list[PaddedBatch]:
    """Of those `batches` that are padded. Each has `limit` elements at most, or else one matrix."""
    found: list[PaddedBatch] = []
    unfilled: dict[Recipe, tuple[PaddedBatch, int]] = {}  # With the room that is left.
    for recipe, span in batches:
        if shared := padded(recipe):
            size, start = recipe.rows * recipe.columns, span.start
            while start < span.stop:
                batch, room = unfilled.get(shared, (None, 0))
                if batch is None or not room:
                    found.append(batch := PaddedBatch(shared, []))
                    room = max(1, limit // (shared.rows * shared.columns))
                length = min(room, (span.stop - start) // size)
                batch.members.append(Member(recipe, start, length))
                unfilled[shared], start = (batch, room - length), start + length * size
    return found
