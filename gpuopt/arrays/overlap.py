"""Finds arrays that really share bytes. Interleaved views, like two column ranges, do not."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuopt.arrays import View


def _bounds(view: View) -> tuple[int, int]:
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return (
        view.address + sum(r for r in reaches if r < 0),
        view.address + sum(r for r in reaches if r > 0) + view.itemsize,
    )


def _outline(view: View) -> Any:
    # NumPy solves for overlap from the addresses alone, so device memory is never touched.
    interface = {
        "data": (view.address, True),
        "shape": view.shape,
        "strides": view.strides,
        "typestr": f"|V{view.itemsize}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


# Interleaved parameters are looked at in every step, and take a comparison per pair.
@functools.lru_cache(maxsize=4)
def first_overlap(views: tuple[View, ...]) -> tuple[int, int] | None:
    """The positions of two views that share a byte, in order."""
    spans = sorted((*_bounds(v), k) for k, v in enumerate(views) if v.address and v.size)
    outline = functools.cache(lambda k: _outline(views[k]))
    reaching: list[tuple[int, int]] = []
    for begin, end, k in spans:
        reaching = [span for span in reaching if span[0] > begin]
        for _, other in reaching:
            if np.shares_memory(outline(k), outline(other)):
                return min(k, other), max(k, other)
        reaching.append((end, k))
    return None


def may_be_overwritten(read: Sequence[View], written: Sequence[View]) -> list[bool]:
    """For each of `read`, whether its range of bytes meets a written one."""
    spans = sorted(_bounds(view) for view in written if view.address and view.size)
    furthest = [0, *itertools.accumulate((end for _, end in spans), max)]
    return [
        furthest[bisect.bisect_left(spans, (end,))] > begin for begin, end in map(_bounds, read)
    ]
