"""Compiles kernels/cuda with NVRTC. Needs no driver.

CuPy's RawKernel is no use here: it forces -ftz=true, and its cache ignores included files.
"""

import hashlib
import importlib.util
from pathlib import Path

from gpuopt.backends.cupy import disk_cache
from gpuopt.backends.gpu import Factor, Kernel, Measure, PartialNorms, Prepare, TotalNorm, Tuning
from gpuopt.spec.table import Variant, dtype_code

FLAGS: tuple[str, ...] = ("--std=c++17", "--fmad=false")
_PROGRAM = '#include "cuda/kernels.cuh"'


def source_folder() -> Path:
    """The device sources, which are installed beside the extension."""
    spec = importlib.util.find_spec("gpuopt._native")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent / "device_sources"


def _as_type(variant: Variant) -> str:
    weight, grad, state = map(dtype_code, (variant.weight, variant.grad, variant.state))
    formula = f"gpuopt::formulas::{variant.formula.name}"
    return f"gpuopt::cuda::Static<{formula}, {weight}, {grad}, {state}, {variant.master:d}>"


def kernel_name(kernel: Kernel) -> str:
    """The C++ expression for a kernel in kernels/cuda/kernels.cuh."""
    if isinstance(kernel, Variant):
        return f"gpuopt::cuda::update_{'sparse' if kernel.sparse else 'dense'}<{_as_type(kernel)}>"
    if isinstance(kernel, Measure):
        return f"gpuopt::cuda::measure<{_as_type(kernel.variant)}>"
    if isinstance(kernel, PartialNorms):
        return f"gpuopt::cuda::partial_norms<{dtype_code(kernel.grad)}, {kernel.traversal:d}>"
    if isinstance(kernel, Factor):
        return f"gpuopt::cuda::{kernel.kind.name.lower()}<{dtype_code(kernel.grad)}>"
    if isinstance(kernel, Prepare):
        return f"gpuopt::cuda::prepare<{kernel.previews:d}>"
    return f"gpuopt::cuda::total_{'norm' if isinstance(kernel, TotalNorm) else 'sums'}<>"


def macros(tuning: Tuning) -> tuple[str, ...]:
    return f"-DGPUOPT_THREADS={32 * tuning.warps}", f"-DGPUOPT_EVICT_FIRST={tuning.evict_first:d}"


def compile_kernel(name: str, architecture: str, tuning: Tuning) -> tuple[bytes, str]:
    """The cubin for an architecture such as "90", and the kernel's mangled name."""
    flags = (*FLAGS, f"-arch=sm_{architecture}", *macros(tuning))
    key = _cache_key(name, flags)
    if entry := disk_cache.read(key):
        saved_name, _, cubin = entry.partition(b"\n")
        return cubin, saved_name.decode()
    cubin, mangled = _run_nvrtc(name, flags)
    if _cache_key(name, flags) == key:  # An upgrade may have replaced the sources meanwhile.
        disk_cache.write(key, mangled.encode() + b"\n" + cubin)
    return cubin, mangled


def _cache_key(name: str, flags: tuple[str, ...]) -> str:
    """All that a cubin depends on. Not where the sources lie, so that installs share entries."""
    from cupy.cuda import nvrtc

    root = Path(source_folder())
    sources = {
        str(file.relative_to(root)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in sorted(root.rglob("*"))
        if file.is_file()
    }
    return repr((nvrtc.getVersion(), flags, name, _PROGRAM, sources))


def _run_nvrtc(name: str, flags: tuple[str, ...]) -> tuple[bytes, str]:
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(_PROGRAM, "gpuopt.cu", (), ())
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, (*flags, f"-I{source_folder()}"))
        except nvrtc.NVRTCError as error:
            raise RuntimeError(
                f"NVRTC could not compile {name}:\n{nvrtc.getProgramLog(program)}"
            ) from error
        # getCUBIN drops the last byte, taking it for a string's terminator.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getLoweredName(program, name)
    finally:
        nvrtc.destroyProgram(program)
