"""The quick path into a first step: plain parameters that are alike share one close look.

It checks nothing of the other tensors. The native planner does, and sends any that do not fit on
to the careful path in admission.py.
"""

import functools
from collections.abc import Callable, Container
from typing import Any

from gpuopt.arrays import Array
from gpuopt.backends import formula_index
from gpuopt.spec import table
from gpuopt.state.entry import Entry
from gpuopt.state.parameter import Parameter


def binding_of(param: Parameter, pinned_keys: Container[str] = ()) -> tuple[Any, ...]:
    """The arguments of `Binder.bind` that follow from the rule and the format."""
    rule, format = param.rule, param.format
    return (
        formula_index.INDEX[rule.formula],
        table.dtype_code(format.weight),
        table.dtype_code(format.state_storage),
        param.stride,
        tuple((a.field, a.key, a.plain_key, a.key in pinned_keys) for a in param.state_arrays),
    )


class Template:
    def __init__(self, param: Parameter) -> None:
        self.binding = binding_of(param)
        self.needs_care = param.has_state_on_host  # Its memory is reserved for all tensors at once.
        library, device = param.library, param.view.device
        self.makers: dict[str, Callable[[], Array]] = {}
        for array in param.state_arrays:
            shape, value, dtype = param.shapes_of(array)[1], array.first_value, array.dtype
            self.makers[array.key] = (
                functools.partial(library.full, shape, value, dtype, device)
                if value
                else library.zeros_maker(shape, dtype, device)
            )

    def fresh_entry(self) -> Entry:
        return {key: make() for key, make in self.makers.items()}
