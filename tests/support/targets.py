"""The four backends: on a GPU where there is one, and otherwise as compiled PTX on the host."""

import os
from dataclasses import dataclass

import torch

from tests.support import cudamock

HAS_GPU = torch.cuda.is_available() and os.environ.get("GPUOPT_TEST_DEVICE") != "cpu"
GPU = "cuda" if HAS_GPU else "cpu"

os.environ.pop("GPUOPT_BACKEND", None)
os.environ.pop("TRITON_INTERPRET", None)
if not HAS_GPU:
    from tests.support.ptx import drivers

    drivers.install()


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    where: str

    def optimizer(self, name, params, **arguments):
        import gpuopt.optim

        return getattr(gpuopt.optim, name)(params, backend=self.backend, **arguments)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values).detach().to(self.device, dtype, copy=True)

    def param(self, values, dtype=None):
        return torch.nn.Parameter(self.tensor(values, dtype))


NUMPY = Target("numpy", "cpu", "host")
CPU = Target("cpu", "cpu", "host")
_WHERE = "compiled PTX on the host" if not HAS_GPU else "mock GPU" if cudamock.IS_ACTIVE else "GPU"
CUPY = Target("cupy", GPU, _WHERE)
TRITON = Target("triton", GPU, _WHERE)
ALL = [NUMPY, CPU, CUPY, TRITON]
