"""Each rank's checks that ranks which hold unlike parameters still reach one norm."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from gpuopt.arrays import CPU
from gpuopt.optim import SGD
from gpuopt.optim.distributed import shared_norm
from tests.scripts.distributed import grid, spread
from tests.support import ranks


def norm_of_ones(params, **options):
    for p in params:
        p.grad = torch.ones_like(p)
    optimizer = SGD(params, max_grad_norm=1.0, **options)
    optimizer.step()
    return optimizer.grad_norm.item()


def a_pipeline_stage_of_plain_tensors(device, folder):
    mesh = init_device_mesh(device, (3, 2), mesh_dim_names=("pp", "tp"))
    stage = mesh["pp"].get_local_rank()
    params = [torch.zeros(3 + stage)]
    if stage < 2:
        params.append(spread(mesh["tp"], [Shard(0)], 7 + stage))
    norm = norm_of_ones(params, clip_group=mesh["pp"].get_group())
    assert norm == pytest.approx((3 + 4 + 5 + 7 + 8) ** 0.5)


def crossing_meshes_listed_in_any_order(device, folder):
    mesh = grid(device)
    params = [spread(mesh["dp"], [Shard(0)], 5), spread(mesh["tp"], [Shard(0)], 7)]
    order = 1 if dist.get_rank() in (0, 3) else -1
    assert norm_of_ones(params[::order]) == pytest.approx(12**0.5)


def a_group_with_the_ranks_of_a_mesh_that_only_some_hold(device, folder):
    mesh = grid(device)["tp"]
    group, _ = dist.new_subgroups(2)
    params = [torch.zeros(3)]
    if mesh.get_local_rank() == 0:
        params.append(spread(mesh, [Shard(0)], 8))
    assert norm_of_ones(params, clip_group=group) == pytest.approx((3 + 3 + 4) ** 0.5)


def the_backend_chooses_the_device_of_the_sum(device, folder):
    """There is no NCCL here, so the move to a GPU is recorded and left out."""
    to, moves = torch.Tensor.to, []

    def record(tensor, *args, **kwargs):
        if args != ("cuda",):
            return to(tensor, *args, **kwargs)
        moves.append(tensor)
        return tensor

    for backends, on_gpu in {
        "cpu:gloo,cuda:nccl": True,
        "cuda:nccl": True,
        "cpu:gloo,cuda:gloo": False,
        "cpu:gloo": False,
    }.items():
        p = torch.zeros(4)
        p.grad = torch.ones(4) if dist.get_rank() else None
        optimizer = SGD([p], max_grad_norm=1.0, clip_group="world")
        moves.clear()
        with (
            mock.patch.object(dist, "get_backend_config", return_value=backends),
            mock.patch.object(torch.Tensor, "to", record),
        ):
            optimizer.step()
        assert len(moves) == on_gpu, backends
        assert optimizer.grad_norm.item() == pytest.approx(12**0.5)


def a_rank_without_gradients_keeps_the_norm_on_its_gpu(device, folder):
    on_gpu = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 1))
    assert shared_norm([torch.zeros(1), on_gpu], "world").device.number == 1
    assert shared_norm([torch.zeros(1)], "world").device == CPU


CHECKS = {
    4: [
        the_backend_chooses_the_device_of_the_sum,
        a_rank_without_gradients_keeps_the_norm_on_its_gpu,
        crossing_meshes_listed_in_any_order,
        a_group_with_the_ranks_of_a_mesh_that_only_some_hold,
    ],
    6: [a_pipeline_stage_of_plain_tensors],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world])
