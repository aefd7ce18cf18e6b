"""CUDA graphs around a step: checkpoints, GradScaler and torch.compile."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch._inductor import cudagraph_trees

from tests.frontends.test_checkpoints import through_a_file
from tests.gpu.hardware import captured, warm_up
from tests.support.cases import each_format
from tests.support.runs import assert_params_close, params_of, randn, run, set_grads, snapshot


def saver_and_loader(target, dtype, options):
    """Two optimizers with equal weights, but other state and rates."""

    def stepped(rate, steps):
        params = [target.param(randn(70, 96), dtype), target.param(randn(5), dtype)]
        arguments = {"lr": target.tensor(rate), "max_grad_norm": 1.0, **options}
        return run(target.optimizer("AdamW", params, **arguments), steps)

    saver, loader = stepped(0.1, 3), stepped(0.5, 1)
    for p, q in zip(params_of(loader), params_of(saver), strict=True):
        p.detach().copy_(q.detach())
    return saver, loader


def assert_replays_follow(eager, graphed, replay):
    for step in range(10, 13):
        set_grads(eager, step)
        for p, q in zip(params_of(graphed), params_of(eager), strict=True):
            p.grad.copy_(q.grad)
        eager.step()
        replay()
    assert snapshot(graphed) == snapshot(eager)


@each_format("fp32", "bf16-8bit")
def test_a_capture_after_a_load_resumes(gpu_target, dtype, options):
    saver, loader = saver_and_loader(gpu_target, dtype, options)
    captured(loader.step)  # A graph from before the load, which the new one replaces.
    loader.load_state_dict(saver.state_dict())
    assert_replays_follow(saver, loader, captured(loader.step))


@each_format("fp32", "bf16-8bit", "bf16-master")
def test_a_replay_after_a_load_resumes(gpu_target, dtype, options):
    saver, loader = saver_and_loader(gpu_target, dtype, options)
    replay, earlier = captured(loader.step), loader.state_dict()["state"]
    expected = copy.deepcopy(earlier)
    loader.load_state_dict(saver.state_dict())
    assert_replays_follow(saver, loader, replay)
    torch.testing.assert_close(earlier, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["NAdam", "Muon", "Lamb", "Adafactor", "Prodigy"])
def test_a_replay_starts_afresh_after_loading_no_state(gpu_target, name):
    fresh, loader = (
        gpu_target.optimizer(name, [gpu_target.param(randn(8, 32))], lr=gpu_target.tensor(rate))
        for rate in (0.1, 0.5)
    )
    replay = captured(run(loader, 2).step)
    saved = fresh.state_dict()
    saved["param_groups"][0]["lr"] = float(saved["param_groups"][0]["lr"])
    loader.load_state_dict(saved)
    params_of(loader)[0].detach().copy_(params_of(fresh)[0].detach())
    assert_replays_follow(fresh, loader, replay)


def test_a_load_is_not_rounded_to_the_format_of_an_old_graph(gpu_target):
    saver, _ = saver_and_loader(gpu_target, torch.float32, {})
    _, loader = saver_and_loader(gpu_target, torch.float32, {"state_dtype": "bfloat16"})
    captured(loader.step)
    loader.param_groups[0]["state_dtype"] = "float32"
    loader.load_state_dict(saver.state_dict())
    loaded, saved = (optimizer.state_dict()["state"] for optimizer in (loader, saver))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


def test_a_captured_rate_cannot_take_two_values(gpu_target):
    groups = [{"params": [gpu_target.param(randn(5))]} for _ in range(2)]
    optimizer = run(gpu_target.optimizer("AdamW", groups, lr=gpu_target.tensor(0.1)), 1)
    replay = captured(optimizer.step)
    saved, before = copy.deepcopy(optimizer.state_dict()), snapshot(optimizer)
    saved["param_groups"][1]["lr"] = 0.5
    with pytest.raises(ValueError, match="one tensor as the lr of several groups"):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before
    replay()
    assert snapshot(optimizer) != before


@each_format("fp32", "fp16-master")
def test_a_whole_captured_iteration_scales_and_skips(gpu_target, dtype, options):
    device, x = gpu_target.device, gpu_target.tensor(randn(8, 32), dtype)

    def training():
        torch.manual_seed(0)
        model = nn.Linear(32, 64).to(device, dtype)
        arguments = {"lr": gpu_target.tensor(0.01), "max_grad_norm": 1.0, **options}
        # With `fused`, the scaler does not wait for the device, which a capture forbids.
        optimizer = gpu_target.optimizer("AdamW", model.parameters(), fused=True, **arguments)
        scaler = torch.amp.GradScaler(device, init_scale=64.0, growth_interval=3)

        def iteration():
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16, cache_enabled=False):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        warm_up(iteration)
        return optimizer, scaler, iteration

    (eager, eager_scaler, iterate), (graphed, scaler, iteration) = training(), training()
    replay, scales = captured(iteration), []
    for step in range(5):
        x.copy_(randn(8, 32, seed=step) * (float("inf") if step == 1 else 1))
        iterate()
        replay()
        scales.append(scaler.get_scale())
    assert scales == [64, 32, 32, 32, 64] and eager_scaler.get_scale() == 64
    assert snapshot(graphed) == snapshot(eager)
    assert graphed.skipped_steps == 1


def test_a_compiled_iteration_with_graph_trees_follows_the_eager_one(gpu_target):
    def trained(model, wrap):
        # SGD, since Adam would magnify the last bits in which compiled gradients differ.
        optimizer = gpu_target.optimizer(
            "SGD", model.parameters(), lr=0.1, momentum=0.9, max_grad_norm=0.1
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def iteration(x):
            model(x).square().mean().backward()
            optimizer.step()

        for step in range(6):  # Trees warm up, then record, and only then replay.
            torch.compiler.cudagraph_mark_step_begin()
            iteration(gpu_target.tensor(randn(8, 32, seed=step)))
            optimizer.zero_grad()
            scheduler.step()
        return optimizer

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)).to(gpu_target.device)
    eager = trained(copy.deepcopy(model), lambda iteration: iteration)
    torch.compiler.reset()
    assert_params_close(trained(model, torch.compile(mode="reduce-overhead")), eager, 1e-5)
    assert cudagraph_trees.get_manager(0).new_graph_id().id > 0, "nothing was recorded"


@each_format("fp32", "bf16-8bit", "fp16-master")
def test_a_captured_step_follows_a_scheduler_clips_and_skips(gpu_target, dtype, options):
    def warmed_up():
        params = [gpu_target.param(randn(70, 96), dtype), gpu_target.param(randn(5), dtype)]
        optimizer = gpu_target.optimizer(
            "AdamW", params, lr=gpu_target.tensor(0.1), max_grad_norm=1.0, **options
        )
        return run(optimizer, 1), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    (eager, eager_rate), (graphed, graphed_rate) = warmed_up(), warmed_up()
    replay, static_grads = captured(graphed.step), [p.grad for p in params_of(graphed)]
    for optimizer in (eager, graphed):  # An eager step in between must not disturb the graph.
        run(optimizer, 1, first=9)
    for step in range(1, 5):
        set_grads(eager, step)
        params_of(eager)[1].grad[0] = float("inf") if step == 2 else 1
        for grad, q in zip(static_grads, params_of(eager), strict=True):
            grad.copy_(q.grad)
        eager.step()
        replay()
        eager_rate.step()
        graphed_rate.step()
    assert snapshot(graphed) == snapshot(eager)
    assert (graphed.skipped_steps, graphed.grad_norm) == (1, eager.grad_norm)


def test_a_capture_needs_a_tensor_rate_and_existing_state(gpu_target):
    optimizer = gpu_target.optimizer("Adam", [gpu_target.param(randn(3))])
    set_grads(optimizer, 0)
    with pytest.raises(RuntimeError, match="needs existing state"):
        captured(optimizer.step)
    optimizer.step()
    with pytest.raises(RuntimeError, match="needs lr as a tensor"):
        captured(optimizer.step)


@pytest.mark.parametrize("saved_rate", ["on the host", "a float"])
def test_a_rate_stays_on_the_gpu_through_a_load(gpu_target, saved_rate):
    saver, loader = saver_and_loader(gpu_target, torch.float32, {})
    rate, earlier = loader.param_groups[0]["lr"], loader.state_dict()
    saved = through_a_file(saver.state_dict())
    if saved_rate == "a float":
        saved["param_groups"][0]["lr"] = 0.1
    loader.load_state_dict(saved)
    assert (rate, earlier["param_groups"][0]["lr"]) == (0.1, 0.5)
    for optimizer in (saver, loader):
        run(optimizer, 1, first=5)
    replay = captured(loader.step)
    for tensor in (rate, saver.param_groups[0]["lr"]):
        tensor.fill_(0.02)
    assert_replays_follow(saver, loader, replay)


def test_groups_that_shared_a_rate_load_their_own_before_a_capture(gpu_target):
    groups = [{"params": [gpu_target.param([0.0])]} for _ in range(2)]
    optimizer = run(gpu_target.optimizer("SGD", groups, lr=gpu_target.tensor(0.0)), 1)
    saved = optimizer.state_dict()
    for group, p, rate in zip(saved["param_groups"], params_of(optimizer), (1, 2), strict=True):
        group["lr"] = rate
        p.grad.fill_(1)
    optimizer.load_state_dict(saved)
    captured(optimizer.step)()
    assert [p.item() for p in params_of(optimizer)] == [-1, -2]


@pytest.mark.parametrize("name", ["weight_decay", "eps", "betas"])
def test_a_hyperparameter_on_the_host_is_refused_by_a_capture(gpu_target, name):
    value = (torch.tensor(0.9), torch.tensor(0.99)) if name == "betas" else torch.tensor(0.1)
    arguments = {"lr": gpu_target.tensor(1.0), name: value}
    optimizer = run(gpu_target.optimizer("AdamW", [gpu_target.param([1.0])], **arguments), 1)
    with pytest.raises(RuntimeError, match=rf"needs {name}.* on cuda:0.*on cpu"):
        captured(optimizer.step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_replay_follows_a_decay_on_the_gpu(gpu_target, dtype):
    p, decay = gpu_target.param([1.0]), gpu_target.tensor(0.0, dtype)
    p.grad = torch.zeros_like(p)
    optimizer = gpu_target.optimizer("AdamW", [p], lr=gpu_target.tensor(1.0), weight_decay=decay)
    optimizer.step()
    replay = captured(optimizer.step)
    decay.fill_(0.5)
    replay()
    assert p.item() == 0.5


def drop_the_state(optimizer):
    optimizer.state.clear()


def move_the_weights(optimizer):
    for p in params_of(optimizer):
        p.data = p.data.clone()


def change_the_format(optimizer):
    optimizer.param_groups[0]["state_dtype"] = "bfloat16"
    optimizer.step()


@pytest.mark.parametrize("change", [drop_the_state, move_the_weights, change_the_format])
def test_a_stale_replay_writes_nothing_else(gpu_target, change):
    p, rate = gpu_target.param(randn(100)), gpu_target.tensor(0.1)
    optimizer = run(gpu_target.optimizer("Adam", [p], lr=rate, max_grad_norm=1.0), 1)
    replay = captured(optimizer.step)
    change(optimizer)
    bystanders = [torch.full((100,), 7.0, device=p.device) for _ in range(500)]
    replay()
    assert (torch.stack(bystanders) == 7).all()


@pytest.mark.parametrize("end", ["del", "reset"])
def test_what_a_graph_keeps_goes_with_it_or_with_the_optimizer(gpu_target, end):
    p = gpu_target.param(randn(100))
    optimizer = run(gpu_target.optimizer("Adam", [p], lr=gpu_target.tensor(0.1)), 1)
    memory = weakref.ref(optimizer.state[p]["exp_avg"].untyped_storage())
    gc.collect()
    torch.cuda.empty_cache()
    reserved, replay = torch.cuda.memory_reserved(), captured(optimizer.step)
    optimizer.state.clear()
    assert memory()
    if not hasattr(torch.cuda.CUDAGraph, "retain_object"):
        del optimizer
    if end == "reset":
        replay.__self__.reset()
        gc.collect()
        assert memory() is None
    del replay
    gc.collect()
    torch.cuda.empty_cache()
    assert memory() is None and torch.cuda.memory_reserved() <= reserved


def test_a_load_cannot_change_the_format_of_a_live_graph(gpu_target):
    saver, _ = saver_and_loader(gpu_target, torch.bfloat16, {"master_weights": True})
    _, loader = saver_and_loader(gpu_target, torch.bfloat16, {})
    replay, before = captured(loader.step), snapshot(loader)
    with pytest.raises(ValueError, match="another master_weights than the one for which"):
        loader.load_state_dict(saver.state_dict())
    assert snapshot(loader) == before and loader.param_groups[0]["lr"] == 0.5
    replay()


def test_a_load_replaces_a_view_or_a_tensor_that_cannot_hold_its_value(gpu_target):
    def made(lr, decay):
        return run(
            gpu_target.optimizer("SGD", [gpu_target.param([1.0])], lr=lr, weight_decay=decay), 1
        )

    saved, rates, whole = (
        made(0.25, 0.125).state_dict(),
        gpu_target.tensor([0.5, 1.0]),
        gpu_target.tensor(0),
    )
    optimizer = made(rates[0], whole)
    optimizer.load_state_dict(saved)
    group = optimizer.param_groups[0]
    assert (group["lr"], group["weight_decay"], rates.tolist()) == (0.25, 0.125, [0.5, 1])
    captured(optimizer.step)
    graphed = made(rates[0], whole)
    replay = captured(graphed.step)
    with pytest.raises(ValueError, match="reads weight_decay as int64, which cannot hold"):
        graphed.load_state_dict(saved)
    replay()
