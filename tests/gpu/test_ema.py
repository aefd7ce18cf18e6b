"""EMA on a GPU: graphs, the host's waits, and an average that is offloaded."""

import gc
import weakref

import pytest
import torch
from diffusers.training_utils import EMAModel

from tests.gpu.hardware import BUSY_CYCLES, captured, waiting_is_an_error
from tests.step.test_ema import SCHEDULES, assert_shadows_close, make, model, run, snapshot, train
from tests.support.runs import randn
from tests.support.targets import CPU


def with_buffers(target):
    return [*model(target), target.tensor(randn(6)), target.tensor([1, 2])]


def replayed(replay, params, steps, first):
    for step in range(first, first + steps):
        train(params, step)
        replay()


@pytest.mark.parametrize("arguments", SCHEDULES, ids=str)
def test_the_schedule_advances_on_each_replay(gpu_target, arguments):
    params, twins = with_buffers(gpu_target), with_buffers(CPU)
    ours = run(make(gpu_target, params, **arguments), params, 1)
    theirs = run(EMAModel(twins, **arguments), twins, 1)
    replay = captured(lambda: ours.step(params))
    assert ours.optimization_step == 1
    for step in range(1, 8):
        if step == 5:
            run(ours, params, 1, step)  # An eager step goes on from the replays' count.
        else:
            replayed(replay, params, 1, step)
        assert_shadows_close(ours, run(theirs, twins, 1, step))
        assert (ours.optimization_step, ours.cur_decay_value) == (step + 1, theirs.cur_decay_value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("captures_first", [True, False])
def test_replays_resume_from_a_load_to_the_bit(gpu_target, dtype, captures_first):
    params = with_buffers(gpu_target)
    saver, loader = make(gpu_target, params), make(gpu_target, params)
    for ema, steps in (saver, 4), (loader, 1):
        ema.to(dtype=dtype)
        run(ema, params, steps)
    replay = captured(lambda: loader.step(params)) if captures_first else None
    loader.load_state_dict(saver.state_dict())
    replayed(replay or captured(lambda: loader.step(params)), params, 3, 4)
    assert snapshot(loader) == snapshot(run(saver, params, 3, 4))


def test_a_graph_of_frozen_tensors_counts_and_keeps_its_memory(gpu_target):
    params = [gpu_target.tensor(randn(6))]
    emas = [run(make(gpu_target, params), params, 1)]
    replay = captured(lambda: emas[0].step(params))
    replayed(replay, params, 2, 1)
    assert emas[0].optimization_step == 3
    assert torch.equal(emas[0].shadow_params[0], params[0])
    if hasattr(torch.cuda.CUDAGraph, "retain_object"):  # Before that, the EMA must outlive it.
        storage = weakref.ref(emas.pop().shadow_params[0].untyped_storage())
        gc.collect()
        assert storage() is not None


def test_what_a_graph_would_miss_is_refused(gpu_target):
    params = model(gpu_target)
    ema = run(make(gpu_target, params), params, 2)
    replay, before = captured(lambda: ema.step(params)), snapshot(ema)
    for what, call in {
        "decay": lambda: setattr(ema, "decay", 0.5),
        "power": lambda: ema.load_state_dict(make(gpu_target, params, power=1).state_dict()),
        r"to\(\)": lambda: ema.to("cpu"),
        r"pin_memory\(\)": ema.pin_memory,
    }.items():
        with pytest.raises(RuntimeError, match=f"graph would miss .*{what}"):
            call()
    ema.to(gpu_target.device)
    assert snapshot(ema) == before
    replay()
    assert ema.optimization_step == 3


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused(gpu_target):
    params, mixed = model(gpu_target), [*model(gpu_target), torch.ones(2)]
    fresh, custom = make(gpu_target, params), run(make(gpu_target, params), params, 1)
    custom.get_decay = lambda step: 0.5
    for message, (ema, tensors) in {
        "one step before": (fresh, params),
        "overridden get_decay": (custom, params),
        "all its tensors on the graph's GPU": (run(make(gpu_target, mixed), mixed, 1), mixed),
    }.items():
        before = snapshot(ema)
        with pytest.raises(RuntimeError, match=message):
            captured(lambda ema=ema, tensors=tensors: ema.step(tensors))
        assert snapshot(ema) == before


def test_no_step_waits(gpu_target):
    params = with_buffers(gpu_target)
    run(make(gpu_target, params), params, 1)  # A kernel's first use is checked on the host.
    ema = make(gpu_target, params)
    with waiting_is_an_error():
        for _ in range(3):
            ema.step(params)
        assert (ema.optimization_step, ema.cur_decay_value) == (3, 3 / 12)
    replay = captured(lambda: ema.step(params))
    with waiting_is_an_error():
        replay()
        ema.step(params)
    assert ema.optimization_step == 5


def test_an_offloaded_average_follows_diffusers(gpu_target):
    params, twins = with_buffers(gpu_target), with_buffers(CPU)
    ours, theirs = make(gpu_target, twins), EMAModel(twins)
    ours.pin_memory()
    with pytest.raises(
        ValueError, match=r"parameters\[0\] is on cuda:0, but its average is on cpu"
    ):
        ours.step(params)
    for step in range(4):
        train(params, step)
        torch.cuda._sleep(BUSY_CYCLES)
        ours.to(device="cuda", non_blocking=True)
        ours.step(params)
        on_the_gpu = weakref.ref(ours.shadow_params[0])
        ours.to(device="cpu", non_blocking=True)
        assert on_the_gpu() is None
    saved = [shadow.clone() for shadow in ours.state_dict()["shadow_params"]]
    torch.testing.assert_close(saved, run(theirs, twins, 4).shadow_params, rtol=2e-6, atol=2e-6)
    ours.copy_to(params)
    assert all(torch.equal(p.cpu(), shadow) for p, shadow in zip(params, saved, strict=True))


def test_a_load_keeps_the_device_and_pinning_leaves_it(gpu_target):
    params, twins = model(gpu_target), model(CPU)
    ours, theirs = make(gpu_target, params), run(EMAModel(twins), twins, 3)
    ours.load_state_dict(theirs.state_dict())
    assert all(shadow.is_cuda for shadow in ours.shadow_params)
    ours.pin_memory()
    assert all(shadow.is_pinned() for shadow in ours.shadow_params if shadow.numel())
    assert snapshot(ours) == snapshot(theirs)
