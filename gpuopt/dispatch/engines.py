"""One optimizer's engines, one for each device, and the numbers that it keeps on those devices."""

from gpuopt import backends
from gpuopt.arrays import Array, Device, Library
from gpuopt.backends.protocol import Engine
from gpuopt.spec.table import MAX_SUMS


class Engines(dict[tuple[Device, str], Engine]):
    """By device and requested backend."""

    def __init__(self) -> None:
        self.backend_names: dict[Device, str] = {}  # Of the last step on each.
        self.status: dict[Device, tuple[Array, Array]] = {}  # The norm and the count of skips.
        self._sums: dict[Device, Array] = {}

    def add(self, library: Library, device: Device, requested: str, *, in_8bit: bool) -> None:
        backend = backends.choose(requested, library, device, in_8bit)
        self[device, requested] = backend.engine(library, device, *self.status_on(library, device))

    def status_on(self, library: Library, device: Device) -> tuple[Array, Array]:
        if device not in self.status:
            self.status[device] = (
                library.zeros((), "float64", device),
                library.zeros((), "int64", device),
            )
        return self.status[device]

    def sums_on(self, library: Library, device: Device, tensors: int) -> Array:
        if device not in self._sums or len(self._sums[device]) != tensors:
            self._sums[device] = library.zeros((tensors, MAX_SUMS + 1), "float64", device)
        return self._sums[device]
