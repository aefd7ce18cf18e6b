"""Pairs Python's formulas with those compiled from kernels/formulas.h, and fails if they differ."""

from gpuopt import extension, rules
from gpuopt.spec import formats, table
from gpuopt.spec.rule import Formula


def _traits(formula: Formula) -> tuple[object, ...]:
    narrowest = formats.storage_of(formats.narrowest_state(formula.slots))
    codings: list[int] = [slot.coding for slot in formula.slots]
    sweeps = formula.first_sweep, formula.measured
    return codings, table.dtype_code(narrowest), formula.sparse, formula.memo is not None, *sweeps


def _in_native_order() -> list[Formula]:
    compiled = dict(extension.native.formulas())
    declared = {name: _traits(formula) for name, formula in rules.FORMULAS.items()}
    if differing := [
        name for name in compiled | declared if compiled.get(name) != declared.get(name)
    ]:
        raise ImportError(
            f"gpuopt/rules/ and kernels/formulas.h disagree on {', '.join(differing)}: "
            "complete the rule, and rebuild"
        )
    return [rules.FORMULAS[name] for name in compiled]


# The tables name a formula by its place in this list.
BY_INDEX = [] if extension.missing else _in_native_order()
INDEX = {formula: index for index, formula in enumerate(BY_INDEX)}
