"""CuPy arrays."""

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from gpuopt.arrays.base import (
    CPU,
    CUDA,
    Array,
    Device,
    Library,
    Shape,
    View,
    capture_elsewhere,
    empty_in_order,
)
from gpuopt.spec.formats import numpy_dtype


def _describe(array: Array) -> tuple[Any, ...]:
    memory = array.data
    return memory.ptr, array.shape, array.strides, array.dtype, CUDA, memory.device_id


def _captures(stream: Any) -> bool:
    return bool(stream.ptr and stream.is_capturing())


def _on_device(source: Array, device: Any) -> Array:
    """A copy in the order of both devices' current streams, which CuPy's own would not keep."""
    with source.device:
        source = source if source.flags.c_contiguous else source.copy("C")
        sender = cupy.cuda.get_current_stream()
        ready = sender.record()
    with device:
        receiver = cupy.cuda.get_current_stream()
        copy = cupy.empty(source.shape, source.dtype)
        receiver.wait_event(ready)
        cupy.cuda.runtime.memcpyPeerAsync(
            copy.data.ptr, device.id, source.data.ptr, source.device.id, copy.nbytes, receiver.ptr
        )
        arrived = receiver.record()
    with source.device:  # Until then, nothing may overwrite the source or reuse its memory.
        sender.wait_event(arrived)
    return copy


class CupyLibrary(Library):
    name = "cupy"
    has_streams = True

    def native_access(self, array_type: type) -> object:
        return _describe

    def view(self, array: Array) -> View:
        address, shape, strides, dtype, *device = _describe(array)
        return View(address, shape, strides, dtype.name, dtype.itemsize, Device(*device))

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def empty(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        with self.on(device):
            return empty_in_order(cupy, shape, numpy_dtype(dtype), order)

    def zeros(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        array = self.empty(shape, dtype, device, order)
        with self.on(device):
            array.data.memset_async(0, array.nbytes)
        return array

    def fill(self, array: Array, value: complex) -> None:
        with array.device:
            array.fill(value)

    def copy(self, destination: Array, source: Array) -> None:
        if source.device != destination.device:
            source = _on_device(source, destination.device)
        with destination.device:
            cupy.copyto(destination, source, casting="unsafe")

    def to_numpy(self, array: Array) -> NDArray[Any]:
        with array.device:
            host: NDArray[Any] = array.get()
        return host

    def copy_from_numpy(self, destination: Array, source: NDArray[Any]) -> None:
        with destination.device:
            uploaded = cupy.array(np.array(source, destination.dtype, order="C"))
            cupy.copyto(destination, uploaded)

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any] = cupy.cuda.Device(device.number)
        return context

    def stream(self, device: Device) -> int:
        return 0 if device == CPU else int(cupy.cuda.get_current_stream(device.number).ptr)

    def wait(self, device: Device) -> None:
        with self.on(device):
            cupy.cuda.get_current_stream().synchronize()

    def read_later(self, count: Array, device: Device) -> Callable[[], int | None]:
        with self.on(device):
            host = np.frombuffer(cupy.cuda.alloc_pinned_memory(8), np.int64, 1).reshape(())
            count.get(out=host, blocking=False)
            copied = cupy.cuda.get_current_stream().record()
        # As CuPy's own uploads do: if we let go first, the copy would land in a reused buffer.
        cupy.cuda.pinned_memory._add_to_watch_list(copied, host)
        return lambda: int(host) if copied.done else None

    def is_capturing(self, device: Device) -> bool:
        if device != CPU and _captures(cupy.cuda.get_current_stream(device.number)):
            return True
        if _captures(cupy.cuda.get_current_stream()):
            raise capture_elsewhere(device)
        return False

    def upload(self, data: bytes, device: Device) -> tuple[Array, object]:
        if not self.is_capturing(device):
            # This copies through a fresh pinned buffer, and keeps it until the copy ends.
            # Not asarray, which on unified memory would point at `data` itself.
            return cupy.array(np.frombuffer(data, np.uint8)), None
        pinned = cupy.cuda.alloc_pinned_memory(len(data))
        ctypes.memmove(pinned.ptr, data, len(data))
        array = cupy.empty(len(data), np.uint8)
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(
            array.data.ptr, pinned.ptr, len(data), runtime.memcpyHostToDevice, self.stream(device)
        )
        return array, pinned


LIBRARY = CupyLibrary()
