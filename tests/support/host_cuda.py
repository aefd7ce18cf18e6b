"""The CuPy backend with its kernels' C++ compiled for the host, where sanitizers can watch it."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import gpuopt.backends.cupy
from gpuopt.arrays import CPU
from gpuopt.backends.cupy import compiler
from gpuopt.backends.gpu import GpuBackend

SHIM = Path(__file__).with_name("host_shim.h")
CACHE = Path(__file__).parents[2] / "build" / "host_cuda"
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing"]
_WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-Wno-unused-but-set-parameter"]
# AddressSanitizer must be loaded first, so test_sanitizers.py gives it a process of its own.
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "--param=asan-stack=0"]


class HostCudaBackend(GpuBackend):
    name = "cupy"

    def __init__(self, sources):
        super().__init__()
        self._sources = sources

    def obstacle(self, library, device):
        return None if device == CPU else "the emulation needs host memory"

    def build(self, kernel, device):
        source = f"""
            #include "{SHIM}"
            #include "cuda/kernels.cuh"
            extern "C" void launch(unsigned blocks, const long long* arguments) {{
              shim::launch({compiler.kernel_name(kernel)}, blocks, arguments);
            }}"""
        launch = ctypes.CDLL(str(self._compile(source))).launch

        def run(blocks, arguments, stream):
            launch(blocks, (ctypes.c_longlong * 5)(*arguments))

        return run

    def _compile(self, source):
        flags = [
            *_FLAGS,
            *_WARNINGS,
            *_SANITIZERS,
            *compiler.macros(self.tuning),
            "-fno-gnu-unique",
        ]
        headers = [SHIM, *sorted(self._sources.rglob("*.*h"))]
        text = repr([source, flags, [header.read_text() for header in headers]])
        library = CACHE / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.so"
        if not library.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # Test workers share the cache.
                built = Path(folder, "kernel.so")
                command = ["g++", *flags, f"-I{self._sources}", "-x", "c++", "-", "-o", built]
                plain = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
                subprocess.run(command, input=source, text=True, check=True, env=plain)
                built.replace(library)
        return library


def install(sources):
    gpuopt.backends.cupy.BACKEND = HostCudaBackend(sources)
