"""What the GPU backends launch and upload."""

import contextlib

import pytest
import torch

from gpuopt import arrays, backends
from gpuopt.backends.gpu import GpuEngine
from gpuopt.dispatch import verify
from tests.support.runs import randn, run


@contextlib.contextmanager
def recording():
    """Yields the launches and the uploads."""
    launches, uploads, launch, upload = [], [], GpuEngine._launch, GpuEngine._upload
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuEngine, "_launch", lambda *a: (launches.append(a[1]), launch(*a)))
        patch.setattr(GpuEngine, "_upload", lambda *a: (uploads.append(a[2]), upload(*a)))
        yield launches, uploads


@pytest.mark.parametrize(("limit", "expected"), [(None, 2), (1.0, 4)])
def test_launches_do_not_grow_with_tensors_or_groups(gpu_target, limit, expected):
    groups = [
        {"params": [gpu_target.param(randn(k + 1))], "lr": 0.01 * k, "maximize": k % 2 == 0}
        for k in range(20)
    ]
    optimizer = run(gpu_target.optimizer("AdamW", groups, max_grad_norm=limit), 1)
    with recording() as (launches, _):
        optimizer.step()
    assert len(launches) == expected


def test_only_what_changed_is_uploaded(gpu_target):
    p = gpu_target.param(randn(5))
    optimizer = run(gpu_target.optimizer("Adam", [p]), 1)
    with recording() as (_, uploads):
        optimizer.step()
        assert uploads == []
        optimizer.param_groups[0]["eps"] = 0.5
        optimizer.step()
        p.grad = p.grad.clone()
        optimizer.step()
    assert uploads == ["settings", "rows"]


def test_a_rate_that_groups_share_moves_without_an_upload(gpu_target):
    params = [gpu_target.param([0.0]) for _ in range(3)]
    optimizer = gpu_target.optimizer("SGD", [{"params": p} for p in params], lr=0.0)
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer.step()
    for rates, expected in (((1, 1, 1), []), ((2, 2, 2), []), ((4, 8, 4), ["settings"])):
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
        with recording() as (_, uploads):
            optimizer.step()
        assert uploads == expected
    assert [p.item() for p in params] == [-7, -11, -7]


def test_a_variant_that_disagrees_with_numpy_raises_before_any_write(gpu_target, monkeypatch):
    backend, p = backends.named(gpu_target.backend), gpu_target.param([1.0])
    monkeypatch.setattr(backend, "verified", set())
    monkeypatch.setattr(backend, "launcher", lambda *_: lambda *_: None)
    with pytest.raises(RuntimeError, match="disagrees with NumPy"):
        run(gpu_target.optimizer("Adam", [p]), 1)
    assert p.item() == 1


def test_each_variant_is_checked_once(gpu_target, monkeypatch):
    run(gpu_target.optimizer("Adam", [gpu_target.param([1.0])]), 1)
    monkeypatch.setattr(verify, "compare", None)
    assert (
        run(gpu_target.optimizer("Adam", [gpu_target.param([1.0])]), 1).backend
        == gpu_target.backend
    )


@pytest.mark.parametrize("missing", [None, "triton", "cupy"])
def test_auto_prefers_cupy_for_8bit_state_and_triton_otherwise(monkeypatch, missing):
    for name in ("triton", "cupy"):
        obstacle = "not installed" if name == missing else None
        monkeypatch.setattr(backends.named(name), "obstacle", lambda *_, found=obstacle: found)
    gpu, library = arrays.Device(2, 0), arrays.named("torch")
    chosen = [backends.choose("auto", library, gpu, in_8bit).name for in_8bit in (False, True)]
    assert (
        chosen
        == {None: ["triton", "cupy"], "triton": ["cupy"] * 2, "cupy": ["triton"] * 2}[missing]
    )


def test_a_tensors_part_of_the_norm_does_not_depend_on_its_neighbours(target):
    grad, norms = randn(300_001, dtype=torch.float64).exp(), set()
    for neighbour in (0, 20_000_000 if target.backend == "cpu" else 50_000):
        params = [target.param(torch.zeros(size), grad.dtype) for size in (len(grad), neighbour)]
        params[0].grad, params[1].grad = (
            target.tensor(grad, grad.dtype),
            torch.zeros_like(params[1]),
        )
        optimizer = target.optimizer("SGD", params, max_grad_norm=1.0)
        optimizer.step()
        norms.add(optimizer.grad_norm.item())
    (norm,) = norms
    assert norm == pytest.approx(grad.norm().item(), rel=1e-13)
