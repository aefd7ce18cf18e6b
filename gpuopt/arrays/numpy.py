"""NumPy arrays."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt.arrays.base import CPU, Array, Device, Library, Shape, View, empty_in_order
from gpuopt.errors import ArrayTypeError
from gpuopt.spec.formats import numpy_dtype


@functools.lru_cache(maxsize=64)  # NumPy works the name out in Python, each time.
def dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name if dtype.isnative else f"byte-swapped {dtype.name}"


class NumpyLibrary(Library):
    name = "numpy"

    def native_access(self, array_type: type) -> object:
        return None if hasattr(array_type, "mask") else "numpy"

    def view(self, array: Array) -> View:
        if hasattr(type(array), "mask"):
            raise ArrayTypeError("an array is a masked array, whose mask would be ignored")
        address = array.ctypes.data
        dtype = dtype_name(array.dtype)
        return View(
            address, array.shape, array.strides, dtype, array.itemsize, CPU, array.flags.writeable
        )

    def empty(self, shape: Shape, dtype: str, device: Device, order: Shape | None = None) -> Array:
        return empty_in_order(np, shape, numpy_dtype(dtype), order)

    def likeness(self, array: Array) -> Hashable | None:
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous
        return (array.shape, array.dtype) if is_plain else None

    def zeros_maker(self, shape: Shape, dtype: str, device: Device) -> Callable[[], Array]:
        return functools.partial(np.zeros, shape, numpy_dtype(dtype))

    def copy(self, destination: Array, source: Array) -> None:
        destination[...] = source

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def copy_from_numpy(self, destination: Array, source: NDArray[Any]) -> None:
        destination[...] = source


LIBRARY = NumpyLibrary()
