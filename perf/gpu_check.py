"""Everything that needs a GPU, in under eight minutes and with no network: `make gpu-check`.

It goes on past a failure, and writes report.md and one log per stage. This file uses the standard
library alone, since it runs before gpuopt is built.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[1]
WORK = SOURCE / "build" / "gpu-check"
_DEADLINE_S, _GRACE_S = 460, 6
_LOG_LINES_IN_REPORT = 25

Command = list[str | Path]


class Stage(NamedTuple):
    commands: list[Command]
    limit_s: int
    env: dict[str, str] = {}  # noqa: RUF012
    folder: str = "python"


class Outcome(NamedTuple):
    status: str
    seconds: float


def _install(folder: str, *settings: str) -> Command:
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    return [
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        "--upgrade",
        "--target",
        WORK / folder,
        f"-Cbuild-dir={WORK}/{folder}-build",
        *settings,
        SOURCE,
    ]


def _phases(device: str, out: Path) -> list[dict[str, Stage]]:
    """The stages of one phase run side by side. Those that time something run alone."""
    python: Command = [sys.executable, "-m"]
    pytest: Command = [*python, "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    perf: Command = [*python, "perf", f"--device={device}", f"--out={out}"]
    if device == "cpu":  # A rehearsal of the flow, on small stand-ins for each stage.
        interpreted = {"TRITON_INTERPRET": "1"}
        return [
            {"build": Stage([_install("python")], 200)},
            {
                "verify": Stage(
                    [
                        [*python, "gpuopt.cli", "info"],
                        [*python, "gpuopt.cli", "verify", "--backend=cpu", "--backend=triton"],
                    ],
                    150,
                    interpreted,
                ),
                "tests": Stage(
                    [[*pytest, "tests/backends/test_launches.py"]],
                    150,
                    {"GPUOPT_TEST_DEVICE": "cpu"},
                ),
                "sanitizer": Stage(
                    [[*pytest, "tests/backends/test_sanitizers.py", "-k", "overrun"]], 150
                ),
            },
            {"bench": Stage([[*perf, "--quick", "--only=ResNet|Sparse SGD|Momentum"]], 100)},
            {"sweep": Stage([[*perf, "sweep", "--quick", "--backend=triton"]], 100, interpreted)},
        ]
    workers = f"-n{max(2, (os.cpu_count() or 2) // 2)}"
    # torch's pooled memory would hide overruns from the sanitizer.
    sanitize: Command = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--report-api-errors=no",  # torch and CuPy probe with calls that may fail.
        "--launch-timeout=0",
        "--kernel-name=regex=update_|partial_norms|total_norm|prepare",
    ]
    exercise: Command = [*python, "tests.gpu.exercise"]
    c_api = [*pytest, SOURCE / "tests/package/test_c_api.py", "-k", "cuda_example", "--noconftest"]
    return [
        {"build": Stage([_install("python")], 45)},
        {
            "verify": Stage(
                [
                    [*python, "gpuopt.cli", "info"],
                    [*python, "gpuopt.cli", "verify", "--backend=cupy", "--backend=triton"],
                ],
                185,
            ),
            "tests": Stage(
                [
                    [
                        *pytest,
                        workers,
                        "--dist=loadgroup",
                        "-k",
                        "on_gpu or on_triton or on_cupy or test_frameworks",
                    ]
                ],
                185,
            ),
            "sanitizer": Stage(
                [[*sanitize, f"--tool={tool}", *exercise] for tool in ("memcheck", "racecheck")],
                185,
                {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            ),
            "c-api": Stage([c_api], 185, {"CUDAARCHS": "native", "GPUOPT_RUN_CUDA": "1"}),
            "jax": Stage(
                [
                    _install("jax", "-Ccmake.define.GPUOPT_CUDA=ON"),
                    [*pytest, "--noconftest", "tests/frontends/test_jax.py"],
                ],
                185,
                {"CUDAARCHS": "native", "JAX_PLATFORMS": "cuda,cpu"},
                "jax",
            ),
        },
        # Otherwise the profiler stays attached, and slows the launches of later cases.
        {"bench": Stage([[*perf, "--rounds=9"]], 90, {"TEARDOWN_CUPTI": "1"})},
        {"sweep": Stage([[*perf, "sweep"]], 100)},
        {"startup": Stage([[*perf, "startup"]], 45)},
    ]


def _prepare_folder(folder: Path) -> None:
    """The tests sit beside the built package, where the bare source cannot shadow it."""
    for name in ("tests", "perf", "examples", "docs"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(SOURCE / name, folder / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(SOURCE / name, folder)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts first, so that pytest prints the failures that it has seen."""
    os.killpg(process.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run(name: str, stage: Stage, out: Path, deadline: float) -> Outcome:
    start, status = time.monotonic(), "passed"
    deadline = min(deadline, start + stage.limit_s)
    with (out / f"{name}.log").open("w") as log:
        for command in stage.commands:
            print("$", *command, file=log, flush=True)
            env = os.environ | {"PYTHONUNBUFFERED": "1"} | stage.env
            try:
                process = subprocess.Popen(
                    command,
                    cwd=WORK / stage.folder,
                    env=env,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                status = "FAILED" if process.wait(max(0, deadline - time.monotonic())) else status
            except OSError as error:
                print(error, file=log, flush=True)
                status = "FAILED"
            except subprocess.TimeoutExpired:
                _stop(process)
                status = "OUT OF TIME: run this stage alone"
                break
    outcome = Outcome(status, time.monotonic() - start)
    print(f"{name}: {status} ({outcome.seconds:.0f} s)", flush=True)
    return outcome


def _write_report(outcomes: dict[str, Outcome], device: str, out: Path) -> None:
    title = "GPU check" if device == "cuda" else "Rehearsal on the CPU: nothing here ran on a GPU"
    lines = [f"# {title}", "", "| Stage | Result | Seconds |", "|---|---|---|"]
    lines += [
        f"| {name} | {status} | {seconds:.0f} |" for name, (status, seconds) in outcomes.items()
    ]
    for name, outcome in outcomes.items():
        figures, log = (
            out / f"{name}.md",
            (out / f"{name}.log").read_text(errors="replace").splitlines(),
        )
        lines += ["", f"## {name}", "", *([figures.read_text()] if figures.exists() else [])]
        if not figures.exists() or outcome.status != "passed":
            lines += ["```", *(log if name == "verify" else log[-_LOG_LINES_IN_REPORT:]), "```"]
    (out / "report.md").write_text("\n".join(lines) + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help="run only these, after the build, with no time limits"
    )
    parser.add_argument("--out", type=Path, default=SOURCE / "build" / "gpu-report")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    phases = _phases(arguments.device, out)
    names = [name for phase in phases for name in phase]
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"no stage {', '.join(sorted(unknown))}: choose from {', '.join(names)}")
    if arguments.device == "cuda" and not shutil.which("nvidia-smi"):
        parser.error("no NVIDIA driver here (nvidia-smi is missing); DEVICE=cpu rehearses the flow")
    if arguments.stages:
        wanted = ("build", *arguments.stages)
        phases = [
            {n: s._replace(limit_s=3600) for n, s in phase.items() if n in wanted}
            for phase in phases
        ]
    out.mkdir(parents=True, exist_ok=True)
    for folder in {stage.folder for phase in phases for stage in phase.values()}:
        _prepare_folder(WORK / folder)

    deadline = time.monotonic() + (3600 if arguments.stages else _DEADLINE_S)
    outcomes: dict[str, Outcome] = {}
    for phase in filter(None, phases):
        for name in phase:
            (out / f"{name}.md").unlink(missing_ok=True)  # An earlier run's figures.
        with ThreadPoolExecutor(len(phase)) as pool:
            running = {
                name: pool.submit(_run, name, stage, out, deadline) for name, stage in phase.items()
            }
        outcomes |= {name: future.result() for name, future in running.items()}
        _write_report(outcomes, arguments.device, out)
    print(f"Report: {out / 'report.md'}")
    return int(any(outcome.status != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
