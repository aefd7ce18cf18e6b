"""Times one case: our step and its peers, interleaved."""

import contextlib
import functools
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity

import gpuopt.optim
from gpuopt.backends.cpu import CpuEngine
from perf.step.cases import Case
from perf.step.contenders import ByteMover, Contender, bytes_moved

Timed = Contender | ByteMover
_MOST_ROUNDS = 200


@dataclass
class Result:
    name: str
    step_ms: float | None = None
    host_ms: float | None = None
    device_ms: float | None = None
    gb_per_s: float | None = None
    launches: int | None = None
    profiled: bool = True
    peak_mb: float | None = None  # Allocated during a steady step, above what was held before it.
    first_step_ms: float | None = None
    ratio: float | None = None
    target: float | None = None
    failure: str | None = None
    samples_ms: list[float] = field(default_factory=list)


@contextlib.contextmanager
def _native_cpu_calls() -> Iterator[list[float]]:
    """The duration of each pass that the CPU backend makes."""
    durations: list[float] = []

    def timed(run: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            start = time.perf_counter()
            run(*arguments)
            durations.append(time.perf_counter() - start)

        return call

    calls: dict[str, Any] = {
        name: timed(getattr(CpuEngine, name)) for name in ("run", "run_from_preview")
    }
    with mock.patch.multiple(CpuEngine, **calls):
        yield durations


def time_step(timed: Timed, device: str) -> tuple[float, float | None]:
    """Milliseconds until the work is done, and on a GPU until the call returns."""
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    timed.prepare()
    wait()
    start = time.perf_counter()
    timed.run()
    returned = time.perf_counter()
    wait()
    return (time.perf_counter() - start) * 1e3, (
        returned - start
    ) * 1e3 if device == "cuda" else None


def _status_mb(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _peak_mb(timed: Timed, device: str) -> float | None:
    timed.prepare()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        timed.run()
        return (torch.cuda.max_memory_allocated() - held) / 2**20
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets Linux's high-water mark.
    except OSError:
        return None
    resident = _status_mb("VmRSS")
    timed.run()
    return max(0, _status_mb("VmHWM") - resident)


def _profile(timed: Timed, device: str, result: Result) -> None:
    """Counts GPU kernels, or on the CPU torch's outermost operations and our own passes."""
    timed.prepare()
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    if device == "cuda":
        torch.cuda.synchronize()
    with _native_cpu_calls() as passes, torch.profiler.profile(activities=[activity]) as profile:
        timed.run()
        if device == "cuda":
            torch.cuda.synchronize()
    events = profile.events() or []
    if device == "cuda":
        on_gpu = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
        if on_gpu:  # Every step launches, so none means that CUPTI did not start.
            result.launches = sum("Memcpy HtoD" not in e.name for e in on_gpu)
            result.device_ms = sum(e.device_time for e in on_gpu) / 1e3
        else:
            result.profiled, result.device_ms = False, None
    else:
        operations = [e for e in events if e.name.startswith("aten::")]
        result.launches = (
            len(passes)
            + sum(not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")) for e in operations)
            or None
        )


def _entrants(
    case: Case, device: str, backends: list[str]
) -> Iterator[tuple[Result, Timed | None]]:
    """Ours, then the peers, each after a first step. A peer that cannot run here says why."""
    first = None
    for backend in backends:
        factory = functools.partial(
            case.factory or getattr(gpuopt.optim, case.rule), backend=backend, **case.arguments
        )
        ours = Contender(case.work, device, factory)
        yield Result(f"gpuopt {backend}", first_step_ms=time_step(ours, device)[0]), ours
        first = first or ours
    assert first is not None
    for peer in case.peers:
        result = Result(peer.name, target=getattr(peer.target, device))
        try:
            timed = (
                Contender(peer.work or case.work, device, peer.factory, peer.call)
                if peer.factory
                else ByteMover(first)
            )
            result.first_step_ms = time_step(timed, device)[0]
        except Exception as error:
            result.failure = f"{type(error).__name__}: {error}".splitlines()[0][:160]
        yield result, None if result.failure else timed


def measure(
    case: Case, device: str, backends: list[str], rounds: int, seconds: float
) -> list[Result]:
    """At least `rounds` rounds, and more until `seconds` are up. Ratios are to `backends[0]`."""
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads or threads)
    try:
        return _measure(case, device, backends, rounds, seconds)
    finally:
        torch.set_num_threads(threads)


def _measure(
    case: Case, device: str, backends: list[str], rounds: int, seconds: float
) -> list[Result]:
    entrants = list(_entrants(case, device, backends))
    running = [(result, timed) for result, timed in entrants if timed]
    host: dict[str, list[float]] = {result.name: [] for result, _ in running}
    for _, timed in running * 2:  # Compiled peers recompile once their state exists.
        time_step(timed, device)
    gc.collect()
    deadline = time.perf_counter() + seconds
    with _native_cpu_calls() as passes:
        for done in range(_MOST_ROUNDS):
            if done >= rounds and time.perf_counter() > deadline:
                break
            for result, timed in running[:: -1 if done % 2 else 1]:
                passes.clear()
                total, returned = time_step(timed, device)
                result.samples_ms.append(total)
                if returned is not None or passes:
                    host[result.name].append(
                        total - sum(passes) * 1e3 if returned is None else returned
                    )

    ours, first = running[0]
    assert isinstance(first, Contender)
    scales = {peer.name: peer.time_scale for peer in case.peers}
    for result, timed in running:
        result.step_ms = statistics.median(result.samples_ms)
        if host[result.name]:
            result.host_ms = statistics.median(host[result.name])
            result.device_ms = result.step_ms - result.host_ms
        pairs = zip(result.samples_ms, ours.samples_ms, strict=True)
        result.ratio = statistics.median(theirs / own for theirs, own in pairs) * scales.get(
            result.name, 1
        )
        result.peak_mb = _peak_mb(timed, device)
        _profile(timed, device, result)
        if isinstance(timed, ByteMover) or result.name.startswith(("gpuopt", "torch fused")):
            arrays_moved = (timed if isinstance(timed, Contender) else first).arrays_moved()
            result.gb_per_s = (
                bytes_moved(arrays_moved, 1 + ("max_grad_norm" in case.arguments))
                / result.step_ms
                / 1e6
            )
    return [result for result, _ in entrants]
