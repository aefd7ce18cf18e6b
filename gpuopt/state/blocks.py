"""A slot's values, as floats or as 8-bit blocks, read and written by tiles on the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays, extension
from gpuopt.arrays import Array
from gpuopt.arrays.numpy import dtype_name
from gpuopt.spec import encodings, formats, table
from gpuopt.spec.encodings import Bytes
from gpuopt.spec.formats import SCALE_BLOCK
from gpuopt.spec.rule import Coding
from gpuopt.state import tiles
from gpuopt.state.tiles import Tile


class Floats:
    def __init__(self, values: Array) -> None:
        self.values = tiles.on_host(values)
        self.units: dict[int, int] = {}

    def read(self, tile: Tile) -> NDArray[Any]:
        return tiles.read(self.values, tile)


class Blocks:
    """They run along `dim`, or through the C order for None."""

    def __init__(
        self, codes: Array, scales: Array, coding: Coding, dim: int | None, threads: int
    ) -> None:
        self._codes, self._scales = tiles.on_host(codes), tiles.on_host(scales)
        self._coding, self._threads = coding, threads
        shape = tuple(codes.shape)
        if dim is None and (len(shape) == 1 or not shape[-1] % SCALE_BLOCK):
            dim = len(shape) - 1
        self._dim = dim
        # Blocks that run across dimensions can only be cut between the first one's rows.
        self.units = dict(list(enumerate(shape))[1:]) if dim is None else {dim: SCALE_BLOCK}

    def _scales_of(self, tile: Tile) -> Tile:
        if (dim := self._dim) is None:
            return tile[:1]
        blocks = slice(tile[dim].start // SCALE_BLOCK, -(-tile[dim].stop // SCALE_BLOCK))
        return (*tile[:dim], blocks, *tile[dim + 1 :])

    def _along(self, x: NDArray[Any], *, back: bool = False) -> NDArray[Any]:
        """With the blocks in the C order, or else back from it."""
        if self._dim is None or self._dim == x.ndim - 1:
            return x
        return np.moveaxis(x, -1, self._dim) if back else np.moveaxis(x, self._dim, -1)

    def _natively(
        self, values: NDArray[Any], codes: Bytes, scales: Bytes, *, encodes: bool
    ) -> bool:
        first, *rest = (x.ctypes.data for x in (values, codes, scales))
        dtype, blocks = table.dtype_code(dtype_name(values.dtype)), values.size // SCALE_BLOCK
        how = self._coding, extension.instruction_set()[0], self._threads
        return extension.native.recode(encodes, first, dtype, rest[0], rest[1], blocks, *how)

    def read(self, tile: Tile, into: NDArray[Any] | None = None) -> NDArray[Any]:
        """The result is `into`, where that can take the values as they come."""
        codes = np.ascontiguousarray(self._along(tiles.read(self._codes, tile)))
        scales = np.ascontiguousarray(self._along(tiles.read(self._scales, self._scales_of(tile))))
        if extension.missing or codes.size % SCALE_BLOCK:
            flat = encodings.decode_8bit(codes.reshape(-1), scales.reshape(-1), self._coding)
            return self._along(flat.reshape(codes.shape), back=True)
        is_narrow = into is not None and dtype_name(into.dtype) in ("float32", "bfloat16")
        if into is None or not (is_narrow and self._along(into).flags.c_contiguous):
            into = self._along(np.empty(codes.shape, np.float32), back=True)
        self._natively(self._along(into), codes, scales, encodes=False)
        return into

    def decode(self, destination: Array, order: arrays.Shape) -> None:
        destination = tiles.on_host(destination)
        for tile in tiles_of(tuple(destination.shape), order, self):
            into = destination[tile] if isinstance(destination, np.ndarray) else None
            if (values := self.read(tile, into)) is not into:
                tiles.write(destination, tile, values)

    def _in_place(self, tile: Tile, shape: arrays.Shape) -> tuple[Bytes, Bytes] | None:
        """The tile's codes and scales, if the native loops can write them where they are."""
        if not (isinstance(self._codes, np.ndarray) and isinstance(self._scales, np.ndarray)):
            return None
        codes, scales = map(self._along, (self._codes[tile], self._scales[self._scales_of(tile)]))
        fits = codes.shape == shape and codes.size == scales.size * SCALE_BLOCK
        is_dense = codes.flags.c_contiguous and scales.flags.c_contiguous
        return (codes, scales) if fits and is_dense else None

    def write(self, tile: Tile, values: NDArray[Any]) -> bool:
        """Rounds to nearest. False if every value is known to be finite."""
        is_native = dtype_name(values.dtype) in formats.FLOAT32_MATH
        values = np.ascontiguousarray(self._along(values), None if is_native else np.float32)
        if extension.missing or values.size % SCALE_BLOCK:
            flat, overflows = values.astype(np.float32).reshape(-1), True
            codes, scales = encodings.encode_8bit(flat, self._coding, encodings.HALFWAY)
        elif places := self._in_place(tile, values.shape):
            return self._natively(values, *places, encodes=True)
        else:
            codes, scales = (np.empty(values.size // n, np.uint8) for n in (1, SCALE_BLOCK))
            overflows = self._natively(values, codes, scales, encodes=True)
        lines = values.shape[:1] if self._dim is None else values.shape[:-1]
        tiles.write(self._codes, tile, self._along(codes.reshape(values.shape), back=True))
        scales = self._along(scales.reshape(*lines, -1), back=True)
        tiles.write(self._scales, self._scales_of(tile), scales)
        return overflows


def tiles_of(shape: arrays.Shape, order: arrays.Shape, *slots: Floats | Blocks) -> list[Tile]:
    """They split no block of any of `slots`."""
    units: dict[int, int] = {}
    for slot in slots:
        units |= {dim: max(unit, units.get(dim, 1)) for dim, unit in slot.units.items()}
    cut = list(tiles.tiles(shape, order, units))
    if len(shape) == 1 and cut and (tail := shape[0] % SCALE_BLOCK):  # NumPy takes a short block.
        (last,), end = cut.pop(), shape[0] - tail
        cut += [(slice(last.start, end),)] * (last.start < end) + [(slice(end, last.stop),)]
    return cut
