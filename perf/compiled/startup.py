"""Start-up costs, each in a new process: the import, and the first GPU step, cold and cached."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from perf import markdown

_IMPORT = (
    "import time, numpy; t = time.perf_counter(); import gpuopt; print(time.perf_counter() - t)"
)
_FIRST_STEP = """
import sys, time, torch, gpuopt.optim
p = torch.ones(1024, 1024, device="cuda", requires_grad=True)
p.grad = torch.ones_like(p)
limit = 1.0 if sys.argv[2] == "True" else None
optimizer = gpuopt.optim.AdamW([p], backend=sys.argv[1], max_grad_norm=limit)
torch.cuda.synchronize()
start = time.perf_counter()
optimizer.step()
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""
# The same kernels through the same compilers. A GPU adds loading them and the check against NumPy.
_COMPILE_ONLY = """
import sys, time, cupy
from gpuopt.backends.cupy import compiler
from gpuopt.backends.gpu import PartialNorms, Prepare, TotalNorm, Tuning
from perf.compiled import compiler_report, offline
variant = compiler_report.ADAMW_FORMATS["fp32"]
kernels = [Prepare((variant.formula,)), variant]
kernels += [TotalNorm(), PartialNorms(variant.grad, variant.traversal)]
start = time.perf_counter()
for kernel in kernels[: 4 if sys.argv[2] == "True" else 2]:
    if sys.argv[1] == "triton":
        offline.triton_binary(kernel, "sm_90")
    else:
        compiler.compile_kernel(compiler.kernel_name(kernel), "90", Tuning())
print(time.perf_counter() - start)
"""


def _seconds(cache: str, script: str, *arguments: object) -> float:
    folders = dict.fromkeys(("GPUOPT_CACHE_DIR", "TRITON_CACHE_DIR", "CUPY_CACHE_DIR"), cache)
    output = subprocess.check_output(
        [sys.executable, "-c", script, *map(str, arguments)],
        env=os.environ | folders | {"CUDA_CACHE_DISABLE": "1"},
        text=True,
    )
    return float(output.split()[-1])


def reports(device: str) -> Iterator[str]:
    """The table so far, after each row."""
    importing = statistics.median(_seconds("", _IMPORT) for _ in range(5))
    rows = [("`import gpuopt`, beyond NumPy", f"{importing:.2f}", "0.2")]
    what, script = (
        ("first step", _FIRST_STEP) if device == "cuda" else ("compiling only", _COMPILE_ONLY)
    )
    for clipping, backend in itertools.product((False, True), ("cupy", "triton")):
        with tempfile.TemporaryDirectory() as cache:
            for process, target in (("cold", "3"), ("second process", "")):
                name = f"{backend}, {'clip + ' * clipping}AdamW fp32, {what}, {process}"
                rows.append((name, f"{_seconds(cache, script, backend, clipping):.2f}", target))
                yield markdown.table("Start-up; Seconds; Target", rows)
