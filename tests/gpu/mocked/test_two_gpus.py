"""Steps across two GPUs."""

import contextlib

import cupy
import pytest
import torch

import gpuopt
from gpuopt import arrays
from tests.gpu.hardware import captured, captured_by_cupy
from tests.gpu.mocked.counts import waits_in
from tests.support.runs import run


def test_a_capture_on_another_gpu_is_refused(gpu_target):
    p = torch.zeros(5, device="cuda:1")
    optimizer = run(gpu_target.optimizer("SGD", [p], lr=torch.tensor(1.0, device="cuda:1")), 1)
    with pytest.raises(RuntimeError, match="would miss the step on cuda:1"):
        captured(optimizer.step)


def on_each_gpu(make):
    made = []
    for number in range(2):
        with cupy.cuda.Device(number):
            made.append(make(number))
    return made


@contextlib.contextmanager
def on_side_streams():
    """Streams that nothing orders implicitly, current on both GPUs."""
    on_each_gpu(lambda _: cupy.cuda.Stream(non_blocking=True).use())
    try:
        yield
    finally:
        on_each_gpu(lambda _: cupy.cuda.Stream.null.use())


@pytest.fixture
def side_streams():
    with on_side_streams():
        yield


@pytest.mark.parametrize("stride", [1, 2])
def test_a_copy_between_gpus_keeps_the_order_of_both_streams(side_streams, stride):
    library = arrays.named("cupy")
    for first_read, value in ((0, 1), (1, 2)):  # Whichever stream is waited for runs first.
        pair = destination, source = on_each_gpu(lambda _: cupy.zeros(8)[::stride])
        library.fill(source, value)
        library.copy(destination, source)
        library.fill(source, 9)
        library.to_numpy(pair[first_read])
        assert (library.to_numpy(destination) == value).all()


def test_cupy_arrays_share_a_norm_without_a_wait(side_streams):
    params = on_each_gpu(lambda _: cupy.zeros(1))
    optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(1.0), params, max_grad_norm=1.0)
    optimizer.step(on_each_gpu(lambda _: cupy.zeros(1)))

    def steps():
        for sizes in ([3.0, 4.0], [-12.0, 5.0], [1.0, float("nan")], [30.0, 40.0]):
            optimizer.step(on_each_gpu(lambda k, sizes=sizes: cupy.full(1, sizes[k])))

    assert waits_in(steps) == 0
    assert [arrays.to_numpy(p).item() for p in params] == pytest.approx(
        [-1.2 + 12 / 13, -1.6 - 5 / 13], rel=1e-5
    )
    assert (optimizer.grad_norm, optimizer.skipped_steps) == (50, 1)


def test_tensors_share_a_norm_without_a_wait(gpu_target):
    params = [torch.zeros(1, device=number) for number in range(2)]
    optimizer = gpu_target.optimizer("SGD", params, lr=1.0, max_grad_norm=1.0)
    for p, size in zip(params, (3, 4), strict=True):
        p.grad = torch.full_like(p, size)
    optimizer.step()
    assert waits_in(optimizer.step) == 0
    assert [p.item() for p in params] == pytest.approx([-1.2, -1.6], rel=1e-5)


@pytest.mark.parametrize("places", [(0, 1), (1, 0), (1, 1)])
def test_a_capture_of_cupy_arrays_on_another_gpu_is_refused(side_streams, places):
    params, grads = ([on_each_gpu(lambda _: cupy.ones(1))[k] for k in places] for _ in range(2))
    optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(cupy.array(1.0)), params)
    optimizer.step(grads)
    with pytest.raises(RuntimeError, match=r"CUDA graph .* on cuda:1"):
        captured_by_cupy(lambda: optimizer.step(grads))
    assert [arrays.to_numpy(p).item() for p in params] == [0, 0]
