"""Any other library's arrays, as NumPy or CuPy views of the same memory."""

from typing import Any

import numpy as np

from gpuopt import arrays, extension
from gpuopt.arrays.base import CUDA, HOST, Array
from gpuopt.errors import ArrayTypeError, ArrayValueError
from gpuopt.spec.formats import numpy_dtype

_PINNED, _MANAGED = 3, 13


class _Exported:
    """Passes a producer's capsule on, and notes what the consumer would not."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.is_bfloat16 = False
        self.is_writable = False

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, **request: Any) -> Any:
        capsule = self._array.__dlpack__(**request)
        if not extension.missing:
            self.is_writable = extension.native.capsule_is_writable(capsule)
            self.is_bfloat16 = extension.native.relabel_bfloat16(capsule)
        return capsule


def view_of(array: Array, *, writable: bool) -> Array:
    if writable and type(array).__module__.startswith("jax"):
        raise ArrayTypeError(
            "an array is an immutable JAX array: use gpuopt.jax, which returns new parameters"
        )
    if not hasattr(array, "__dlpack__"):
        # Arithmetic on 0-d arrays gives these.
        if not writable and isinstance(array, float | np.generic):
            return np.asarray(array)
        raise ArrayTypeError(f"an array is a {type(array).__name__}, not an array")
    exported = _Exported(array)
    kind, number = exported.__dlpack_device__()
    if kind in (HOST, _PINNED):
        view = np.from_dlpack(exported)
        exported.is_writable |= bool(extension.missing and view.flags.writeable)
    elif kind in (CUDA, _MANAGED):
        import cupy

        # CuPy passes its current stream, and the producer makes that stream wait for its own work.
        with cupy.cuda.Device(number):
            if arrays.named("cupy").is_capturing(arrays.Device(CUDA, number)):
                raise ArrayTypeError(
                    "an array is of another library, so its step ends with a wait, which a CUDA "
                    "graph cannot capture: pass a cupy.from_dlpack view"
                )
            view = cupy.from_dlpack(exported)
    else:
        raise ArrayTypeError(
            f"an array is on DLPack device type {int(kind)}, but gpuopt takes host and CUDA memory"
        )
    if writable and not exported.is_writable:
        raise ArrayValueError(
            "an array is read-only, or exported by DLPack before 1.0, which cannot say that it is "
            "writable. For immutable arrays, see gpuopt.jax"
        )
    return view.view(numpy_dtype("bfloat16")) if exported.is_bfloat16 else view


def finish_work_on(views: list[Array]) -> None:
    """DLPack cannot make a producer's stream wait for ours, so the host waits."""
    for number in {view.device.id for view in views if not isinstance(view, np.ndarray)}:
        arrays.named("cupy").wait(arrays.Device(CUDA, number))
