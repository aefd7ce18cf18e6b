"""verl's SFTTrainer with its FSDP2 engine, on a platform that calls the CPU an accelerator."""

import os
import shlex
import sys
from unittest import mock

import hydra
import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform

from gpuopt import optim
from tests.package import recipes
from tests.support import ranks
from tests.trainers import tiny


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = mock.Mock(
        memory_allocated=lambda *_: 0,
        memory_reserved=lambda *_: 0,
        max_memory_allocated=lambda *_: 0,
        max_memory_reserved=lambda *_: 0,
        mem_get_info=lambda *_: (1, 1),
        get_device_name=lambda *_: "CPU",
    )

    def current_device(self):
        return "cpu"


set_platform(Cpu())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # The engine is registered only for accelerators.
sys.modules["trl"] = None  # Optional for verl, which cannot import the version that .venv has.

from verl.trainer import sft_trainer  # noqa: E402

RECIPE = shlex.split(recipes.code_of("verl", "sh"))


def train(folder, name, *overrides):
    """Runs up to step 4, with a checkpoint after step 2. Returns the losses and the optimizer."""
    tiny.as_if_from_torchrun()
    settings = {
        "model.path": folder,
        "model.use_remove_padding": False,
        "+model.override_config.attn_implementation": "sdpa",
        "engine.strategy": "fsdp2",
        "+engine.mixed_precision.param_dtype": "fp32",
        "engine.use_torch_compile": False,
        "data.train_files": folder / "chats.parquet",
        "data.train_batch_size": 8,
        "data.use_dynamic_bsz": False,
        "data.num_workers": 0,
        "trainer.default_local_dir": folder / name,
        "trainer.total_training_steps": 4,
        "trainer.save_freq": 2,
        "trainer.logger": "[console]",
        "trainer.device": "cpu",
    }
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        given = [f"{key}={value}" for key, value in settings.items()]
        config = hydra.compose("sft_trainer_engine", [*given, *overrides])
    trainer = sft_trainer.SFTTrainer(config)
    losses, step = [], trainer.training_client.train_batch

    def train_batch(data):
        output = step(data=data)
        losses.append(float(output["metrics"]["loss"]))
        return output

    trainer.training_client.train_batch = train_batch
    trainer.fit()
    return torch.tensor(losses), trainer.engine.optimizer


def the_loss_is_that_of_torchs_adamw(device, folder):
    (theirs, _), (ours, opt) = train(folder, "theirs"), train(folder, "ours", *RECIPE[:2])
    assert type(opt) is optim.AdamW and len(ours) == 4 and ours[-1] < ours[0]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    torch.testing.assert_close(train(folder, "8bit", *RECIPE)[0], theirs, rtol=1e-2, atol=0)


def the_recipe_resumes_to_the_bit(device, folder):
    unbroken, opt = train(folder, "unbroken", *RECIPE)
    assert "8bit" in opt.state_dtypes().values()
    start = f"trainer.resume_from_path={folder}/unbroken/global_step_2"
    resumed, other = train(folder, "resumed", *RECIPE, "trainer.resume_mode=resume_path", start)
    assert torch.equal(resumed, unbroken[2:])
    for p, q in zip(opt.param_groups[0]["params"], other.param_groups[0]["params"], strict=True):
        assert torch.equal(p.to_local(), q.to_local())


CHECKS = [the_loss_is_that_of_torchs_adamw, the_recipe_resumes_to_the_bit]

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS)
