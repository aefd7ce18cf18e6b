"""The CUDA kernels' own bodies under AddressSanitizer and UBSan, with planted faults."""

import shutil
import subprocess

import pytest

from gpuopt.backends.cupy import compiler
from gpuopt.dispatch import variants
from tests.support.runs import python

COVER = variants.pairwise_cover()


def sanitized(sources, first, stride):
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    return python("-m", "tests.scripts.sanitized", sources, first, stride, env=env, check=False)


@pytest.mark.parametrize("part", [0, 1])
def test_kernel_bodies_are_clean(part):
    result = sanitized(compiler.source_folder(), part, 2)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("kMasked && i >= count", "kMasked && i > count", "heap-buffer-overflow"),
        ("alignment & Row::kGradAligned", "alignment", "misaligned address"),
        ("__syncthreads();", "", "disagrees with NumPy"),
    ],
    ids=["overrun", "misalignment", "missing barrier"],
)
def test_a_planted_fault_is_caught(tmp_path, right, wrong, report):
    sources = shutil.copytree(compiler.source_folder(), tmp_path / "sources")
    files = [sources / "cuda" / name for name in ("kernels.cuh", "block.cuh")]
    (kernels,) = [file for file in files if right in file.read_text()]
    kernels.write_text(kernels.read_text().replace(right, wrong))
    dense = next(
        k
        for k, variant in enumerate(COVER)
        if not variant.sparse and variant.grad == "float32" and not variant.formula.measures
    )
    assert report in sanitized(sources, dense, len(COVER)).stderr
