"""Our collectives on any number of ranks. With only one, an optimizer would never call them."""

import torch
import torch.distributed as dist

from gpuopt.optim import distributed
from gpuopt.optim.distributed import check_ranks_agree
from gpuopt.optim.muon.exchange import Exchange
from gpuopt.optim.muon.iteration import Recipe
from gpuopt.optim.muon.matrices import Scattering, Stack
from gpuopt.optim.muon.shards import Cut
from tests.support import ranks


def norms_combine(device, folder):
    group = dist.group.WORLD
    for place in (device, "cpu"):
        norm = torch.full((), 3.0, dtype=torch.float64, device=place)
        distributed._combine([(group, distributed.meeting_device(group))], norm, None)
        assert norm == (9 * group.size()) ** 0.5


def shards_reach_their_owner_and_return(device, folder):
    group, rank, world = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    check_ranks_agree(group, ["matrix"], torch.device(device), "different matrices")
    cut = Cut((group,), tuple(((range(2 * k, 2 * k + 2),), (range(8),)) for k in range(world)))
    recipe = Recipe(2 * world, 8, (), 0, 1)
    stack = Stack(0, 0, 1, (recipe,), Scattering((2 * world, 8), (0, 1), 0, cut))
    exchange = Exchange([group], [[stack], *[[]] * (world - 1)], [[0]] * (rank == 0))
    matrix = torch.arange(stack.size, dtype=torch.float32, device=device)
    own = matrix.chunk(world)[rank]
    shards, whole = own.half(), torch.zeros(stack.size * (rank == 0), device=device)
    exchange.gather(stops := [shards, whole.half()], whole, staging=())
    assert rank or whole.equal(matrix)
    exchange.scatter(-whole, stops, staging=())
    assert shards.float().equal(-own)


CHECKS = {2: [norms_combine, shards_reach_their_owner_and_return]}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[2])
