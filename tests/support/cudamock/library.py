"""The mock's native library, and what a test can ask of it."""

import ctypes

from tests.support.cudamock import RUNTIME

native = ctypes.PyDLL(RUNTIME)
native.cudamock_enqueue.argtypes = ctypes.c_void_p, ctypes.py_object
native.cudamock_reaches.argtypes = (ctypes.c_void_p,)
native.cudaGetErrorString.restype = ctypes.c_char_p


def waits() -> int:
    """How often the host has waited for work that was still pending."""
    return native.cudamock_waits()


def launches() -> int:
    """How many kernels Triton and CuPy have launched or captured."""
    return native.cudamock_launches()


def allocations() -> int:
    """How often the caching allocators have asked CUDA for device memory."""
    return native.cudamock_allocations()
