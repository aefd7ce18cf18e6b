"""Packs a step's hyperparameters as `Settings` and its `Group`s in kernels/table.h."""

import sys
from collections.abc import Callable
from numbers import Real

from gpuopt import arrays
from gpuopt.arrays import CPU, Array
from gpuopt.backends import formula_index
from gpuopt.backends.protocol import Engine, Settings
from gpuopt.errors import Naming
from gpuopt.spec import table
from gpuopt.spec.rule import SCHEDULED, Number, Rule, check_number, without_rounding_error
from gpuopt.spec.table import GroupFlag

_ABSENT = table.SCALAR.pack(0, 0, 0)
_PASSED_RATE = table.SCALAR.pack(-1, 0, 0)
_UNCHECKED = ("grad_scale", "found_inf")


def host_value(name: str, number: Number) -> float:
    """A hyperparameter as a checked float. Waits for the device that an array is on."""
    value = float(
        number if isinstance(number, Real) else arrays.to_numpy(_local(name, number)).item()
    )
    if name in SCHEDULED:
        value = without_rounding_error(value)
    if name not in _UNCHECKED:
        check_number(name, value)
    return value


def _local(name: str, number: Array) -> Array:
    check_number(name, number)
    with Naming(name):
        return arrays.library_of(number).local(number)


def pack_after_rate(rule: Rule, pack_scalar: Callable[[str, Number], bytes]) -> bytes:
    """A `Group` but for its first field, the rate, which changes far more often."""
    numbers = [pack_scalar(name, number) for name, number in rule.numbers.items()]
    numbers += [_ABSENT] * (table.MAX_NUMBERS - len(numbers))
    flags = GroupFlag.MAXIMIZE if rule.maximize else 0
    flags |= GroupFlag.DECOUPLED_DECAY if rule.decoupled_weight_decay else 0
    flags |= GroupFlag.CAUTIOUS_DECAY if rule.cautious_weight_decay else 0
    end = table.GROUP_END.pack(formula_index.INDEX[rule.formula], flags)
    return b"".join([pack_scalar("weight_decay", rule.weight_decay), *numbers, end])


class SettingsPacker:
    def __init__(self, engine: Engine, *, by_address: bool) -> None:
        """With `by_address`, kernels read array-valued numbers themselves and nothing waits."""
        self._library, self._device, self._by_address = engine.library, engine.device, by_address
        self._norm = self._at(engine.library.address(engine.norm), "float64")
        self._skipped = self._at(engine.library.address(engine.skipped), "int64")
        self._constant: dict[int, tuple[Rule, bytes]] = {}
        # The arrays that the last settings point to.
        self.referenced: list[Array] = []
        # The first constant rate travels as a kernel's argument, so a scheduler causes no upload.
        self.rate_bits = 0
        self._capturing = False

    def pack(self, settings: Settings) -> bytes:
        sums = settings.sums
        self.referenced, self._capturing = [] if sums is None else [sums], settings.capturing
        parts = [
            table.FLOAT.pack(settings.max_grad_norm or 0),
            self._scalar("grad_scale", settings.grad_scale),
            self._scalar("found_inf", settings.found_inf),
            self._norm,
            self._skipped if settings.counts_skips else _ABSENT,
            table.ADDRESS.pack(0 if sums is None else self._library.address(sums)),
        ]
        passed = None
        for index, group in enumerate(settings.groups):
            uses_rate = group.rule.uses_rate
            rate = self._scalar("lr", group.lr) if uses_rate else _ABSENT
            is_constant = uses_rate and self._by_address and not table.SCALAR.unpack(rate)[1]
            if settings.capturing and is_constant:
                raise RuntimeError(
                    f"Capturing a step needs lr as a tensor on {self._device}, or a graph would "
                    f"replay this rate for ever; group {index} has lr={group.lr!r}"
                )
            if is_constant and passed in (None, rate):
                passed, rate = rate, _PASSED_RATE
                self.rate_bits = int.from_bytes(passed[:8], sys.byteorder, signed=True)
            known = self._constant.get(index)
            parts += (
                rate,
                known[1] if known and known[0] is group.rule else self._rest(index, group.rule),
            )
        return b"".join(parts)

    def _rest(self, index: int, rule: Rule) -> bytes:
        packed = pack_after_rate(rule, self._scalar)
        if all(isinstance(number, Real) for number in (rule.weight_decay, *rule.numbers.values())):
            self._constant[index] = rule, packed
        return packed

    def _scalar(self, name: str, number: Number) -> bytes:
        if type(number) is float and 0 <= number <= 1:  # A rule has checked its own floats.
            return table.SCALAR.pack(number, 0, 0)
        if self._by_address and not isinstance(number, Real):
            number = _local(name, number)
            library = arrays.library_of(number)
            view = library.view(number)
            # Another library's array is written on another stream.
            is_ours = library is self._library and view.device == self._device
            if self._capturing and not is_ours:
                raise RuntimeError(
                    f"Capturing a step needs {name} as a tensor of {self._library.name} on "
                    f"{self._device}, or a graph would miss its changes; it is one of "
                    f"{library.name} on {view.device}"
                )
            if is_ours or view.device != CPU:
                self.referenced.append(library.alias(number) if self._capturing else number)
            if is_ours and view.address and view.dtype in table.NUMBER_DTYPES:
                return self._at(view.address, view.dtype)
            if view.device != CPU:
                self.referenced.append(
                    arrays.converted(number, self._library, "float64", self._device)
                )
                return self._at(self._library.address(self.referenced[-1]), "float64")
        return table.SCALAR.pack(host_value(name, number), 0, 0)

    @staticmethod
    def _at(address: int, dtype: str) -> bytes:
        return table.SCALAR.pack(0, address, table.dtype_code(dtype))
