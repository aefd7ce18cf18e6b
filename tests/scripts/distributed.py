"""What each rank checks. Every reference is the same optimizer on whole tensors in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from gpuopt.optim import SGD, AdamW
from tests.support import ranks
from tests.support.cases import FORMATS
from tests.support.runs import params_of, randn, raw, snapshot

CLIPPED = {"lr": 0.05, "eps": 1e-3, "max_grad_norm": 0.1}


def whole(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().cpu()
    # torch 2.11 can gather only some strided shards.
    if any(isinstance(p, _StridedShard) for p in tensor.placements):
        places = torch.arange(tensor.numel()).view(tensor.shape)
        own = distribute_tensor(places, tensor.device_mesh, tensor.placements, src_data_rank=None)
        joined = torch.zeros(tensor.numel(), dtype=tensor.dtype)
        for at, values in gathered((own.to_local().cpu(), tensor.detach().to_local().cpu())):
            joined[at] = values
        return joined.view(tensor.shape)
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor().cpu()


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_all_ranks(value):
    assert all(other == value for other in gathered(value))


def network(device, dtype=torch.float32):
    """Five rows shard unevenly, and the last layer's one row leaves shards empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 128), nn.Tanh(), nn.Linear(128, 5), nn.Linear(5, 1)).to(
        device, dtype
    )


def backward(model, device, step, seed=None):
    model.zero_grad()
    x = randn(4, 32, seed=100 * step + (dist.get_rank() if seed is None else seed))
    model(x.to(device, next(model.parameters()).dtype)).float().square().sum().backward()


def assert_follows_one_process(optimizer, make_grads, options, steps=2):
    """The reference restarts from the gathered run at each step, since shards round apart."""
    for step in range(steps):
        make_grads(step)
        params = params_of(optimizer)
        reference = AdamW(
            [whole(p).clone() for p in params], **CLIPPED, **options, clip_group="local"
        )
        saved = optimizer.state_dict()
        reference.load_state_dict(
            {
                **saved,
                "state": {
                    k: {key: whole(x) for key, x in entry.items()}
                    for k, entry in saved["state"].items()
                },
            }
        )
        for p, q in zip(params, params_of(reference), strict=True):
            q.grad = whole(p.grad)
        optimizer.step()
        reference.step()
        assert reference.grad_norm > CLIPPED["max_grad_norm"]
        assert optimizer.grad_norm.item() == pytest.approx(reference.grad_norm.item(), rel=1e-12)
        assert_same_on_all_ranks(optimizer.grad_norm.item())
        rounds = params[0].element_size() == 2 and not options.get("master_weights")
        tolerance = torch.finfo(params[0].dtype).eps if rounds else 1e-6
        for ours, expected in zip(
            optimizer.get_master_weights(), reference.get_master_weights(), strict=True
        ):
            torch.testing.assert_close(whole(ours), expected, rtol=tolerance, atol=1e-7)
    assert list(optimizer.state_dtypes().values()) == list(reference.state_dtypes().values())


def check_every_format(device, parallelize, seed=None, **extra):
    for dtype, options in FORMATS.values():
        model = parallelize(network(device, dtype))
        optimizer = AdamW(model.parameters(), **CLIPPED, **options, **extra)
        assert_follows_one_process(
            optimizer, lambda step, model=model: backward(model, device, step, seed), options
        )


@functools.cache  # Where a GPU is present, each new mesh gets process groups of its own.
def line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


@functools.cache
def grid(device):
    return init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))


def split_layers(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def fsdp2(device, folder):
    check_every_format(device, lambda model: fully_shard(model, mesh=line(device)))


def fsdp2_with_cpu_offload(device, folder):
    policy = CPUOffloadPolicy(pin_memory=device == "cuda")
    check_every_format(
        device, lambda model: fully_shard(model, mesh=line(device), offload_policy=policy)
    )


def hsdp(device, folder):
    mesh = grid(device)
    check_every_format(device, lambda model: fully_shard(model, mesh=mesh))


def tensor_parallel(device, folder):
    mesh = line(device)
    check_every_format(device, lambda model: split_layers(model, mesh), seed=0, clip_group="local")


def fsdp2_over_tensor_parallel(device, folder):
    mesh = grid(device)
    check_every_format(
        device,
        lambda model: fully_shard(split_layers(model, mesh["tp"]), mesh=mesh["dp"]),
        seed=mesh["dp"].get_local_rank(),
    )


def spread(mesh, placements, *shape, seed=0):
    return distribute_tensor(randn(*shape, seed=seed), mesh, placements, src_data_rank=None)


def crossing_meshes_and_partial_gradients(device, folder):
    mesh = grid(device)
    params = [
        spread(mesh["dp"], [Shard(0)], 3, 32),
        spread(mesh["tp"], [Shard(1)], 2, 64),
        spread(mesh["tp"], [Replicate()], 6),
    ]

    def make_grads(step):
        for p in params[:2]:
            p.grad = spread(p.device_mesh, p.placements, *p.shape, seed=step + 1)
        share = randn(6, seed=step + mesh["tp"].get_local_rank()).to(device)
        params[2].grad = DTensor.from_local(share, mesh["tp"], [Partial()])

    options = {"state_dtype": "8bit"}
    assert_follows_one_process(AdamW(params, **CLIPPED, **options), make_grads, options)


def pipeline_stages_of_sharded_tensors(device, folder):
    mesh = grid(device)
    stage = mesh["dp"].get_local_rank()
    params = [spread(mesh["tp"], [Shard(0)], 5), torch.zeros(3, device=device, requires_grad=True)]
    params[0].grad, params[1].grad = (
        torch.full_like(params[0], 1.0 + stage),
        torch.full_like(params[1], 3.0 + stage),
    )
    with pytest.raises(ValueError, match="needs clip_group"):
        SGD(params[:1], max_grad_norm=1.0).step()
    optimizer = SGD(params, max_grad_norm=1.0, clip_group=mesh["dp"].get_group())
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx((5 * (1 + 4) + 3 * (9 + 16)) ** 0.5)


def ddp_replicas_stay_identical(device, folder):
    for dtype, options in FORMATS.values():
        model = nn.parallel.DistributedDataParallel(
            network(device, dtype), gradient_as_bucket_view=True
        )
        optimizer = AdamW(model.parameters(), **CLIPPED, **options, clip_group="local")
        assert_follows_one_process(
            optimizer, lambda step, model=model: backward(model, device, step), options, steps=3
        )
        assert_same_on_all_ranks(snapshot(optimizer))


def plain_tensors_ask_for_clip_group(device, folder):
    model = network(device)
    backward(model, device, 0)
    optimizer = AdamW(model.parameters(), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="needs clip_group"):
        optimizer.step()
    assert not optimizer.state


def an_unfrozen_plain_tensor_asks_too(device, folder):
    sharded, plain = spread(line(device), [Shard(0)], 8), torch.zeros(3, device=device)
    optimizer, sharded.grad = SGD([sharded, plain], max_grad_norm=1.0), torch.ones_like(sharded)
    optimizer.step()
    plain.requires_grad_()
    with pytest.raises(ValueError, match="needs clip_group"):
        optimizer.step()


def a_mesh_that_leaves_this_rank_out(device, folder):
    p = spread(dist.device_mesh.DeviceMesh(device, [0]), [Shard(0)], 4, 32).bfloat16()
    before, p.grad = p.to_local().clone(), torch.ones_like(p)
    AdamW([p], lr=1.0, master_weights=True, state_dtype="8bit").step()
    assert (p.to_local() < before).all()


def zero_redundancy(device, folder):
    for format, clip_group in (("fp32", dist.group.WORLD), ("bf16-master", "world")):
        dtype, options = FORMATS[format]
        model, twin = network(device, dtype), network(device, dtype)
        zero = ZeroRedundancyOptimizer(
            model.parameters(), AdamW, **CLIPPED, **options, clip_group=clip_group
        )
        reference = AdamW(twin.parameters(), **CLIPPED, **options, clip_group="local")
        for step in range(3):
            for net, optimizer in ((model, zero), (twin, reference)):
                backward(net, device, step, seed=0)
                optimizer.step()
            assert zero.optim.grad_norm.item() == pytest.approx(
                reference.grad_norm.item(), rel=1e-6
            )
            if step == 1 and clip_group == "world":
                zero.consolidate_state_dict()
                saved = gathered(zero.state_dict() if dist.get_rank() == 0 else None)[0]
                zero = ZeroRedundancyOptimizer(
                    model.parameters(), AdamW, **CLIPPED, **options, clip_group=clip_group
                )
                zero.load_state_dict(saved)
        torch.testing.assert_close(
            list(model.parameters()), list(twin.parameters()), rtol=0, atol=1e-7
        )


def all_ranks_skip_together(device, folder):
    last = dist.get_rank() == dist.get_world_size() - 1
    sharded, replicated = (
        spread(line(device), [Shard(0)], 8),
        spread(line(device), [Replicate()], 8),
    )
    plain = torch.zeros(3, device=device)
    for p, options in ((sharded, {}), (replicated, {}), (plain, {"clip_group": "world"})):
        optimizer, before = AdamW([p], max_grad_norm=1.0, **options), whole(p).clone()
        p.grad = torch.ones_like(p) if last or p is not plain else None
        if last:
            getattr(p.grad, "_local_tensor", p.grad)[0] = float("inf")
        optimizer.step()
        assert optimizer.skipped_steps == 1
        assert torch.equal(whole(p), before)

    sharded.grad = torch.ones_like(sharded)
    optimizer = AdamW([sharded], max_grad_norm=1.0)
    optimizer.found_inf = torch.tensor(float(last), device=device)
    optimizer.step()
    assert optimizer.skipped_steps == 1


def grad_scaler_with_fsdp2(device, folder):
    for fused in (False, True):
        check_grad_scaler(device, fused)


def check_grad_scaler(device, fused):
    model = fully_shard(network(device), mesh=line(device))
    optimizer = AdamW(model.parameters(), **CLIPPED, fused=fused)
    scaler = torch.amp.GradScaler(device)
    for overflow in (True, False):
        optimizer.zero_grad()
        scaler.scale(model(randn(4, 32).to(device)).square().sum()).backward()
        if overflow and dist.get_rank() == 0:
            model[0].weight.grad._local_tensor[0, 0] = float("inf")
        norm = (
            torch.stack([whole(p.grad).norm() for p in model.parameters()]).norm()
            / scaler.get_scale()
        )
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
    assert all(entry["step"] == 1 for entry in optimizer.state.values())
    assert (optimizer.skipped_steps, scaler.get_scale()) == (int(fused), 2**15)


def a_sharding_that_splits_blocks_is_refused(device, folder):
    p = spread(line(device), [Shard(1)], 4, 96)
    p.grad = torch.ones_like(p)
    with pytest.raises(ValueError, match="would split the blocks"):
        AdamW([p], state_dtype="8bit").step()


def sharded_pair(device, format, **extra):
    dtype, options = FORMATS[format]
    model = fully_shard(network(device, dtype), mesh=line(device))
    return model, AdamW(model.parameters(), **options, **extra)


def all_bits(model, optimizer):
    full = get_optimizer_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True)
    )
    state = {
        name: {key: raw(x) for key, x in entry.items()} for name, entry in full["state"].items()
    }
    return state, [raw(whole(p)) for p in model.parameters()], full["param_groups"][0]["lr"]


def train(model, optimizer, device, steps):
    for step in steps:
        backward(model, device, step)
        optimizer.step()
    optimizer.zero_grad()


def save_checkpoints(device, folder):
    for format in FORMATS:
        model, optimizer = sharded_pair(
            device, format, lr=0.01, seed=0 if format in ("fp32", "fp64") else 9
        )
        train(model, optimizer, device, range(2))
        dcp.save(
            dict(zip("mo", get_state_dict(model, optimizer), strict=True)),
            checkpoint_id=folder / format,
        )
        saved = all_bits(model, optimizer)
        train(model, optimizer, device, [2])
        expected = saved, all_bits(model, optimizer), dist.get_world_size()
        if dist.get_rank() == 0:
            torch.save(expected, folder / f"{format}.pt")
    dist.barrier()


def load(model, optimizer, path):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


def load_checkpoints(device, folder):
    for format in FORMATS:
        # torch has these formats too, so a loader without a seed does not ask the file for one.
        seed = 9 if format in ("fp32-bf16", "bf16", "fp16") else 0
        model, optimizer = sharded_pair(device, format, seed=seed)
        load(model, optimizer, folder / format)
        saved, continued, world = torch.load(folder / f"{format}.pt", weights_only=False)
        assert all_bits(model, optimizer) == saved, format
        train(model, optimizer, device, [2])
        assert world != dist.get_world_size() or all_bits(model, optimizer) == continued, format


def a_full_state_dict_loads_back(device, folder):
    for format in FORMATS:
        model, optimizer = sharded_pair(device, format)
        train(model, optimizer, device, range(2))
        before, options = all_bits(model, optimizer), StateDictOptions(full_state_dict=True)
        full = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
        fresh = AdamW(model.parameters(), **FORMATS[format][1])
        set_optimizer_state_dict(model, fresh, full, options=options)
        assert all_bits(model, fresh)[0] == before[0], format


def torchs_sharded_checkpoint_loads(device, folder):
    model, ours = sharded_pair(device, "fp32")
    theirs = torch.optim.AdamW(model.parameters(), lr=0.02)
    train(model, theirs, device, range(2))
    dcp.save(
        dict(zip("mo", get_state_dict(model, theirs), strict=True)),
        checkpoint_id=(path := folder / f"torch-{dist.get_world_size()}"),
    )
    load(model, ours, path)
    for p in model.parameters():
        assert torch.equal(whole(ours.state[p]["exp_avg"]), whole(theirs.state[p]["exp_avg"]))
    assert (ours.param_groups[0]["lr"], ours.state[p]["step"]) == (0.02, 2)


ON_A_LINE = [
    fsdp2,
    fsdp2_with_cpu_offload,
    tensor_parallel,
    ddp_replicas_stay_identical,
    grad_scaler_with_fsdp2,
]
CHECKPOINTS = [
    save_checkpoints,
    load_checkpoints,
    a_full_state_dict_loads_back,
    torchs_sharded_checkpoint_loads,
]
# These hold on one rank too, which is all that NCCL allows with one GPU.
GPU_CHECKS = [*ON_A_LINE, zero_redundancy, *CHECKPOINTS[2:]]
# In order: the other sizes load what two ranks saved.
CHECKS = {
    2: [
        *ON_A_LINE,
        plain_tensors_ask_for_clip_group,
        an_unfrozen_plain_tensor_asks_too,
        a_mesh_that_leaves_this_rank_out,
        zero_redundancy,
        all_ranks_skip_together,
        a_sharding_that_splits_blocks_is_refused,
        *CHECKPOINTS,
    ],
    1: [load_checkpoints, *GPU_CHECKS],
    3: [load_checkpoints, fsdp2],
    4: [
        hsdp,
        fsdp2_over_tensor_parallel,
        crossing_meshes_and_partial_gradients,
        pipeline_stages_of_sharded_tensors,
    ],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else GPU_CHECKS)
