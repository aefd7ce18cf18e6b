"""The Triton backend. Its kernels, and Triton itself, are imported on first use."""

from gpuopt import extension
from gpuopt.arrays import CPU, Device, Library
from gpuopt.backends.gpu import GpuBackend, Kernel, Launcher

# Not `pip install triton`, which would overwrite the Triton of a ROCm build.
_ADVICE = "pip install a CUDA or ROCm build of torch 2.11 or later, which brings its own Triton"


class TritonBackend(GpuBackend):
    name = "triton"

    def obstacle(self, library: Library, device: Device) -> str | None:
        try:
            import triton
        except ImportError as error:
            return f"{error}; {_ADVICE}"
        if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
            return f"Triton is {triton.__version__}, not 3.6 or later; {_ADVICE}"
        if triton.knobs.runtime.interpret:
            return extension.missing if device == CPU else "TRITON_INTERPRET=1 needs host memory"
        if device == CPU or library.name != "torch":
            return "it needs torch tensors on a GPU"
        if extension.missing:
            return extension.missing
        from gpuopt.backends.triton import launch

        with library.on(device):
            try:
                target = triton.runtime.driver.active.get_current_target()
            except Exception as error:  # It builds a driver stub with the system's C compiler.
                return f"Triton could not start ({error}); it needs a GPU driver and a C compiler"
            problem = launch.compile_error(target)
        return problem and f"Triton cannot compile for this GPU ({target.arch}): {problem}"

    def build(self, kernel: Kernel, device: Device) -> Launcher:
        from gpuopt.backends.triton import launch

        return launch.build(kernel, self.tuning)


BACKEND = TritonBackend()
