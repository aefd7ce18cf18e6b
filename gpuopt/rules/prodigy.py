"""Prodigy for one tensor. gpuopt/optim/prodigy.py has the part that all tensors share."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuopt.spec.rule import (
    Coding,
    Formula,
    Measured,
    Number,
    Rule,
    Slot,
    StateValues,
    Statistic,
    SweepKind,
    Values,
)

_EXP_AVG, _EXP_AVG_SQ = Slot("exp_avg", Coding.SIGNED), Slot("exp_avg_sq", Coding.NON_NEGATIVE)


def _formula(name: str, *slots: Slot) -> Formula:
    return Formula(name, slots, first_sweep=SweepKind.MEASURE, measured=Measured.SAMPLES)


@dataclass(frozen=True)
class Prodigy(Rule):
    """Adam at a rate `d` that grows with how far the weights have come.

    The measure yields this step's parts of the estimate's numerator and denominator. The update's
    totals are the old `d`, the old `k`, the new `d` and the whole denominator.
    """

    lr: Number = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    beta3: float | None = None
    eps: Number = 1e-8
    weight_decay: Number = 0
    decouple: bool = True
    use_bias_correction: bool = False
    safeguard_warmup: bool = False
    d0: float = 1e-6
    d_coef: float = 1.0
    growth_rate: float = math.inf
    slice_p: int = 1
    d: Number = 1e-6
    k: Number = 0

    formulas = (
        _formula("Prodigy", _EXP_AVG_SQ),
        _formula("ProdigyMomentum", _EXP_AVG, _EXP_AVG_SQ),
    )
    examples = (
        {"betas": (0, 0.8), "d0": 0.2, "d": 0.4, "weight_decay": 0.2, "safeguard_warmup": True},
        {"betas": (0.6, 0.8), "d0": 0.2, "d": 0.4, "k": 2, "eps": 0.1, "use_bias_correction": True},
    )
    has_reference, exported_count = True, "int"
    maximize = False

    def __post_init__(self) -> None:
        plain = {"betas": self.betas, "beta3": [self.beta3 or 0]}
        for name, values in plain.items():
            if hasattr(values, "__len__") and not all(isinstance(x, Real) for x in values):
                raise TypeError(f"Prodigy's {name} must be plain numbers, not {values!r}")
        for name in ("d0", "d_coef", "growth_rate"):
            if not isinstance(value := getattr(self, name), Real) or not float(value) > 0:
                raise ValueError(f"Invalid {name} value: {value!r} (it must be a positive number)")
        stride: object = self.slice_p
        if not isinstance(stride, Integral) or not 1 <= int(stride) < 2**31:
            raise ValueError(f"slice_p must be a whole number from 1, not {stride!r}")
        super().__post_init__()

    @cached_property
    def decoupled_weight_decay(self) -> bool:  # type: ignore[override]
        return self.decouple

    @property
    def formula(self) -> Formula:
        return self.formulas[bool(self.betas[0] > 0)]

    def statistics(self, ndim: int) -> tuple[Statistic, ...]:
        return Statistic("s", stride=int(self.slice_p)), Statistic("p0", stride=int(self.slice_p))

    @property
    def b3(self) -> float:
        return math.sqrt(max(0, self.betas[1])) if self.beta3 is None else self.beta3

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "eps": self.eps,
            "betas[0]": self.betas[0],
            "betas[1]": self.betas[1],
            "beta3": self.b3,
            "d": self.d,
            "d0": self.d0,
            "k": self.k,
            "flags": self.use_bias_correction | self.safeguard_warmup << 1,
        }

    @property
    def is_idle(self) -> bool:
        return bool(self.lr == 0)

    def _rate(self, d: float, k: float) -> float:
        (b1, b2), t = self.betas, k + 1
        correction = math.sqrt(1 - b2**t) / (1 - b1**t) if self.use_bias_correction else 1
        return float(d * self.lr * correction)

    def terms(self, g: Values, w: Values, state: StateValues, t: int) -> list[Any]:
        rate, growth = self._rate(self.d, self.k), self.d / self.d0
        if t == 1:
            state["p0"] = w
        gain = growth * (self.d if self.safeguard_warmup else rate)
        s = state["s"] = self.b3 * state["s"] + gain * g
        return [growth * rate * g.astype(np.float64) * (state["p0"] - w), np.abs(s)]

    def counts(self, state: StateValues) -> bool:
        return bool(state["totals"][3] != 0)

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        (b1, b2), (d, k, new_d, *_) = self.betas, state["totals"]
        m = new_d * g
        if b1 > 0:
            m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * d * g
        v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * (d * g) ** 2
        rate = self._rate(d, k) if self.counts(state) else 0
        step = rate * m / (np.sqrt(v) + new_d * self.eps)
        decays = self.decoupled_weight_decay and self.weight_decay
        return step + rate * self.weight_decay * state["weight"] if decays else step
