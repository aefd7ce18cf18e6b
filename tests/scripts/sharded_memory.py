"""Each rank's checks of `step_in_backward` and `state_device`, beside the ordinary step."""

from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import gpuopt.optim
from gpuopt.optim import AdamW
from gpuopt.optim.backward import buckets
from tests.scripts.distributed import backward, line, network, whole
from tests.support import ranks
from tests.support.runs import randn, raw

SMALLEST = {"step_in_backward": True, "state_device": "cpu"}
small_buckets = mock.patch.object(buckets, "BUCKET_BYTES", 1024)


def sharded(device, name="AdamW", dtype=torch.bfloat16, **arguments):
    model = network(device, dtype)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=line(device))
    params = [p for p in model.parameters() if p.ndim == 2 or name != "Muon"]
    return model, getattr(gpuopt.optim, name)(params, **arguments)


def train(model, optimizer, device, steps=range(3)):
    for step in steps:
        backward(model, device, step)
        if optimizer.options.step_in_backward:
            first = optimizer.param_groups[0]["params"][0]
            assert first.grad is None and whole(first).isfinite().all()
        optimizer.step()
    return [raw(whole(p)) for p in model.parameters()]


@small_buckets
def fsdp2_gets_the_bits_of_an_ordinary_step(device, folder):
    for name, arguments in [
        ("AdamW", {"state_dtype": "8bit", "master_weights": True}),
        ("Adafactor", {}),
        ("Lamb", {"max_grad_norm": None}),
        ("Muon", {}),
    ]:
        ours, ordinary = (sharded(device, name, **arguments, **more) for more in (SMALLEST, {}))
        assert train(*ours, device) == train(*ordinary, device), name


@small_buckets
def fsdp2_accumulates_and_runs_a_layer_twice(device, folder):
    def trained(reentrant, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).to(device)
        model.forward = lambda x: model[1](
            checkpoint(model[1], model[0](x), use_reentrant=reentrant)
        )
        for module in (*model, model):
            fully_shard(module, mesh=line(device))
        optimizer = AdamW(model.parameters(), **options)
        for step in range(4):
            model.set_requires_gradient_sync(step % 2)
            with optimizer.accumulating():
                model(randn(4, 32, seed=step).to(device)).square().sum().backward()
            model.set_requires_gradient_sync(True)
            model(randn(4, 32, seed=9).to(device)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [raw(whole(p)) for p in model.parameters()]

    for reentrant in (False, True):
        assert trained(reentrant, **SMALLEST) == trained(reentrant)


@small_buckets
def tensor_parallelism_leaves_plain_tensors_to_the_step(device, folder):
    def trained(**options):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        model = parallelize_module(network(device), line(device), plan)
        optimizer = AdamW(model.parameters(), **options)
        backward(model, device, 0, seed=0)
        assert model[3].weight.grad is not None
        optimizer.step()
        return train(model, optimizer, device)

    assert trained(**SMALLEST) == trained()


def a_distributed_checkpoint_resumes_to_the_bit(device, folder):
    (model, optimizer), resumed = (
        sharded(device, state_dtype="8bit", **SMALLEST) for _ in range(2)
    )
    train(model, optimizer, device)
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / "smallest")
    weights, state = get_state_dict(*resumed)
    addresses = [
        x.to_local().data_ptr() for x in resumed[1].state[resumed[0][0].weight].values() if x.ndim
    ]
    dcp.load({0: weights, 1: state}, checkpoint_id=folder / "smallest")
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state)
    assert train(*resumed, device, [3]) == train(model, optimizer, device, [3])
    entry = resumed[1].state[resumed[0][0].weight]
    assert [x.to_local().data_ptr() for x in entry.values() if x.ndim] == addresses


@small_buckets
def offloaded_gradients_have_arrived(device, folder):
    def trained(**options):
        model = network(device)
        for module in (model[0], model[2], model):
            fully_shard(
                module, mesh=line(device), offload_policy=CPUOffloadPolicy(device == "cuda")
            )
        return train(model, AdamW(model.parameters(), **options), device)

    assert trained(step_in_backward=True) == trained()


def a_full_checkpoint_loads_beside_factors(device, folder):
    saver, loader = (
        sharded(device, "Adafactor", master_weights=True, **SMALLEST) for _ in range(2)
    )
    train(*saver, device)
    full = StateDictOptions(full_state_dict=True)
    weights, state = get_state_dict(*saver, options=full)
    set_state_dict(*loader, model_state_dict=weights, optim_state_dict=state, options=full)
    assert train(*loader, device, [3]) == train(*saver, device, [3])


def gradients_that_are_averaged_later_are_refused(device, folder):
    def check(model, optimizer, cause):
        before = [raw(p) for p in model.parameters()]
        with pytest.raises(RuntimeError, match=cause):
            backward(model, device, 0)
            optimizer.step()
        # An interrupted FSDP1 is left unsharded.
        assert cause == "FSDP1" or [raw(p) for p in model.parameters()] == before
        assert cause == "DDP" or not optimizer.state

    optimizer = AdamW((model := network(device)).parameters(), **SMALLEST, clip_group="local")
    train(model, optimizer, device)
    check(nn.parallel.DistributedDataParallel(model), optimizer, "DDP")
    model = nn.parallel.DistributedDataParallel(network(device))
    check(model, ZeroRedundancyOptimizer(model.parameters(), AdamW, **SMALLEST), "DDP")
    check(model := network(device), AdamW(model.parameters(), **SMALLEST), "DeepSpeed")
    model = FullyShardedDataParallel(network(device), device_id=torch.device(device))
    check(model, AdamW(model.parameters(), **SMALLEST), "FSDP1")


CHECKS = {
    2: [
        fsdp2_gets_the_bits_of_an_ordinary_step,
        fsdp2_accumulates_and_runs_a_layer_twice,
        tensor_parallelism_leaves_plain_tensors_to_the_step,
        a_distributed_checkpoint_resumes_to_the_bit,
        offloaded_gradients_have_arrived,
        a_full_checkpoint_loads_beside_factors,
        gradients_that_are_averaged_later_are_refused,
    ]
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else CHECKS[2][:2])
