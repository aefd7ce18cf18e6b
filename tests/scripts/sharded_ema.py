"""Each rank's checks of EMA. The reference is diffusers' EMAModel on whole tensors."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from gpuopt.optim import EMA
from tests.scripts.distributed import backward, grid, line, network, whole
from tests.scripts.sharded_muon import spread
from tests.support import ranks
from tests.support.runs import assert_close, randn


def diffusers_ema(params, **arguments):
    from diffusers.training_utils import EMAModel  # Slow, and only the ranks need it.

    return EMAModel(params, **arguments)


def sharded(device, dtype=torch.float32):
    model = network(device, dtype)
    model[2].bias.requires_grad_(False)
    return list(fully_shard(model, mesh=line(device)).parameters())


def unsharded(params):
    return [whole(p).double().requires_grad_(p.requires_grad) for p in params]


def run(ema, params, steps):
    for step in steps:
        for k, p in enumerate(params):
            values = randn(*p.shape, seed=100 * step + k).bfloat16().to(p.device)
            if hasattr(p, "placements"):
                values = distribute_tensor(values, p.device_mesh, p.placements, src_data_rank=None)
            p.detach().copy_(values)
        ema.step(params)
    return ema


def assert_follows(ema, reference):
    assert ema.optimization_step == reference.optimization_step
    for ours, theirs in zip(ema.shadow_params, reference.shadow_params, strict=True):
        assert_close(whole(ours), whole(theirs))


def reference_after(params, steps):
    copies = unsharded(params)
    return run(diffusers_ema(copies), copies, range(steps))


def fsdp2_with_uneven_and_empty_shards(device, folder):
    for backend in ("auto", "numpy") if device == "cpu" else ("auto",):
        for dtype in (torch.float32, torch.bfloat16):
            params = sharded(device, dtype)
            ema = EMA(params, backend=backend)
            assert_follows(run(ema, params, range(4)), reference_after(params, 4))


def a_validation_swaps_the_average_in_and_out(device, folder):
    model = fully_shard(network(device), mesh=line(device))
    ema = run(EMA(model.parameters()), list(model.parameters()), range(3))
    backward(model, device, 0)
    before = [whole(p).clone() for p in model.parameters()]
    ema.store(model.parameters())
    ema.copy_to(model.parameters())
    averages = [whole(shadow) for shadow in ema.shadow_params]
    torch.testing.assert_close([whole(p) for p in model.parameters()], averages, rtol=0, atol=0)
    ema.restore(model.parameters())
    torch.testing.assert_close([whole(p) for p in model.parameters()], before, rtol=0, atol=0)


def tensors_cut_along_either_axis_both_or_none(device, folder):
    both = [(a, b) for a in (Shard(0), Replicate()) for b in (Shard(1), Replicate())]
    params = [spread(grid(device), device, (5, 7), *placements) for placements in both]
    assert_follows(run(EMA(params), params, range(4)), reference_after(params, 4))


def replicas_round_alike(device, folder):
    params = [spread(line(device), device, (64, 8), Replicate())]
    (ema := EMA(params)).to(dtype=torch.bfloat16)
    own = run(ema, params, range(4)).shadow_params[0].to_local()
    dist.all_gather_object(all_ranks := [None] * dist.get_world_size(), own.cpu())
    assert own.dtype == torch.bfloat16
    assert all(torch.equal(other, own.cpu()) for other in all_ranks)


def checkpoints_move_both_ways_with_diffusers(device, folder):
    params = sharded(device)
    (ours := EMA(params)).load_state_dict(reference_after(params, 3).state_dict())
    (theirs := diffusers_ema(params)).load_state_dict(run(ours, params, [3]).state_dict())
    (last := EMA(params)).load_state_dict(run(theirs, params, [4]).state_dict())
    assert_follows(run(last, params, [5]), reference_after(params, 6))


def what_is_sharded_otherwise_is_refused(device, folder):
    rows, columns = ([spread(line(device), device, (4, 4), Shard(dim))] for dim in (0, 1))
    plain = [randn(4, 4).to(device).requires_grad_()]
    ema = EMA(rows, model_cls=object, model_config={})
    for message, call in {
        "is whole, but": lambda: ema.step(plain),
        r"parameters\[0\] is whole": lambda: ema.copy_to(plain),
        r"Shard\(dim=1\)": lambda: ema.step(columns),
        "the EMA's is whole": lambda: EMA(plain).load_state_dict(ema.state_dict()),
        "cannot save DTensors": lambda: ema.save_pretrained(folder),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert ema.optimization_step == 0


def checkpoints_reshard(device, folder):
    """Two ranks save, and any number load."""
    params = sharded(device)
    if dist.get_world_size() == 2:
        saver = run(EMA(params), params, range(3))
        dcp.save(saver.state_dict(), checkpoint_id=folder / "ema")
    loader = EMA(params, decay=0.1)
    dcp.load(saved := loader.state_dict(), checkpoint_id=folder / "ema")
    loader.load_state_dict(saved)
    assert_follows(run(loader, params, [3, 4]), reference_after(params, 5))


CHECKS = {
    2: [
        fsdp2_with_uneven_and_empty_shards,
        a_validation_swaps_the_average_in_and_out,
        replicas_round_alike,
        checkpoints_move_both_ways_with_diffusers,
        what_is_sharded_otherwise_is_refused,
        checkpoints_reshard,
    ],
    4: [
        fsdp2_with_uneven_and_empty_shards,
        tensors_cut_along_either_axis_both_or_none,
        checkpoints_reshard,
    ],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else CHECKS[2][:2])
