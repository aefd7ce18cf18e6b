"""What the Triton and CuPy backends share: the tables on the device and the order of launches."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gpuopt.arrays import Array, Device, Library
from gpuopt.arrays.base import ROCM
from gpuopt.backends import formulas
from gpuopt.backends.protocol import Backend, Engine, Job, Plan
from gpuopt.backends.settings import SettingsPacker
from gpuopt.spec import table
from gpuopt.spec.rule import Formula, Traversal
from gpuopt.spec.table import Batch, Variant


@dataclass(frozen=True)
class PartialNorms:
    grad: str
    traversal: Traversal


@dataclass(frozen=True)
class TotalNorm:
    pass


@dataclass(frozen=True)
class Prepare:
    formulas: tuple[Formula, ...]  # Those in the table. Triton compiles no others.


# A function on the GPU, with all that it is compiled for. A variant stands for its update.
Kernel: TypeAlias = PartialNorms | TotalNorm | Prepare | Variant
Arguments: TypeAlias = tuple[int, int, int, int, int]
# Takes the number of blocks, the kernel's five integers and the stream. Its device is current.
Launcher: TypeAlias = Callable[[int, Arguments, int], None]


class Tuning(NamedTuple):
    """Launch parameters. Only `python -m perf sweep` varies them, on scratch tensors."""

    warps: int = 4
    evict_first: bool = False  # Marks bulk loads and stores as evict-first.


class GpuBackend(Backend):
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

    def engine(self, library: Library, device: Device, norm: Array, skipped: Array) -> Engine:
        return GpuEngine(self, library, device, norm, skipped)


@dataclass
class _Resident:
    """Device memory that belongs to one stream or one graph, so it is never reused across them."""

    stream: int
    revision: int = -1
    row_count: int = 0
    partial_count: int = 0
    batches: Sequence[Batch] = ()
    prepare: Prepare = Prepare(())
    packed_settings: bytes = b""
    scratch_bytes: int = 0
    addresses: dict[str, int] = field(default_factory=dict)
    owners: dict[str, object] = field(default_factory=dict)


def _variant(
    formula: int, weight: int, grad: int, state: int, master: bool, sparse: bool
) -> Variant:
    names = table.DTYPES
    return Variant(
        formulas.BY_INDEX[formula], names[weight], names[grad], names[state], master, sparse
    )


class GpuEngine(Engine):
    def __init__(
        self, backend: GpuBackend, library: Library, device: Device, norm: Array, skipped: Array
    ) -> None:
        super().__init__(library, device, norm, skipped)
        self._backend = backend
        self._packer = SettingsPacker(self, by_address=True)
        self._eager: _Resident | None = None

    def load(self, job: Job) -> list[Variant]:
        assert isinstance(job.work, Plan)
        settings = self._packer.pack(job)
        resident = self._resident = self._choose_resident(job.capturing)
        resident.owners["numbers"] = self._packer.referenced
        if resident.revision != job.work.revision:
            self._upload_table(resident, job.work)
        if resident.packed_settings != settings:
            resident.packed_settings = b""  # In case a signal's handler raises in between.
            self._upload(resident, "settings", settings)
            resident.packed_settings = settings
        self._chunk_size = job.work.chunk_size
        return [batch.variant for batch in resident.batches if not batch.deferred]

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

    def _upload_table(self, resident: _Resident, plan: Plan) -> None:
        resident.revision = -1
        blob, resident.row_count, resident.partial_count, batches = plan.tables.contents(plan.table)
        resident.batches = [Batch._make((_variant(*codes), *rest)) for codes, *rest in batches]
        # HIP counts a grid's threads in 32 bits. Only sparse rows can need so many blocks.
        most = 2**32 // (32 * self._backend.tuning.warps)
        if self.device.kind == ROCM and any(b.chunk_count >= most for b in resident.batches):
            raise ValueError(f"an AMD GPU cannot update {most:,} or more sparse rows in one step")
        present = {batch.variant.formula for batch in resident.batches}
        resident.prepare = Prepare(tuple(sorted(present, key=formulas.INDEX.__getitem__)))
        self._upload(resident, "rows", blob)
        needed = resident.row_count * table.PREPARED_BYTES + resident.partial_count * 8
        if needed > resident.scratch_bytes:
            scratch = resident.owners["scratch"] = self.library.empty(
                (needed,), "uint8", self.device
            )
            resident.addresses["scratch"], resident.scratch_bytes = (
                self.library.address(scratch),
                needed,
            )
        resident.revision = plan.revision

    def _launch(self, kernel: Kernel, blocks: int, *arguments: int) -> None:
        if blocks:
            a, b, c, d, e = arguments
            self._backend.launcher(kernel, self.device)(
                blocks, (a, b, c, d, e), self._resident.stream
            )

    def _launch_batch(self, kernel: Kernel, blocks: int, batch: Batch, scratch: int) -> None:
        rows = self._resident.addresses["rows"]
        starts = rows + self._resident.row_count * table.ROW_BYTES + batch.first_start * 4
        first_row = rows + batch.first_row * table.ROW_BYTES
        self._launch(kernel, blocks, first_row, starts, scratch, batch.row_count, self._chunk_size)

    def measure_norm(self) -> None:
        resident = self._resident
        partials = resident.addresses["scratch"] + resident.row_count * table.PREPARED_BYTES
        with self.library.on(self.device):
            for batch in resident.batches:
                own = partials + batch.first_partial * 8
                self._launch_batch(
                    PartialNorms(batch.variant.grad, batch.variant.traversal),
                    batch.partial_count,
                    batch,
                    own,
                )
            self._launch(
                TotalNorm(),
                1,
                partials,
                resident.addresses["settings"],
                resident.partial_count,
                0,
                0,
            )

    def update(self) -> None:
        resident = self._resident
        rows, settings, prepared = (resident.addresses[k] for k in ("rows", "settings", "scratch"))
        blocks = -(-resident.row_count // (32 * self._backend.tuning.warps))
        with self.library.on(self.device):
            arguments = rows, settings, prepared, resident.row_count, self._packer.rate_bits
            self._launch(resident.prepare, blocks, *arguments)
            for batch in resident.batches:
                if not batch.deferred:
                    own = prepared + batch.first_row * table.PREPARED_BYTES
                    self._launch_batch(batch.variant, batch.chunk_count, batch, own)
