"""The check at first use reaches every loop of a kernel, and so a fault in any of them."""

import ctypes
import shutil

import pytest

from gpuopt import arrays
from gpuopt.backends.cupy import compiler
from gpuopt.backends.gpu import GpuEngine, Measure, PartialNorms
from gpuopt.dispatch import verify
from gpuopt.rules import FORMULAS
from gpuopt.spec import formats
from gpuopt.spec.table import Variant
from tests.support.ptx.kernel import Kernel
from tests.support.runs import python
from tests.support.targets import HAS_GPU


def narrowest_variant(formula):
    state = formats.storage_of(formats.narrowest_state(formula.slots))
    weight = "float32" if formula.emits else "bfloat16"
    return Variant(formula, weight, "bfloat16", state, master=False, sparse=False)


VARIANTS = [
    *map(narrowest_variant, FORMULAS.values()),
    Variant(FORMULAS["Adam"], "float32", "float32", "float32", master=False, sparse=False),
    Variant(FORMULAS["Adam"], "float16", "float16", "float32", master=True, sparse=False),
    Variant(FORMULAS["Adagrad"], "bfloat16", "float32", "uint8", master=False, sparse=True),
]


@pytest.mark.skipif(HAS_GPU, reason="only the PTX runner on the host records what a kernel reached")
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_the_check_makes_every_access_of_the_update_and_the_norm(gpu_target, variant, monkeypatch):
    launched, ran, launch, call = [], {}, GpuEngine._launch, Kernel.__call__

    def run(kernel, *arguments):
        if ran.setdefault(launched[-1], [kernel, 0])[1] == 0:
            ctypes.memset(kernel.accessed, 0, len(kernel.accessed))
        ran[launched[-1]][1] += 1
        call(kernel, *arguments)

    monkeypatch.setattr(GpuEngine, "_launch", lambda *a: (launched.append(a[1]), launch(*a)))
    monkeypatch.setattr(Kernel, "__call__", run)
    outcome = verify.compare(gpu_target.backend, arrays.named("torch"), arrays.CPU, variant, True)
    assert outcome.problem is None
    measures = [Measure(variant)] * variant.formula.measures
    for kernel in (variant, PartialNorms(variant.grad, variant.traversal), *measures):
        assert ran[kernel][0].unreached_accesses() == [], kernel


FIRST_STEP = """
import torch
from tests.support.targets import {target} as target
p = target.param(torch.ones(4096), torch.bfloat16)
p.grad = torch.ones_like(p)
try:
    target.optimizer("SGD", [p], lr=0.5).step()
except RuntimeError as error:
    print(error, p.unique().tolist())
"""


def test_a_wrong_usual_loop_in_cuda_is_caught_before_any_write(tmp_path):
    sources = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    header, loop = sources / "cuda/kernels.cuh", "(at, grad, true, Mode{}, done, count);"
    assert header.read_text().count(loop) == 1
    header.write_text(header.read_text().replace(loop, loop.replace("Mode{}, done", "Mode{}, 0")))
    fault = f"from gpuopt.backends.cupy import compiler as c; c.source_folder = lambda: '{sources}'"
    printed = python("-c", fault + FIRST_STEP.format(target="CUPY")).stdout
    assert "disagrees with NumPy" in printed and printed.endswith("[1.0]\n")


def test_a_wrong_usual_loop_in_triton_is_caught_before_any_write(tmp_path):
    fault = """
import triton.language as tl
from gpuopt.backends.triton import packed
packed._DECODE_BF16 = tl.constexpr(packed._DECODE_BF16.value.replace("0xFFFF0000", "0x7FFF0000"))
"""
    env = {"TRITON_CACHE_DIR": str(tmp_path)}
    printed = python("-c", fault + FIRST_STEP.format(target="TRITON"), env=env).stdout
    assert "disagrees with NumPy" in printed and printed.endswith("[1.0]\n")
