"""Triton's compiler and NVRTC on the real kernels, with no GPU."""

import json
import shutil
import textwrap

import pytest

from gpuopt.backends.cupy import compiler
from gpuopt.rules import FORMULAS
from gpuopt.spec.formats import numpy_dtype
from gpuopt.spec.table import Variant
from tests.support.runs import python

FP32_ADAMW = Variant(FORMULAS["Adam"], "float32", "float32", "float32", False, False)


def expected_widths(variant, reads):
    """The access widths in bits when each thread moves 16 bytes of the widest array."""
    master = (
        {"bfloat16": ["uint16"], "float16": ["float32"]}[variant.weight] if variant.master else []
    )
    state = [variant.state] if variant.formula.slots else []
    sizes = [numpy_dtype(name).itemsize for name in (variant.weight, variant.grad, *master, *state)]
    moved = sizes if reads else [sizes[0], *sizes[2:]]
    return {128 * size // max(sizes) for size in moved} | (
        {8} if variant.state == "uint8" else set()
    )


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_kernels_compile_to_wide_accesses_without_spills(backend, part):
    lines = python("-m", "tests.scripts.compile_layer", backend, part).stdout.splitlines()
    reports = [json.loads(line) for line in lines]
    assert len({report["target"] for report in reports}) == (4 if backend == "triton" else 3)
    for report in reports:
        if report["target"] == "gfx942":
            assert report["binary_bytes"] > 0
            continue
        variant = report["variant"] and Variant(
            FORMULAS[report["variant"][0]], *report["variant"][1:]
        )
        assert report["spilled"] == 0, report
        if report["dense_norm"]:
            assert report["widest_load"] >= 128, report
        if "accesses" in report:
            assert (report["shared"], report["generic"]) == (0, 0), report
            # Factors are read too, one for a row and a vector of them for the columns.
            kinds = "ST" if variant.formula.is_factored else ("LD", "ST")
            widths = {int(access[2:]) for access in report["accesses"] if access.startswith(kinds)}
            assert widths == expected_widths(variant, reads=kinds != "ST"), report
            if variant == FP32_ADAMW and report["target"] == "sm_90":
                assert report["accesses"] == {"LD128": 8, "ST128": 6}
                assert report["registers"] <= 64


def test_sizes_addresses_and_options_make_no_new_triton_variant():
    script = """
        import torch, gpuopt.optim
        from gpuopt import backends
        from perf.compiled.offline import StandInDriver

        gpuopt.dispatch.verify.check = lambda *_: None  # Nothing runs here.
        driver = StandInDriver("sm_90")
        backends.named("triton").obstacle = lambda *_: None
        for count, size, offset in [(1, 1, 0), (16, 4096, 0), (3, 77, 1), (200, 16, 0)]:
            params = [torch.zeros(size + offset)[offset:] for _ in range(count)]
            for p in params:
                p.grad = torch.zeros_like(p)
            options = dict(lr=size, maximize=bool(offset), max_grad_norm=1, backend="triton")
            optimizer = gpuopt.optim.AdamW(params, **options)
            optimizer.step()
        print(len(driver.launches), len({id(compiled) for _, compiled in driver.launches}))
    """
    assert python("-c", textwrap.dedent(script)).stdout.split() == ["16", "4"]


@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_the_narrow_formats_stay_near_their_instruction_targets(backend):
    script = f"""
        from perf.compiled import compiler_report as report, offline
        for name, target in report.TARGETS.items():
            variant = report.ADAMW_FORMATS[name]
            loop = offline.compile_for("{backend}", variant).main_loop()
            print(len(loop) / report.elements_in(loop, variant) / target)
    """
    shares = [*map(float, python("-c", textwrap.dedent(script)).stdout.split())]
    # Losing the loop for usual options costs a fifth. Compilers' versions differ by 3%.
    assert len(shares) == 2 and max(shares) < 1.05


@pytest.mark.parametrize("backend", ["triton", "cupy"])
def test_muons_first_pass_has_a_loop_for_the_usual_options(backend):
    script = f"""
        from perf.compiled import compiler_report as report
        print(report.cost_of(report.SWEEPS["Muon, emit"], "{backend}")[1])
    """
    assert float(python("-c", textwrap.dedent(script)).stdout) < 17.5  # The general one takes 19.5.


MAIN_LOOP_WIDTHS = """
from gpuopt.spec.table import Variant
from gpuopt.rules import FORMULAS
from perf.compiled import offline
code = offline.compile_for(backend, Variant(FORMULAS["Adam"], *["float32"] * 3, False, False))
print(max(i.access_bits for i in code.main_loop()))
"""


def test_the_triton_layer_catches_a_lost_alignment_hint():
    fault = """
        from gpuopt.backends.triton import memory
        source = memory.pointers.src.replace("VECTOR > 1", "VECTOR > 99")
        memory.pointers._unsafe_update_src(source)
        backend = "triton"
    """
    assert int(python("-c", textwrap.dedent(fault) + MAIN_LOOP_WIDTHS).stdout) == 32


def test_the_nvrtc_layer_catches_generic_addressing(tmp_path):
    sources = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    header = sources / "cuda/pack.cuh"
    plain_accesses = header.read_text().replace("#ifdef __CUDACC__", "#if 0")
    header.write_text(plain_accesses.replace("__builtin_assume(__isGlobal(pointer));", ""))
    fault = f"""
        from gpuopt.backends.cupy import compiler
        compiler.source_folder = lambda: "{sources}"
        backend = "cupy"
    """
    assert int(python("-c", textwrap.dedent(fault) + MAIN_LOOP_WIDTHS).stdout) < 128
