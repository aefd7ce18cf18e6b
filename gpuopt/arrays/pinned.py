"""An arena of pinned host memory, for state that a GPU's kernels stream over the bus.

torch rounds each pinned allocation up to a power of two, so the arena takes slabs of such sizes,
and cuts tensors out of them. Each has a storage of its own, and so is saved without its slab.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpuopt import extension

_ALIGNMENT = 256
_SMALLEST_SLAB, _LARGEST_SLAB = 1 << 16, 1 << 31  # A larger tensor gets a slab of its own.

_lock = threading.RLock()
_gpus: set[int] = set()  # Those that have had state here.
_slabs: "weakref.WeakSet[_Slab]" = weakref.WeakSet()
_reservations: "weakref.WeakSet[Reservation]" = weakref.WeakSet()
_ranges: dict[int, int] = {}  # The start and the end of each slab.
_retired: list[torch.Tensor] = []


def wait() -> None:
    """Until the host may touch the memory. A capture cannot wait, and nor can a forked child."""
    if not (_ranges or _retired) or torch.cuda._is_in_bad_fork():
        return
    if not torch.cuda.is_current_stream_capturing():
        retired = len(_retired)
        for number in list(_gpus):  # Whole devices, since a graph may be replayed on any stream.
            torch.cuda.synchronize(number)
        del _retired[:retired]


def holds(address: int) -> bool:
    return any(start <= address < end for start, end in list(_ranges.items()))


def wait_for(*tensors: torch.Tensor) -> None:
    for tensor in tensors if _ranges else ():
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
        if is_plain and holds(tensor.data_ptr()):
            return wait()


def _retire(memory: torch.Tensor) -> None:
    """torch knows nothing of our kernels, and would hand the memory out again at once."""
    del _ranges[memory.data_ptr()]
    extension.native.set_pinned(list(_ranges.items()))
    _retired.append(memory)
    wait()


class _Slab:
    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.free, self._end = size, memory.data_ptr() + size
        _ranges[memory.data_ptr()] = self._end
        extension.native.set_pinned(list(_ranges.items()))
        weakref.finalize(self, _retire, memory).atexit = False
        _slabs.add(self)

    def cut(self, size: int) -> "_Piece":
        piece = _Piece(self, self._end - self.free, size)
        self.free -= _padded(size)
        return piece


class _Piece:
    """NumPy, and torch after it, keep this alive for as long as they use its memory."""

    def __init__(self, slab: _Slab, address: int, size: int) -> None:
        self._slab = slab
        self.__array_interface__: dict[str, Any] = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _new_slab(size: int, remaining: int) -> _Slab:
    """For a piece of `size`, and as much of all that remains as fills a power of two."""
    least = max(_SMALLEST_SLAB, 1 << (size - 1).bit_length())
    for wanted in (max(least, min(_LARGEST_SLAB, 1 << remaining.bit_length() - 1)), least):
        try:
            return _Slab(wanted)
        except RuntimeError as error:
            failure = error
    raise torch.OutOfMemoryError(
        f"state_device='cpu' needs {remaining / 1e9:.2f} GB more of pinned host memory, which the "
        "driver refused: free some of the host's memory, or narrow the state with state_dtype"
    ) from failure


def _take(size: int, remaining: int) -> _Piece:
    for reservation in _reservations:
        if reservation.pieces.get(size):
            return reservation.pieces[size].pop()
    roomy = [slab for slab in _slabs if slab.free >= size]
    slab = min(roomy, key=lambda slab: slab.free) if roomy else _new_slab(size, remaining)
    return slab.cut(size)


class Reservation:
    """Memory for arrays that are about to be made. Knowing all their sizes, it wastes little."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.pieces: dict[int, list[_Piece]] = defaultdict(list)
        ordered = sorted(filter(None, sizes), reverse=True)
        remaining = sum(map(_padded, ordered))
        with _lock:
            for size in ordered:
                self.pieces[size].append(_take(size, remaining))
                remaining -= _padded(size)
            _reservations.add(self)


def empty_like(meta: torch.Tensor, gpu: int) -> torch.Tensor:
    """With the shape, dtype and strides of a dense tensor."""
    if not meta.nbytes:
        return torch.empty_like(meta, device="cpu")
    with _lock:
        piece = _take(meta.nbytes, meta.nbytes)
        _gpus.add(gpu)
    storage = torch.from_numpy(np.asarray(piece)).untyped_storage()
    return meta.new_empty(0, device="cpu").set_(storage, 0, meta.shape, meta.stride())
