"""Chooses a backend for a device."""

import importlib
import warnings

from gpuopt.arrays import CPU, Device, Library
from gpuopt.backends.protocol import Backend

_AUTO_ON_GPU = ("triton", "cupy")
# That format comes nearest to a GPU's issue rate, and CUDA's loop has a tenth fewer instructions.
_AUTO_FOR_8BIT = ("cupy", "triton")


def named(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"gpuopt.backends.{name}").BACKEND
    return backend


def choose(requested: str, library: Library, device: Device, in_8bit: bool = False) -> Backend:
    on_gpu = _AUTO_FOR_8BIT if in_8bit else _AUTO_ON_GPU
    automatic = ("cpu", "numpy") if device == CPU else on_gpu
    obstacles: list[str] = []
    for name in automatic if requested == "auto" else (requested,):
        obstacle = named(name).obstacle(library, device)
        if obstacle is None:
            if name == "numpy" and obstacles:
                warnings.warn(
                    f"Using the slow NumPy backend: {obstacles[0]}", RuntimeWarning, stacklevel=2
                )
            return named(name)
        obstacles.append(
            f"backend {name!r} cannot run on {library.name} arrays on {device}: {obstacle}"
        )
    raise RuntimeError("; ".join(obstacles))
