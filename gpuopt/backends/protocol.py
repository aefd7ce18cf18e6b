"""What the dispatcher and a backend know of each other."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from gpuopt.arrays import Array, Device, Library, Shape
from gpuopt.spec.rule import Number
from gpuopt.spec.table import PREVIEW_STAGE, UPDATE_STAGE, Variant
from gpuopt.state.parameter import Group, Parameter

if TYPE_CHECKING:
    from gpuopt._native import Binder


class Table(NamedTuple):
    """One device's rows and sweeps, which native code holds."""

    binder: "Binder"
    number: int
    revision: int
    chunk_size: int


class Cut(NamedTuple):
    """How ranks have cut a factored tensor's matrices: `Cut` in kernels/planner.h."""

    whole_height: int
    whole_width: int
    fresh: tuple[Array | None, Array | None]  # Where the rows and columns go, if ranks sum them,
    means: Array
    leads: tuple[bool, bool]  # and whether this rank brings in their old values.


class Staged(NamedTuple):
    """A tensor for the backend that needs no table. Its arrays are dense, in `order`."""

    param: Parameter
    position: int
    group: int
    seed: int  # From `shard_seed`.
    norm_weight: float
    order: Shape
    written: dict[str, Array]  # "weight", "step" and the state.
    grad: Array
    keys: Array | None  # Of a sparse gradient.
    cut: Cut | None


@dataclass(slots=True)
class Settings:
    """What holds for one device's whole step."""

    groups: Sequence[Group]
    max_grad_norm: float | None
    grad_scale: Number
    found_inf: Number
    counts_skips: bool
    capturing: bool
    sums: Array | None = None  # If a formula measures: a row of `table.Totals` for each position.

    def check_not_capturing(self) -> None:
        """For the backends that run on the host."""
        if self.capturing:
            raise RuntimeError("A CUDA graph cannot capture the step of a parameter on the CPU")


class Engine(abc.ABC):
    """Runs one optimizer's steps on one device."""

    def __init__(
        self, backend: "Backend", library: Library, device: Device, norm: Array, skipped: Array
    ) -> None:
        self.backend, self.library, self.device = backend, library, device
        self.norm, self.skipped = norm, skipped

    @abc.abstractmethod
    def load(self, table: Table | Sequence[Staged], settings: Settings) -> Sequence[Variant]:
        """Does all that can fail, and writes nothing. Returns the variants compiled on demand."""

    def hand_over_memory(self) -> object:
        """What the step that was just loaded for a capture reads. The caller must keep it alive."""
        raise NotImplementedError

    @abc.abstractmethod
    def run(self, stage: int) -> None:
        """That of the norm writes this device's to `norm`. Later ones find the global one there."""

    def run_from_preview(self) -> None:
        """Up to the update, for a step that has nothing to do between these stages."""
        for stage in range(PREVIEW_STAGE, UPDATE_STAGE + 1):
            self.run(stage)


class Backend(abc.ABC):
    name: str
    engine_type: type[Engine]

    def __init__(self) -> None:
        # (device, variant, with clipping) for each check against NumPy that has passed.
        self.verified: set[tuple[Device, Variant, bool]] = set()

    @abc.abstractmethod
    def obstacle(self, library: Library, device: Device) -> str | None:
        """Why this backend cannot update such arrays, and what to install."""

    def engine(self, library: Library, device: Device, norm: Array, skipped: Array) -> Engine:
        return self.engine_type(self, library, device, norm, skipped)
