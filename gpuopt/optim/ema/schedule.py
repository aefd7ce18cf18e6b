"""The decay of each step, and the count of steps that it follows."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from gpuopt.state.entry import Entry


def checked_integer(name: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Schedule:
    """Its fields are plain Python numbers, since diffusers' loader checks their types."""

    decay: float
    min_decay: float
    update_after_step: int
    use_ema_warmup: bool
    inv_gamma: float
    power: float

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("decay", "min_decay", "inv_gamma", "power"):
            if not isinstance(fields[name], Real):
                raise TypeError(f"{name} must be a number, not {fields[name]!r}")
            fields[name] = float(fields[name])
        for name in ("decay", "min_decay"):
            if not 0 <= fields[name] <= 1:
                raise ValueError(f"{name} must be in [0, 1], not {fields[name]}")
        if not 0 < self.inv_gamma < math.inf:
            raise ValueError(f"inv_gamma must be positive and finite, not {self.inv_gamma}")
        if not 0 <= self.power < math.inf:
            raise ValueError(f"power must be finite and not negative, not {self.power}")
        if self.use_ema_warmup not in (False, True):
            raise TypeError(f"use_ema_warmup must be True or False, not {self.use_ema_warmup!r}")
        fields["use_ema_warmup"] = bool(self.use_ema_warmup)
        fields["update_after_step"] = checked_integer("update_after_step", self.update_after_step)

    def _ramp(self, n: Any) -> Any:
        if self.use_ema_warmup:
            return 1 - (1 + n / self.inv_gamma) ** -self.power
        return (1 + n) / (10 + n)

    def decay_at(self, step: int) -> float:
        n = step - (self.update_after_step + 1)
        return 0.0 if n <= 0 else max(min(float(self._ramp(n)), self.decay), self.min_decay)

    def decay_on_device(self, step: Tensor) -> Tensor:
        """The same, for a float64 count that the host does not know."""
        n = step - (self.update_after_step + 1)
        capped: Tensor = self._ramp(n).clamp(max=self.decay)
        return capped.clamp(min=self.min_decay).masked_fill(n <= 0, 0)


class Count:
    """The steps taken. The shadows' devices always have it, so a capture can begin at any time.

    Each shadow has a copy, which the kernels advance and draw their rounding noise from.
    """

    def __init__(self, steps: int) -> None:
        self.on_host: int | None = steps  # None once a graph may have advanced the others.
        self.on_devices: list[Tensor] = []
        self.entries: list[Entry] = []
        self.devices: list[torch.device] = []

    def read(self) -> int:
        return int(self.on_devices[0][0]) if self.on_host is None else self.on_host

    def write(self, steps: int | Tensor) -> None:
        if isinstance(steps, Tensor):
            self.on_host = None
        elif self.on_host is not None:
            self.on_host = steps
        for counts in self.on_devices:
            counts.fill_(steps)

    def move(self, devices: list[torch.device]) -> None:
        """Puts each shadow's copy on that shadow's device."""
        steps = self.read()
        with torch.inference_mode(False):
            arrays = {
                device: torch.full((len(devices),), steps, dtype=torch.float64, device=device)
                for device in dict.fromkeys(devices)
            }
            self.entries = [{"step": arrays[device][k]} for k, device in enumerate(devices)]
        self.on_host, self.on_devices, self.devices = steps, list(arrays.values()), devices
