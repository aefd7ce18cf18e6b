"""Muon on shards in host memory, whose ranks meet on the GPU. This process is rank 0 of two."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from gpuopt.optim import Muon
from gpuopt.optim.muon import stepping
from tests.support.runs import params_of, randn, raw


def echo(into, source, taken, given, group):
    """Stands in for an all-to-all, and like NCCL takes only the devices of its backend."""
    assert all(f"{x.device.type}:" in dist.get_backend_config(group) for x in (into, source))
    assert (len(into), len(source)) == (sum(taken), sum(given))
    common = min(len(into), len(source))
    into.fill_(1)[:common].copy_(source[:common])


@pytest.fixture
def make(monkeypatch):
    """Makes an optimizer that has taken a step, and has gradients for the next."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = DeviceMesh("cpu", [0, 1])
    monkeypatch.setattr(dist, "all_to_all_single", echo)
    monkeypatch.setattr(stepping, "CPU_WAVE", 256)

    def sharded(seed):
        return [
            DTensor.from_local(randn(rows, 32, seed=seed + rows), mesh, [Shard(0)])
            for rows in (2, 3, 4, 5, 6)
        ]

    def made(backend):
        monkeypatch.setattr(dist, "get_backend_config", lambda group: backend)
        optimizer = Muon(params := sharded(0), lr=0.1)
        for param, grad in zip(params, sharded(10), strict=True):
            param.grad = grad
        optimizer.step()
        assert len(optimizer._kept["matrices"]._waves) > 1
        return optimizer

    yield made
    dist.destroy_process_group()


def shards_of(optimizer):
    tensors = [x for p in params_of(optimizer) for x in (p, *optimizer.state[p].values())]
    return [raw(x.to_local() if isinstance(x, DTensor) else x) for x in tensors]


class OutOfMemoryAfter(TorchDispatchMode):
    def __init__(self, allocations):
        super().__init__()
        self.left = allocations

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if str((kwargs or {}).get("device")).startswith("cuda"):
            if not self.left:
                raise torch.OutOfMemoryError("the GPU is full")
            self.left -= 1
        return operator(*args, **(kwargs or {}))


def test_the_way_through_the_gpu_changes_no_bit(make):
    assert shards_of(make("cuda:nccl")) == shards_of(make("cpu:gloo"))


def test_a_step_that_runs_out_of_gpu_memory_changes_nothing(make):
    optimizer = make("cuda:nccl")
    before = shards_of(optimizer)
    for allocations in itertools.count():
        try:
            with OutOfMemoryAfter(allocations):
                optimizer.step()
            break
        except torch.OutOfMemoryError:
            assert shards_of(optimizer) == before
    assert allocations == 1 and shards_of(optimizer) != before
