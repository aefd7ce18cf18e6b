"""The update rules and their hyperparameters. docs/rules.md has the formulas."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "RMSprop", "Rule", "SparseAdam"]

# A float, or a one-element array that is read at each step.
Number: TypeAlias = Any

# The flags that torch lacks, but for decoupled decay in its Adam.
TEXTBOOK_FLAGS = ("eps_inside_sqrt", "lr_in_momentum", "decoupled_weight_decay")

_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "betas[0]": "beta parameter at index 0",
    "betas[1]": "beta parameter at index 1",
}
_UPPER_BOUNDS = {"betas[0]": 1.0, "betas[1]": 1.0, "rho": math.nextafter(1.0, 2.0)}


def check_number(name: str, value: Number) -> None:
    """Raises torch's error for a hyperparameter out of range. Arrays are only checked for size."""
    if type(value) is float or isinstance(value, Real):
        if not 0 <= float(value) < _UPPER_BOUNDS.get(name, math.inf):
            span = "[0, 1]" if name == "rho" else f"[0, {_UPPER_BOUNDS.get(name, math.inf):g})"
            label = _LABELS.get(name, f"{name} value")
            raise ValueError(f"Invalid {label}: {value} ({name} must be in {span})")
    elif not hasattr(value, "shape"):
        raise TypeError(f"{name} must be a number or a one-element array, not {value!r}")
    elif math.prod(value.shape) != 1:
        raise ValueError(f"Tensor {name} must be 1-element")


def check_same_variant(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuses the hyperparameters of a checkpoint whose state follows another formula."""
    for name in ("amsgrad", "centered", "nesterov", *TEXTBOOK_FLAGS):
        theirs, ours = saved.get(name) or False, own.get(name) or False
        moot = name == "decoupled_weight_decay" and not _is_set(saved.get("weight_decay", 0))
        if theirs != ours and not moot:
            raise ValueError(
                f"the checkpoint has {name}={theirs!r}, but this optimizer has {name}={ours!r}"
            )


class Kernel(enum.IntEnum):
    """A rule with the flags that add a buffer: `Rule` in kernels/table.h."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ADADELTA = 3
    RMSPROP = 4
    RMSPROP_MOMENTUM = 5
    RMSPROP_CENTERED = 6
    RMSPROP_CENTERED_MOMENTUM = 7
    ADAM = 8
    AMSGRAD = 9


class Slot(NamedTuple):
    """One buffer of state, shaped like its parameter."""

    key: str
    signed: bool


_SQUARE_AVG = Slot("square_avg", signed=False)
MOMENTUM = Slot("momentum_buffer", signed=True)


def _is_set(value: Number) -> bool:
    # An array's value cannot be read without waiting for its device.
    return not isinstance(value, Real) or value != 0


class Rule:
    """The base of the frozen dataclasses below."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    accepts_sparse: ClassVar[bool] = False
    lr: Number
    weight_decay: Number
    maximize: bool
    decoupled_weight_decay: bool

    @property
    def kernel(self) -> Kernel:
        raise NotImplementedError

    @property
    def slots(self) -> tuple[Slot, ...]:
        raise NotImplementedError

    @property
    def numbers(self) -> dict[str, Number]:
        """By name, what fills `eps`, `first` and `second` of `Group` in kernels/table.h."""
        raise NotImplementedError

    @cached_property
    def layout(self) -> tuple[Kernel, tuple[Slot, ...], bool]:
        """All that decides which buffers and gradients a parameter may have."""
        return self.kernel, self.slots, self.accepts_sparse and not self.decays

    @property
    def decays(self) -> bool:
        return _is_set(self.weight_decay)

    def __post_init__(self) -> None:
        for name, value in {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            **self.numbers,
        }.items():
            check_number(name, value)
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and (field.type is bool or field.name == "amsgrad"):
                object.__setattr__(self, field.name, False)  # An empty entry of a YAML file.
            elif field.type is bool and value not in (False, True):
                raise TypeError(f"{field.name} must be True or False, not {value!r}")


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum."""

    accepts_sparse = True
    lr: Number = 1e-3
    momentum: Number = 0
    dampening: Number = 0
    weight_decay: Number = 0
    nesterov: bool = False
    maximize: bool = False
    lr_in_momentum: bool = False
    decoupled_weight_decay: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not _is_set(self.momentum) or _is_set(self.dampening)):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    @property
    def kernel(self) -> Kernel:
        return Kernel.MOMENTUM if _is_set(self.momentum) else Kernel.SGD

    @property
    def slots(self) -> tuple[Slot, ...]:
        if self.kernel is Kernel.SGD:
            return ()
        return (Slot("velocity", signed=True) if self.lr_in_momentum else MOMENTUM,)

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": 0.0, "momentum": self.momentum, "dampening": self.dampening}


@dataclass(frozen=True)
class Adagrad(Rule):
    """Divides by the root of all squared gradients so far."""

    accepts_sparse = True
    lr: Number = 1e-2
    lr_decay: Number = 0
    weight_decay: Number = 0
    initial_accumulator_value: float = 0
    eps: Number = 1e-10
    maximize: bool = False
    eps_inside_sqrt: bool = False
    decoupled_weight_decay: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("initial_accumulator_value", self.initial_accumulator_value)

    @property
    def kernel(self) -> Kernel:
        return Kernel.ADAGRAD

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("sum", signed=False),)

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "unused": 0.0, "lr_decay": self.lr_decay}


@dataclass(frozen=True)
class Adadelta(Rule):
    """Scales by the ratio of recent steps to recent gradients."""

    lr: Number = 1.0
    rho: Number = 0.9
    eps: Number = 1e-6
    weight_decay: Number = 0
    maximize: bool = False
    decoupled_weight_decay: bool = False

    @property
    def kernel(self) -> Kernel:
        return Kernel.ADADELTA

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SQUARE_AVG, Slot("acc_delta", signed=False)

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "unused": 0.0, "rho": self.rho}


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

    @property
    def kernel(self) -> Kernel:
        if _is_set(self.momentum):
            return Kernel.RMSPROP_CENTERED_MOMENTUM if self.centered else Kernel.RMSPROP_MOMENTUM
        return Kernel.RMSPROP_CENTERED if self.centered else Kernel.RMSPROP

    @property
    def slots(self) -> tuple[Slot, ...]:
        mean = (Slot("grad_avg", signed=True),) if self.centered else ()
        return _SQUARE_AVG, *mean, *((MOMENTUM,) if _is_set(self.momentum) else ())

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "momentum": self.momentum, "alpha": self.alpha}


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

    def __post_init__(self) -> None:
        if not hasattr(self.betas, "__len__") or len(self.betas) != 2:
            raise ValueError(f"betas must be a pair, not {self.betas!r}")
        object.__setattr__(self, "betas", tuple(self.betas))
        if self.amsgrad not in (None, False, True, "inplace"):
            raise ValueError(f"amsgrad must be False, True or 'inplace', not {self.amsgrad!r}")
        super().__post_init__()

    @property
    def kernel(self) -> Kernel:
        return Kernel.AMSGRAD if self.amsgrad and self.amsgrad != "inplace" else Kernel.ADAM

    @property
    def slots(self) -> tuple[Slot, ...]:
        peak = (Slot("max_exp_avg_sq", signed=False),) if self.kernel is Kernel.AMSGRAD else ()
        return Slot("exp_avg", signed=True), Slot("exp_avg_sq", signed=False), *peak

    @property
    def numbers(self) -> dict[str, Number]:
        return {"eps": self.eps, "betas[0]": self.betas[0], "betas[1]": self.betas[1]}


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: Number = 1e-2
    decoupled_weight_decay: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.decoupled_weight_decay:
            raise ValueError("AdamW needs decoupled_weight_decay=True; Adam has the L2 penalty")


@dataclass(frozen=True)
class SparseAdam(Adam):
    """torch's SparseAdam on sparse gradients, which moves only their rows; Adam on dense ones."""

    accepts_sparse = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("amsgrad", "eps_inside_sqrt"):
            if getattr(self, name):
                raise ValueError(f"SparseAdam does not support {name}")
