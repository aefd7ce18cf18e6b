"""A benchmark run as a table, JSON and a chart."""

import dataclasses
import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuopt.extension import instruction_set
from perf import markdown
from perf.step.cases import Case
from perf.step.measure import Result

Run = list[tuple[Case, list[Result]]]

HEADER = markdown.table(
    "Work; Contender; Step ms; Ratio; Target; Host ms; Device ms; GB/s; Launches; Peak MB; "
    "First step ms"
)
_PACKAGES = (
    "gpuopt",
    "torch",
    "triton",
    "cupy-cuda13x",
    "bitsandbytes",
    "torchao",
    "torch-optimi",
    "flashoptim",
)


def machine(device: str) -> str:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        cpuinfo = Path("/proc/cpuinfo").read_text() if os.path.exists("/proc/cpuinfo") else ""
        model = next(iter(re.findall(r"model name\s*: (.*)", cpuinfo)), platform.machine())
        hardware = f"{model}, {instruction_set()[1]}, {torch.get_num_threads()} threads"
    installed = {d.name.lower(): d.version for d in metadata.distributions() if d.name}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def _cell(value: float | None) -> str:
    if value is None:
        return ""
    return (
        f"{value:,.0f}"
        if value >= 100 or isinstance(value, int) or value < 0.005
        else f"{value:.{1 if value >= 10 else 2}f}"
    )


def rows(case: Case, results: list[Result]) -> str:
    lines = []
    for k, r in enumerate(results):
        missed = r.target and r.ratio and r.ratio < r.target
        target = f"{r.target:.3g}{' **missed**' if missed else ''}" if r.target else ""
        figures = [
            *map(_cell, (r.host_ms, r.device_ms, r.gb_per_s)),
            _cell(r.launches) if r.profiled else "not counted",
            *map(_cell, (r.peak_mb, r.first_step_ms)),
        ]
        step = f"did not run: {r.failure}" if r.failure else _cell(r.step_ms)
        cells = [
            "" if k else case.name,
            r.name,
            step,
            _cell(r.ratio if k else None),
            target,
            *figures,
        ]
        lines.append(markdown.row(cells))
    return "\n".join(lines)


def misses(run: Run) -> list[str]:
    found = []
    for case, results in run:
        found += [
            f"{case.name}: {r.ratio:.2f} beside {r.name}, target {r.target:.3g}"
            for r in results
            if r.target and r.ratio and r.ratio < r.target
        ]
        per_tensor = 1e3 * (results[0].host_ms or 0) / len(case.work.shapes)
        if case.host_target_us and per_tensor > case.host_target_us:
            found.append(f"{case.name}: {per_tensor:.2f} us of host time per tensor")
    return found


def write(run: Run, device: str, out: Path) -> None:
    table = "\n".join([HEADER, *(rows(*pair) for pair in run)])
    missed = "".join(f"\n- {line}" for line in misses(run)) or " none"
    (out / "bench.md").write_text(f"{machine(device)}\n\n{table}\n\nTargets missed:{missed}\n")
    cases = {case.name: [dataclasses.asdict(result) for result in results] for case, results in run}
    (out / "bench.json").write_text(
        json.dumps({"machine": machine(device), "cases": cases}, indent=1)
    )


class _Bar(NamedTuple):
    ratio: float
    case: str
    peer: str


def _headline_bars(measured: dict[str, list[dict[str, Any]]], cases: list[Case]) -> list[_Bar]:
    """Each headline case beside its fastest peer, shortest bar first."""
    bars = []
    for case in cases:
        optimizers = {peer.name for peer in case.peers if peer.factory}  # Not the byte mover.
        beside_each = [
            _Bar(result["ratio"], case.name, result["name"])
            for result in measured.get(case.name, [])
            if result["name"] in optimizers and result["ratio"]
        ]
        if case.headline and beside_each:
            bars.append(min(beside_each))
    return sorted(bars)


def chart(cases: list[Case], out: Path) -> bool:
    """Draws bench.png from the bench.json in `out`. False if that holds no headline case."""
    import matplotlib.pyplot as plt

    saved = json.loads((out / "bench.json").read_text())
    bars = _headline_bars(saved["cases"], cases)
    if not bars:
        (out / "bench.png").unlink(missing_ok=True)  # It would show an earlier run.
        return False
    figure, axis = plt.subplots(figsize=(10, 1.3 + 0.38 * len(bars)), layout="constrained")
    axis.barh([bar.case for bar in bars], [bar.ratio for bar in bars], height=0.65)
    axis.axvline(1, color="black", linewidth=0.8, linestyle="--")
    for y, bar in enumerate(bars):
        label = axis.annotate(
            f"{bar.ratio:.2f}x",
            (max(bar.ratio, 1), y),
            (5, 0),
            textcoords="offset points",
            va="center",
            weight="bold",
        )
        axis.annotate(f"  {bar.peer}", (1, 0), xycoords=label, va="bottom", color="dimgray")
    axis.set_xlim(0, 1.35 * max(bars[-1].ratio, 1))
    axis.set_xlabel(saved["machine"].split(";")[0], color="dimgray")
    axis.set_title("How many times as fast as the fastest peer (dashed: equally fast)", loc="left")
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(out / "bench.png", dpi=110)
    plt.close(figure)
    return True
