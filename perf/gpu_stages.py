"""What `make gpu-check` runs, and in which order. It uses the standard library alone."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[1]
WORK = SOURCE / "build" / "gpu-check"
BACKENDS = ("triton", "cupy")

Command = list[str | Path]


class Stage(NamedTuple):
    commands: list[Command]
    limit_s: int
    env: dict[str, str] = {}  # noqa: RUF012
    folder: str = "python"
    essential: bool = False  # If it fails, nothing later would mean anything.


# The stages of one phase run side by side. Those that time something run alone.
Phase = dict[str, Stage]

_PYTHON: Command = [sys.executable, "-m"]
_PYTEST: Command = [*_PYTHON, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_INFO: Command = [*_PYTHON, "gpuopt.cli", "info"]


def results(name: str) -> Path:
    """The folder of a stage's log and figures."""
    return WORK / "results" / name


def _install(folder: str, *settings: str, build: str = "") -> Command:
    """The build folder stays, so a later run compiles only what has changed."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    places: Command = ["--target", WORK / folder, f"-Cbuild-dir={WORK}/{build or folder}-build"]
    return [*_PYTHON, "pip", "install", *offline, "--upgrade", *places, *settings, SOURCE]


def _perf(name: str, limit_s: int, *arguments: str, **env: str) -> Phase:
    return {name: Stage([[*_PYTHON, "perf", f"--out={results(name)}", *arguments]], limit_s, env)}


def _smoke(device: str, limit_s: int) -> Phase:
    """A process for each backend, since a fault on the GPU is the end of its process."""
    return {
        f"smoke-{name}": Stage([[*_PYTHON, "tests.gpu.smoke", name, device]], limit_s)
        for name in BACKENDS
    }


def _checks(limit_s: int) -> Phase:
    cores = os.cpu_count() or 2
    # torch's pooled memory would hide overruns from the sanitizer.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitize: Command = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--report-api-errors=no",  # torch and CuPy probe with calls that may fail.
        "--launch-timeout=0",
        "--kernel-name=regex=update_|partial_norms|total_|prepare|measure|factor",
    ]
    exercise: Command = [*_PYTHON, "tests.gpu.exercise"]
    # What is left out has no test on these backends, and needs further packages.
    shared: Command = ["--ignore=tests/gpu", "--ignore=tests/package", "--ignore-glob=*test_jax*"]
    shared += ["-k", "on_triton or on_cupy or test_frameworks", "--dist=loadgroup"]
    pytest: Command = [*_PYTEST, "--continue-on-collection-errors"]
    c_api = [*_PYTEST, SOURCE / "tests/package/test_c_api.py", "-k", "cuda_example", "--noconftest"]
    jax_tests = [f"tests/frontends/{name}.py" for name in ("test_jax", "test_jax_packed")]
    verify = [[*_PYTHON, "gpuopt.cli", "verify", f"--backend={name}"] for name in BACKENDS]
    return {
        "gpu-tests": Stage([[*pytest, f"-n{max(1, cores // 4)}", "-vv", "tests/gpu"]], limit_s),
        "tests": Stage([[*pytest, f"-n{max(1, cores * 3 // 8)}", *shared]], limit_s),
        "verify": Stage([_INFO, *verify], limit_s),
        "sanitizer": Stage(
            [[*sanitize, f"--tool={tool}", *exercise] for tool in ("memcheck", "racecheck")],
            limit_s,
            unpooled,
        ),
        "c-api": Stage([c_api], limit_s, {"CUDAARCHS": "native", "GPUOPT_RUN_CUDA": "1"}),
        "jax": Stage(
            [
                _install("jax", "-Ccmake.define.GPUOPT_CUDA=ON"),
                [*pytest, "--noconftest", *jax_tests],
            ],
            limit_s,
            {"CUDAARCHS": "native", "JAX_PLATFORMS": "cuda,cpu"},
            "jax",
        ),
    }


def on_gpu(backends: Sequence[str]) -> list[Phase]:
    """The benchmarks and the training take only `backends`."""
    chosen = ["--device=cuda", *(f"--backend={name}" for name in backends)]
    bench = [*chosen, "--rounds=9"]
    # Beside the build, this also reads torch from a cold disk.
    machine: list[Command] = [
        ["nvidia-smi"],
        [sys.executable, "-c", "import torch._dynamo; print(torch.ones(1, device='cuda'))"],
    ]
    return [
        {
            "build": Stage([_install("python")], 180, essential=True),
            "machine": Stage(machine, 180, essential=True),
        },
        _smoke("cuda", 60),
        # Without TEARDOWN_CUPTI the profiler stays attached, and slows later cases' launches.
        _perf("headline", 100, *bench, "--headline=only", TEARDOWN_CUPTI="1"),
        _perf("training", 200, "training", *chosen) | _checks(200),
        _perf("backward", 45, "backward", "--device=cuda"),
        _perf("memory", 30, "memory", "--device=cuda"),
        _perf("host", 20, "host", *chosen),
        _perf("bench", 75, *bench, "--headline=skip", TEARDOWN_CUPTI="1"),
        _perf("sweep", 75, "sweep", *chosen),
        _perf("startup", 90, "startup", "--device=cuda"),
    ]


def rehearsal() -> list[Phase]:
    """The same flow on small stand-ins. `make test-mock` runs tests/gpu."""
    quick = ["--device=cpu", "--quick"]
    verify: Command = [*_PYTHON, "gpuopt.cli", "verify", "--backend=cpu"]
    unoptimised = "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0"
    return [
        {"build": Stage([_install("python", unoptimised, build="rehearsal")], 300, essential=True)},
        _smoke("cpu", 150),
        _perf("headline", 150, *quick, "--headline=only", "--only=AdamW|Muon, 200"),
        _perf("training", 150, "training", *quick)
        | {
            "gpu-tests": Stage([[*_PYTEST, "tests/backends/test_definitions.py"]], 150),
            "verify": Stage([_INFO, verify], 150),
        },
        _perf("backward", 150, "backward", *quick) | _perf("memory", 150, "memory", *quick),
        _perf("bench", 150, *quick, "--headline=skip", "--only=ResNet|Sparse SGD")
        | _perf("sweep", 150, "sweep", *quick, "--backend=triton", TRITON_INTERPRET="1"),
    ]
