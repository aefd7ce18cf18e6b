"""Streams, several devices and CuPy arrays."""

import cupy
import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
import gpuopt.optim
from gpuopt import arrays, rules
from tests.frontends.test_arrays import Foreign
from tests.gpu.hardware import BUSY_CYCLES, LAST_GPU, waiting_is_an_error
from tests.support.cases import each_format
from tests.support.pages import script_of
from tests.support.runs import (
    ROOT,
    assert_close,
    params_of,
    python,
    randn,
    run,
    snapshot,
)
from tests.support.targets import CPU


def test_auto_prefers_triton_for_tensors_and_cupy_for_8bit_and_its_arrays():
    assert run(gpuopt.optim.SGD([torch.ones(3, device="cuda")]), 1).backend == "triton"
    in_8bit = gpuopt.optim.AdamW([torch.ones(4, 64, device="cuda")], state_dtype="8bit")
    assert run(in_8bit, 1).backend == "cupy"
    optimizer = gpuopt.Optimizer(rules.SGD(), [cupy.ones(3)])
    optimizer.step([cupy.ones(3)])
    assert optimizer.backend == "cupy"


def test_a_step_runs_on_the_current_stream_of_the_tensors_device(gpu_target):
    p = torch.zeros(1 << 20, device=LAST_GPU)
    p.grad = torch.zeros_like(p)
    optimizer = gpu_target.optimizer("SGD", [p], lr=1.0)
    optimizer.step()
    torch.cuda.synchronize(LAST_GPU)
    with torch.cuda.stream(side := torch.cuda.Stream(LAST_GPU)):
        torch.cuda._sleep(BUSY_CYCLES)
        p.grad.fill_(1)
        with torch.cuda.device(0):
            optimizer.step()
        seen = p.clone()
    side.synchronize()
    assert (seen == -1).all()


def test_steps_queue_up_without_waiting_and_keep_their_own_tables(gpu_target):
    p = gpu_target.param(torch.zeros(5000))
    p.grad = torch.zeros_like(p)
    optimizer = gpu_target.optimizer("SGD", [p], max_grad_norm=1e9)
    grads = [torch.full_like(p, k) for k in range(1, 5)]

    def queue_steps():
        for k, grad in enumerate(grads, start=1):
            optimizer.param_groups[0]["lr"], p.grad = float(k), grad
            optimizer.step()
            assert optimizer.grad_norm.is_cuda

    queue_steps()
    torch.cuda._sleep(BUSY_CYCLES)
    with waiting_is_an_error():
        queue_steps()
    assert (p == -60).all()


def test_one_norm_and_one_skip_across_devices():
    params = [randn(5, seed=k).to(device) for k, device in enumerate(["cuda:0", "cpu", LAST_GPU])]
    reference = run(CPU.optimizer("Adam", [CPU.param(p) for p in params], max_grad_norm=1.0), 2)
    mixed = run(gpuopt.optim.Adam(params, max_grad_norm=1.0), 2)
    assert_close(mixed.grad_norm, reference.grad_norm)
    params[1].grad[0] = float("nan")
    mixed.step()
    assert mixed.skipped_steps == 1
    for p, q in zip(params, params_of(reference), strict=True):
        assert_close(p, q)


def test_one_norm_and_one_skip_across_libraries():
    params = [np.zeros(1), cupy.zeros(1)]
    optimizer = gpuopt.Optimizer(rules.SGD(1.0), params, max_grad_norm=1.0)
    optimizer.step([np.array([3.0]), cupy.array([4.0])])
    assert (optimizer.backend, optimizer.grad_norm) == ("cpu+cupy", 5)
    for grads in ([np.nan, 1.0], [1.0, np.inf]):
        optimizer.step([np.array(grads[:1]), cupy.array(grads[1:])])
    assert [p.item() for p in params] == pytest.approx([-0.6, -0.8])
    assert optimizer.skipped_steps == 2


@each_format("fp32", "bf16-8bit")
def test_a_large_step_repeats_to_the_bit_and_allocates_little(gpu_target, dtype, options):
    def train():
        optimizer = run(
            gpu_target.optimizer(
                "AdamW", [gpu_target.param(randn(1024, 2048), dtype)], max_grad_norm=1.0, **options
            ),
            2,
        )
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        optimizer.step()
        assert torch.cuda.max_memory_allocated() - held < 100_000
        return snapshot(optimizer)

    assert train() == train()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {}),
        (np.float16, {"master_weights": True}),
        (ml_dtypes.bfloat16, {"master_weights": True, "state_dtype": "8bit"}),
    ],
)
def test_cupy_arrays_on_a_side_stream_and_through_a_file(tmp_path, dtype, options):
    w, g = (randn(40, 64, seed=seed).numpy().astype(dtype) for seed in (0, 1))
    with cupy.cuda.Stream(non_blocking=True):
        on_gpu = gpuopt.Optimizer(
            rules.AdamW(0.1), {"w": cupy.asarray(w)}, max_grad_norm=1.0, **options
        )
        on_host = gpuopt.Optimizer(rules.AdamW(0.1), {"w": w}, max_grad_norm=1.0, **options)
        on_gpu.step({"w": cupy.asarray(g)})
        on_host.step({"w": g})
        on_gpu.save(tmp_path / "state")
        on_gpu.load(tmp_path / "state")
        np.testing.assert_allclose(
            arrays.to_numpy(on_gpu.get_master_weights()["w"]),
            on_host.get_master_weights()["w"],
            atol=2e-6,
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_foreign_arrays_keep_their_producers_stream_order(dtype):
    w, g = (torch.zeros(1 << 20, device="cuda", dtype=dtype) for _ in range(2))
    optimizer = gpuopt.Optimizer(rules.SGD(1.0), [Foreign(w)])
    optimizer.step([Foreign(g)])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        g.fill_(1)
        optimizer.step([Foreign(g)])
        assert (w == -1).all()


@pytest.mark.parametrize("weights", ["cupy", "torch"])
def test_gradients_of_another_library_keep_their_stream_order(weights):
    w, g = (torch.zeros(1 << 20, device="cuda") for _ in range(2))
    param, grad = (cupy.from_dlpack(w), g) if weights == "cupy" else (w, Foreign(g))
    optimizer = gpuopt.Optimizer(rules.SGD(1.0), [param])
    optimizer.step([grad])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(BUSY_CYCLES)
        g.fill_(1)
        optimizer.step([grad])
        g.fill_(5)
        assert (w == -1).all()


def test_cupy_gradients_of_tensors_keep_their_stream_order():
    w, g = torch.zeros(1000, device="cuda"), cupy.zeros(1000, "f")
    optimizer = gpuopt.Optimizer(rules.SGD(1.0), [w])
    optimizer.step([g])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True) as theirs:
        g.fill(1)
        torch.cuda._sleep(BUSY_CYCLES)
        optimizer.step([g])
        g.fill(5)
        theirs.synchronize()
        assert (w == -1).all()


def test_the_arrays_page_runs_with_its_graph(tmp_path):
    python("-c", script_of(ROOT / "docs/arrays.md", with_gpu=True), cwd=tmp_path)


def test_the_torch_page_runs_with_its_graph():
    assert python("-c", script_of(ROOT / "docs/torch.md", with_gpu=True)).stdout.startswith("cupy")
