"""The NumPy backend: the reference for the others, and the fallback without the extension."""

import math

import numpy as np

from gpuopt import arrays
from gpuopt.arrays import CPU, Array, Device, Library
from gpuopt.backends.numpy.tensor import FlatTensor
from gpuopt.backends.protocol import Backend, Engine, Job, Plan
from gpuopt.backends.settings import host_value
from gpuopt.spec.table import Variant


class NumpyEngine(Engine):
    def load(self, job: Job) -> list[Variant]:
        assert not isinstance(job.work, Plan)
        job.check_not_capturing()
        self._rules = [group.rule.with_floats(group.lr, host_value) for group in job.groups]
        self._grad_scale = np.float64(host_value("grad_scale", job.grad_scale))
        self._found_inf = host_value("found_inf", job.found_inf)
        self._max_norm = job.max_grad_norm
        self._tensors = [FlatTensor(work) for work in job.work]
        return []

    @np.errstate(all="ignore")
    def measure_norm(self) -> None:
        squares = sum(t.norm_weight * t.sum_of_squares() for t in self._tensors)
        arrays.to_numpy(self.norm)[...] = np.sqrt(squares) / self._grad_scale

    @np.errstate(all="ignore")
    def update(self) -> None:
        tensors, self._tensors = self._tensors, []  # Holds no gradient alive.
        norm = float(arrays.to_numpy(self.norm)) if self._max_norm else 0.0
        if self._found_inf or not math.isfinite(norm):
            arrays.to_numpy(self.skipped)[...] += 1
            return
        clip = min(1.0, self._max_norm / (norm + 1e-6)) if self._max_norm else 1.0
        for tensor in tensors:
            tensor.update(self._rules[tensor.group], float(clip / self._grad_scale))


class NumpyBackend(Backend):
    name = "numpy"

    def obstacle(self, library: Library, device: Device) -> str | None:
        return None if device == CPU else "it needs host memory"

    def engine(self, library: Library, device: Device, norm: Array, skipped: Array) -> Engine:
        return NumpyEngine(library, device, norm, skipped)


BACKEND = NumpyBackend()
