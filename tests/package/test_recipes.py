"""Runs each recipe of docs/recipes.md, and checks what it leaves behind."""

import copy

import pytest
import torch

from gpuopt.optim import EMA, AdamW
from tests.package.recipes import run
from tests.support.no_deps import timm_models  # noqa: F401

each_format = pytest.mark.parametrize(
    ("dtype", "keywords"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"master_weights": True, "state_dtype": "float32"}),
        (torch.bfloat16, {"state_dtype": "8bit"}),
    ],
    ids=["fp32", "bf16", "master", "8bit"],
)


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=tolerance)


def check_trainer_follows_torch(recipe):
    ours, theirs = (recipe(with_torch).trainer for with_torch in (False, True))
    assert isinstance(ours.optimizer.optimizer, AdamW)
    assert not isinstance(theirs.optimizer.optimizer, AdamW)
    assert ours.state.global_step == 4
    assert_same_weights(ours.model, theirs.model, 1e-5)
    return ours


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft(tmp_path):
    from tests.support.trainers import trainer

    def recipe(with_torch):
        plain = trainer(tmp_path, save_strategy="no")
        given = {"model": plain.model, "arguments": plain.args, "dataset": plain.train_dataset}
        return run("peft", with_torch, **given)

    ours = check_trainer_follows_torch(recipe)
    adapters = {p for name, p in ours.model.named_parameters() if "lora_" in name}
    assert set(ours.optimizer.state) == adapters
    assert all(p.any() for p in adapters)


def test_trl(tmp_path, monkeypatch):
    monkeypatch.setenv("CI", "1")  # Or trl would send telemetry.
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig

    from tests.support.trainers import trainer

    words = Tokenizer(models.WordLevel({str(k): k for k in range(64)}, unk_token="1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="0")

    def recipe(with_torch):
        plain = trainer(tmp_path)
        shared = ("max_steps", "learning_rate", "adam_epsilon", "weight_decay", "use_cpu", "optim")
        arguments = SFTConfig(
            tmp_path, bf16=False, **{name: getattr(plain.args, name) for name in shared}
        )
        dataset = Dataset.from_dict({"input_ids": [x["input_ids"] for x in plain.train_dataset]})
        given = {"arguments": arguments, "dataset": dataset, "tokenizer": tokenizer}
        return run("trl", with_torch, model=plain.model, **given)

    check_trainer_follows_torch(recipe)


@pytest.mark.usefixtures("timm_models")
def test_timm():
    from timm.models import VisionTransformer

    torch.manual_seed(0)
    model = VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=2)
    batches = [(torch.randn(4, 3, 8, 8), torch.randint(3, (4,))) for _ in range(4)]
    ours, theirs = (
        run("timm", with_torch, model=copy.deepcopy(model), batches=batches)
        for with_torch in (False, True)
    )
    assert isinstance(ours.opt, AdamW) and not isinstance(theirs.opt, AdamW)
    assert len({group["lr"] for group in ours.opt.param_groups}) > 2
    assert not torch.equal(ours.model.head.weight, model.head.weight)
    assert_same_weights(ours.model, theirs.model, 1e-5)


def test_diffusers(tmp_path):
    """The loop and the hooks are as in its scripts, which no package ships."""
    from accelerate import Accelerator
    from diffusers import DDPMScheduler, EMAModel, UNet2DModel

    def script(with_torch, steps, resume=False):
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(8, block_out_channels=[16], norm_num_groups=4, **blocks)
        recipe, accelerator = run("diffusers", with_torch, unet=unet), Accelerator(cpu=True)
        unet, optimizer = accelerator.prepare(unet, recipe.optimizer)
        ema, noising, losses = recipe.ema, DDPMScheduler(), []
        if resume:
            accelerator.load_state(tmp_path)
            saved = EMAModel.from_pretrained(tmp_path / "ema", UNet2DModel)
            ema.load_state_dict(saved.state_dict())
        for step in steps:
            if step == 2 and not (with_torch or resume):
                accelerator.save_state(tmp_path)
                ema.save_pretrained(tmp_path / "ema")
            torch.manual_seed(step)
            (images, noise), times = torch.randn(2, 4, 3, 8, 8), torch.randint(1000, (4,))
            predicted = unet(noising.add_noise(images, noise, times), times).sample
            accelerator.backward(loss := (predicted - noise).square().mean())
            accelerator.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ema.step(unet.parameters())
            losses.append(loss.item())
        ema.copy_to(unet.parameters())
        return recipe, losses, unet(images, times).sample

    (ours, losses, sample), (theirs, *expected) = script(False, range(5)), script(True, range(5))
    assert isinstance(ours.optimizer, AdamW) and isinstance(ours.ema, EMA)
    assert type(theirs.optimizer) is torch.optim.AdamW and type(theirs.ema) is EMAModel
    torch.testing.assert_close([losses, sample], expected, rtol=1e-5, atol=1e-5)
    assert_same_weights(script(False, range(2, 5), resume=True)[0].unet, ours.unet)


def network(dtype):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 4)).to(dtype)


def train(model, opt, seeds):
    for seed in seeds:
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(seed))
        model(x.to(model[0].weight.dtype)).square().mean().backward()
        if opt:
            opt.step()
            opt.zero_grad()


@each_format
def test_editing_state_by_hand(dtype, keywords):
    recipe, model = run("Editing state by hand"), network(dtype)
    opt, p = AdamW(model.parameters(), lr=0.01, **keywords), model[0].weight
    train(model, opt, range(2))
    assert ("exp_avg_codes" in opt.state[p]) == (keywords.get("state_dtype") == "8bit")

    def moments():
        state = opt.export_state_dict()["state"][0]
        return torch.stack([state["exp_avg"], state["exp_avg_sq"]])

    before, small = moments(), p.abs() < p.abs().median()
    recipe.prune(opt, p, small)
    assert torch.equal(moments(), before.masked_fill(small, 0))
    train(model, opt, range(2, 4))
    assert not p[small].any() and not opt.get_master_weights()[0][small].any()

    before, edited = moments(), opt.export_state_dict()
    edited["state"][0]["exp_avg"] = 0.5 * edited["state"][0]["exp_avg"]
    opt.load_state_dict(edited)
    assert torch.equal(moments()[0], 0.5 * before[0])

    recipe.relora_reset(opt, p, 0.75)
    assert (moments()[1][~small] == 0).float().mean().item() == pytest.approx(0.75, abs=0.05)

    recipe.restart(opt, p)
    train(model, opt, [4])
    assert [opt.state[q]["step"] for q in model[0].parameters()] == [1, 5]
