"""Times calls that take turns, so that a machine's slow moments fall on all of them."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Timing(NamedTuple):
    median_ms: float
    first_seconds: float


def seconds_of(work: Callable[[], object]) -> float:
    """Freeing what `work` returns is not timed."""
    start = time.perf_counter()
    _result = work()
    return time.perf_counter() - start


def in_turns(timers: Sequence[Callable[[], float]], rounds: int, warm_up: int = 1) -> list[Timing]:
    """Each timer does its work and returns the seconds that it took."""
    times = [[timer() for timer in timers] for _ in range(warm_up + rounds)]
    return [
        Timing(1e3 * statistics.median(own[warm_up:]), own[0]) for own in zip(*times, strict=True)
    ]


def calls_in_turns(calls: Sequence[Callable[[], object]], rounds: int) -> list[Timing]:
    return in_turns([functools.partial(seconds_of, call) for call in calls], rounds)
