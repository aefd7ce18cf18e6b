"""Runs the PTX that Triton and NVRTC produce for sm_90 on the host, behind the real dispatcher.

Each kernel is translated to C++ (translate.py), in which a block's threads are coroutines
(machine.h). kernel.py compiles and launches it, and drivers.py stands in for the GPU.
docs/development.md says what this can and cannot show.
"""

from gpuopt import backends
from gpuopt.arrays import CPU
from tests.support.ptx import drivers


def install():
    """From here on, the Triton and CuPy backends take host arrays."""
    drivers.install_triton()
    drivers.install_cupy()
    for name in ("triton", "cupy"):
        backends.named(name).obstacle = lambda _, device: None if device == CPU else "not the host"
