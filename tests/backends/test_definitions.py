"""Python, C++ and Triton each define the tables and the formulas, and must agree."""

import ctypes
import dataclasses
import textwrap

import pytest

from gpuopt import rules
from gpuopt.extension import native
from gpuopt.spec import table
from tests.support.runs import python


def constant(name):
    return "k" + name.title().replace("_", "")


def test_the_tables_have_one_layout():
    layouts = {}
    for struct in (
        table.Row,
        table.Scalar,
        table.Group,
        table.Settings,
        table.Prepared,
        table.Totals,
    ):
        name = struct.__name__
        layouts[name] = ctypes.sizeof(struct)
        fields = [field for field, _ in struct._fields_]
        layouts |= {f"{name}.{field}": getattr(struct, field).offset for field in fields}
        for flag in getattr(table, f"{name}Flag", ()):
            layouts[f"{name}::{constant(flag.name)}"] = flag
    layouts |= {f"Field::k{field.name.title()}": field for field in table.Field}
    layouts |= {f"SweepKind::{constant(kind.name)}": kind for kind in table.SweepKind}
    stages = [name for name in vars(table) if name.endswith("_STAGE")]
    sizes = "MEASURED_ELEMENTS STATISTICS RUN_ROWS NARROW_WIDTH SHORT_HEIGHT"
    sizes += " TOTAL_COLUMNS SUMMED_COLUMNS"
    layouts |= {constant(name): getattr(table, name) for name in (*stages, *sizes.split())}
    assert layouts == native.layouts()
    assert table.SCALAR.size == layouts["Scalar"]
    assert table.GROUP_END.size == layouts["Group"] - layouts["Group.formula"]


def error_after(change, module):
    script = f"""
        import importlib, gpuopt
        from gpuopt.rules import FORMULAS
        from gpuopt.spec.rule import Formula
        {change}
        importlib.reload(importlib.import_module("{module}"))
    """
    return python("-c", textwrap.dedent(script), check=False).stderr


@pytest.mark.parametrize(
    "module", ["gpuopt.backends.formula_index", "gpuopt.backends.triton.formulas"]
)
def test_a_formula_that_a_backend_lacks_fails_to_import(module):
    last_line = error_after('FORMULAS["New"] = Formula("New")', module).splitlines()[-1]
    assert last_line.startswith("ImportError") and "New" in last_line


def test_slots_that_differ_from_the_compiled_ones_fail_to_import():
    change = 'FORMULAS["Adam"] = Formula("Adam", FORMULAS["Adam"].slots[::-1])'
    assert "disagree on Adam" in error_after(change, "gpuopt.backends.formula_index")


def test_a_rule_without_its_numpy_reference_cannot_be_defined():
    with pytest.raises(TypeError, match="the rule New lacks change"):

        @dataclasses.dataclass(frozen=True)
        class New(rules.Rule):
            formulas, examples, numbers = (), (), {}
