"""torch tensors."""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch._subclasses.fake_tensor import FakeTensor

from gpuopt import extension
from gpuopt.arrays import pinned, torch_fields
from gpuopt.arrays.base import (
    CPU,
    CUDA,
    ROCM,
    Array,
    Device,
    Library,
    Shape,
    SparseRows,
    View,
    capture_elsewhere,
)
from gpuopt.errors import ArrayTypeError, ArrayValueError
from gpuopt.spec.formats import numpy_dtype

GPU_KIND = ROCM if torch.version.hip else CUDA
_THREADED = 32768  # From this many elements on, torch fills with OpenMP.
_LONG_COPY_BYTES = 1 << 22  # Such a copy far outlasts its wait, and is not worth pinning for.
_FAKE = "FakeTensorMode with real parameters"


def _torch_device(device: Device) -> torch.device:
    return torch.device("cpu") if device == CPU else torch.device("cuda", device.number)


def _holds_its_values(tensor_type: type[torch.Tensor]) -> bool:
    """False for wrapper subclasses, whose memory means what their own code says."""
    return tensor_type.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _tensor_of(array: NDArray[Any]) -> torch.Tensor:
    array = np.array(array, order="C")
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _active_tracer() -> str | None:
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._ops._len_torch_dispatch_stack_pre_dispatch():
        return "make_fx or torch.export"
    if not torch._C._len_torch_dispatch_stack():
        return None
    key = torch._C._TorchDispatchModeKey
    modes = {key.PROXY: "make_fx", key.FUNCTIONAL: "functionalization", key.FAKE: _FAKE}
    return next((name for mode, name in modes.items() if torch._C._get_dispatch_mode(mode)), None)


def _check_storage(tensor: torch.Tensor) -> None:
    if not (_holds_its_values(type(tensor)) and (size := tensor.numel())):
        return
    if not tensor.is_contiguous():
        size = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + size) * tensor.element_size()
    if (held := tensor.untyped_storage().nbytes()) < needed and not tensor._is_zerotensor():
        raise ArrayTypeError(
            f"an array has had its storage freed or shrunk: it needs {needed} bytes of {held}"
        )


class TorchLibrary(Library):
    name = "torch"
    has_streams = graphs_own_temporaries = True

    def native_access(self, array_type: type) -> object:
        if not _holds_its_values(array_type):
            return None
        fields = torch_fields.locate()
        return (torch.Tensor.__dlpack_c_exchange_api__, fields) if fields else self._describe

    def _describe(self, array: Array) -> tuple[Any, ...] | None:
        try:
            view = self.view(array)
        except TypeError:  # The careful path will name it.
            return None
        return view.address, view.shape, view.strides, view.dtype, *view.device

    def view(self, array: Array) -> View:
        if not (is_cpu := array.is_cpu) and not array.is_cuda:
            raise ArrayTypeError(
                f"an array is on {array.device}, but gpuopt runs on CPUs and on CUDA and ROCm GPUs"
            )
        if array.layout != torch.strided:
            raise ArrayTypeError(f"an array has layout {array.layout}, not a strided one")
        literal = _holds_its_values(type(array)) and not array.is_conj() and not array.is_neg()
        _check_storage(array)
        itemsize = array.element_size()
        return View(
            array.data_ptr() if literal else 0,
            tuple(array.shape),
            tuple([stride * itemsize for stride in array.stride()]),
            str(array.dtype).removeprefix("torch."),
            itemsize,
            CPU if is_cpu else Device(GPU_KIND, array.device.index),
        )

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def empty(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        order = tuple(range(len(shape))) if order is None else order
        with torch.inference_mode(False):  # State outlives the step that creates it.
            return torch.empty_permuted(
                shape, order, dtype=getattr(torch, dtype), device=_torch_device(device)
            )

    def zeros(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        array = self.empty(shape, dtype, device, order)
        if (
            device != CPU
            or extension.missing
            or type(array) is not torch.Tensor
            or _active_tracer()
        ):
            return array.zero_()
        extension.native.zero_memory(array.data_ptr(), array.nbytes, self.threads())
        return array

    def fill(self, array: Array, value: complex) -> None:
        pinned.wait_for(array)
        array.detach().fill_(value)

    def likeness(self, array: Array) -> Hashable | None:
        is_plain = (
            type(array) in (torch.nn.Parameter, torch.Tensor) and array.layout == torch.strided
        )
        if not is_plain or not array.is_contiguous() or hasattr(array, "_fsdp_flattened"):
            return None
        return array.shape, array.dtype, array.device

    def zeros_maker(self, shape: Shape, dtype: str, device: Device) -> Callable[[], Array]:
        if torch.is_inference_mode_enabled() or (device == CPU and math.prod(shape) >= _THREADED):
            return super().zeros_maker(shape, dtype, device)
        kind: torch.dtype = getattr(torch, dtype)
        return functools.partial(torch.zeros, shape, dtype=kind, device=_torch_device(device))

    def copy(self, destination: Array, source: Array) -> None:
        pinned.wait_for(destination, source)
        destination.detach().copy_(source.detach())

    def sent_ahead(self, source: Any, device: Device) -> Any:
        if device == CPU or source.nbytes >= _LONG_COPY_BYTES:
            return source
        if isinstance(source, np.ndarray):
            source = _tensor_of(source)
        if type(source) is not torch.Tensor or not source.is_cpu:
            return source
        pinned.wait_for(source)
        # torch's pinned allocator reuses a buffer only once the copy from it has ended.
        staged = torch.empty_like(source, pin_memory=True).copy_(source.detach())
        return staged.to(_torch_device(device), non_blocking=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        if isinstance(array, FakeTensor):
            raise ArrayTypeError("an array is fake, and has no values to read")
        if array.layout == torch.strided and not array.is_meta:
            _check_storage(array)
        pinned.wait_for(array)
        host = array.detach().cpu().resolve_conj().resolve_neg()
        if not _holds_its_values(type(host)):
            host = torch.empty(host.shape, dtype=host.dtype, device="cpu").copy_(host)
        # Through DLPack, because Tensor.numpy() makes the storage unresizable for good.
        if host.dtype == torch.bfloat16:
            return np.asarray(np.from_dlpack(host.view(torch.int16)).view(numpy_dtype("bfloat16")))
        return np.from_dlpack(host)

    def copy_from_numpy(self, destination: Array, source: NDArray[Any]) -> None:
        self.copy(destination, _tensor_of(source))

    def sparse_rows(self, grad: Array) -> SparseRows | None:
        if not grad.is_sparse:
            return None
        indices, values = grad._indices(), grad._values()
        leading = grad.shape[: len(indices)]
        entries, table_rows = values.shape[0], math.prod(leading)
        if table_rows >= 2**31 or entries >= 2**31:
            raise ArrayValueError(
                "an array has 2**31 or more sparse rows, which is past gpuopt's limit"
            )
        if values.dim() != 2:
            values = values.reshape(entries, math.prod(values.shape[1:]))
        # On the host NumPy is several times quicker with arrays this small.
        coordinates = indices if grad.is_cuda else np.from_dlpack(indices)
        rows = coordinates[0] if leading else coordinates.sum(0)
        for k in range(1, len(leading)):
            rows = rows * leading[k] + coordinates[k]
        if grad.is_cuda:
            keys = torch.arange(entries, device=grad.device).add_(rows, alpha=1 << 32)
            return SparseRows(values, keys.sort().values)
        if entries and rows.view(np.uint64).max() >= table_rows:
            raise ArrayValueError(f"an array has a sparse index outside its {table_rows} rows")
        return SparseRows(values, np.sort(rows << 32 | np.arange(entries)))

    def check_steps_are_real(self) -> None:
        if tracer := _active_tracer():
            raise RuntimeError(
                f"A gpuopt step cannot run under {tracer}, which would not see it: call step() "
                "outside, or use torch.compile"
            )

    def is_fake(self, array: Array) -> bool:
        return isinstance(self.local(array), FakeTensor) and _active_tracer() in (None, _FAKE)

    def mark_written(self, params: list[Array]) -> None:
        # So that backward through a graph built before the step raises.
        torch.autograd.graph.increment_version(params)

    def owns_memory_alone(self, array: Array) -> bool:
        storage = array.untyped_storage()
        # Memory from a file or another library cannot be resized, and other processes may hold
        # what is shared.
        is_foreign = not storage.resizable() or (array.is_cpu and storage.is_shared())
        is_foreign = is_foreign and not pinned.holds(array.data_ptr())
        unshared = torch.empty(0, device="cpu")
        probe = unshared.untyped_storage()
        counts = (
            (torch._C._storage_Use_Count(s._cdata), sys.getrefcount(s)) for s in (storage, probe)
        )
        is_alone = len(set(counts)) == 1
        return is_alone and not is_foreign and not array.is_inference()

    def threads(self) -> int:
        return torch.get_num_threads()

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        return super().on(device) if device == CPU else torch.cuda._DeviceGuard(device.number)

    def stream(self, device: Device) -> int:
        # As compiled code does: `current_stream` builds an object, which takes as long as a launch.
        return 0 if device == CPU else int(torch._C._cuda_getCurrentRawStream(device.number))

    def wait(self, device: Device) -> None:
        torch.cuda.current_stream(device.number).synchronize()

    def read_later(self, count: Array, device: Device) -> Callable[[], int | None]:
        if device == CPU:
            # Not `item`, so that a steady step shows no torch operation to profilers and modes.
            return lambda: ctypes.c_int64.from_address(count.data_ptr()).value
        host = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True)
        host.copy_(count, non_blocking=True)
        copied = torch.cuda.current_stream(device.number).record_event()
        return lambda: int(host.item()) if copied.query() else None

    def can_fetch(self, array: Array, param: Array) -> bool:
        try:
            return not array.is_cpu and self.view(array).address != 0
        except TypeError:  # Whoever reads it will name it.
            return False

    def fetch(self, alike: Sequence[Array]) -> list[Array]:
        joined = torch.cat([array.detach().reshape(-1) for array in alike]).cpu()
        parts = joined.split([array.numel() for array in alike])
        return [part.view(array.shape) for part, array in zip(parts, alike, strict=True)]

    def is_capturing(self, device: Device) -> bool:
        if device == CPU:
            return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if torch._C._cuda_getDevice() == device.number:
            return torch.cuda.is_current_stream_capturing()
        with self.on(device):
            capturing = torch.cuda.is_current_stream_capturing()
        if not capturing and torch.cuda.is_current_stream_capturing():
            raise capture_elsewhere(device)
        return capturing

    def new_pinned(
        self, shape: Shape, value: complex | None, dtype: str, gpu: Device, order: Shape
    ) -> Array:
        with torch.inference_mode(False):
            meta = torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device="meta")
            array = pinned.empty_like(meta, gpu.number)
        return array if value is None else array.fill_(value)

    def reserve_pinned(self, sizes: Sequence[int]) -> object:
        return pinned.Reservation(sizes)

    def is_pinned(self, view: View) -> bool:
        return view.device == CPU and (not view.size or pinned.holds(view.address))

    def give_to_graph(self, kept: object) -> bool:
        try:
            graph: Any = torch.cuda.CUDAGraph.get_currently_capturing_graph()
            graph.retain_object(kept, synchronize_before_release=True)
        except (AttributeError, RuntimeError):  # An older torch, or another library's capture.
            return False
        return True

    def check_capture_is_own(self, what: str) -> None:
        try:
            getattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph", bool)()  # Not in 2.11.
        except RuntimeError:
            raise RuntimeError(f"Only torch.cuda.graph can capture {what}") from None

    def alias(self, array: Array) -> object:
        return self.local(array).detach()  # Assigning to `.data` would free it.

    def upload(self, data: bytes, device: Device) -> tuple[Array, object]:
        if device == CPU:
            return super().upload(data, device)
        # torch's pinned allocator reuses a buffer only once the copy from it has ended.
        staged = torch.empty(len(data), dtype=torch.uint8, device="cpu", pin_memory=True)
        staged.numpy().data[:] = data
        return staged.to(_torch_device(device), non_blocking=True), staged


LIBRARY = TorchLibrary()
