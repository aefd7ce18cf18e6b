"""One tensor's factored second moment, for the NumPy backend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.backends.protocol import Cut
from gpuopt.rules.adafactor import Factoring


class Factors:
    """Making it advances the statistics, which are flat, or leaves their parts for ranks to sum.

    `g` has four dimensions: the matrices, their rows, their columns, and matrices that interleave.
    """

    def __init__(
        self,
        g: NDArray[Any],
        statistics: Sequence[NDArray[Any]],
        factoring: Factoring,
        cut: Cut | None,
    ) -> None:
        self._statistics, self._floor = statistics, factoring.floor
        matrices, height, width, depth = self._shape = g.shape
        cut = cut or Cut(height, width, (None, None), None, (True, True))
        squares = np.square(g, dtype=np.float64)
        means = squares.sum(2) / max(1, cut.whole_width), squares.sum(1) / max(1, cut.whole_height)
        self._fresh = []
        for old, mean, shared, leads in zip(statistics, means, cut.fresh, cut.leads, strict=False):
            kept = (1 - factoring.gain) * old.astype(np.float64) + factoring.gain * factoring.added
            self._fresh.append(old if shared is None else arrays.to_numpy(shared))
            if g.size:
                self._fresh[-1][:] = (kept if leads else 0) + factoring.gain * mean.reshape(-1)
        self._means = (
            np.zeros(matrices * depth) if cut.means is None else arrays.to_numpy(cut.means)
        )
        if g.size:
            rows = self._fresh[0].reshape(matrices, height, depth)
            self._means[:] = rows.sum(1, dtype=np.float64).reshape(-1) / cut.whole_height

    def keep(self) -> None:
        for statistic, fresh in zip(self._statistics, self._fresh, strict=True):
            statistic[:] = fresh

    def at(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """One over the root of the second moment."""
        matrix, row, column, layer = np.unravel_index(indices, self._shape)
        _, height, width, depth = self._shape
        root = np.sqrt(self._fresh[0][(matrix * height + row) * depth + layer], dtype=np.float64)
        if len(self._fresh) > 1:
            root *= np.sqrt(self._fresh[1][(matrix * width + column) * depth + layer])
            root /= np.sqrt(np.maximum(self._means[matrix * depth + layer], self._floor))
        dtype = self._fresh[0].dtype
        factors: NDArray[Any] = 1 / np.maximum(
            root, max(self._floor, 2 / float(np.finfo(dtype).max))
        )
        return factors.astype(dtype)
