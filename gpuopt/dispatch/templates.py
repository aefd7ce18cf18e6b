"""The quick path into a first step: plain parameters that are alike share one close look.

It checks nothing of the other tensors. The native planner does, and sends any that do not fit on
to the careful path in admission.py.
"""

import functools
from collections.abc import Callable
from typing import Any

from gpuopt.arrays import Array, Shape
from gpuopt.backends import formulas
from gpuopt.spec import encodings, table
from gpuopt.state.entry import Entry
from gpuopt.state.numbers import COUNT_DTYPE
from gpuopt.state.parameter import Parameter


def binding_of(param: Parameter) -> tuple[Any, ...]:
    """The arguments of `Binder.bind` that follow from the rule and the format."""
    rule, format = param.rule, param.format
    return (
        formulas.INDEX[rule.formula],
        table.dtype_code(format.weight),
        table.dtype_code(format.state_storage),
        rule.by_matrix,
        rule.formula.product,
        format.master_key,
        format.slot_keys(rule),
        format.scale_keys(rule),
        tuple(slot.key for slot in rule.slots),
    )


class Template:
    def __init__(self, param: Parameter) -> None:
        self.binding = binding_of(param)
        library, device = param.library, param.view.device
        arrays: list[tuple[str, Shape, str]] = [(k, (), COUNT_DTYPE) for k in param.scalar_keys()]
        arrays += [(buffer.key, shape, buffer.dtype) for buffer, shape in param.buffers()]
        fills = encodings.first_values(param.rule, param.format)
        self.makers: dict[str, Callable[[], Array]] = {
            key: functools.partial(library.full, shape, fills[key], dtype, device)
            if key in fills
            else library.zeros_maker(shape, dtype, device)
            for key, shape, dtype in arrays
        }

    def fresh_entry(self) -> Entry:
        return {key: make() for key, make in self.makers.items()}
