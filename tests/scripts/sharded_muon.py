"""Each rank's checks of Muon. The reference is NumPy on whole tensors in one process."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from gpuopt.integrations.transformers import use_gpuopt
from gpuopt.optim import Muon, muon_groups
from gpuopt.optim.muon import iteration, stepping
from tests.scripts import frameworks
from tests.scripts.distributed import (
    assert_same_on_all_ranks,
    backward,
    gathered,
    grid,
    line,
    network,
    whole,
)
from tests.support import ranks
from tests.support.runs import params_of, randn, raw, snapshot

SETTINGS = {"lr": 0.05, "max_grad_norm": 0.1}
MASTERS = {"master_weights": True, "state_dtype": "float32"}
in_fp32 = mock.patch.object(iteration, "dtype_for", lambda device, arithmetic: arithmetic)
small_waves = mock.patch.multiple(stepping, CPU_WAVE=1024, GPU_WAVE=1024)


def assert_follows_one_process(optimizer, make_grads, tolerance=1e-5):
    keys = ("algorithm", "matrices", "split", "transposed")
    groups = [
        {key: g[key] for key in keys if key in g}
        | {"params": [whole(p).float() + 0 for p in g["params"]]}
        for g in optimizer.param_groups
    ]
    reference = Muon(groups, **SETTINGS, backend="numpy", clip_group="local")
    for step in range(3):
        make_grads(step)
        for p, q in zip(params_of(optimizer), params_of(reference), strict=True):
            q.grad = None if p.grad is None else whole(p.grad).float()
        optimizer.step()
        reference.step()
    for p, q in zip(optimizer.get_master_weights(), params_of(reference), strict=True):
        torch.testing.assert_close(whole(p), q, rtol=0, atol=tolerance)


def check_model(device, parallelize, dtype=torch.float32, **options):
    model = parallelize(network(device, dtype))
    optimizer = Muon(muon_groups(model, head=()), **SETTINGS, **options)
    assert_follows_one_process(optimizer, lambda step: backward(model, device, step), 2e-4)
    return optimizer


@in_fp32
def fsdp2_with_uneven_and_empty_shards(device, folder):
    def shard(model, **arguments):
        return fully_shard(model, mesh=line(device), **arguments)

    check_model(device, shard)
    offload = CPUOffloadPolicy(pin_memory=device == "cuda")
    check_model(device, lambda model: shard(model, offload_policy=offload))
    with small_waves:
        check_model(device, shard, torch.bfloat16, **MASTERS)
    if device == "cpu":
        check_model(device, shard, backend="numpy")


def spread(mesh, device, shape, *placements):
    return distribute_tensor(randn(*shape).to(device), mesh, placements).requires_grad_()


def random_grads(params):
    def make(step):
        for k, p in enumerate(params):
            values = randn(*p.shape, seed=100 * step + k + 1).to(p.device)
            p.grad = distribute_tensor(values, p.device_mesh, p.placements)

    return make


@in_fp32
@small_waves
def stacks_and_convolutions_cut_along_any_dimension(device, folder):
    for matrices in ("stacked", "flattened"):
        params = [spread(line(device), device, (9, 5, 32), Shard(dim)) for dim in range(3)]
        params.append(spread(line(device), device, (2, 5, 8), Replicate()))
        assert_follows_one_process(
            Muon(params, **SETTINGS, matrices=matrices), random_grads(params)
        )


def each_matrix_is_iterated_whole_and_once(device, folder):
    world = dist.get_world_size()
    params = [spread(line(device), device, (7, 32), Shard(0)) for _ in range(2 * world)]
    random_grads(params)(0)
    with mock.patch.object(iteration, "iterate", wraps=iteration.iterate) as spy:
        Muon(params).step()
    sizes = [len(call.args[1]) for call in spy.call_args_list]
    assert gathered(sizes) == [[2 * 8 * 32]] * world  # Padded to 8 rows.


def all_ranks_skip_together_even_without_gradients(device, folder):
    params = [spread(line(device), device, (6, 32), Shard(0)) for _ in range(2)]
    optimizer = Muon(params, **SETTINGS)
    random_grads(params)(0)
    optimizer.step()
    before = snapshot_of_shards(optimizer)
    if dist.get_rank():
        optimizer.zero_grad()
    else:
        params[1].grad.to_local()[0, 0] = float("inf")
    optimizer.step()
    assert snapshot_of_shards(optimizer) == before and optimizer.skipped_steps == 1


def snapshot_of_shards(optimizer):
    return [raw(p.to_local()) for p in params_of(optimizer)]


def ranks_that_list_other_matrices_are_refused(device, folder):
    params = [spread(line(device), device, (rows, 8), Shard(0)) for rows in (4, 6, 6)]
    random_grads(params)(0)
    for listed in (params, [*zip("ab", params[1:], strict=True)]):
        with pytest.raises(ValueError, match="different orders"):
            Muon(listed[:: -1 if dist.get_rank() else 1]).step()
    model = nn.ParameterDict(
        [*zip("ab", map(nn.Parameter, params[1:]), strict=True)][:: -1 if dist.get_rank() else 1]
    )
    random_grads(list(model.values()))(0)
    with pytest.raises(ValueError, match="different orders"):
        Muon(muon_groups(model, head=(), overrides={"a": {}, "b": {}})).step()


def ddp_and_zero_keep_replicas_identical(device, folder):
    for use_zero in (False, True):
        model = nn.parallel.DistributedDataParallel(network(device, torch.bfloat16))
        groups, options = muon_groups(model, head=()), {**SETTINGS, "state_dtype": "8bit"}
        if use_zero:
            optimizer = ZeroRedundancyOptimizer(groups, Muon, clip_group="world", **options)
        else:
            optimizer = Muon(groups, clip_group="local", **options)
        for step in range(3):
            backward(model, device, step)
            optimizer.step()
        assert_same_on_all_ranks([raw(p) for p in model.parameters()])
        if not use_zero:
            assert_same_on_all_ranks(snapshot(optimizer))


def hsdp_keeps_replicas_identical(device, folder):
    with in_fp32:
        check_model(device, lambda model: fully_shard(model, mesh=grid(device)))
    model = fully_shard(network(device, torch.bfloat16), mesh=grid(device))
    optimizer = Muon(muon_groups(model, head=()), **SETTINGS, state_dtype="8bit")
    for step in range(3):
        backward(model, device, step)
        optimizer.step()
    shards = gathered(snapshot_of_shards(optimizer))
    assert shards[0] == shards[2] != shards[1] == shards[3]


@in_fp32
def experts_on_two_axes(device, folder):
    experts = [spread(grid(device), device, (3, 6, 8), Shard(1), Shard(0))]
    assert_follows_one_process(Muon(experts, **SETTINGS, matrices="stacked"), random_grads(experts))


@in_fp32
@small_waves
def matrices_cut_along_two_axes(device, folder):
    strided = _StridedShard(0, split_factor=2)
    cuts = [(Shard(0), Shard(1)), (Shard(1), Shard(0)), (Shard(0), Shard(0)), (strided, Shard(0))]
    for keywords in ({}, {"split": (7, 2, 3)}, {"split": (5, 5), "transposed": True}):
        shapes = [(12, 10)] * 3 + ([] if keywords else [(1, 9), (20, 64)])
        params = [
            spread(grid(device), device, shape, *cut)
            for cut in [*cuts, (strided, Replicate())]
            for shape in shapes
            if shape[0] > 1 or strided not in cut
        ]
        assert_follows_one_process(Muon(params, **SETTINGS, **keywords), random_grads(params))


@in_fp32
def fsdp2_over_tensor_parallelism(device, folder):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))

    def shard(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])

    for dtype, options in [(torch.float32, {}), (torch.bfloat16, MASTERS)]:
        model = shard(network(device, dtype))
        optimizer = Muon(muon_groups(model, head=()), **SETTINGS, **options, clip_group="world")
        make_grads = functools.partial(backward, model, device, seed=mesh["dp"].get_local_rank())
        assert_follows_one_process(optimizer, make_grads, 2e-4)


@in_fp32
@small_waves
def fused_and_transposed_weights(device, folder):
    for keywords, shape in [
        ({"split": (8, 2, 3)}, (13, 32)),
        ({"split": (32, 32, 32), "transposed": True}, (5, 96)),
        ({"split": (3, 3), "matrices": "stacked"}, (5, 6, 32)),
        ({"split": (1, 7), "matrices": "flattened", "transposed": True}, (5, 8, 2, 2)),
    ]:
        params = [spread(line(device), device, shape, Shard(dim)) for dim in range(len(shape))]
        assert_follows_one_process(Muon(params, **SETTINGS, **keywords), random_grads(params))
        narrow = Muon(params[:1], **SETTINGS, **keywords, state_dtype="8bit")
        assert_follows_one_process(narrow, random_grads(params[:1]), 6e-3)


def checkpoints_reshard(device, folder):
    """Two ranks save. Any number loads the same bits, and then steps alike."""

    def make():
        model = fully_shard(network(device), mesh=line(device))
        return model, Muon(muon_groups(model, head=()), **SETTINGS, state_dtype="8bit")

    def contents(optimizer):
        entries = [(p, *optimizer.state[p].values()) for p in params_of(optimizer)]
        return [[whole(x).clone() for x in entry] for entry in entries]

    def stepped(model, optimizer, step):
        backward(model, device, step, seed=0)
        optimizer.step()
        return contents(optimizer)

    if dist.get_world_size() == 2:
        pair = make()
        stepped(*pair, 0)
        saved = stepped(*pair, 1)
        dcp.save(dict(zip("mo", get_state_dict(*pair), strict=True)), checkpoint_id=folder / "muon")
        torch.save([saved, stepped(*pair, 2)], folder / f"muon-{dist.get_rank()}.pt")
        dist.barrier()
    model, optimizer = make()
    loaded = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(loaded, checkpoint_id=folder / "muon")
    set_state_dict(model, optimizer, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    saved, following = torch.load(folder / "muon-0.pt")
    torch.testing.assert_close(contents(optimizer), saved, rtol=0, atol=0)
    for found, expected in zip(stepped(model, optimizer, 2), following, strict=True):
        tolerance = 0 if dist.get_world_size() == 2 else 2e-3
        torch.testing.assert_close(found[0], expected[0], rtol=0, atol=tolerance)


def trainer_under_fsdp2_follows_ddp(device, folder):
    def prepare(made):
        return use_gpuopt(made, optimizer=Muon)

    with in_fp32:
        _, expected = frameworks.run(folder / "ddp", prepare, save_strategy="no")
        fsdp = {"fsdp": True, "fsdp_config": {"version": 2}}
        _, weights = frameworks.run(folder / "fsdp", prepare, **fsdp)
        _, resumed = frameworks.run(folder / "again", prepare, folder / "fsdp/checkpoint-2", **fsdp)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)
    assert [*map(raw, resumed)] == [*map(raw, weights)]


ON_A_LINE = [
    fsdp2_with_uneven_and_empty_shards,
    stacks_and_convolutions_cut_along_any_dimension,
    each_matrix_is_iterated_whole_and_once,
    fused_and_transposed_weights,
]
CHECKS = {
    2: [
        *ON_A_LINE,
        all_ranks_skip_together_even_without_gradients,
        ranks_that_list_other_matrices_are_refused,
        ddp_and_zero_keep_replicas_identical,
        checkpoints_reshard,
        trainer_under_fsdp2_follows_ddp,
    ],
    4: [
        *ON_A_LINE,
        hsdp_keeps_replicas_identical,
        experts_on_two_axes,
        matrices_cut_along_two_axes,
        fsdp2_over_tensor_parallelism,
        checkpoints_reshard,
    ],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else ON_A_LINE)
