"""The NumPy backend: the reference for the others, and the fallback without the extension."""

import math
from collections.abc import Sequence

import numpy as np

from gpuopt import arrays
from gpuopt.arrays import CPU, Device, Library
from gpuopt.backends.numpy.tensor import FlatTensor
from gpuopt.backends.protocol import Backend, Engine, Settings, Staged, Table
from gpuopt.backends.settings import host_value
from gpuopt.spec.table import MEASURE_STAGE, NORM_STAGE, PREVIEW_STAGE, UPDATE_STAGE, Variant


class NumpyEngine(Engine):
    def load(self, table: Table | Sequence[Staged], settings: Settings) -> list[Variant]:
        assert not isinstance(table, Table)
        settings.check_not_capturing()
        self._rules = [group.rule.with_floats(group.lr, host_value) for group in settings.groups]
        self._grad_scale = np.float64(host_value("grad_scale", settings.grad_scale))
        self._found_inf = host_value("found_inf", settings.found_inf)
        self._max_norm = settings.max_grad_norm
        self._sums = None if settings.sums is None else arrays.to_numpy(settings.sums)
        self._tensors = [FlatTensor(tensor) for tensor in table]
        return []

    @np.errstate(all="ignore")
    def run(self, stage: int) -> None:
        if stage == NORM_STAGE:
            self._measure_norm()
        elif stage in (PREVIEW_STAGE, MEASURE_STAGE):
            self._measure(stage)
        elif stage == UPDATE_STAGE:
            self._update()

    def _measure_norm(self) -> None:
        squares = sum(t.norm_weight * t.sum_of_squares() for t in self._tensors)
        arrays.to_numpy(self.norm)[...] = np.sqrt(squares) / self._grad_scale

    def _grad_factor(self) -> float | None:
        """What unscales and clips, or None for a step to skip."""
        norm = float(arrays.to_numpy(self.norm)) if self._max_norm else 0.0
        if self._found_inf or not math.isfinite(norm):
            return None
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        return float(clip / self._grad_scale)

    def _measure(self, stage: int) -> None:
        if self._sums is None or (factor := self._grad_factor()) is None:
            return
        for tensor in self._tensors:
            rule = self._rules[tensor.group]
            if stage == PREVIEW_STAGE:
                tensor.advance_factors(rule, factor)
            elif rule.formula.measures and not rule.is_idle:
                self._sums[tensor.position] = tensor.measure(rule, factor)

    def _update(self) -> None:
        tensors, self._tensors = self._tensors, []  # Holds no gradient alive.
        if (factor := self._grad_factor()) is None:
            arrays.to_numpy(self.skipped)[...] += 1
            return
        for tensor in tensors:
            totals = None if self._sums is None else self._sums[tensor.position].tolist()
            if not (rule := self._rules[tensor.group]).is_idle:
                tensor.update(rule, factor, totals)


class NumpyBackend(Backend):
    name = "numpy"
    engine_type = NumpyEngine

    def obstacle(self, library: Library, device: Device) -> str | None:
        return None if device == CPU else "it needs host memory"


BACKEND = NumpyBackend()
