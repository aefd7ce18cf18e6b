"""Host memory that passes for a GPU's, so that steps across devices and libraries run anywhere."""

import numpy as np

from gpuopt import arrays, backends
from gpuopt.arrays.base import CUDA
from gpuopt.arrays.numpy import NumpyLibrary

DEVICE = arrays.Device(CUDA, 0)


class Remote(np.ndarray):
    pass


class RemoteLibrary(NumpyLibrary):
    name = "remote"

    def native_access(self, array_type):
        return lambda x: (x.ctypes.data, x.shape, x.strides, x.dtype, *DEVICE)

    def view(self, array):
        return super().view(array)._replace(device=DEVICE)

    def empty(self, *arguments):
        return super().empty(*arguments).view(Remote)


def install(monkeypatch):
    """`Remote` arrays then take the CuPy backend, whose PTX runs on the host."""
    library, usual = RemoteLibrary(), arrays.library_for
    monkeypatch.setattr(
        arrays, "library_for", lambda kind: library if kind is Remote else usual(kind)
    )
    monkeypatch.setattr(backends.named("triton"), "obstacle", lambda *_: "it needs torch")
    monkeypatch.setattr(backends.named("cupy"), "obstacle", lambda *_: None)
