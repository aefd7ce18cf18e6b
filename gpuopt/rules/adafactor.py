"""torch's Adafactor and transformers'. docs/adafactor.md has their equations."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpuopt.errors import ArrayValueError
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
    check_number,
)

_DEFAULT_EPS, _SCALES, _IS_RELATIVE, _WARMS_UP = 1, 2, 4, 8  # As in kernels/adafactor.h.
_LONGEST = 1 << 30


class Factoring(NamedTuple):
    """How a step forms a factored second moment."""

    gain: float
    added: float  # To each squared gradient.
    floor: float  # Of the rows' mean, and of the moment's root.


def _formula(name: str, *slots: Slot, memo: str | None = None) -> Formula:
    return Formula(name, slots, memo=memo, first_sweep=SweepKind.MEASURE, measured=Measured.FACTORS)


def _check_plain(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")


class Factored(Rule, is_base=True):
    """A rule whose second moment is a statistic of each row times one of each column."""

    decoupled_weight_decay = True
    eps: Any

    def __post_init__(self) -> None:
        if not hasattr(self.eps, "__len__") or len(self.eps) != 2:
            raise ValueError(f"eps must be a pair, not {self.eps!r}")
        object.__setattr__(self, "eps", tuple(self.eps))

    def check_parameter(self, shape: tuple[int, ...], dtype: str) -> None:
        super().check_parameter(shape, dtype)
        if max(math.prod(shape[:-2]), *shape[-2:], 0) >= _LONGEST:
            raise ArrayValueError("an array has 2**30 or more rows, columns or matrices")

    def factoring(self, t: int, dtype: np.dtype[Any]) -> Factoring:
        raise NotImplementedError

    def terms(self, g: Values, w: Values, state: StateValues, t: int) -> list[Any]:
        return [np.square(w, dtype=np.float64), np.square(g * state["factor"], dtype=np.float64)]

    @staticmethod
    def _rms(state: StateValues) -> tuple[float, float]:
        """The weight's, and the direction's."""
        ww, uu, *_, size = state["totals"]
        return (math.sqrt(ww / size), math.sqrt(uu / size)) if size else (0, 0)


@dataclass(frozen=True)
class Adafactor(Factored):
    """torch's: no momentum, and steps in proportion to the size of the weights."""

    lr: Number = 1e-2
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: Number = 0.0
    maximize: bool = False

    formulas = (_formula("Adafactor"),)
    examples = ({"lr": 0.3, "eps": (0.9, 1e-3), "weight_decay": 0.2, "maximize": True},)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_plain(beta2_decay=self.beta2_decay, d=self.d)
        _check_plain(epsilon1=self.eps[0] or 0, epsilon2=self.eps[1])
        if not self.beta2_decay <= 0:
            raise ValueError(f"beta2_decay should be <= 0 but is: {self.beta2_decay}")
        if not self.d >= 1:
            raise ValueError(f"Clipping threshold d should be >= 1 but is: {self.d}")
        least = {"Learning rate": self.lr, "weight_decay": self.weight_decay}
        for name, x in (least | {"epsilon1": self.eps[0], "epsilon2": self.eps[1]}).items():
            if isinstance(x, Real) and float(x) < -1e-6 * (name in least):
                raise ValueError(f"{name} should be >= 0 but is: {x}")
        Rule.__post_init__(self)

    def statistics(self, ndim: int) -> tuple[Statistic, ...]:
        if ndim < 2:
            return (Statistic("variance"),)
        *stack, rows, columns = range(ndim)
        return Statistic("row_var", (*stack, rows, None)), Statistic(
            "col_var", (*stack, None, columns)
        )

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "-beta2_decay": -self.beta2_decay,
            "eps[0]": self.eps[0] or 0,
            "eps[1]": self.eps[1],
            "clip": min(self.d, 1e300),
            "unused": 0,
            "flags": _DEFAULT_EPS * (self.eps[0] is None),
        }

    def factoring(self, t: int, dtype: np.dtype[Any]) -> Factoring:
        floor = float(np.finfo(dtype).eps) if self.eps[0] is None else self.eps[0]
        return Factoring(t**self.beta2_decay, 0, floor)

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        of_weight, of_direction = self._rms(state)
        rate = max(self.eps[1], of_weight) * min(self.lr, t**-0.5)
        step = rate / max(1, of_direction / self.d) * (g * state["factor"])
        return step + self.lr * self.weight_decay * state["weight"] if self.weight_decay else step


_EXP_AVG = Slot("exp_avg", Coding.SIGNED)


@dataclass(frozen=True)
class TransformersAdafactor(Factored):
    """transformers': optional momentum, and a rate that may follow from the step alone."""

    lr: Number | None = None
    eps: tuple[float, float] = (1e-30, 1e-3)
    clip_threshold: float = 1.0
    decay_rate: float = -0.8
    beta1: float | None = None
    weight_decay: Number = 0.0
    scale_parameter: bool = True
    relative_step: bool = True
    warmup_init: bool = False

    formulas = (
        _formula("TransformersAdafactor", memo="RMS"),
        _formula("TransformersAdafactorMomentum", _EXP_AVG, memo="RMS"),
    )
    examples = (
        {"lr": 0.3, "relative_step": False, "eps": (0.1, 1e-3), "clip_threshold": 0.5},
        {"lr": 0.3, "relative_step": False, "beta1": 0.6, "weight_decay": 0.2},
    )
    has_reference, exported_count = True, "int"
    maximize = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is not None and self.relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        if self.warmup_init and not self.relative_step:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        _check_plain(clip_threshold=self.clip_threshold, decay_rate=self.decay_rate)
        _check_plain(**{"eps[0]": self.eps[0], "eps[1]": self.eps[1], "beta1": self.beta1 or 0})
        if not self.decay_rate <= 0:
            raise ValueError(f"decay_rate must not be positive, but is {self.decay_rate}")
        if not self.clip_threshold > 0:
            raise ValueError(f"clip_threshold must be positive, but is {self.clip_threshold}")
        check_number("beta1", self.beta1 or 0)
        Rule.__post_init__(self)

    @property
    def formula(self) -> Formula:
        return self.formulas[self.beta1 is not None]

    def statistics(self, ndim: int) -> tuple[Statistic, ...]:
        if ndim < 2:
            return (Statistic("exp_avg_sq"),)
        *stack, rows, columns = range(ndim)
        return Statistic("exp_avg_sq_row", (*stack, rows)), Statistic(
            "exp_avg_sq_col", (*stack, columns)
        )

    @property
    def uses_rate(self) -> bool:
        return not self.relative_step

    @property
    def hyperparameters(self) -> dict[str, Number]:
        return super().hyperparameters | ({"lr": 0} if self.lr is None else {})

    @property
    def numbers(self) -> dict[str, Number]:
        flags = self.scale_parameter * _SCALES | self.relative_step * _IS_RELATIVE
        return {
            "-decay_rate": -self.decay_rate,
            "eps[0]": self.eps[0],
            "eps[1]": self.eps[1],
            "clip": min(self.clip_threshold, 1e300),
            "momentum": self.beta1 or 0,
            "flags": flags | self.warmup_init * _WARMS_UP,
        }

    def factoring(self, t: int, dtype: np.dtype[Any]) -> Factoring:
        return Factoring(t**self.decay_rate, self.eps[0], 0)

    def next_memo(self, state: StateValues, t: int) -> float:
        return self._rms(state)[0]

    def rate_at(self, lr: Number, t: int, rms: float) -> float:
        if self.relative_step:
            lr = min(1e-6 * t if self.warmup_init else 1e-2, t**-0.5)
        return float(lr) * (max(self.eps[1], rms) if self.scale_parameter else 1)

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        of_weight, of_direction = self._rms(state)
        rate = self.rate_at(self.lr, t, of_weight)
        step = rate / max(1, of_direction / self.clip_threshold) * (g * state["factor"])
        if self.beta1 is not None:
            step = state["exp_avg"] = self.beta1 * state["exp_avg"] + (1 - self.beta1) * step
        return step + rate * self.weight_decay * state["weight"] if self.weight_decay else step
