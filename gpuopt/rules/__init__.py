"""The update rules: for each, its hyperparameters, its state and its arithmetic in NumPy.

docs/rules.md has the same formulas in prose.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from gpuopt.errors import ArrayValueError
from gpuopt.rules.adafactor import Adafactor, TransformersAdafactor
from gpuopt.rules.prodigy import Prodigy
from gpuopt.spec.rule import (
    Coding,
    Formula,
    Number,
    Rule,
    Slot,
    StateValues,
    SweepKind,
    Traversal,
    Values,
    check_number,
    is_set,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rule",
    "SparseAdam",
    "TransformersAdafactor",
]

Kernel = int  # A rule that 0.1.0 pickled holds a cached number of this type.

Examples: TypeAlias = tuple[dict[str, Any], ...]

_MOMENTUM = Slot("momentum_buffer", Coding.SIGNED)
_VELOCITY = Slot("velocity", Coding.SIGNED)
_SQUARE_AVG = Slot("square_avg", Coding.NON_NEGATIVE)
_EXP_AVG = Slot("exp_avg", Coding.SIGNED)
_EXP_AVG_SQ = Slot("exp_avg_sq", Coding.NON_NEGATIVE)


def _root(square: Values, eps: float, eps_inside: bool) -> Any:
    return np.sqrt(square + eps) if eps_inside else np.sqrt(square) + eps


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum."""

    lr: Number = 1e-3
    momentum: Number = 0
    dampening: Number = 0
    weight_decay: Number = 0
    nesterov: bool = False
    maximize: bool = False
    lr_in_momentum: bool = False
    decoupled_weight_decay: bool = False

    formulas = (
        Formula("Sgd", sparse=Traversal.TOUCHED_ROWS, may_be_cautious=True),
        Formula("Momentum", (_MOMENTUM,), sparse=Traversal.EVERY_ROW),
    )
    examples = (
        {"lr": 0.3, "weight_decay": 0.1},
        {"lr": 0.3},
        {"lr": 0.3, "momentum": 0.8, "nesterov": True, "maximize": True},
    )
    accepts_sparse = True
    optional_slots = (_MOMENTUM, _VELOCITY)
    exported_count = None
    needs_count = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not is_set(self.momentum) or is_set(self.dampening)):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    @property
    def formula(self) -> Formula:
        plain, with_momentum = self.formulas
        return with_momentum if is_set(self.momentum) else plain

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (_VELOCITY,) if self.lr_in_momentum and self.formula.slots else self.formula.slots

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "momentum": self.momentum,
            "dampening": self.dampening,
            "nesterov": self.nesterov,
            "lr_in_momentum": self.lr_in_momentum,
        }

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        if not state:
            return self.lr * g
        (key,) = state
        inside, outside = (self.lr, 1) if self.lr_in_momentum else (1, self.lr)
        damped = 1 if t == 1 else 1 - self.dampening
        v = state[key] = self.momentum * state[key] + damped * inside * g
        return outside * (self.momentum * v + inside * g if self.nesterov else v)


@dataclass(frozen=True)
class Adagrad(Rule):
    """Divides by the root of all squared gradients so far."""

    lr: Number = 1e-2
    lr_decay: Number = 0
    weight_decay: Number = 0
    initial_accumulator_value: float = 0
    eps: Number = 1e-10
    maximize: bool = False
    eps_inside_sqrt: bool = False
    decoupled_weight_decay: bool = False

    formulas = (
        Formula("Adagrad", (Slot("sum", Coding.NON_NEGATIVE),), sparse=Traversal.TOUCHED_ROWS),
    )
    examples = ({"lr": 0.3, "lr_decay": 0.1, "eps": 0.01},)
    accepts_sparse = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("initial_accumulator_value", self.initial_accumulator_value)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (self.formula.slots[0]._replace(first_value=self.initial_accumulator_value),)

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "lr_decay": self.lr_decay, "eps_inside_sqrt": self.eps_inside_sqrt}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        s = state["sum"] = state["sum"] + g * g
        rate = self.lr / (1 + (t - 1) * self.lr_decay)
        return rate * g / _root(s, self.eps, self.eps_inside_sqrt)


_ACC_DELTA = Slot(
    "acc_delta",
    Coding.NON_NEGATIVE,
    narrowest="bfloat16",
    refusal="Adadelta, whose steps would feed on the rounding noise and grow: use 'bfloat16'",
)


@dataclass(frozen=True)
class Adadelta(Rule):
    """Scales by the ratio of recent steps to recent gradients."""

    lr: Number = 1.0
    rho: Number = 0.9
    eps: Number = 1e-6
    weight_decay: Number = 0
    maximize: bool = False
    decoupled_weight_decay: bool = False

    formulas = (Formula("Adadelta", (_SQUARE_AVG, _ACC_DELTA)),)
    examples = ({"lr": 0.5, "rho": 0.7, "eps": 0.01, "weight_decay": 0.1},)

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "rho": self.rho}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        r, u = self.rho, state["acc_delta"]
        s = state["square_avg"] = r * state["square_avg"] + (1 - r) * g * g
        d = g * np.sqrt(u + self.eps) / np.sqrt(s + self.eps)
        state["acc_delta"] = r * u + (1 - r) * d * d
        return self.lr * d


_GRAD_AVG = Slot(
    "grad_avg",
    Coding.SIGNED,
    narrowest="float32",
    refusal="centered RMSprop, which subtracts two moments and would go NaN: use 'float32'",
)


@dataclass(frozen=True)
class RMSprop(Rule):
    """Divides by the root of a moving average of squared gradients."""

    lr: Number = 1e-2
    alpha: Number = 0.99
    eps: Number = 1e-8
    weight_decay: Number = 0
    momentum: Number = 0
    centered: bool = False
    maximize: bool = False
    eps_inside_sqrt: bool = False
    decoupled_weight_decay: bool = False

    formulas = (
        Formula("Rmsprop", (_SQUARE_AVG,)),
        Formula("RmspropMomentum", (_SQUARE_AVG, _MOMENTUM)),
        Formula("RmspropCentered", (_SQUARE_AVG, _GRAD_AVG)),
        Formula("RmspropCenteredMomentum", (_SQUARE_AVG, _GRAD_AVG, _MOMENTUM)),
    )
    examples = (
        {"lr": 0.3, "alpha": 0.7, "eps": 0.05, "eps_inside_sqrt": True},
        {"lr": 0.3, "alpha": 0.7, "momentum": 0.6},
        {"lr": 0.3, "alpha": 0.7, "centered": True},
        {"lr": 0.3, "alpha": 0.7, "momentum": 0.6, "centered": True},
    )
    optional_slots = (_MOMENTUM,)

    @property
    def formula(self) -> Formula:
        plain, with_momentum = self.formulas[2:] if self.centered else self.formulas[:2]
        return with_momentum if is_set(self.momentum) else plain

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "eps": self.eps,
            "momentum": self.momentum,
            "alpha": self.alpha,
            "eps_inside_sqrt": self.eps_inside_sqrt,
        }

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        a = self.alpha
        s = state["square_avg"] = a * state["square_avg"] + (1 - a) * g * g
        if self.centered:
            mean = state["grad_avg"] = a * state["grad_avg"] + (1 - a) * g
            s = np.maximum(s - mean * mean, 0)
        d = g / _root(s, self.eps, self.eps_inside_sqrt)
        if "momentum_buffer" in state:
            d = state["momentum_buffer"] = self.momentum * state["momentum_buffer"] + d
        return self.lr * d


_MAX_EXP_AVG_SQ = Slot(
    "max_exp_avg_sq",
    Coding.NON_NEGATIVE,
    narrowest="bfloat16",
    refusal="amsgrad=True, which would keep the peaks of the rounding noise: use 'bfloat16', or "
    "amsgrad='inplace'",
)


@dataclass(frozen=True)
class Adam(Rule):
    """Bias-corrected moving averages of the gradient and of its square."""

    lr: Number = 1e-3
    betas: tuple[Number, Number] = (0.9, 0.999)
    eps: Number = 1e-8
    weight_decay: Number = 0
    amsgrad: bool | Literal["inplace"] = False
    maximize: bool = False
    eps_inside_sqrt: bool = False
    decoupled_weight_decay: bool = False

    formulas = (
        Formula("Adam", (_EXP_AVG, _EXP_AVG_SQ), Traversal.TOUCHED_ROWS, may_be_cautious=True),
        Formula("Amsgrad", (_EXP_AVG, _EXP_AVG_SQ, _MAX_EXP_AVG_SQ), may_be_cautious=True),
    )
    examples: ClassVar[Examples] = (
        {"lr": 0.3, "betas": (0.6, 0.8), "amsgrad": True, "weight_decay": 0.1},
    )

    def __post_init__(self) -> None:
        if self.amsgrad not in (None, False, True, "inplace"):
            raise ValueError(f"amsgrad must be False, True or 'inplace', not {self.amsgrad!r}")
        object.__setattr__(self, "amsgrad", self.amsgrad or False)
        super().__post_init__()

    @property
    def formula(self) -> Formula:
        plain, with_maximum = self.formulas
        return plain if self.amsgrad in (False, "inplace") else with_maximum

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "eps": self.eps,
            "betas[0]": self.betas[0],
            "betas[1]": self.betas[1],
            "eps_inside_sqrt": self.eps_inside_sqrt,
            "in_place": self.amsgrad == "inplace",
        }

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        b1, b2 = self.betas
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g
        v = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
        if self.amsgrad == "inplace":
            v = np.maximum(state["exp_avg_sq"], v)
        state["exp_avg_sq"] = v
        if "max_exp_avg_sq" in state:
            v = state["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], v)
        # sqrt(V) is taken as sqrt(v) / sqrt(1 - b2^t), since V can overflow where v does not.
        root = (1 - b2**t) ** 0.5
        if self.eps_inside_sqrt:
            denominator = np.sqrt(v + self.eps * root**2) / root
        else:
            denominator = np.sqrt(v) / root + self.eps
        return self.lr / (1 - b1**t) * m / denominator


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: Number = 1e-2
    decoupled_weight_decay: bool = True
    cautious_weight_decay: bool = False

    examples = ({"lr": 0.3, "betas": (0.6, 0.8), "eps": 0.01, "weight_decay": 0.2},)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.decoupled_weight_decay:
            raise ValueError("AdamW needs decoupled_weight_decay=True; Adam has the L2 penalty")


@dataclass(frozen=True)
class SparseAdam(Adam):
    """torch's SparseAdam on sparse gradients, which moves only their rows; Adam on dense ones."""

    examples = ({"lr": 0.3, "betas": (0.6, 0.8), "eps": 0.01},)
    accepts_sparse = True
    exported_count = "int"

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("amsgrad", "eps_inside_sqrt"):
            if getattr(self, name):
                raise ValueError(f"SparseAdam does not support {name}")

    def change_of_rows(self, g: Values, state: StateValues, t: int) -> Any:
        b1, b2 = self.betas
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g
        v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
        return self.lr / (1 - b1**t) * m / ((np.sqrt(v) + self.eps) / (1 - b2**t) ** 0.5)


@dataclass(frozen=True)
class Lion(Rule):
    """Steps by the sign of a blend of the gradient and its moving average."""

    lr: Number = 1e-4
    betas: tuple[Number, Number] = (0.9, 0.99)
    weight_decay: Number = 0
    maximize: bool = False
    cautious_weight_decay: bool = False

    formulas = (Formula("Lion", (_EXP_AVG,), may_be_cautious=True),)
    # Odd betas, so that no blend of round test values is zero, where rounding would pick the sign.
    examples = ({"lr": 0.3, "betas": (0.6317, 0.8213), "weight_decay": 0.1},)
    decoupled_weight_decay = True
    needs_count = False

    @property
    def numbers(self) -> dict[str, Number]:
        return {"betas[0]": self.betas[0], "betas[1]": self.betas[1]}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        (b1, b2), m = self.betas, state["exp_avg"]
        state["exp_avg"] = b2 * m + (1 - b2) * g
        return self.lr * np.sign(b1 * m + (1 - b1) * g)


_EXP_INF = Slot(
    "exp_inf",
    Coding.NON_NEGATIVE,
    narrowest="bfloat16",
    refusal="Adamax, which would keep the peaks of the rounding noise: use 'bfloat16'",
)


@dataclass(frozen=True)
class Adamax(Rule):
    """Adam with a decaying maximum of the gradient's size in place of its mean square."""

    lr: Number = 2e-3
    betas: tuple[Number, Number] = (0.9, 0.999)
    eps: Number = 1e-8
    weight_decay: Number = 0
    decoupled_weight_decay: bool = False
    maximize: bool = False

    formulas = (Formula("Adamax", (_EXP_AVG, _EXP_INF)),)
    examples = (
        {"lr": 0.3, "betas": (0.6, 0.8), "eps": 0.01, "weight_decay": 0.1, "maximize": True},
        {"lr": 0.1},
    )

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "betas[0]": self.betas[0], "betas[1]": self.betas[1]}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        b1, b2 = self.betas
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g
        u = state["exp_inf"] = np.maximum(b2 * state["exp_inf"], np.abs(g) + self.eps)
        return self.lr / (1 - b1**t) * (m / u)


@dataclass(frozen=True)
class RAdam(Rule):
    """Adam that takes plain momentum steps until its second moment can be trusted."""

    lr: Number = 1e-3
    betas: tuple[Number, Number] = (0.9, 0.999)
    eps: Number = 1e-8
    weight_decay: Number = 0
    decoupled_weight_decay: bool = False
    maximize: bool = False

    formulas = (Formula("Radam", (_EXP_AVG, _EXP_AVG_SQ)),)
    examples = (
        {"lr": 0.3, "betas": (0.6, 0.9), "eps": 0.01, "weight_decay": 0.1},
        {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.1, "decoupled_weight_decay": True},
    )

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "betas[0]": self.betas[0], "betas[1]": self.betas[1]}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        b1, b2 = self.betas
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g
        v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
        limit = 2 / (1 - b2) - 1
        rho = limit - 2 * t * b2**t / (1 - b2**t)
        if rho <= 5:
            return self.lr / (1 - b1**t) * m
        r = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
        return self.lr / (1 - b1**t) * r * (1 - b2**t) ** 0.5 * m / (np.sqrt(v) + self.eps)


@dataclass(frozen=True)
class NAdam(Rule):
    """Adam with Nesterov's momentum, which warms up from half of its first beta."""

    lr: Number = 2e-3
    betas: tuple[Number, Number] = (0.9, 0.999)
    eps: Number = 1e-8
    weight_decay: Number = 0
    momentum_decay: Number = 4e-3
    decoupled_weight_decay: bool = False
    maximize: bool = False

    formulas = (Formula("Nadam", (_EXP_AVG, _EXP_AVG_SQ), memo="mu_product"),)
    examples = (
        {"lr": 0.3, "betas": (0.6, 0.8), "eps": 0.01, "momentum_decay": 1.7, "weight_decay": 0.1},
        {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
    )

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "eps": self.eps,
            "betas[0]": self.betas[0],
            "betas[1]": self.betas[1],
            "momentum_decay": self.momentum_decay,
        }

    def _momentum_at(self, t: int) -> float:
        return float(self.betas[0] * (1 - 0.5 * 0.96 ** (t * self.momentum_decay)))

    def next_memo(self, state: StateValues, t: int) -> float:
        return float(state["mu_product"] * self._momentum_at(t))

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        b1, b2 = self.betas
        mu, next_mu = self._momentum_at(t), self._momentum_at(t + 1)
        product = state["mu_product"]
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1) * g
        v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
        ahead = (1 - mu) / (1 - product) * g + next_mu / (1 - product * next_mu) * m
        return self.lr * ahead / (np.sqrt(v) / (1 - b2**t) ** 0.5 + self.eps)


# In the order of the bits that the kernels take them as.
_LAMB_FLAGS = (
    *("bias_correction", "grad_averaging", "trust_clip"),
    *("always_adapt", "caution", "decoupled_decay"),
)


@dataclass(frozen=True)
class Lamb(Rule):
    """Adam's direction, scaled for each tensor to the size of its weights."""

    lr: Number = 1e-3
    bias_correction: bool = True
    betas: tuple[Number, Number] = (0.9, 0.999)
    eps: Number = 1e-6
    weight_decay: Number = 0.01
    grad_averaging: bool = True
    trust_clip: bool = False
    always_adapt: bool = False
    caution: bool = False
    decoupled_decay: bool = False
    corrected_weight_decay: bool = False
    max_lr_snapshot: float = 1e-3
    step: Number = 0  # How many the group has taken, which stands in for a tensor's own count.

    formulas = (Formula("Lamb", (_EXP_AVG, _EXP_AVG_SQ), first_sweep=SweepKind.MEASURE),)
    examples = ({"lr": 0.3, "betas": (0.6, 0.8), "eps": 0.01, "weight_decay": 0.2, "step": 2},)
    unusual_flags = ("caution",)
    has_reference, exported_count = True, None
    maximize = False
    decoupled_weight_decay = True  # Neither kind of its decay passes through the moments.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corrected_weight_decay and not self.max_lr_snapshot > 0:
            raise ValueError("corrected_weight_decay needs a positive lr: pass the schedule's peak")

    @property
    def numbers(self) -> dict[str, Number]:
        return {
            "eps": self.eps,
            "betas[0]": self.betas[0],
            "betas[1]": self.betas[1],
            "step": self.step,
            "max_lr": self.max_lr_snapshot if self.corrected_weight_decay else 0,
            "flags": sum(getattr(self, name) << k for k, name in enumerate(_LAMB_FLAGS)),
        }

    def _direction(self, g: Values, state: StateValues) -> tuple[Any, Any]:
        """Adam's, and which of its elements are kept."""
        (b1, b2), t = self.betas, self.step + 1
        m = state["exp_avg"] = b1 * state["exp_avg"] + (1 - b1 if self.grad_averaging else 1) * g
        v = state["exp_avg_sq"] = b2 * state["exp_avg_sq"] + (1 - b2) * g * g
        first, second = (1 - b1**t, 1 - b2**t) if self.bias_correction else (1, 1)
        u = m / first / (np.sqrt(v) / second**0.5 + self.eps)
        kept = u * g > 0 if self.caution else np.ones(u.shape, bool)
        return u * kept, kept

    def terms(self, g: Values, w: Values, state: StateValues, t: int) -> list[Any]:
        u, kept = self._direction(g, state)
        u, w = u.astype(np.float64), w.astype(np.float64)
        return [w * w, u * w, u * u, kept]

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        (ww, uw, uu, kept, *_, size), w = state["totals"], state["weight"].astype(np.float64)
        scale = 1 / max(kept / size, 1e-3)
        decay, lost = self.weight_decay, 0
        if self.decoupled_decay:
            corrected = self.lr / self.max_lr_snapshot if self.corrected_weight_decay else 1
            decay, lost = 0, self.lr * corrected * self.weight_decay
        of_weight, of_update = (1 - lost) ** 2 * ww, scale**2 * uu
        u = scale * self._direction(g, state)[0].astype(np.float64)
        if decay:
            u, of_update = u + decay * w, of_update + 2 * scale * decay * uw + decay**2 * ww
        adapts = (self.weight_decay or self.always_adapt) and of_weight > 0 and of_update > 0
        trust = math.sqrt(of_weight / of_update) if adapts else 1
        step = self.lr * (min(trust, 1) if self.trust_clip else trust) * u
        return (step + lost * w if lost else step).astype(g.dtype)


@dataclass(frozen=True)
class MuonMomentum(Rule):
    """Muon's emit alone, as the check against NumPy runs it."""

    lr: Number = 1e-3
    weight_decay: Number = 0.1
    momentum: Number = 0.95
    nesterov: bool = True
    maximize: bool = False

    # The iteration magnifies any noise in the momentum, and fine codes have a quarter as much.
    formulas = (
        Formula("Muon", (Slot("momentum_buffer", Coding.FINE),), first_sweep=SweepKind.EMIT),
    )
    examples = ({"momentum": 0.7},)
    exported_count = None
    decoupled_weight_decay = True
    needs_count = False

    @property
    def numbers(self) -> dict[str, Number]:
        return {"momentum": self.momentum, "nesterov": self.nesterov}

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        mu = self.momentum
        m = state["momentum_buffer"] = mu * state["momentum_buffer"] + (1 - mu) * g
        return (1 - mu) * g + mu * m if self.nesterov else m


Triple: TypeAlias = tuple[float, float, float]
_LARGEST_COEFFICIENT = 1e4  # The products may be in float16.


def _triples(coefficients: Any, steps: int) -> tuple[Triple, ...]:
    if not isinstance(steps, Integral) or not 0 <= int(steps) < 100:
        raise ValueError(f"Number of steps must be less than 100: ns_steps is {steps!r}")
    given = np.array(coefficients, object)
    numeric = all(isinstance(x, Real) and math.isfinite(x) for x in given.flat)
    if not numeric or given.shape not in ((3,), (steps, 3)):
        raise ValueError(
            "Coefficients must be a tuple of exactly 3 values, or one such for each of "
            f"ns_steps={steps}: ns_coefficients is {coefficients!r}"
        )
    if any(abs(x) > _LARGEST_COEFFICIENT for x in given.flat):
        raise ValueError(
            f"ns_coefficients must lie within {_LARGEST_COEFFICIENT:g} of zero, or the iteration "
            f"would overflow: they are {coefficients!r}"
        )
    return tuple(map(tuple, np.broadcast_to(given, (steps, 3)).astype(float).tolist()))


@dataclass(frozen=True)
class Muon(MuonMomentum):
    """Steps each matrix along its momentum, with all singular values brought near to one."""

    ns_coefficients: Any = (3.4445, -4.7750, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None
    matrices: Literal["flattened", "stacked"] | None = None  # For three or more dimensions.
    cautious_weight_decay: bool = False
    split: Sequence[int] | None = None  # The sizes of the outputs' parts, each a matrix of its own.
    transposed: bool = False  # The inputs come before the outputs.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.eps, Real):
            raise TypeError(f"Muon's eps must be a number, not {self.eps!r}")
        check_number("eps", self.eps)
        _triples(self.ns_coefficients, self.ns_steps)
        if self.adjust_lr_fn not in (None, "original", "match_rms_adamw", "spectral_unclamped"):
            raise ValueError(f"Adjust learning rate function {self.adjust_lr_fn} is not supported")
        if self.matrices not in (None, "flattened", "stacked"):
            raise ValueError(f"matrices must be 'flattened' or 'stacked', not {self.matrices!r}")
        if self.split is not None:
            given: object = self.split
            sizes = given if isinstance(given, Sequence) else ()
            if not sizes or not all(isinstance(n, Integral) and int(n) > 0 for n in sizes):
                raise ValueError(f"split must list the sizes of the parts, not be {given!r}")
            object.__setattr__(self, "split", tuple(map(int, sizes)))
        if self.transposed not in (False, True):
            raise TypeError(f"transposed must be True or False, not {self.transposed!r}")

    @cached_property
    def triples(self) -> tuple[Triple, ...]:
        """The coefficients of each iteration."""
        return _triples(self.ns_coefficients, self.ns_steps)

    def check_parameter(self, shape: tuple[int, ...], dtype: str) -> None:
        super().check_parameter(shape, dtype)
        self.as_matrices(shape)

    def as_matrices(self, shape: tuple[int, ...]) -> tuple[int, int, tuple[int, ...]]:
        """How many dimensions stack weights, which of the rest has the outputs, and its parts."""
        if len(shape) < 2 or (len(shape) > 2 and not self.matrices):
            advice = "say matrices='flattened' or 'stacked' in its group, or " * (len(shape) > 2)
            raise ArrayValueError(
                f"an array has shape {shape}, but Muon only supports 2D parameters: "
                f"{advice}put it in a group with algorithm='adamw', as muon_groups does"
            )
        stacked, outputs = len(shape) - 2 if self.matrices == "stacked" else 0, int(self.transposed)
        parts = tuple(self.split or [shape[stacked + outputs]])
        if sum(parts) != (rows := shape[stacked + outputs]):
            raise ArrayValueError(
                f"an array of shape {shape} has {rows} outputs, but split={parts} has {sum(parts)}"
            )
        return stacked, outputs, parts

    def rate_factor(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        if self.adjust_lr_fn == "spectral_unclamped":
            return math.sqrt(rows / columns)
        return math.sqrt(max(1, rows / columns))

    def orthogonalized(self, direction: Values) -> Any:
        """The reference for the iteration, in float64: what `lr` multiplies."""
        stacked, outputs, parts = self.as_matrices(direction.shape)
        by_rows = np.moveaxis(direction.astype(np.float64), stacked + outputs, stacked)
        fused = by_rows.reshape(math.prod(direction.shape[:stacked]), sum(parts), -1)
        apart = map(self._iterated, np.split(fused, np.cumsum(parts[:-1], dtype=int), axis=1))
        joined = np.concatenate([*apart], axis=1).reshape(by_rows.shape)
        return np.moveaxis(joined, stacked, stacked + outputs)

    def _iterated(self, x: Any) -> Any:
        _, rows, columns = x.shape
        x = x.mT if rows > columns else x
        x = x / np.maximum(np.linalg.matrix_norm(x, keepdims=True), self.eps or 1e-300)
        for a, b, c in self.triples:
            gram = x @ x.mT
            x = a * x + (b * gram + c * gram @ gram) @ x
        x = x.mT if rows > columns else x
        return self.rate_factor(rows, columns) * x


ALL_RULES: list[type[Rule]] = [
    found for found in vars().values() if isinstance(found, type) and Rule in found.__mro__[1:]
]
# Those whose step is one update. Every front end has them.
RULES: tuple[type[Rule], ...] = tuple(
    rule for rule in ALL_RULES if rule.formulas[0].first_sweep is SweepKind.UPDATE
)
FORMULAS: dict[str, Formula] = {f.name: f for rule in ALL_RULES for f in rule.formulas}
