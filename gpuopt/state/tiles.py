"""Takes large arrays a tile at a time, so that converting them needs a fixed scratch."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import CPU, Array, Shape

TILE_ELEMENTS = 1 << 20

Tile: TypeAlias = tuple[slice, ...]


def tiles(shape: Shape, order: Shape = (), units: Mapping[int, int] = {}) -> Iterator[Tile]:
    """They cut the slowest dimensions of `order` first, each at multiples of its unit."""
    if not all(shape):
        return
    sizes = list(shape)
    for dim in order or range(len(shape)):
        unit, rest = units.get(dim, 1), math.prod(sizes) // sizes[dim]
        if rest * sizes[dim] > TILE_ELEMENTS:
            sizes[dim] = max(unit, TILE_ELEMENTS // rest // unit * unit)
    cuts = (
        [slice(start, min(start + size, whole)) for start in range(0, whole, size)]
        for whole, size in zip(shape, sizes, strict=True)
    )
    yield from itertools.product(*cuts)


def on_host(array: Array) -> Array:
    """As NumPy's view where there is one, since that is far quicker to slice."""
    library = arrays.library_of(array)
    view = library.view(array)
    return library.to_numpy(array) if view.device == CPU and view.address else array


def read(array: Array, tile: Tile) -> NDArray[Any]:
    return arrays.to_numpy(array[(*tile, ...)])


def write(array: Array, tile: Tile, values: Array) -> None:
    library = arrays.library_of(array)
    arrays.assign(array[(*tile, ...)], library.sent_ahead(values, library.view(array).device))


def copy(destination: Array, source: Array) -> None:
    """Between libraries or devices, a copy passes through a temporary of its own size."""
    into, out_of = arrays.library_of(destination), arrays.library_of(source)
    view = into.view(destination)
    if into is out_of and view.device == out_of.view(source).device:
        into.copy(destination, source)
        return
    for tile in tiles(view.shape, view.memory_order() or ()):
        write(destination, tile, source[(*tile, ...)])
