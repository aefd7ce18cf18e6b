"""What the GPU backends launch and upload, and a rehearsal of graph capture."""

import contextlib

import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import arrays, backends
from gpuopt.arrays.base import CUDA
from gpuopt.backends.gpu import GpuEngine
from gpuopt.dispatch import verify
from tests.support.runs import params_of, randn, run, set_grads, snapshot
from tests.support.targets import CPU


@contextlib.contextmanager
def recording(*, capture=False):
    """Yields the launches and uploads. A captured launch does not run until it is called."""
    launches, uploads, launch, upload = [], [], GpuEngine._launch, GpuEngine._upload

    def record(engine, kernel, blocks, *arguments):
        launcher = engine._backend.launcher(kernel, engine.device)
        launches.append(lambda: launcher(blocks, arguments, engine._resident.stream))
        if not capture:
            launch(engine, kernel, blocks, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuEngine, "_launch", record)
        patch.setattr(GpuEngine, "_upload", lambda *a: (uploads.append(a[2]), upload(*a)))
        patch.setattr(arrays.named("torch"), "is_capturing", lambda device: capture)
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


def test_replaying_the_launches_follows_the_rate_clips_and_skips(gpu_target):
    def warmed_up():
        p = gpu_target.param(randn(2, 32), torch.bfloat16)
        return run(
            gpu_target.optimizer(
                "AdamW", [p], lr=gpu_target.tensor(0.1), max_grad_norm=1.0, state_dtype="8bit"
            ),
            1,
        )

    eager, graphed = warmed_up(), warmed_up()
    static_grad = params_of(graphed)[0].grad
    with recording(capture=True) as (graph, _):
        graphed.step()
    for optimizer in (eager, graphed):  # An eager step in between must not disturb the graph.
        run(optimizer, 1, first=1)
    for step in range(2, 5):
        set_grads(eager, step)
        params_of(eager)[0].grad[0, 0] = float("inf") if step == 3 else 1
        static_grad.copy_(params_of(eager)[0].grad)
        for optimizer in (eager, graphed):
            optimizer.param_groups[0]["lr"].mul_(0.5)
        eager.step()
        for launch in graph:
            launch()
    assert snapshot(graphed) == snapshot(eager)
    assert (graphed.skipped_steps, graphed.grad_norm) == (1, eager.grad_norm)


def test_capture_needs_a_tensor_rate_and_existing_state(gpu_target):
    optimizer = gpu_target.optimizer("Adam", [gpu_target.param(randn(3))])
    with recording(capture=True), pytest.raises(RuntimeError, match="needs existing state"):
        run(optimizer, 1)
    run(optimizer, 1)
    with recording(capture=True), pytest.raises(RuntimeError, match="needs lr as a tensor"):
        optimizer.step()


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


@pytest.mark.parametrize("side_stream", [0, 7])
def test_gradients_on_another_librarys_stream_are_waited_for(monkeypatch, side_stream):
    """NumPy plays the second GPU library, with a current stream of its own."""
    ours, other, events = arrays.named("torch"), arrays.named("numpy"), []
    w = CPU.tensor([0.0])
    optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(1.0), [w], backend=CPU.backend)
    optimizer.step([CPU.tensor([1.0])])
    monkeypatch.setattr(other, "has_streams", True)
    monkeypatch.setattr(other, "stream", lambda device: side_stream)
    for library in (ours, other):
        monkeypatch.setattr(library, "wait", lambda _, n=library.name: events.append((n, w.item())))
    optimizer.step([np.ones(1, np.float32)])
    assert events == ([("numpy", -1), ("torch", -2)] if side_stream else [])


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


def test_a_capture_on_another_gpu_is_refused(monkeypatch):
    library, current = arrays.named("torch"), [0]

    @contextlib.contextmanager
    def on(device):
        current.append(device.number)
        yield
        current.pop()

    monkeypatch.setattr(library, "on", on)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current[-1], raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: current[-1] == 0)
    assert library.is_capturing(arrays.Device(CUDA, 0))
    with pytest.raises(RuntimeError, match="would miss the step on cuda:1"):
        library.is_capturing(arrays.Device(CUDA, 1))
