"""What the Triton and CuPy backends share: the tables on the device and the order of launches."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gpuopt.arrays import Device
from gpuopt.arrays.base import ROCM
from gpuopt.backends import formula_index
from gpuopt.backends.protocol import Backend, Engine, Settings, Staged, Table
from gpuopt.backends.settings import SettingsPacker
from gpuopt.spec.rule import Formula, SweepKind, Traversal
from gpuopt.spec.table import (
    DTYPES,
    MAX_SUMS,
    MEASURE_STAGE,
    NORM_STAGE,
    PREPARED_BYTES,
    PREVIEW_STAGE,
    ROW_BYTES,
    UPDATE_STAGE,
    Sweep,
    Variant,
)


@dataclass(frozen=True)
class PartialNorms:
    grad: str
    traversal: Traversal


@dataclass(frozen=True)
class TotalNorm:
    pass


@dataclass(frozen=True)
class Measure:
    variant: Variant


@dataclass(frozen=True)
class TotalSums:
    pass


@dataclass(frozen=True)
class Factor:
    kind: SweepKind
    grad: str


@dataclass(frozen=True)
class Prepare:
    formulas: tuple[Formula, ...]  # Those in the table. Triton compiles no others.
    previews: bool = False  # Then it advances nothing.


# A function on the GPU, with all that it is compiled for. A variant stands for its update.
Kernel: TypeAlias = PartialNorms | TotalNorm | Measure | TotalSums | Factor | Prepare | Variant
Arguments: TypeAlias = tuple[int, int, int, int, int]
# Takes the number of blocks, the kernel's five integers and the stream. Its device is current.
Launcher: TypeAlias = Callable[[int, Arguments, int], None]


class Tuning(NamedTuple):
    """Launch parameters. Only `python -m perf sweep` varies them, on scratch tensors."""

    warps: int = 4
    evict_first: bool = False  # Marks bulk loads and stores as evict-first.


class _Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: Arguments


@dataclass
class _Resident:
    """Device memory that belongs to one stream or one graph, so it is never reused across them."""

    stream: int
    revision: int = -1
    row_count: int = 0
    tensor_count: int = 0  # The rows after these are pieces.
    norm_partials: int = 0
    factor_bytes: int = 0
    formulas: tuple[Formula, ...] = ()
    variants: Sequence[Variant] = ()
    launches: dict[int, list[_Launch]] = field(default_factory=dict)  # The sweeps, by stage.
    packed_settings: bytes = b""
    scratch_bytes: int = 0
    addresses: dict[str, int] = field(default_factory=dict)
    owners: dict[str, object] = field(default_factory=dict)

    @property
    def partials(self) -> int:
        return self.addresses["scratch"] + self.row_count * PREPARED_BYTES + self.factor_bytes

    def launch_of(self, sweep: Sweep, chunk_size: int) -> _Launch:
        rows, variant = self.addresses["rows"], sweep.variant
        starts = rows + self.row_count * ROW_BYTES + sweep.first_start * 4
        kernel: Kernel = variant
        last = chunk_size
        scratch = self.addresses["scratch"] + sweep.first_row * PREPARED_BYTES
        if sweep.kind is SweepKind.NORM:
            kernel = PartialNorms(variant.grad, variant.traversal)
            scratch = self.partials + sweep.first_partial * 8
        elif sweep.kind is SweepKind.MEASURE:
            kernel, last = Measure(variant), self.partials + sweep.first_partial * 8 * MAX_SUMS
        elif sweep.kind is SweepKind.FACTOR:
            kernel = Factor(sweep.kind, variant.grad)
        elif sweep.kind > SweepKind.FACTOR:  # These read no gradient.
            kernel = Factor(sweep.kind, "float64" if variant.grad == "float64" else "float32")
        arguments = rows + sweep.first_row * ROW_BYTES, starts, scratch, sweep.row_count, last
        return _Launch(kernel, sweep.block_count, arguments)


def _sweep(
    kind: int, stage: int, codes: tuple[int, int, int, int, bool, bool], *rest: int
) -> Sweep:
    formula, weight, grad, state, master, sparse = codes
    dtypes = DTYPES[weight], DTYPES[grad], DTYPES[state]
    variant = Variant(formula_index.BY_INDEX[formula], *dtypes, master, sparse)
    return Sweep(SweepKind(kind), stage, variant, *rest)


class GpuEngine(Engine):
    backend: "GpuBackend"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._packer = SettingsPacker(self, by_address=True)
        self._eager: _Resident | None = None

    def load(self, table: Table | Sequence[Staged], settings: Settings) -> Sequence[Variant]:
        assert isinstance(table, Table)
        packed = self._packer.pack(settings)
        resident = self._resident = self._choose_resident(settings.capturing)
        resident.owners["numbers"] = self._packer.referenced
        if resident.revision != table.revision:
            self._upload_table(resident, table)
        if resident.packed_settings != packed:
            resident.packed_settings = b""  # In case a signal's handler raises in between.
            self._upload(resident, "settings", packed)
            resident.packed_settings = packed
        return resident.variants

    def hand_over_memory(self) -> object:
        owners, self._resident.owners = self._resident.owners, {}
        return owners, self.norm, self.skipped

    def _choose_resident(self, capturing: bool) -> _Resident:
        stream = self.library.stream(self.device)
        if capturing:
            return _Resident(stream)
        if self._eager is None or self._eager.stream != stream:
            self._eager = _Resident(stream)
        return self._eager

    def _upload(self, resident: _Resident, name: str, data: bytes) -> None:
        # Always to fresh memory: a kernel still in flight may be reading the old table.
        with self.library.on(self.device):
            array, host_buffer = self.library.upload(data, self.device)
        resident.addresses[name] = self.library.address(array)
        resident.owners[name] = array, host_buffer

    def _upload_table(self, resident: _Resident, table: Table) -> None:
        resident.revision = -1
        blob, *sizes, codes = table.binder.contents(table.number)
        resident.row_count, resident.tensor_count, resident.factor_bytes = sizes
        sweeps = [_sweep(*own) for own in codes]
        # HIP counts a grid's threads in 32 bits. Sparse rows and stacked matrices get a block each.
        most = 2**32 // (32 * self.backend.tuning.warps)
        if self.device.kind == ROCM and any(sweep.block_count >= most for sweep in sweeps):
            raise ValueError(
                f"an AMD GPU cannot update {most:,} or more sparse rows or matrices at once"
            )
        present = {sweep.variant.formula for sweep in sweeps}
        resident.formulas = tuple(sorted(present, key=formula_index.INDEX.__getitem__))
        resident.variants = [*dict.fromkeys(s.variant for s in sweeps if s.stage != NORM_STAGE)]
        resident.norm_partials = sum(s.block_count for s in sweeps if s.stage == NORM_STAGE)
        self._upload(resident, "rows", blob)
        measured = sum(s.block_count for s in sweeps if s.kind is SweepKind.MEASURE) * MAX_SUMS
        needed = resident.row_count * PREPARED_BYTES + resident.factor_bytes
        needed += max(resident.norm_partials, measured) * 8
        if needed > resident.scratch_bytes:
            scratch = self.library.empty((needed,), "uint8", self.device)
            resident.owners["scratch"], resident.scratch_bytes = scratch, needed
            resident.addresses["scratch"] = self.library.address(scratch)
        resident.launches = {}
        for sweep in sweeps:
            if not sweep.block_count and sweep.kind >= SweepKind.FACTOR:
                continue
            launch = resident.launch_of(sweep, table.chunk_size)
            resident.launches.setdefault(sweep.stage, []).append(launch)
        resident.revision = table.revision

    def _launch(self, kernel: Kernel, blocks: int, arguments: Arguments) -> None:
        if blocks:
            self.backend.launcher(kernel, self.device)(blocks, arguments, self._resident.stream)

    def run(self, stage: int) -> None:
        resident, settings = self._resident, self._resident.addresses["settings"]
        with self.library.on(self.device):
            if stage in (PREVIEW_STAGE, UPDATE_STAGE):
                self._prepare(previews=stage == PREVIEW_STAGE)
            for launch in resident.launches.get(stage, ()):
                self._launch(*launch)
                if stage == MEASURE_STAGE and isinstance(launch.kernel, Measure):
                    rows, starts, _, row_count, partials = launch.arguments
                    self._launch(TotalSums(), row_count, (rows, starts, partials, settings, 0))
            if stage == NORM_STAGE:
                count = resident.norm_partials
                self._launch(TotalNorm(), 1, (resident.partials, settings, count, 0, 0))

    def _prepare(self, *, previews: bool) -> None:
        resident, at = self._resident, self._resident.addresses
        rows = resident.row_count if previews else resident.tensor_count
        blocks = -(-rows // (32 * self.backend.tuning.warps))
        arguments = at["rows"], at["settings"], at["scratch"], rows, self._packer.rate_bits
        self._launch(Prepare(resident.formulas, previews), blocks, arguments)


class GpuBackend(Backend):
    engine_type = GpuEngine

    def __init__(self) -> None:
        super().__init__()
        self.tuning = Tuning()
        self._launchers: dict[tuple[Device, Kernel, Tuning], Launcher] = {}

    @abc.abstractmethod
    def build(self, kernel: Kernel, device: Device) -> Launcher:
        """Called with `device` current."""

    def launcher(self, kernel: Kernel, device: Device) -> Launcher:
        key = device, kernel, self.tuning
        if key not in self._launchers:
            self._launchers[key] = self.build(kernel, device)
        return self._launchers[key]
