"""Muon's Newton-Schulz iteration on a batch of matrices of one shape, as torch's products."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuopt.rules import Triple

# From the third iteration on, the Gram matrix has its eigenvalues around this. With it taken off
# the diagonal, bfloat16 rounds smaller numbers, which halves the error on full-rank input.
_CENTRE = 0.5
REHEARSAL_ELEMENTS = 128


class Recipe(NamedTuple):
    """Matrices of one shape and one recipe share their products."""

    rows: int
    columns: int
    triples: tuple[Triple, ...]
    eps: float
    factor: float  # Multiplies the result.


def dtype_for(device: torch.device, arithmetic: torch.dtype) -> torch.dtype:
    """The most accurate dtype in which the device multiplies at its full speed."""
    if arithmetic == torch.float64:
        return arithmetic
    if device.type == "cuda":
        # Some AMD GPUs flush float16's subnormals, which normalised matrices are full of.
        unsafe = torch.version.hip or torch.backends.cuda.matmul.allow_fp16_accumulation
        return torch.bfloat16 if unsafe else torch.float16
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return torch.bfloat16 if native and torch.backends.mkldnn.enabled else torch.float32


@functools.lru_cache(maxsize=256)
def _runs(recipe: Recipe, dtype: torch.dtype) -> list[int]:
    """How many iterations go by between one product with the matrix itself and the next.

    A longer run saves work on an oblong matrix, since it stays with the small Gram matrix. But its
    rounding errors grow by the square of the first coefficient at each iteration.
    """
    steps = len(recipe.triples)
    short, long = sorted((recipe.rows, recipe.columns))
    if 2 * long <= 3 * short or steps < 2:
        return [1] * steps
    if dtype != torch.bfloat16:
        return [2, *(min(3, steps - done) for done in range(2, steps, 3))]
    # Past these limits, bfloat16 would be less accurate than one iteration at a time.
    if short < 128 or max(a for a, _, _ in recipe.triples) > 3.5:
        return [1] * steps
    return [2, *[1] * (steps - 4), 2] if steps >= 5 else [2, *[1] * (steps - 2)]


def spare_elements(recipe: Recipe, dtype: torch.dtype) -> int:
    """What `iterate` needs for each matrix, beside its input and its result."""
    squares = 4 if max(_runs(recipe, dtype), default=1) > 1 else 2
    return recipe.rows * recipe.columns + squares * min(recipe.rows, recipe.columns) ** 2


def _add_to_diagonal(square: Tensor, number: float) -> Tensor:
    if number:
        square.diagonal(0, 1, 2).add_(number)
    return square


def _run(
    x: Tensor, triples: Sequence[Triple], centre: float, squares: Sequence[Tensor]
) -> tuple[Tensor, float]:
    """Q and k such that these iterations turn the wide `x` into (Q + k I) x."""
    gram, z, *rest = squares
    if centre:
        _add_to_diagonal(gram.zero_(), -centre).baddbmm_(x, x.mT)
    else:
        torch.bmm(x, x.mT, out=gram)
    for done, (a, b, c) in enumerate(triples):
        # The polynomial a + b R + c R R is k + Z, in terms of gram = R - centre.
        k = a + b * centre + c * centre**2
        torch.baddbmm(gram, gram, gram, beta=b + 2 * c * centre, alpha=c, out=z)
        if len(triples) == 1:
            return z, k
        q, spare = rest
        if done == 0:
            _add_to_diagonal(q.copy_(z), k)
        else:
            rest = [torch.baddbmm(q, q, z, beta=k, out=spare), q]
        if done + 1 < len(triples):
            r = _add_to_diagonal(gram, centre)
            half = torch.baddbmm(r, r, z, beta=k, out=rest[1])
            _add_to_diagonal(torch.baddbmm(half, z, half, beta=k, out=gram), -centre)
    return rest[0], 0


def rehearse(scratch: Tensor) -> None:
    """The first product on a thread or stream allocates memory of its own, and so may fail."""
    x, gram = scratch[:REHEARSAL_ELEMENTS].zero_().view(2, 1, 8, 8)
    torch.bmm(x, x.mT, out=gram)


def iterate(
    recipe: Recipe, directions: Tensor, result: Tensor, spare: Tensor, norms: Tensor
) -> None:
    """All four are flat. It overwrites `directions`, which is normalised before it is rounded."""
    shape = -1, recipe.rows, recipe.columns
    each = directions.view(shape)
    # Row by row: the CPU's one long sum falls short by 1%, and a steep polynomial then diverges.
    of_rows = norms[: len(each) * recipe.rows].view(*each.shape[:2], 1)
    of_matrices = norms[-len(each) :].view(-1, 1, 1)
    torch.linalg.vector_norm(each, dim=2, keepdim=True, out=of_rows)
    torch.linalg.vector_norm(of_rows, dim=1, keepdim=True, out=of_matrices)
    each.div_(of_matrices.clamp_(min=max(recipe.eps, torch.finfo(each.dtype).tiny)))

    runs, side = _runs(recipe, result.dtype), min(recipe.rows, recipe.columns)
    spare = spare[: len(each) * spare_elements(recipe, result.dtype)]
    squares = spare[len(result) :].view(-1, len(each), side, side).unbind()
    x, other = result.view(shape), spare[: len(result)].view(shape)
    if len(runs) % 2:  # So that the last product lands in `result`.
        x, other = other, x
    x.copy_(each)
    if not runs:
        x.mul_(recipe.factor)
    is_tall, done = recipe.rows > recipe.columns, 0
    for length in runs:
        centre = _CENTRE if done >= 2 and x.dtype == torch.bfloat16 else 0
        triples, done = recipe.triples[done : done + length], done + length
        q, k = _run(x.mT if is_tall else x, triples, centre, squares)
        factor = recipe.factor if done == len(recipe.triples) else 1
        left, right = (x, q.mT) if is_tall else (q, x)
        torch.baddbmm(x if k else other, left, right, beta=k * factor, alpha=factor, out=other)
        x, other = other, x
