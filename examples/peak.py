"""The most memory that torch's tensors take while some work runs."""

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch


def peak_bytes(work: Callable[[], object], device: str) -> int:
    """Beyond what is allocated before it."""
    gc.collect()
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    on_the_host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=on_the_host, profile_memory=True) as profiler:
        work()
    recorded: Any = profiler.profiler
    events = (e for e in recorded.kineto_results.events() if e.name() == "[memory]")
    changes = sorted(((e.start_ns(), e.nbytes()) for e in events), key=lambda change: change[0])
    return int(max(itertools.accumulate((size for _, size in changes), initial=0)))
