"""Other GPUs and settings, each in a process of its own."""

import pytest

from tests.support.runs import python

ONE_STEP = """
import torch, gpuopt.optim
p = torch.ones(4096, device="cuda", dtype=torch.bfloat16)
p.grad = torch.ones_like(p)
optimizer = gpuopt.optim.AdamW([p], lr=0.5, weight_decay=0, max_grad_norm=1e3)
optimizer.step()
print(optimizer.backend, round(p.float().mean().item(), 3))
"""
# As for a GPU that is newer than the ptxas inside Triton.
OLD_PTXAS = """
from triton.backends.nvidia.compiler import CUDABackend
def refuse(*_):
    raise RuntimeError("Value 'sm_110a' is not defined for option 'gpu-name'")
CUDABackend.make_cubin = refuse
"""


def test_auto_goes_on_to_cupy_where_triton_cannot_compile(tmp_path):
    env = {"TRITON_CACHE_DIR": str(tmp_path)}
    assert python("-c", OLD_PTXAS + ONE_STEP, env=env).stdout == "cupy 0.5\n"
    named = python("-c", OLD_PTXAS + ONE_STEP, env=env | {"GPUOPT_BACKEND": "triton"}, check=False)
    assert "Triton cannot compile for this GPU (90): Value 'sm_110a'" in named.stderr


@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_a_t4_steps(backend):
    env = {"CUDAMOCK_CAPABILITY": "75", "GPUOPT_BACKEND": backend}
    assert python("-c", ONE_STEP, env=env).stdout == f"{backend} 0.5\n"


def test_tritons_debug_mode_lets_the_noise_overflow():
    assert python("-c", ONE_STEP, env={"TRITON_DEBUG": "1"}).stdout == "triton 0.5\n"


def test_the_benchmark_says_when_it_could_not_count_launches(tmp_path):
    """The mock has no CUPTI, as some containers have not."""
    only = "--only=^AdamW, 10 tensors"
    printed = python("-m", "perf", "--quick", "--device=cuda", only, f"--out={tmp_path}").stdout
    assert "not counted" in printed
