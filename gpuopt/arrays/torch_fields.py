"""Finds where torch keeps the two facts about a tensor that DLPack leaves out.

They are whether it is lazily negated or conjugated, and how far its storage reaches. Asking through
Python at every step would double the host's time. So each field is located once, by
comparing sample tensors' memory with what torch says of them. Nothing is assumed: if a field is not
found exactly once, tensors are described in Python.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch


class Fields(NamedTuple):
    """Byte offsets, for `TorchFields` in kernels/bindings/reader.h."""

    implementation: int  # In the Python object.
    keys: int  # In the TensorImpl.
    storage: int
    storage_data: int  # In the StorageImpl.
    storage_bytes: int
    lazy_keys: int  # Not an offset: the bits of `keys` that negate or conjugate.


# How far into each object to look, which is no further than its size in torch 2.13.
_TENSOR_BYTES, _STORAGE_BYTES = 176, 56


def _keys(tensor: torch.Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


@functools.cache
def locate() -> Fields | None:
    plain = torch.empty(3, dtype=torch.complex64, device="cpu")
    negated, conjugated = plain._neg_view(), plain.conj()
    samples = [plain, negated, conjugated, torch.empty(7, device="cpu")[2:]]

    def offsets(
        start: Callable[[torch.Tensor], int], size: int, value: Callable[[torch.Tensor], int]
    ) -> list[int]:
        return [
            at
            for at in range(0, size, 8)
            if all(ctypes.c_uint64.from_address(start(t) + at).value == value(t) for t in samples)
        ]

    def implementation(tensor: torch.Tensor) -> int:
        return tensor._cdata

    def storage(tensor: torch.Tensor) -> int:
        return int(tensor.untyped_storage()._cdata)

    found = [
        offsets(id, torch._C.TensorBase.__basicsize__, implementation),
        # The keys come last, and torch 2.11's object is one word longer.
        offsets(implementation, _TENSOR_BYTES, _keys)
        or offsets(implementation, _TENSOR_BYTES + 8, _keys),
        offsets(implementation, _TENSOR_BYTES, storage),
        # The allocator's own pointer, which follows, is often equal.
        offsets(storage, _STORAGE_BYTES, lambda t: t.untyped_storage().data_ptr())[:1],
        offsets(storage, _STORAGE_BYTES, lambda t: t.untyped_storage().nbytes()),
    ]
    if any(len(places) != 1 for places in found):
        return None
    lazy_keys = (_keys(negated) | _keys(conjugated)) & ~_keys(plain)
    return Fields._make([*(places[0] for places in found), lazy_keys])
