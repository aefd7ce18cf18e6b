"""Finds the matrices in a parameter's memory."""

import itertools
import math
from typing import NamedTuple

from gpuopt import rules
from gpuopt.arrays import Shape
from gpuopt.errors import ArrayValueError
from gpuopt.optim.muon.iteration import Recipe
from gpuopt.optim.muon.shards import Cut, cut_of
from gpuopt.spec import formats
from gpuopt.state.parameter import Parameter


class Scattering(NamedTuple):
    """How a weight lies that must be put together into matrices. Stacked dimensions aside."""

    shape: Shape
    order: Shape  # In memory.
    outputs: int  # The dimension that has the matrices' rows.
    cut: Cut


class Stack(NamedTuple):
    """Weights that follow one another in memory. Each has a matrix for each recipe."""

    position: int
    first: int
    length: int
    recipes: tuple[Recipe, ...]
    scattering: Scattering | None

    @property
    def weight_size(self) -> int:
        return sum(recipe.rows * recipe.columns for recipe in self.recipes)

    @property
    def size(self) -> int:
        return self.length * self.weight_size

    def weight_size_on(self, rank: int) -> int:
        return (
            math.prod(self.scattering.cut.shape_on(rank)) if self.scattering else self.weight_size
        )

    def size_on(self, rank: int) -> int:
        return self.length * self.weight_size_on(rank)


def _order_within(param: Parameter, first_dim: int) -> Shape:
    """The memory order of one weight's dimensions. That among the weights changes nothing."""
    is_stacked = [dim < first_dim for dim in param.order if param.view.shape[dim] != 1]
    if is_stacked != sorted(is_stacked, reverse=True):
        raise ArrayValueError("an array has its matrices interleaved in memory: make it contiguous")
    return tuple(dim - first_dim for dim in param.order if dim >= first_dim)


def stacks_of(position: int, param: Parameter, limit: int) -> list[Stack]:
    """This rank's weights, in stacks of at most `limit` elements, or else of one weight."""
    rule = param.rule
    assert isinstance(rule, rules.Muon)
    first_dim, outputs, parts = rule.as_matrices(param.shape)
    if len(param.view.shape) != len(param.shape) or not all(param.shape):
        return []  # Outside its mesh, or empty.
    shape, count = param.shape[first_dim:], math.prod(param.view.shape[:first_dim])
    columns = math.prod(shape) // shape[outputs]
    recipes = tuple(
        Recipe(rows, columns, rule.triples, rule.eps, rule.rate_factor(rows, columns))
        for rows in parts
    )
    cut, order = cut_of(param, first_dim), _order_within(param, first_dim)
    spanned, scattering = [dim for dim in order if shape[dim] != 1], None
    if not cut and outputs not in spanned[1:] and len(set(parts)) == 1:
        count, recipes = count * len(parts), recipes[:1]
    elif not cut and outputs not in spanned[:-1] and len(parts) == 1:
        recipes = (recipes[0]._replace(rows=columns, columns=parts[0]),)
    else:
        scattering = Scattering(shape, order, outputs, cut or Cut.whole(shape))
    one = Stack(position, 0, 1, recipes, scattering)
    most = max(1, limit // one.size)
    if param.format.state == formats.EIGHT_BIT:  # A stack must begin with a block.
        sizes = map(one.size_on, range(len(cut.runs) if cut else 1))
        unit = formats.SCALE_BLOCK // math.gcd(formats.SCALE_BLOCK, *sizes)
        most = max(unit, most - most % unit)
    return [one._replace(first=k, length=min(most, count - k)) for k in range(0, count, most)]


class Box(NamedTuple):
    """Some elements of a flat array, as the arguments of `as_strided`."""

    shape: Shape
    strides: Shape
    offset: int


def _box(length: int, whole: Shape, order: Shape, start: int, spans: list[range]) -> Box:
    """Of `length` weights that follow one another from `start`."""
    strides = [
        math.prod(whole[d] for d in order[order.index(dim) + 1 :]) for dim in range(len(whole))
    ]
    start += sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    return Box((length, *map(len, spans)), (math.prod(whole), *strides), start)


def boxes_of(stack: Stack, rank: int, shard_at: int, parts_at: list[int]) -> list[tuple[Box, Box]]:
    """Pairs of the same elements: in a rank's shard of the stack, and in its parts' matrices."""
    assert stack.scattering
    shape, order, outputs, cut = stack.scattering
    by_rows = outputs, *(dim for dim in range(len(shape)) if dim != outputs)
    bounds = itertools.pairwise(itertools.accumulate((r.rows for r in stack.recipes), initial=0))
    pairs = []
    for (low, high), part_at in zip(bounds, parts_at, strict=True):
        spans = [
            _shared_spans(runs, range(low, high) if dim == outputs else range(shape[dim]))
            for dim, runs in enumerate(cut.runs[rank])
        ]
        part = (*shape[:outputs], high - low, *shape[outputs + 1 :])
        for corner in itertools.product(*spans):
            in_shard, in_part = map(list, zip(*corner, strict=True))
            shard = _box(stack.length, cut.shape_on(rank), order, shard_at, in_shard)
            pairs.append((shard, _box(stack.length, part, by_rows, part_at, in_part)))
    return pairs


def _shared_spans(runs: tuple[range, ...], part: range) -> list[tuple[range, range]]:
    """Where the indices that both have lie in the shard, and in the part."""
    spans, held = [], 0
    for run in runs:
        low, high = max(run.start, part.start), min(run.stop, part.stop)
        if low < high:
            at = held + low - run.start
            spans.append((range(at, at + high - low), range(low - part.start, high - part.start)))
        held += len(run)
    return spans
