"""The host runs ahead of the GPU: through steady steps, first steps and loads."""

import copy

import cupy
import pytest
import torch
from torch.utils._pytree import tree_map_only

import gpuopt
from gpuopt import rules
from tests.gpu.mocked.counts import waits_in
from tests.support.cases import FORMATS, ONE_PER_FORMULA, each_rule
from tests.support.cudamock import library
from tests.support.runs import params_of, randn, run, set_grads

EVERY_RULE = [*ONE_PER_FORMULA, ("AdamW", {}), ("SparseAdam", {}), ("Muon", {}), ("Lamb", {})]
TENSORS = 20
STARTING_OFF_ZERO = [
    ("NAdam", {}),
    ("Adagrad", {"initial_accumulator_value": 0.5}),
    ("Adagrad", {"initial_accumulator_value": 0.5, "state_dtype": "8bit"}),
]


def model(target, dtype=torch.float32, count=TENSORS):
    return [target.param(randn(2, 32, seed=k), dtype) for k in range(count)]


def test_a_wait_is_counted():
    assert waits_in(lambda: torch.ones(1, device="cuda").item()) == 1
    assert waits_in(lambda: cupy.ones(1).get()) == 1


@each_rule(EVERY_RULE)
def test_a_steady_step_neither_waits_nor_allocates(gpu_target, name, arguments):
    params = model(gpu_target, torch.bfloat16, 3)
    optimizer = run(gpu_target.optimizer(name, params, max_grad_norm=1.0, **arguments), 2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    waits_in(lambda: None)  # Its own arrays may be the first on the second GPU.
    allocations, launches = library.allocations(), library.launches()
    requests = torch.cuda.memory_stats()["allocation.all.allocated"]

    def steps():
        for _ in range(10):  # Enough for the count of skips to be read back.
            optimizer.step()
            scheduler.step()

    assert waits_in(steps) == 0
    assert library.allocations() == allocations
    if name not in ("Muon", "Lamb"):  # A workspace, or a flag, comes from torch's cache.
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == requests + 1  # waits_in's.
        assert library.launches() - launches == 10 * 4


@pytest.mark.parametrize("rule", rules.RULES, ids=lambda rule: rule.__name__)
def test_a_steady_step_of_cupy_arrays_neither_waits_nor_allocates(rule):
    params = [cupy.ones((2, 32), "bfloat16") for _ in range(3)]
    optimizer, grads = gpuopt.Optimizer(rule(), params, max_grad_norm=1.0), copy.deepcopy(params)
    optimizer.step(grads)
    with cupy.cuda.using_allocator(lambda size: pytest.fail("allocated")):
        assert waits_in(lambda: [optimizer.step(grads) for _ in range(10)]) == 0


@each_rule([*STARTING_OFF_ZERO, ("AdamW", {"master_weights": True}), ("Muon", {})])
@pytest.mark.parametrize("layout", [torch.clone, lambda x: x.T.contiguous().T], ids=["C", "F"])
def test_a_first_step_never_waits(gpu_target, name, arguments, layout):
    def fresh():
        params = [gpu_target.param(layout(randn(32, 32)), torch.bfloat16) for _ in range(TENSORS)]
        set_grads(optimizer := gpu_target.optimizer(name, params, **arguments), 0)
        return optimizer

    fresh().step()  # The check at first use waits.
    assert waits_in(fresh().step) == 0


@each_rule(STARTING_OFF_ZERO)
def test_fresh_state_of_cupy_arrays_needs_no_wait_and_a_load_one(name, arguments):
    params, options = [cupy.ones((2, 32), "f") for _ in range(TENSORS)], dict(arguments)
    state_dtype = options.pop("state_dtype", None)

    def fresh():
        optimizer = gpuopt.Optimizer(
            getattr(rules, name)(**options), params, state_dtype=state_dtype
        )
        optimizer.step([p.copy() for p in params])
        return optimizer

    saved = fresh().state_dict()
    assert waits_in(lambda: fresh().load_state_dict(saved)) == 1


def on_host(saved):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, saved)


@pytest.mark.parametrize("place", [copy.copy, on_host], ids=["on_the_gpu", "on_the_host"])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "8bit"])
@pytest.mark.parametrize("saver", ["torch", "torch fused", "8bit", "NAdam"])
def test_a_load_waits_only_for_a_few_buckets(gpu_target, saver, state_dtype, place):
    name, params = "NAdam" if saver == "NAdam" else "AdamW", model(gpu_target)
    if saver.startswith("torch"):
        source = torch.optim.AdamW(params, fused=saver == "torch fused")
    else:
        source = gpu_target.optimizer(name, params, state_dtype="8bit")
    saved = run(source, 1).state_dict()
    loader, reference = (
        gpu_target.optimizer(name, params, state_dtype=state_dtype) for _ in range(2)
    )
    reference.load_state_dict(on_host(saved))
    saved = place(saved)
    assert waits_in(lambda: loader.load_state_dict(saved)) <= (1 if place is on_host else 3)
    torch.testing.assert_close(
        *(o.state_dict()["state"] for o in (loader, reference)), rtol=0, atol=0
    )


@pytest.mark.parametrize("format", ["bf16-8bit", "bf16-master", "fp16"])
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_the_step_after_torchs_own_loader_waits_only_for_a_few_buckets(gpu_target, format):
    dtype, options = FORMATS[format]
    optimizer = run(gpu_target.optimizer("AdamW", model(gpu_target, dtype), **options), 1)
    torch.optim.Optimizer.load_state_dict(optimizer, optimizer.state_dict())
    assert waits_in(optimizer.step) <= 1


def test_a_load_has_ended_when_it_returns(gpu_target):
    optimizer = run(gpu_target.optimizer("AdamW", model(gpu_target, count=1)), 1)
    saved = tree_map_only(torch.Tensor, lambda x: x.cpu().pin_memory(), optimizer.state_dict())
    expected = saved["state"][0]["exp_avg"].add_(torch.rand(())).clone()
    optimizer.load_state_dict(saved)
    saved["state"][0]["exp_avg"].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(optimizer.state[params_of(optimizer)[0]]["exp_avg"].cpu(), expected)


@pytest.mark.parametrize("name", ["SGD", "Muon", "AdamW"])
def test_a_state_dict_waits_once_at_most(gpu_target, name):
    assert waits_in(run(gpu_target.optimizer(name, model(gpu_target)), 2).state_dict) <= 1
