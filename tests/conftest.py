import os
from pathlib import Path

# Idle threads that spin would slow the other test workers several times over.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Compiled kernels stay out of the user's home.
os.environ.setdefault("GPUOPT_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "nvrtc"))
os.environ.setdefault("TRITON_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "triton"))
os.environ.setdefault("CUPY_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "cupy"))

import pytest
from hypothesis import HealthCheck, settings

from tests.support import cudamock, targets

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `make test-mock` runs gpu/ where there is no GPU. The mock has no NCCL, and only it counts waits.
if cudamock.IS_ACTIVE:
    collect_ignore = ["gpu/test_nccl.py"]
else:
    collect_ignore = ["gpu/mocked" if targets.HAS_GPU else "gpu"]


def pytest_report_header():
    return "backends: " + ", ".join(f"{t.backend} ({t.where})" for t in targets.ALL)


def _each(chosen):
    @pytest.fixture(params=chosen, ids=lambda t: f"on_{t.backend}")
    def fixture(request):
        return request.param

    return fixture


target = _each(targets.ALL)
kernel_target = _each([t for t in targets.ALL if t.backend != "numpy"])
gpu_target = _each([t for t in targets.ALL if t.backend in ("triton", "cupy")])
