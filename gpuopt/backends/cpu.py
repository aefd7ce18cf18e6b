"""The native CPU backend: kernels/cpu, vectorised and threaded."""

import os

from gpuopt import extension
from gpuopt.arrays import CPU, Array, Device, Library
from gpuopt.backends.protocol import Backend, Engine, Job, Plan
from gpuopt.backends.settings import SettingsPacker
from gpuopt.spec.table import Variant


def instruction_set() -> str:
    """The fastest that this processor has, or the one named by GPUOPT_CPU_ISA."""
    supported = extension.native.instruction_sets()
    name = os.environ.get("GPUOPT_CPU_ISA") or supported[0]
    if name not in supported:
        raise ValueError(
            f"GPUOPT_CPU_ISA is {name!r}, but this processor runs {', '.join(supported)}"
        )
    return name


class CpuEngine(Engine):
    def __init__(self, library: Library, device: Device, norm: Array, skipped: Array) -> None:
        super().__init__(library, device, norm, skipped)
        self._isa = extension.native.instruction_sets().index(instruction_set())
        self._packer = SettingsPacker(self, by_address=False)

    def load(self, job: Job) -> list[Variant]:
        assert isinstance(job.work, Plan)
        job.check_not_capturing()
        self._tables = job.work.tables
        self._arguments = job.work.table, self._packer.pack(job), self._isa, self.library.threads()
        return []

    def measure_norm(self) -> None:
        self._tables.cpu_norm(*self._arguments)

    def update(self) -> None:
        self._tables.cpu_update(*self._arguments)


class CpuBackend(Backend):
    name = "cpu"

    def obstacle(self, library: Library, device: Device) -> str | None:
        return extension.missing if device == CPU else "it needs host memory"

    def engine(self, library: Library, device: Device, norm: Array, skipped: Array) -> Engine:
        return CpuEngine(library, device, norm, skipped)


BACKEND = CpuBackend()
