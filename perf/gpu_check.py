"""Everything that needs a GPU, in under ten minutes and with no network: `make gpu-check`.

It goes on past a failure, and keeps report.md and log.txt up to date as it runs. This file uses the
standard library alone, since it runs before gpuopt is built. gpu_stages.py lists the stages.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from perf import gpu_stages, markdown
from perf.gpu_stages import BACKENDS, SOURCE, WORK, Phase, Stage, results

_DEADLINE_S, _GRACE_S, _REPORT_EVERY_S = 570, 6, 2
_LOG_LINES_IN_REPORT = 25
_HIDE_EDITABLE = """\
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "gpuopt" not in finder.__module__]
"""


class Outcome(NamedTuple):
    status: str
    seconds: float = 0


def _prepare_folder(folder: Path) -> None:
    """The tests sit beside the built package, where the bare source cannot shadow it."""
    for name in ("tests", "perf", "examples", "docs"):
        shutil.rmtree(folder / name, ignore_errors=True)
        shutil.copytree(SOURCE / name, folder / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(SOURCE / name, folder)
    # The import hook of an editable install would win, though it may be stale and has no CUDA.
    if any("gpuopt" in finder.__module__ for finder in sys.meta_path):
        (folder / "sitecustomize.py").write_text(_HIDE_EDITABLE)


def _environment(stage: Stage, device: str) -> dict[str, str]:
    folder = WORK / stage.folder
    own = {
        "PYTHONUNBUFFERED": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "GPUOPT_TEST_DEVICE": device,
        # Where the tests keep theirs, so that no stage compiles what an earlier one has.
        "GPUOPT_CACHE_DIR": str(folder / "build" / "nvrtc"),
        "TRITON_CACHE_DIR": str(SOURCE / "build" / "triton"),
    }
    return os.environ | own | stage.env


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupts first, so that pytest prints the failures that it has seen."""
    os.killpg(process.pid, signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _run(name: str, stage: Stage, device: str, deadline: float) -> Outcome:
    start, status = time.monotonic(), "passed"
    deadline = min(deadline, start + stage.limit_s)
    with (results(name) / "log").open("w") as log:
        for command in stage.commands:
            print("$", *command, file=log, flush=True)
            try:
                process = subprocess.Popen(
                    command,
                    cwd=WORK / stage.folder,
                    env=_environment(stage, device),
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
                status = "OUT OF TIME" if status == "passed" else "FAILED, then OUT OF TIME"
                break
    outcome = Outcome(status, time.monotonic() - start)
    print(f"{name}: {status} ({outcome.seconds:.0f} s)", flush=True)
    return outcome


def _write_report(outcomes: dict[str, Outcome], device: str, out: Path) -> None:
    """Into few files, which are easy to fetch from another machine."""
    title = "GPU check" if device == "cuda" else "Rehearsal on the CPU: nothing here ran on a GPU"
    rows = [(name, status, f"{seconds:.0f}") for name, (status, seconds) in outcomes.items()]
    lines, logs = [f"# {title}", "", markdown.table("Stage; Result; Seconds", rows)], []
    for name, outcome in outcomes.items():
        if not (results(name) / "log").exists():
            continue
        log = (results(name) / "log").read_text(errors="replace").splitlines()
        logs += [f"==== {name} ====", *log]
        figures = [file.read_text() for file in results(name).glob("*.md")]
        lines += ["", f"## {name}", "", *figures]
        if not figures or outcome.status != "passed":
            lines += ["```", *(log if name == "verify" else log[-_LOG_LINES_IN_REPORT:]), "```"]
        for file in [*results(name).glob("*.json"), *results(name).glob("*.png")]:
            shutil.copy(file, out / f"{name}{file.suffix}")
    (out / "report.md").write_text("\n".join(lines) + "\n")
    (out / "log.txt").write_text("\n".join(logs) + "\n")


def _phases(device: str, wanted: list[str], outcomes: dict[str, Outcome]) -> list[Phase]:
    """A backend that failed its smoke test would take the other's figures down with it."""
    working = [
        name
        for name in BACKENDS
        if outcomes.get(f"smoke-{name}", Outcome("passed")).status == "passed"
    ]
    phases = gpu_stages.on_gpu(working or BACKENDS) if device == "cuda" else gpu_stages.rehearsal()
    if not wanted:
        return phases
    return [
        {n: s._replace(limit_s=3600) for n, s in phase.items() if s.essential or n in wanted}
        for phase in phases
    ]


def _run_all(device: str, wanted: list[str], out: Path) -> dict[str, Outcome]:
    deadline = time.monotonic() + (3600 if wanted else _DEADLINE_S)
    planned = _phases(device, wanted, {})
    outcomes = {name: Outcome("NOT RUN") for phase in planned for name in phase}
    shutil.rmtree(WORK / "results", ignore_errors=True)
    for name in outcomes:
        results(name).mkdir(parents=True)
        for suffix in (".json", ".png"):  # An earlier run's figures.
            (out / f"{name}{suffix}").unlink(missing_ok=True)
    for folder in {stage.folder for phase in planned for stage in phase.values()}:
        _prepare_folder(WORK / folder)

    for index in range(len(planned)):
        phase = _phases(device, wanted, outcomes)[index]
        with futures.ThreadPoolExecutor(max(1, len(phase))) as pool:
            running = {pool.submit(_run, n, s, device, deadline): n for n, s in phase.items()}
            outcomes |= dict.fromkeys(phase, Outcome("RUNNING"))
            while running:
                done, _ = futures.wait(running, _REPORT_EVERY_S, futures.FIRST_COMPLETED)
                outcomes |= {running.pop(future): future.result() for future in done}
                _write_report(outcomes, device, out)
        hopeless = any(s.essential and outcomes[n].status != "passed" for n, s in phase.items())
        if hopeless or time.monotonic() > deadline:
            break
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help="run only these, after the build, with no time limits"
    )
    parser.add_argument("--out", type=Path, default=SOURCE / "build" / "gpu-report")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments = parser.parse_args()
    names = [name for phase in _phases(arguments.device, [], {}) for name in phase]
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"no stage {', '.join(sorted(unknown))}: choose from {', '.join(names)}")
    if arguments.device == "cuda" and not shutil.which("nvidia-smi"):
        parser.error("no NVIDIA driver here (nvidia-smi is missing); DEVICE=cpu rehearses the flow")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    outcomes = _run_all(arguments.device, arguments.stages, out)
    print(f"Report: {out / 'report.md'}")
    return int(any(outcome.status != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
