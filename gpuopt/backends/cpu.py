"""The native CPU backend: kernels/cpu, vectorised and threaded."""

from collections.abc import Sequence
from typing import Any

from gpuopt import extension
from gpuopt.arrays import CPU, Device, Library
from gpuopt.backends.protocol import Backend, Engine, Settings, Staged, Table
from gpuopt.backends.settings import SettingsPacker
from gpuopt.spec.table import PREVIEW_STAGE, UPDATE_STAGE, Variant


class CpuEngine(Engine):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._isa = extension.instruction_set()[0]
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
