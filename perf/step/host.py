"""The host's share of a step: on the way to a GPU, and in a first step. It needs no GPU."""

import contextlib
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

import gpuopt.optim
from gpuopt import backends
from gpuopt.backends.gpu import GpuEngine
from perf import markdown
from perf.compiled import offline
from perf.step import shapes
from perf.step.contenders import Contender, Factory, Work
from perf.step.measure import time_step

STEP_TARGET_US, TARGET_US, FIRST_STEP_TARGET = 60, 0.6, 2


@contextlib.contextmanager
def _recorded_launches() -> Iterator[list[str]]:
    """Triton takes host tensors, as far as its driver. Yields the names of what is uploaded."""
    offline.StandInDriver("sm_90")
    uploads, upload = [], GpuEngine._upload

    def record(engine: GpuEngine, resident: Any, name: str, data: bytes) -> None:
        uploads.append(name)
        upload(engine, resident, name, data)

    with (
        mock.patch.object(backends.named("triton"), "obstacle", lambda *_: None),
        mock.patch("gpuopt.dispatch.verify.check", lambda *_: None),
        mock.patch.object(GpuEngine, "_upload", record),
    ):
        yield uploads


def _way_to_a_gpu(counts: list[int], rounds: int) -> str:
    rows = []
    with _recorded_launches() as uploads:
        for count, limit in [(count, limit) for count in counts for limit in (None, 1.0)]:
            factory = functools.partial(gpuopt.optim.AdamW, backend="triton", max_grad_norm=limit)
            ours = Contender(Work(shapes.many(count, 32)), "cpu", factory)
            time_step(ours, "cpu")
            offline.StandInDriver.launches.clear()
            uploads.clear()
            step_us = 1e3 * statistics.median(time_step(ours, "cpu")[0] for _ in range(rounds))
            launches = len(offline.StandInDriver.launches) // rounds
            times = f"{step_us:.0f}", f"{step_us / count:.2f}", TARGET_US if count > 1 else ""
            rows.append((count, bool(limit), *times, launches, uploads.count("settings")))
    columns = "Tensors; Clip; Step us; Per tensor; Target; Launches; Uploads for the moving rate"
    return markdown.table(columns, rows)


def _back_to_back_us(factory: Factory, count: int, rounds: int) -> float:
    """With no wait between steps, at which the mock driver would run kernels on the host."""
    params = [torch.zeros(32, device="cuda") for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer, times = factory(params), []
    for k in range(rounds + 1):
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + k)
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return 1e6 * statistics.median(times[1:])


def _with_a_driver(counts: list[int], rounds: int, names: list[str]) -> str:
    """Until `step` returns, with the real device guard and launcher."""
    rows = []
    for backend, limit in itertools.product(names, (None, 1.0)):
        factory = functools.partial(gpuopt.optim.AdamW, backend=backend, max_grad_norm=limit)
        times = [_back_to_back_us(factory, count, rounds) for count in counts]
        each = (times[-1] - times[0]) / (counts[-1] - counts[0])
        rows.append((backend, bool(limit), *(f"{us:.0f}" for us in times), f"{each:.2f}"))
    columns = "; ".join(f"us for {count:,}" for count in counts)
    table = markdown.table(f"Backend; Clip; {columns}; Each further one", rows)
    return f"{table}\n\nThe target is {STEP_TARGET_US} us, and {TARGET_US} us for each tensor."


def _first_step_ms(factory: Factory, count: int) -> float:
    contender = Contender(Work(shapes.many(count, 32)), "cpu", factory)
    contender.prepare()
    gc.collect()
    start = time.perf_counter()
    contender.run()
    return 1e3 * (time.perf_counter() - start)


def _first_steps(counts: list[int]) -> str:
    sides: list[Factory] = [gpuopt.optim.AdamW, functools.partial(torch.optim.AdamW, fused=True)]
    rows = []
    for count in counts:
        rounds = [[_first_step_ms(side, count) for side in sides] for _ in range(3)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        rows.append(
            (count, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", FIRST_STEP_TARGET)
        )
    return markdown.table(
        "First step, tensors; gpuopt ms; torch fused ms; Times as long; Target", rows
    )


def report(device: str, names: list[str], quick: bool) -> str:
    counts = [1, 10] if quick else [1, len(shapes.lora()), 1000]
    if device == "cuda":
        return _with_a_driver(counts, 3 if quick else 50, names)
    first_steps = _first_steps([10] if quick else [1000, 100_000])
    return f"{_way_to_a_gpu(counts, 3 if quick else 300)}\n\n{first_steps}"
