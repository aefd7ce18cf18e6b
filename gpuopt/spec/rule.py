"""What a rule is made of. gpuopt/rules/ has the rules themselves."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

# A float, or a one-element array that is read at each step.
Number: TypeAlias = Any
Values: TypeAlias = NDArray[Any]
# For each dimension of an array, the weight's that it follows, or None for a size of 1.
Dims: TypeAlias = tuple[int | None, ...]
StateValues: TypeAlias = dict[str, Any]

# The flags that torch lacks, but for decoupled decay in some of its rules.
TEXTBOOK_FLAGS = (
    "eps_inside_sqrt",
    "lr_in_momentum",
    "decoupled_weight_decay",
    "cautious_weight_decay",
)


class Traversal(enum.IntEnum):
    """Which elements a step visits."""

    DENSE = 0
    TOUCHED_ROWS = 1  # Those in which a sparse gradient has entries.
    EVERY_ROW = 2  # All rows, though the gradient is sparse.


class SweepKind(enum.IntEnum):
    """What one launch does with a batch of rows."""

    NORM = 0  # A measure of the gradient alone: adds up its squares.
    MEASURE = 1  # Runs the formula without storing, and adds up the terms that it yields.
    UPDATE = 2
    EMIT = 3  # Advances the state, and writes the direction to a workspace.
    ABSORB = 4  # Steps the weights along what a workspace holds.
    FACTOR = 5  # A measure of the gradient's squares by row and column. See kernels/factors.h.
    TOTAL_FACTORS = 6
    KEEP_FACTORS = 7


class Measured(enum.IntEnum):
    """What a formula's measure reads beside the weight and the gradient."""

    SLOTS = 0
    SAMPLES = 1  # Only its statistics, which it advances.
    FACTORS = 2  # Its slots, and statistics that the factor sweep has advanced.


class Coding(enum.IntEnum):
    """What a slot's 8-bit codes mean. docs/encodings.md specifies each."""

    NON_NEGATIVE = 0
    SIGNED = 1
    FINE = 2  # Signed too, with two more bits of mantissa and so less range.


class Slot(NamedTuple):
    """One array of state, shaped like its parameter."""

    key: str
    coding: Coding
    narrowest: str = "8bit"  # The narrowest `state_dtype` that it tolerates,
    refusal: str = ""  # and what to say of a narrower one.
    first_value: float = 0

    @property
    def signed(self) -> bool:
        return self.coding is not Coding.NON_NEGATIVE

    @property
    def codes_key(self) -> str:
        return f"{self.key}_codes"

    @property
    def scales_key(self) -> str:
        return f"{self.key}_scales"


class Statistic(NamedTuple):
    """An array of state that no update writes. It is shaped like the weight, unless it says."""

    key: str
    dims: Dims | None = None  # For a row's or a column's.
    stride: int = 1  # Above 1 it is flat, with a value for every so many elements.


@dataclass(frozen=True, eq=False)
class Formula:
    """The arithmetic that a kernel is compiled for. A rule picks one by the state that it needs.

    kernels/formulas.h and backends/triton/formulas.py each have one of the same name.
    """

    name: str
    slots: tuple[Slot, ...] = ()
    sparse: Traversal = Traversal.DENSE  # How it takes a sparse gradient. DENSE if it takes none.
    memo: str | None = None  # The key of one more number that it keeps for each tensor, from 1.
    first_sweep: SweepKind = SweepKind.UPDATE  # An update follows a measure, an absorb an emit.
    measured: Measured = Measured.SLOTS
    may_be_cautious: bool = False  # Whether its kernels have code for cautious decay.

    def __repr__(self) -> str:
        return self.name

    @property
    def measures(self) -> bool:
        return self.first_sweep is SweepKind.MEASURE

    @property
    def emits(self) -> bool:
        return self.first_sweep is SweepKind.EMIT

    @property
    def takes_l2(self) -> bool:
        return self.first_sweep is SweepKind.UPDATE or self.measured is Measured.SAMPLES

    @property
    def is_factored(self) -> bool:
        return self.measured is Measured.FACTORS

    @property
    def has_moments(self) -> bool:
        """Whether the first slot is a mean that the second, a mean square, divides."""
        return [slot.coding for slot in self.slots] == [Coding.SIGNED, Coding.NON_NEGATIVE]


_LABELS = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "betas[0]": "beta parameter at index 0",
    "betas[1]": "beta parameter at index 1",
}
SCHEDULED = ("lr", "weight_decay")
FLOAT32_SLACK = 1e-6  # The rounding error of a schedule that began as high as 10.
_SHARES = ("rho", "alpha", "dampening")  # From 0 to 1, both included.
_UPPER_BOUNDS = {"betas[0]": 1.0, "betas[1]": 1.0, "beta1": 1.0, "beta3": 1.0} | dict.fromkeys(
    _SHARES, math.nextafter(1, 2)
)


def is_schedule(value: Number) -> bool:
    return callable(value) and not hasattr(value, "shape")


def without_rounding_error(value: float) -> float:
    """Zero for what a schedule that ends at zero may give instead, in float64 or in float32."""
    is_float32 = -FLOAT32_SLACK < value < 0 and float(np.float32(value)) == value
    return 0.0 if is_float32 or -1e-12 < value < 0 else value


def check_number(name: str, value: Number) -> None:
    """Raises torch's error for a hyperparameter out of range. Arrays are only checked for size."""
    if type(value) is float or isinstance(value, Real):
        if not 0 <= float(value) < _UPPER_BOUNDS.get(name, math.inf):
            span = "[0, 1]" if name in _SHARES else f"[0, {_UPPER_BOUNDS.get(name, math.inf):g})"
            label = _LABELS.get(name, f"{name} value")
            raise ValueError(f"Invalid {label}: {value} ({name} must be in {span})")
    elif is_schedule(value):
        raise TypeError(f"{name} may be a schedule only in gpuopt.jax: here, set it between steps")
    elif not hasattr(value, "shape"):
        raise TypeError(f"{name} must be a number or a one-element array, not {value!r}")
    elif math.prod(value.shape) != 1:
        raise ValueError(f"Tensor {name} must be 1-element")


def is_set(value: Number) -> bool:
    # An array's value cannot be read without waiting for its device.
    return not isinstance(value, Real) or value != 0


def check_same_variant(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Refuses the hyperparameters of a checkpoint whose state follows another formula."""
    for name in ("amsgrad", "centered", "nesterov", *TEXTBOOK_FLAGS):
        theirs, ours = saved.get(name) or False, own.get(name) or False
        moot = name.endswith("weight_decay") and not is_set(saved.get("weight_decay", 0))
        if theirs != ours and not moot:
            raise ValueError(
                f"the checkpoint has {name}={theirs!r}, but this optimizer has {name}={ours!r}"
            )


def check_one_pass(rule: "Rule") -> None:
    """For the front ends whose step is one update."""
    if rule.formula.first_sweep is not SweepKind.UPDATE:
        name = type(rule).__name__
        also = ", and for arrays" * rule.formula.is_factored
        raise TypeError(f"{name} is only available for torch, as gpuopt.optim.{name}{also}")


class Rule:
    """The base of the frozen dataclasses in gpuopt.rules."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    __match_args__: ClassVar[tuple[str, ...]]  # The fields' names.
    formulas: ClassVar[tuple[Formula, ...]]
    # Arguments that reach each formula, for the check against NumPy and for the tests. Their steps
    # should be large, so that a wrong one shows even in 16 bits.
    examples: ClassVar[tuple[dict[str, Any], ...]]
    accepts_sparse: ClassVar[bool] = False
    # Slots that a hyperparameter switches on and off, so that an entry may lack them or keep them.
    optional_slots: ClassVar[tuple[Slot, ...]] = ()
    # The flags that send a tensor through a kernel's general loop.
    unusual_flags: ClassVar[tuple[str, ...]] = ("nesterov", "eps_inside_sqrt")
    # If not, state without a count, as other libraries save it, is taken as past its first step.
    needs_count: ClassVar[bool] = True
    # Whether an export is for a library other than torch, and how the count is kept there.
    has_reference: ClassVar[bool] = False
    exported_count: ClassVar[Literal["tensor", "int"] | None] = "tensor"

    lr: Number
    weight_decay: Number
    maximize: bool
    decoupled_weight_decay: bool
    cautious_weight_decay = False

    def __init_subclass__(cls, is_base: bool = False) -> None:
        required = () if is_base else ("formulas", "examples", "numbers", "change")
        if missing := [n for n in required if getattr(cls, n, None) is getattr(Rule, n, None)]:
            raise TypeError(f"the rule {cls.__name__} lacks {', '.join(missing)}")

    @property
    def formula(self) -> Formula:
        return self.formulas[0]

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.formula.slots

    def statistics(self, ndim: int) -> tuple[Statistic, ...]:
        return ()

    @property
    def uses_rate(self) -> bool:
        return True

    @property
    def numbers(self) -> dict[str, Number]:
        """The formula's own hyperparameters, in the order in which its kernels unpack them."""
        raise NotImplementedError

    def change(self, g: Values, state: StateValues, t: int) -> Any:
        """What step `t` subtracts from the weight, in NumPy. It replaces the arrays in `state`.

        This is the reference: it follows docs/rules.md, and shares no arithmetic with the kernels.
        """
        raise NotImplementedError

    def change_of_rows(self, g: Values, state: StateValues, t: int) -> Any:
        """The same for the rows that a sparse gradient touches."""
        return self.change(g, state, t)

    def decayed(self, w: Values, move: Values) -> Any:
        """The weight after decoupled decay, in a step that goes against `move`."""
        shrunk = w * (1 - self.lr * self.weight_decay)
        if self.cautious_weight_decay:
            return np.where(np.sign(move) * np.sign(w) < 0, w, shrunk)
        return shrunk

    def terms(self, g: Values, w: Values, state: StateValues, t: int) -> list[Any]:
        """What a measure adds up over a tensor, before `change`.

        That finds the sums and then the tensor's size in `state["totals"]`, and `state["weight"]`.
        Both find any factors in `state["factor"]`. A measure of samples replaces those in `state`.
        """
        raise NotImplementedError

    @property
    def is_idle(self) -> bool:
        """Whether a step leaves its tensors alone."""
        return False

    def counts(self, state: StateValues) -> bool:
        """Whether this step advances a tensor's count."""
        return True

    def next_memo(self, state: StateValues, t: int) -> float:
        """The formula's memo after step `t`. `change` finds it in `state`."""
        raise NotImplementedError

    def check_parameter(self, shape: tuple[int, ...], dtype: str) -> None:
        """Raises if the rule cannot update such a parameter."""
        if dtype.startswith("complex") and self.formula.first_sweep is not SweepKind.UPDATE:
            raise RuntimeError(f"{type(self).__name__} does not support complex parameters")

    @property
    def hyperparameters(self) -> dict[str, Number]:
        return {
            "lr": self.lr if self.uses_rate else 0,
            "weight_decay": self.weight_decay,
            **self.numbers,
        }

    @cached_property
    def layout(self) -> tuple[object, ...]:
        """All that decides which buffers and gradients a parameter may have."""
        return self.formula, self.slots, self.statistics(2), self.accepts_sparse and not self.decays

    @property
    def decays(self) -> bool:
        return is_set(self.weight_decay)

    def with_floats(self, lr: Number, read: Callable[[str, Number], float]) -> Self:
        """A copy at the rate `lr`, in which `read(name, number)` has replaced each number."""
        numbers = self.hyperparameters | ({"lr": lr} if self.uses_rate else {})
        values = {name: read(name, x) for name, x in numbers.items()}
        # Not `replace`, which would refuse Nesterov while a momentum array happens to hold zero.
        rule = object.__new__(type(self))
        vars(rule).update(vars(self))
        vars(rule).update({name: x for name, x in values.items() if name in vars(rule)})
        if "betas" in vars(rule):
            vars(rule)["betas"] = values["betas[0]"], values["betas[1]"]
        return rule

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "betas":
                if not hasattr(value, "__len__") or len(value) != 2:
                    raise ValueError(f"betas must be a pair, not {value!r}")
                object.__setattr__(self, "betas", tuple(value))
            elif field.type is bool:
                if value not in (None, False, True):  # None is an empty entry of a YAML file.
                    raise TypeError(f"{field.name} must be True or False, not {value!r}")
                object.__setattr__(self, field.name, bool(value))
            elif field.name in SCHEDULED and isinstance(value, Real) and value < 0:
                object.__setattr__(self, field.name, without_rounding_error(float(value)))
        for name, value in self.hyperparameters.items():
            if not (name in SCHEDULED and is_schedule(value)):
                check_number(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(
            {field.name: saved.get(field.name, field.default) for field in fields(self)}
        )


def _identity(value: Any) -> Any:
    """Equal for equal numbers, and for the same array or schedule."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, Real | str) else ("object", id(value))


def distinct_rules(rules: Sequence[Rule]) -> tuple[list[Rule], list[int]]:
    """Each different rule once, and for each of `rules` its index among them."""
    distinct: dict[Any, tuple[int, Rule]] = {}
    index_of_object = {}
    for number, rule in dict(zip(map(id, rules), rules, strict=True)).items():
        key = type(rule), _identity(tuple(getattr(rule, name) for name in rule.__match_args__))
        index_of_object[number], _ = distinct.setdefault(key, (len(distinct), rule))
    indices = list(map(index_of_object.__getitem__, map(id, rules)))
    return [rule for _, rule in distinct.values()], indices
