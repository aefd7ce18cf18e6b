"""The array libraries. Each is imported only once one of its arrays has been seen."""

import functools
import importlib
import sys
from typing import Any

from numpy.typing import NDArray

from gpuopt.arrays.base import CPU, Array, Device, Library, Shape, SparseRows, View
from gpuopt.errors import ArrayTypeError

__all__ = ["CPU", "Array", "Device", "Library", "Shape", "SparseRows", "View"]

# Module, array class and our module for it. Subclasses come first.
_LIBRARIES = (
    ("numpy", "ndarray", "numpy"),
    ("torch.distributed.tensor", "DTensor", "dtensor"),
    ("torch", "Tensor", "torch"),
    ("cupy", "ndarray", "cupy"),
)


def named(name: str) -> Library:
    library: Library = importlib.import_module(f"gpuopt.arrays.{name}").LIBRARY
    return library


@functools.cache
def library_for(array_type: Any) -> Library | None:
    for module, class_name, ours in _LIBRARIES:
        base = getattr(sys.modules.get(module), class_name, None)
        if base is not None and issubclass(array_type, base):
            return named(ours)
    return None


def library_of(array: Array) -> Library:
    array_type: Any = type(array)
    library = library_for(array_type)
    if library is None:
        raise ArrayTypeError(f"an array is a {array_type.__name__}, not an array")
    return library


def assign(destination: Array, source: Array) -> None:
    """Copies by index, between any two libraries."""
    into, out_of = library_of(destination), library_of(source)
    if into is out_of:
        into.copy(destination, source)
    else:
        into.copy_from_numpy(destination, out_of.to_numpy(source))


def to_numpy(array: Array) -> NDArray[Any]:
    return library_of(array).to_numpy(array)


def converted(
    source: Array, library: Library, dtype: str, device: Device, order: Shape | None = None
) -> Array:
    """A new array with `source`'s values."""
    result = library.empty(tuple(source.shape), dtype, device, order)
    assign(result, source)
    return result


def copy_beside(source: Array, other: Array) -> Array:
    """A copy in the library, dtype and device of `other`."""
    library = library_of(other)
    view = library.view(other)
    return converted(source, library, view.dtype, view.device)
