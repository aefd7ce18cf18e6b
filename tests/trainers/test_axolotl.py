"""axolotl's own `train`, from a YAML file, with and without the plugin."""

import itertools
import types

import pytest
import torch
import yaml
from axolotl.cli.config import load_cfg
from axolotl.common.datasets import load_datasets
from axolotl.integrations.base import PluginManager
from axolotl.train import train
from axolotl.utils.dict import DictDefault

from gpuopt import optim
from gpuopt.integrations.axolotl import GpuoptPlugin
from tests.package import recipes
from tests.trainers import tiny

RECIPE = recipes.code_of("axolotl", "yaml")
PLUGIN = {"plugins": yaml.safe_load(RECIPE)["plugins"]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
LORA |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # They need a GPU.
GROUPS = {
    "plain": {},
    "loraplus": LORA | {"loraplus_lr_ratio": 4},
    "embedding_lr": {"embedding_lr": 0.002},
    "lr_groups": {"lr_groups": [{"name": "slow", "modules": ["o_proj"], "lr": 0.001}]},
}


@pytest.fixture
def run(tmp_path):
    tiny.save(tmp_path / "model")
    counter = itertools.count()

    def run(text="", **settings):
        folder = tmp_path / str(next(counter))
        base = {
            "base_model": str(tmp_path / "model"),
            "datasets": [{"path": str(tmp_path / "model/text.json"), "type": "completion"}],
            "dataset_prepared_path": str(tmp_path / "prepared"),
            "output_dir": str(folder),
            "dataset_num_proc": 1,
            "dataloader_num_workers": 0,
            "sequence_len": 32,
            "micro_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "max_steps": 6,
            "save_steps": 3,
            "logging_steps": 1,
            "learning_rate": 0.01,
            "adam_epsilon": 1e-6,
            "weight_decay": 0.1,
            "max_grad_norm": 0.5,
            "seed": 1,
            "bf16": False,
        }
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(base | settings) + text)
        PluginManager.get_instance().plugins.clear()  # It lives as long as the process.
        cfg = load_cfg(str(path))
        torch.manual_seed(0)
        model, _, trainer = train(cfg, load_datasets(cfg=cfg))
        logs = [log for log in trainer.state.log_history if "loss" in log]
        opt = trainer.optimizer.optimizer
        return types.SimpleNamespace(
            folder=folder,
            model=model,
            opt=opt,
            losses=[log["loss"] for log in logs],
            norms=[log.get("grad_norm") for log in logs],
            rates={
                name: (group["initial_lr"], group["weight_decay"])
                for name, param in model.named_parameters()
                for group in opt.param_groups
                if param in set(group["params"])
            },
        )

    return run


@pytest.mark.parametrize("settings", GROUPS.values(), ids=GROUPS)
def test_the_groups_and_the_loss_are_axolotls(run, settings):
    theirs, ours = run(**settings), run(**settings, **PLUGIN)
    assert type(theirs.opt) is torch.optim.AdamW and type(ours.opt) is optim.AdamW
    assert ours.rates == theirs.rates
    assert len({rate for rate, _ in ours.rates.values()}) == 1 + bool(settings)
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-5)
    assert ours.norms == pytest.approx(theirs.norms, rel=1e-4)
    assert ours.losses[-1] < ours.losses[0]

    muon = run(**settings, **PLUGIN, gpuopt_optimizer="Muon")
    assert type(muon.opt) is optim.Muon and muon.rates == theirs.rates

    def for_adamw(groups):
        return {p for g in groups if g.get("algorithm") == "adamw" for p in g["params"]}

    assert for_adamw(muon.opt.param_groups) == for_adamw(optim.muon_groups(muon.model))
    assert muon.losses[-1] < muon.losses[0]


def test_the_recipe_follows_axolotls_loss_in_8_bits(run):
    ours = run(RECIPE)
    assert "8bit" in ours.opt.state_dtypes().values()
    assert ours.losses == pytest.approx(run().losses, rel=1e-2)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_a_resume_gives_the_same_bits(run, name):
    settings = PLUGIN | GROUPS["embedding_lr"] | {"gpuopt_optimizer": name}
    settings["gpuopt_args"] = {"state_dtype": "8bit"}
    unbroken = run(**settings)
    resumed = run(**settings, resume_from_checkpoint=str(unbroken.folder / "checkpoint-3"))
    assert not (resumed.folder / "checkpoint-3").exists()
    assert all(map(torch.equal, resumed.model.parameters(), unbroken.model.parameters()))


def test_a_class_gets_its_arguments_as_numbers(run):
    text = "gpuopt_optimizer: Prodigy\ngpuopt_args: {d0: 1e-4, betas: [0.8, 0.9]}"
    opt = run(text, **PLUGIN, learning_rate=1.0).opt
    assert type(opt) is optim.Prodigy
    assert {(group["d0"], group["betas"]) for group in opt.param_groups} == {(1e-4, (0.8, 0.9))}


def test_muon_groups_gets_its_hints(run):
    text = "gpuopt_args: {head: lm_head, overrides: {'*.up_proj.*': {split: [96, 32], lr: 1e-3}}}"
    groups = run(text, **PLUGIN, gpuopt_optimizer="Muon").opt.param_groups
    assert [(g["split"], g["initial_lr"]) for g in groups if "split" in g] == [((96, 32), 1e-3)]


def test_a_step_inside_backward_follows_accumulation(run):
    settings = PLUGIN | {"max_grad_norm": 0}
    inside, after = run(**settings, gpuopt_args={"step_in_backward": True}), run(**settings)
    assert inside.opt.options.step_in_backward
    assert all(map(torch.equal, inside.model.parameters(), after.model.parameters()))


RELORA = LORA | {"relora": True, "jagged_restart_steps": 3, "jagged_restart_warmup_steps": 1}


def test_relora_follows_axolotls_loss(run):
    assert run(**RELORA, **PLUGIN).losses == pytest.approx(run(**RELORA).losses, rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpuopt_optimizer": "EMA"}, "gpuopt has no 'EMA'"),
        ({"gpuopt_args": {"state_type": "8bit"}}, "unexpected keyword argument 'state_type'"),
        ({"optimizer": "muon"}, "optimizer: muon is axolotl's own"),
        (RELORA | {"optimizer": "adamw_8bit"}, "relora resets only floating-point"),
    ],
)
def test_what_cannot_be_honoured_is_refused(run, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run(**settings, **PLUGIN)


def test_expert_parallelism_is_refused():
    """Only axolotl's plugin for it, which needs GPUs, would let the key through a YAML file."""
    trainer = types.SimpleNamespace(optimizer_cls_and_kwargs=None)
    with pytest.raises(ValueError, match="expert_parallel_size is refused"):
        GpuoptPlugin().post_trainer_create(DictDefault(expert_parallel_size=2), trainer)
