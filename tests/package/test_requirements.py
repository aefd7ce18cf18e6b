"""What pyproject.toml asks pip for, and what errors advise installing."""

import sys
import tomllib
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from gpuopt import arrays
from gpuopt.arrays.base import CUDA
from gpuopt.backends.cupy import CupyBackend
from gpuopt.backends.triton import TritonBackend
from tests.support.runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def extra(name):
    listed = map(Requirement, PROJECT["project"]["optional-dependencies"][name])
    return {requirement.name: requirement.specifier for requirement in listed}


def obstacle(backend):
    return backend().obstacle(arrays.named("torch"), arrays.Device(CUDA, 0))


@pytest.mark.parametrize(
    ("python", "oldest_wheel"),
    [("3.11", "0.10.0"), ("3.14", "0.10.0"), ("3.15", "0.11.1"), ("3.16", None)],
)
def test_the_build_asks_only_for_a_jaxlib_that_has_a_wheel(python, oldest_wheel):
    machine = {"python_version": python, "sys_platform": "linux"}
    asked = [
        requirement.specifier
        for requirement in map(Requirement, PROJECT["build-system"]["requires"])
        if requirement.name == "jaxlib" and requirement.marker.evaluate(machine)
    ]
    assert [oldest_wheel in versions for versions in asked] == [True] * bool(oldest_wheel)


def test_the_transformers_extra_has_the_methods_that_use_gpuopt_overrides():
    assert list(extra("transformers")["transformers"].filter(["5.2.0", "5.3.0"])) == ["5.3.0"]


@pytest.mark.parametrize(
    ("name", "package", "pinned_by_torch"),
    [
        ("cupy", "nvidia-cuda-nvrtc", "13.0.88"),
        ("cupy", "nvidia-cuda-nvrtc", "13.2.51"),
        ("cupy", "nvidia-cuda-runtime", "13.0.96"),
        ("cupy", "nvidia-cuda-runtime", "13.2.86"),
        ("cupy-cuda12", "nvidia-cuda-runtime-cu12", "12.6.77"),
        ("cupy-cuda12", "nvidia-cuda-nvrtc-cu12", "12.6.77"),
        ("cupy-cuda12", "nvidia-cuda-nvrtc-cu12", "12.8.93"),
    ],
)
def test_a_cupy_extra_suits_each_cuda_build_of_torch(name, package, pinned_by_torch):
    assert pinned_by_torch in extra(name)[package]


def test_nothing_puts_pypis_triton_over_torchs_own(monkeypatch):
    assert all("triton" not in extra(name) for name in PROJECT["project"]["optional-dependencies"])
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "ROCm build of torch" in obstacle(TritonBackend)


@pytest.mark.parametrize(("cuda", "majors"), [("12.8", [12]), ("13.0", [13]), (None, [12, 13])])
def test_the_advice_on_cupy_follows_torchs_cuda(monkeypatch, cuda, majors):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert [n for n in (12, 13) if f"cupy-cuda{n}x" in obstacle(CupyBackend)] == majors


@pytest.mark.parametrize(("gpu", "needed"), [("120", "a newer"), ("35", "an older"), ("90", None)])
def test_an_nvrtc_that_does_not_know_the_gpu_is_the_obstacle(monkeypatch, gpu, needed):
    cuda = SimpleNamespace(
        nvrtc=SimpleNamespace(getVersion=lambda: (12, 6), getSupportedArchs=lambda: (50, 80, 90)),
        Device=lambda number: SimpleNamespace(compute_capability=gpu),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    if needed:
        assert f"NVRTC 12.6 cannot compile for this GPU (sm_{gpu})" in obstacle(CupyBackend)
        assert f"{needed} NVRTC" in obstacle(CupyBackend)
    else:
        assert obstacle(CupyBackend) is None
