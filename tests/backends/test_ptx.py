"""What stands in for a GPU: compiled PTX catches planted faults, and AMD's branches interpret."""

import shutil
import textwrap

import pytest

from gpuopt.backends.cupy import compiler
from tests.support.runs import python

VERIFY_ONE_VARIANT = """
from gpuopt import arrays
from gpuopt.dispatch import verify
from gpuopt.rules import FORMULAS
from gpuopt.spec.table import Variant
from tests.support.ptx import drivers
drivers.install()
variant = Variant(FORMULAS["Adam"], "float32", "float32", "float32", False, False)
print(verify.compare(backend, arrays.named("numpy"), arrays.CPU, variant, clipping=True).problem)
"""


def report_of(fault, **env):
    result = python("-c", textwrap.dedent(fault) + VERIFY_ONE_VARIANT, env=env, check=False)
    return result.stdout + result.stderr


def test_a_false_alignment_hint_traps():
    fault = """
        from gpuopt.backends.triton import launch
        tile = launch.Tile
        launch.Tile = lambda size, vector, *rest: tile(size, 4 if size > 512 else vector, *rest)
        backend = "triton"
    """
    assert "misaligned address" in report_of(fault)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "report"),
    [
        ("lanes.cuh", "rcp.approx.ftz.f32", "rsqrt.approx.ftz.f32", "weight differs"),
        ("block.cuh", "__syncthreads();", "", "differs"),
    ],
    ids=["inline assembly", "missing barrier"],
)
def test_a_fault_in_the_cuda_source_shows(tmp_path, file, right, wrong, report):
    sources = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    header = sources / "cuda" / file
    assert right in header.read_text()
    header.write_text(header.read_text().replace(right, wrong))
    fault = f"""
        import pathlib
        from gpuopt.backends.cupy import compiler
        compiler.source_folder = lambda: pathlib.Path("{sources}")
        backend = "cupy"
    """
    assert report in report_of(fault, PTX_REVERSE="0")


@pytest.mark.parametrize("state", ["bfloat16", "uint8"])
def test_tritons_paired_arithmetic_for_blackwell_agrees_with_numpy(state):
    setup = "from tests.support.ptx import drivers; drivers.CAPABILITY, backend = 100, 'triton'"
    narrow = VERIFY_ONE_VARIANT.replace('"float32", False', f'"{state}", False')
    assert python("-c", setup + narrow.replace("float32", "bfloat16")).stdout == "None\n"


def test_tritons_branches_for_amd_agree_with_numpy_in_the_interpreter():
    verified = python(
        "-m",
        "tests.scripts.interpreted",
        "verify",
        "--backend=triton",
        env={"TRITON_INTERPRET": "1"},
    )
    assert "interpreted on the host" in verified.stdout
