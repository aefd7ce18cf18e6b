"""Each rank's checks of shards that are not one slice of a DTensor: strided ones, and FSDP1's."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullOptimStateDictConfig, ShardingStrategy, StateDictType
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

from gpuopt.optim import AdamW
from tests.scripts.distributed import (
    CLIPPED,
    assert_follows_one_process,
    backward,
    grid,
    line,
    network,
    spread,
)
from tests.support import ranks
from tests.support.cases import FORMATS
from tests.support.runs import raw


def check_8bit_state(mesh, placements, *shape):
    p, options = spread(mesh, placements, *shape), {"state_dtype": "8bit"}

    def make_grads(step):
        p.grad = spread(mesh, placements, *shape, seed=step + 1)

    assert_follows_one_process(AdamW([p], **CLIPPED, **options), make_grads, options)


def strided_shards_keep_whole_blocks_or_are_refused(device, folder):
    mesh = line(device)
    check_8bit_state(mesh, [_StridedShard(1, split_factor=2)], 4, 256)
    check_8bit_state(mesh, [_StridedShard(0, split_factor=2)], 8, 96)
    check_8bit_state(mesh, [_StridedShard(1, split_factor=3)], 4, 192)
    with pytest.raises(ValueError, match="would split the blocks"):
        check_8bit_state(mesh, [_StridedShard(1, split_factor=2)], 4, 192)


def a_strided_shard_over_another_shard(device, folder):
    mesh = grid(device)
    check_8bit_state(mesh, [_StridedShard(1, split_factor=2), Shard(1)], 4, 128)
    with pytest.raises(ValueError, match="would split the blocks"):
        check_8bit_state(mesh, [Shard(1), _StridedShard(1, split_factor=2)], 4, 128)


def fsdp1(model, use_orig_params, **options):
    return FSDP(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params, **options)


def check_fsdp1_resumes(model, options):
    def state(optimizer):
        entries = (optimizer.state.get(p, {}) for p in model.parameters())
        return [{key: raw(x) for key, x in entry.items()} for entry in entries]

    optimizer, resumed = (AdamW(model.parameters(), **options) for _ in range(2))
    backward(model, "cpu", 0)
    optimizer.step()
    # Offloading what is on the CPU already would leave every slot a view of one buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
    saved = copy.deepcopy(FSDP.optim_state_dict(model, optimizer))
    resumed.load_state_dict(FSDP.optim_state_dict_to_load(model, resumed, saved))
    assert any(state(optimizer))
    assert state(resumed) == state(optimizer), options


def fsdp1_saves_each_format_or_refuses_it(device, folder):
    mixed = torch.float16, {"master_weights": True, "state_dtype": "bfloat16"}
    for (dtype, options), original in itertools.product([*FORMATS.values(), mixed], (False, True)):
        model = fsdp1(network(device, dtype), original)
        if options.get("master_weights") and (dtype, options) != FORMATS["fp16-master"]:
            backward(model, device, 0)
            with pytest.raises(ValueError, match=r"FSDP1.*master_weights"):
                AdamW(model.parameters(), **options).step()
        else:
            check_fsdp1_resumes(model, options)


def fsdp1_saves_shards_of_a_million_elements(device, folder):
    for original in (False, True):
        model = fsdp1(nn.Linear(32, 2**16, bias=False), original)
        check_fsdp1_resumes(model, {"state_dtype": "8bit"})


def fsdp1_refuses_a_local_norm_of_shards(device, folder):
    for strategy, original in itertools.product(
        (ShardingStrategy.FULL_SHARD, ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD),
        (False, True),
    ):
        model, twin = fsdp1(network(device), original, sharding_strategy=strategy), network(device)
        for net in (model, twin):
            backward(net, device, 0, seed=0)
        optimizer = AdamW(model.parameters(), max_grad_norm=1.0, clip_group="local")
        if strategy != ShardingStrategy.NO_SHARD:
            with pytest.raises(ValueError, match="FSDP1"):
                optimizer.step()
            optimizer = AdamW(model.parameters(), max_grad_norm=1.0, clip_group="world")
        optimizer.step()
        expected = nn.utils.get_total_norm([p.grad for p in twin.parameters()])
        assert optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-5)


def fsdp1_with_a_frozen_trunk(device, folder):
    model, twin = network(device), network(device)
    for net in (model, twin):
        net[:3].requires_grad_(False)
    model = fsdp1(model, use_orig_params=True)
    for net in (model, twin):
        backward(net, device, 0, seed=0)
    assert any(p.grad is not None for p in model.parameters()) == (dist.get_rank() == 1)
    optimizer = AdamW(model.parameters(), max_grad_norm=1.0, clip_group="world")
    optimizer.step()
    expected = nn.utils.get_total_norm([p.grad for p in twin[3].parameters()])
    assert optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-5)


CHECKS = {
    2: [
        strided_shards_keep_whole_blocks_or_are_refused,
        fsdp1_saves_each_format_or_refuses_it,
        fsdp1_saves_shards_of_a_million_elements,
        fsdp1_refuses_a_local_norm_of_shards,
        fsdp1_with_a_frozen_trunk,
    ],
    4: [a_strided_shard_over_another_shard],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world])
