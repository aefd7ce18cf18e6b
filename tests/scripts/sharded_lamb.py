"""Each rank's checks of Lamb. The reference is NumPy on whole tensors in one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard

from gpuopt.optim import Lamb
from tests.scripts.distributed import backward, grid, line, network, whole
from tests.scripts.sharded_muon import random_grads, spread
from tests.support import ranks
from tests.support.runs import params_of, run

SETTINGS = {"lr": 0.05, "eps": 1e-4, "weight_decay": 0.2, "caution": True}


def assert_follows_one_process(optimizer, make_grads):
    copies = [whole(p).double() for p in params_of(optimizer)]
    reference = Lamb(copies, **SETTINGS, backend="numpy", clip_group="local")
    for step in range(3):
        make_grads(step)
        for p, q in zip(params_of(optimizer), copies, strict=True):
            q.grad = whole(p.grad).double()
        optimizer.step()
        reference.step()
    for p, q in zip(params_of(optimizer), copies, strict=True):
        torch.testing.assert_close(whole(p).double(), q, rtol=0, atol=1e-5)


def fsdp2_with_uneven_and_empty_shards(device, folder):
    for backend in ("auto", "numpy") if device == "cpu" else ("auto",):
        model = fully_shard(network(device), mesh=line(device))
        optimizer = Lamb(model.parameters(), **SETTINGS, backend=backend)
        assert_follows_one_process(
            optimizer, lambda step, model=model: backward(model, device, step)
        )
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        optimizer.step()
    assert spy.call_count == 2  # The norm, and all tensors' sums.


def tensors_cut_along_either_axis_both_or_none(device, folder):
    both = [(a, b) for a in (Shard(0), Replicate()) for b in (Shard(1), Replicate())]
    params = [spread(grid(device), device, (5, 7), *placements) for placements in both]
    assert_follows_one_process(Lamb(params, **SETTINGS), random_grads(params))


def zero_gives_each_rank_whole_tensors(device, folder):
    model = torch.nn.parallel.DistributedDataParallel(network(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), Lamb, **SETTINGS, clip_group="world")

    def make_grads(step):
        model.zero_grad()
        backward(model, device, step)

    assert_follows_one_process(optimizer, make_grads)


def a_rank_without_gradients_takes_part(device, folder):
    params = [spread(line(device), device, (1, 6), Shard(0))]
    optimizer = Lamb(params, **SETTINGS)
    copies = [whole(params[0]).double()]
    random_grads(params)(0)
    copies[0].grad = whole(params[0].grad).double()
    if dist.get_rank():  # Its shard is empty.
        params[0].grad = None
    optimizer.step()
    Lamb(copies, **SETTINGS, backend="numpy", clip_group="local").step()
    torch.testing.assert_close(whole(params[0]).double(), copies[0], rtol=0, atol=1e-5)


def what_would_mix_tensors_up_is_refused(device, folder):
    params = [spread(line(device), device, shape, Shard(0)) for shape in ((4, 3), (6,))]
    random_grads(params)(0)
    with pytest.raises(ValueError, match="the ranks give Lamb different sharded tensors"):
        Lamb(params[:: -1 if dist.get_rank() else 1]).step()
    model = FullyShardedDataParallel(network(device), device_id=torch.device(device))
    with pytest.raises(ValueError, match="flattened, as FSDP1"):
        run(Lamb(model.parameters(), clip_group="world"), 1)


def a_distributed_checkpoint_resumes_to_the_bit(device, folder):
    def make():
        model = fully_shard(network(device), mesh=line(device))
        return model, Lamb(model.parameters(), **SETTINGS, state_dtype="8bit")

    def stepped(model, optimizer, *steps):
        for step in steps:
            backward(model, device, step, seed=0)
            optimizer.step()
        return [whole(p).clone() for p in model.parameters()]

    stepped(*(first := make()), 0, 1, 2)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder / "lamb")
    loaded = dict(zip("mo", get_state_dict(*(second := make())), strict=True))
    dcp.load(loaded, checkpoint_id=folder / "lamb")
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    torch.testing.assert_close(stepped(*second, 3), stepped(*first, 3), rtol=0, atol=0)


CHECKS = {
    2: [
        fsdp2_with_uneven_and_empty_shards,
        zero_gives_each_rank_whole_tensors,
        a_rank_without_gradients_takes_part,
        what_would_mix_tensors_up_is_refused,
        a_distributed_checkpoint_resumes_to_the_bit,
    ],
    4: [fsdp2_with_uneven_and_empty_shards, tensors_cut_along_either_axis_both_or_none],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else CHECKS[2][:1])
