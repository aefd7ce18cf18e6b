"""Each rank's checks of Trainer and accelerate."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

import gpuopt.optim
from gpuopt.integrations.transformers import use_gpuopt
from tests.scripts.distributed import assert_same_on_all_ranks, whole
from tests.support import ranks
from tests.support.pages import script_of
from tests.support.runs import ROOT, raw
from tests.support.trainers import logged, trainer, two_rates


@contextlib.contextmanager
def launched():
    """What torchrun would set. accelerate offers FSDP only to accelerators, but it runs on gloo."""
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        # Every later AcceleratorState() resets the type.
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world}
    with (
        mock.patch.dict(os.environ, env, ACCELERATE_USE_CPU="true"),
        mock.patch.object(AcceleratorState, "__init__", start_with_fsdp),
        # FSDP2's default mesh is on a GPU if there is one, whatever Trainer's `use_cpu` says.
        mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu")),
    ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run(folder, prepare=lambda made: made, checkpoint=None, **arguments):
    """The finished Trainer and its weights."""
    with launched():
        made = prepare(trainer(folder, use_cpu=True, **{"max_grad_norm": 0.2} | arguments))
        made.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        params = list(made.model.parameters())
        assert made.accelerator.is_fsdp2 == isinstance(params[0], DTensor) == ("fsdp" in arguments)
        return made, [whole(p) for p in params]


def check_follows_torch(folder, **arguments):
    settings = {"lr": 0.01, "betas": (0.7, 0.8), "eps": 1e-4, "weight_decay": 0.3}

    def with_torchs(made):
        made.optimizer = torch.optim.AdamW(two_rates(made.model), **settings)
        return made

    def with_finished(made):
        return use_gpuopt(made, gpuopt.optim.AdamW(two_rates(made.model), **settings))

    arguments |= {"save_strategy": "no"}
    theirs, expected = run(folder, with_torchs, **arguments)
    for prepare in (with_finished, lambda made: use_gpuopt(made, groups=two_rates)):
        ours, weights = run(folder, prepare, **arguments)
        norms = logged(ours, "grad_norm")
        assert norms == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
        assert min(norms) > 0.2
        assert_same_on_all_ranks(norms)
        torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-5)


def check_resumes(folder, **arguments):
    arguments |= {"optim": "adamw_8bit", "dtype": torch.bfloat16}
    ours, expected = run(folder, use_gpuopt, **arguments)
    assert any("exp_avg_codes" in entry for entry in ours.optimizer.state.values())
    _, resumed = run(folder / "again", use_gpuopt, folder / "checkpoint-2", **arguments)
    assert list(map(raw, resumed)) == list(map(raw, expected))
    assert_same_on_all_ranks(list(map(raw, resumed)))


def trainer_under_ddp_follows_torch(device, folder):
    check_follows_torch(folder / "ddp")


def trainer_under_ddp_resumes_to_the_bit(device, folder):
    check_resumes(folder / "ddp")


def trainer_under_fsdp2_follows_torch(device, folder):
    check_follows_torch(folder / "fsdp2", fsdp=True, fsdp_config={"version": 2})


def trainer_under_fsdp2_resumes_to_the_bit(device, folder):
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        check_resumes(folder / kind, fsdp=True, fsdp_config={"version": 2, "state_dict_type": kind})


def trainer_steps_inside_backward_under_fsdp2_but_not_ddp(device, folder):
    arguments = {"max_grad_norm": 0, "gradient_accumulation_steps": 3, "save_strategy": "no"}
    fsdp2, left = {"fsdp": True, "fsdp_config": {"version": 2}}, []

    def inside(made):
        def note(*_):
            left.extend(p for p in made.model.parameters() if p.grad is not None)

        made.add_callback(callback := TrainerCallback())
        callback.on_pre_optimizer_step = lambda *_, **__: note()
        return use_gpuopt(made, step_in_backward=True)

    ours, ordinary = (run(folder, way, **arguments, **fsdp2)[1] for way in (inside, use_gpuopt))
    assert list(map(raw, ours)) == list(map(raw, ordinary)) and not left
    with pytest.raises(RuntimeError, match="DDP"):
        run(folder, inside, **arguments)


def the_manuals_page_runs(device, folder):
    page = {}
    with launched(), contextlib.chdir(folder):
        exec(script_of(ROOT / "docs/frameworks.md"), page)
        assert page["accelerator"].num_processes == 2
        assert_same_on_all_ranks(page["opt"].optimizer.grad_norm.item())


CHECKS = {
    2: [
        the_manuals_page_runs,
        trainer_under_ddp_follows_torch,
        trainer_under_ddp_resumes_to_the_bit,
        trainer_under_fsdp2_follows_torch,
        trainer_under_fsdp2_resumes_to_the_bit,
        trainer_steps_inside_backward_under_fsdp2_but_not_ddp,
    ]
}

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS[world])
