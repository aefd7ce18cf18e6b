"""The CuPy backend: kernels/cuda, compiled by NVRTC and launched through CuPy."""

import sys
from types import SimpleNamespace

from gpuopt import extension
from gpuopt.arrays import Device, Library
from gpuopt.arrays.base import CUDA
from gpuopt.backends.cupy.compiler import compile_kernel, kernel_name
from gpuopt.backends.gpu import Arguments, GpuBackend, Kernel, Launcher

# By CUDA's major version: the packages of CuPy, of NVRTC and of the runtime's headers.
_PACKAGES = {
    13: ("cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"),
    12: ("cupy-cuda12x", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"),
}


def _install_advice() -> str:
    """A CUDA build of torch pins NVIDIA's packages, so CuPy must be for the same CUDA."""
    torch_cuda = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    majors = [major for major in _PACKAGES if torch_cuda.startswith(f"{major}.")] or _PACKAGES
    return " or ".join(
        f"`pip install {' '.join(_PACKAGES[major])}` for CUDA {major}" for major in majors
    )


class CupyBackend(GpuBackend):
    name = "cupy"

    def obstacle(self, library: Library, device: Device) -> str | None:
        if device.kind != CUDA:
            return "it needs arrays on an NVIDIA GPU"
        try:
            import cupy

            major, minor = cupy.cuda.nvrtc.getVersion()
            known = cupy.cuda.nvrtc.getSupportedArchs()
            architecture = int(cupy.cuda.Device(device.number).compute_capability)
        except ImportError as error:
            return f"{error}; install CuPy with {_install_advice()}"
        except Exception as error:  # CuPy has several error types for a missing driver or NVRTC.
            return f"{error}; it needs an NVIDIA driver, and {_install_advice()}"
        if architecture not in known:
            needed = "an older" if architecture < min(known) else "a newer"
            return (
                f"NVRTC {major}.{minor} cannot compile for this GPU (sm_{architecture}); "
                f"install {needed} NVRTC, with the CuPy for its CUDA"
            )
        return extension.missing

    def build(self, kernel: Kernel, device: Device) -> Launcher:
        import cupy

        architecture = cupy.cuda.Device(device.number).compute_capability
        cubin, mangled = compile_kernel(kernel_name(kernel), architecture, self.tuning)
        module = cupy.cuda.Module()
        with cupy.cuda.Device(device.number):
            module.load(cubin)
            function = module.get_function(mangled)
        block = (32 * self.tuning.warps,)

        def launch(blocks: int, arguments: Arguments, stream: int) -> None:
            # The stream may be torch's, and CuPy reads nothing of it but `ptr`.
            function((blocks,), block, arguments, stream=SimpleNamespace(ptr=stream))

        return launch


BACKEND = CupyBackend()
