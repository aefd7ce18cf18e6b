"""Warns of steps that were skipped for a non-finite norm, without ever waiting for a GPU."""

import warnings
from collections.abc import Callable

from gpuopt.arrays import CPU
from gpuopt.backends.protocol import Engine

# Reading the count back from a GPU costs the host as much as a launch.
_STEPS_PER_READ = 8


class SkipWatcher:
    def __init__(self) -> None:
        self._steps = self._seen = self._unexplained = 0
        self._next_warning = 1
        self._scaled = False  # Whether a loss scaler has run a step since the last read began.
        self._reading: tuple[Callable[[], int | None], bool] | None = None

    def after_step(self, engine: Engine, *, scaled: bool) -> None:
        """`engine` counts the skips. A loss scaler expects those of the steps that it `scaled`."""
        library, device, count = engine.library, engine.device, engine.skipped
        self._scaled |= scaled
        if self._reading is None and (device == CPU or self._steps % _STEPS_PER_READ == 0):
            self._reading, self._scaled = (library.read_later(count, device), self._scaled), False
        self._steps += 1
        if self._reading is None or (skipped := self._reading[0]()) is None:
            return
        if not self._reading[1]:
            self._unexplained += skipped - self._seen
        self._seen, self._reading = skipped, None
        if self._unexplained >= self._next_warning:
            self._next_warning = 2 * self._unexplained
            warnings.warn(
                f"gpuopt has skipped {self._unexplained} of {self._steps} steps, because the "
                "gradients held NaN or infinity. Those steps changed nothing: see skipped_steps.",
                RuntimeWarning,
                stacklevel=2,
            )
