"""Each rank's checks of Adafactor and Prodigy. The reference is NumPy on whole tensors."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from gpuopt.optim import Adafactor, Prodigy, TransformersAdafactor
from tests.scripts.distributed import backward, grid, line, network, whole
from tests.scripts.sharded_muon import random_grads, spread
from tests.support import ranks
from tests.support.runs import params_of, run

SETTINGS = {
    Adafactor: {"lr": 0.1, "weight_decay": 0.2},
    TransformersAdafactor: {"lr": 0.1, "relative_step": False, "beta1": 0.5, "eps": (1e-4, 1e-3)},
    Prodigy: {"d0": 0.01, "d_coef": 9.0, "eps": 1e-4, "weight_decay": 0.2},
}
COLLECTIVES = {Adafactor: 2, TransformersAdafactor: 2, Prodigy: 1}


def make(kind, params, **options):
    return kind(params, **SETTINGS[kind] | options)


def assert_follows_one_process(kind, optimizer, make_grads, *, state=True):
    copies = [whole(p).clone() for p in params_of(optimizer)]
    reference = make(kind, copies, backend="numpy", clip_group="local")
    for step in range(3):
        make_grads(step)
        for p, q in zip(params_of(optimizer), copies, strict=True):
            q.grad = whole(p.grad)
        optimizer.step()
        reference.step()
    for p, q in zip(params_of(optimizer), copies, strict=True):
        torch.testing.assert_close(whole(p), q, rtol=0, atol=1e-5)
        for key, value in reference.state[q].items() if state else ():
            torch.testing.assert_close(whole(optimizer.state[p][key]), value, rtol=1e-4, atol=1e-6)
    for key in ("d", "d_denom") if kind is Prodigy else ():
        found, wanted = (float(o.param_groups[0][key]) for o in (optimizer, reference))
        assert found == pytest.approx(wanted, rel=1e-4)


def backends_on(device):
    from tests.support.targets import ALL

    return [target.backend for target in ALL if target.device == device]


def fsdp2_with_uneven_and_empty_shards(device, folder):
    for kind in SETTINGS:
        model = fully_shard(network(device), mesh=line(device))
        optimizer = make(kind, model.parameters())
        assert_follows_one_process(kind, optimizer, functools.partial(backward, model, device))
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            optimizer.step()
        assert spy.call_count == COLLECTIVES[kind]
        shared = "sums" in optimizer._kept and optimizer._kept["sums"].shared
        assert all(
            cut.fresh[1].data_ptr() % 16 == 0 for cut in (shared.cuts.values() if shared else ())
        )


def every_dimension_may_be_cut_on_every_backend(device, folder):
    shapes = [(150, 40), (1, 6), (6, 1), (3, 5, 3, 3), (5,)]
    for kind in (Adafactor, Prodigy):
        for backend in backends_on(device):
            params = [
                spread(line(device), device, shape, Shard(dim))
                for shape in shapes
                for dim in range(len(shape))
            ]
            optimizer = make(kind, params, backend=backend)
            assert_follows_one_process(kind, optimizer, random_grads(params))


def tensors_cut_along_either_axis_both_or_none(device, folder):
    each = (Shard(0), Shard(1), Replicate())
    for kind in SETTINGS:
        params = [spread(grid(device), device, (5, 7), a, b) for a in each for b in each]
        assert_follows_one_process(kind, make(kind, params), random_grads(params))


def fsdp2_over_tensor_parallelism(device, folder):
    for kind in SETTINGS:
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.Linear(16, 8, bias=False)
        model, mesh = torch.nn.Sequential(*layers).to(device), grid(device)
        data, tensor = (mesh[name] for name in mesh.mesh_dim_names)
        parallelize_module(model, tensor, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(model, mesh=data)

        def make_grads(step, model=model):
            model.zero_grad()
            torch.manual_seed(step)
            model(torch.randn(4, 8).to(device)).square().mean().backward()

        assert_follows_one_process(kind, make(kind, model.parameters()), make_grads)


def zero_gives_each_rank_whole_tensors(device, folder):
    for kind in SETTINGS:
        model = torch.nn.parallel.DistributedDataParallel(network(device))
        settings = SETTINGS[kind] | {"clip_group": "world"}
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, **settings)

        def make_grads(step, model=model):
            model.zero_grad()
            backward(model, device, step)

        assert_follows_one_process(kind, optimizer, make_grads, state=False)


def what_could_be_wrong_is_refused(device, folder):
    with pytest.raises(ValueError, match="Prodigy needs clip_group"):
        run(Prodigy(network(device).parameters()), 1)
    params = [spread(line(device), device, (4, 3), Shard(0))]
    random_grads(params)(0)
    with pytest.raises(ValueError, match="sharded, so it cannot have a slice_p above 1"):
        Prodigy(params, slice_p=2).step()
    model = FullyShardedDataParallel(network(device), device_id=torch.device(device))
    with pytest.raises(ValueError, match="flattened, as FSDP1"):
        run(Adafactor(model.parameters()), 1)


def prodigy_sums_over_the_shards_of_fsdp1(device, folder):
    sharded = FullyShardedDataParallel(network(device), device_id=torch.device(device))
    plain = network(device)
    pair = (
        make(Prodigy, sharded.parameters(), d0=1e-4),
        make(Prodigy, plain.parameters(), d0=1e-4, clip_group="local"),
    )
    for step in range(3):
        for model, optimizer in zip((sharded, plain), pair, strict=True):
            model.zero_grad()
            backward(model, device, step, seed=0)
            optimizer.step()
    found, wanted = (float(optimizer.param_groups[0]["d"]) for optimizer in pair)
    assert found == pytest.approx(wanted, rel=1e-4), (found, wanted)
    assert wanted > 2e-4, wanted


def a_distributed_checkpoint_resumes_and_reshards(device, folder):
    def fresh(kind, shards=True):
        model = fully_shard(network(device), mesh=line(device)) if shards else network(device)
        return model, make(kind, model.parameters(), clip_group=None if shards else "local")

    def stepped(model, optimizer, *steps):
        for step in steps:
            model.zero_grad()
            backward(model, device, step, seed=0)
            optimizer.step()
        return [whole(p).clone() for p in model.parameters()]

    for kind in SETTINGS:
        stepped(*(first := fresh(kind)), 0, 1, 2)
        path = folder / kind.__name__
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=path)
        wanted = stepped(*first, 3)
        for shards, tolerance in ((True, 0), (False, 1e-5)):
            loaded = dict(zip("mo", get_state_dict(*(second := fresh(kind, shards))), strict=True))
            dcp.load(loaded, checkpoint_id=path)
            set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
            torch.testing.assert_close(stepped(*second, 3), wanted, rtol=0, atol=tolerance)
        # And back: the whole tensors of an export go onto shards.
        stepped(*(third := fresh(kind)), 0, 1, 2, 3)
        third[1].state.clear()
        third[1].load_state_dict(second[1].export_state_dict())
        torch.testing.assert_close(stepped(*third, 4), stepped(*first, 4), rtol=0, atol=1e-5)


CHECKS = {
    2: [
        fsdp2_with_uneven_and_empty_shards,
        every_dimension_may_be_cut_on_every_backend,
        zero_gives_each_rank_whole_tensors,
        what_could_be_wrong_is_refused,
        prodigy_sums_over_the_shards_of_fsdp1,
        a_distributed_checkpoint_resumes_and_reshards,
    ],
    4: [
        fsdp2_with_uneven_and_empty_shards,
        tensors_cut_along_either_axis_both_or_none,
        fsdp2_over_tensor_parallelism,
    ],
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world] if device == "cpu" else CHECKS[2][:1])
