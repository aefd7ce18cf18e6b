"""The native CPU backend: kernels/cpu, vectorised and threaded."""

import os
from collections.abc import Sequence
from typing import Any

from gpuopt import extension
from gpuopt.arrays import CPU, Device, Library
from gpuopt.backends.protocol import Backend, Engine, Settings, Staged, Table
from gpuopt.backends.settings import SettingsPacker
from gpuopt.spec.table import PREVIEW_STAGE, UPDATE_STAGE, Variant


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
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._isa = extension.native.instruction_sets().index(instruction_set())
        self._packer = SettingsPacker(self, by_address=False)

    def load(self, table: Table | Sequence[Staged], settings: Settings) -> list[Variant]:
        assert isinstance(table, Table)
        settings.check_not_capturing()
        self._run = table.binder.run_on_cpu
        packed = self._packer.pack(settings)
        self._arguments = table.number, packed, self._isa, self.library.threads()
        return []

    def run(self, stage: int) -> None:
        self._run(*self._arguments, stage, stage)

    def run_from_preview(self) -> None:
        self._run(*self._arguments, PREVIEW_STAGE, UPDATE_STAGE)


class CpuBackend(Backend):
    name = "cpu"
    engine_type = CpuEngine

    def obstacle(self, library: Library, device: Device) -> str | None:
        return extension.missing if device == CPU else "it needs host memory"


BACKEND = CpuBackend()
