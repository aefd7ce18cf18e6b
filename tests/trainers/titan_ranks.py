"""torchtitan's own Trainer on the CPU, with stand-ins for a GPU's statistics and attention."""

import functools
import types
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.tools import utils

from tests.package import recipes
from tests.support import ranks

# Before torchtitan's other modules copy them.
utils.device_type = "cpu"
utils.device_module = mock.Mock(
    get_device_name=lambda *_: "cpu",
    current_device=lambda: 0,
    get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1),
    memory_stats=lambda *_: {},
)
utils.get_local_device = lambda: torch.device("cpu", 0)

# ruff: disable[E402]
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.config import validation
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from gpuopt import optim
from gpuopt.integrations.torchtitan import GpuoptConfig, GpuoptContainer

# ruff: enable[E402]

ADAMW = {"lr": 8e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
MUON = {"lr": 8e-4, "adjust_lr_fn": "match_rms_adamw"}


def attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, **unused):
    """Causal within each document, like the kernel, which exists only for GPUs."""
    tokens = torch.arange(len(q_THK))
    document = torch.bucketize(tokens, attention_metadata.cu_seq_q, right=True)
    mask = (document[:, None] == document) & (tokens[:, None] >= tokens)
    heads = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=scale)
    return attended.transpose(0, 1)


def divide_apart(module, factor, divide=FSDPModule.set_gradient_divide_factor):
    """gloo has no sum that also scales."""
    divide(module, factor)
    module.set_force_sum_reduction_for_comms(True)


VarlenInnerAttention.forward = attend
FSDPModule.set_gradient_divide_factor = divide_apart
# No run has context parallelism, whose check imports kernels of a newer attn-gym than ours.
validation.validate_context_parallel = lambda *_: None


def choose(kind, keywords):
    def edit(config):
        entry = GpuoptConfig(pattern=".*", optimizer=kind, keywords=keywords)
        config.optim.optimizer = GpuoptContainer.Config(optimizers=[entry])

    return edit


def train(folder, name, edit=None, dtype="float32", resume=-1, **parallelism):
    """Runs up to step 4, with a checkpoint after each. Returns the losses, and the weights."""
    _clear_sharding_prop_cache()  # It would bring back the last run's mesh.
    config = llama3_debugmodel(seq_len=16, parallelism=ParallelismConfig(**parallelism))
    config.model.layers = config.model.layers[:2]
    config.parallelism.num_pp_microbatches = 2
    config.hf_assets_path, config.dump_folder = str(folder), str(folder / name)
    source = config.dataloader.dataset.dataset.source
    source.load_dataset_kwargs.update(data_files=str(folder / "text.json"), cache_dir=str(folder))
    config.debug.seed, config.training.steps = 0, 4
    if new := getattr(config, "precision", None):
        new.dtype = new.param_dtype = new.reduce_dtype = dtype
    else:
        old = config.training
        old.dtype = old.mixed_precision_param = old.mixed_precision_reduce = dtype
    config.checkpointer = CheckpointManager.Config(
        interval=1, load_step=resume, load_only=resume > 0, keep_latest_k=0
    )
    if edit:
        edit(config)
    trainer, losses = config.build(), []
    step = trainer.engine.optim.step
    trainer.engine.optim.step = lambda loss, **k: losses.append(loss.item()) or step(loss, **k)
    trainer.train()
    trainer.close()
    weights = [p.to_local() for part in trainer.engine.model_parts for p in part.parameters()]
    return types.SimpleNamespace(losses=torch.tensor(losses), weights=weights)


def the_loss_is_that_of_its_own_adamw(device, folder):
    theirs = train(folder, "theirs")
    ours = train(folder, "ours", choose(optim.AdamW, ADAMW))
    recipe = train(folder, "recipe", lambda config: recipes.run("torchtitan", config=config))
    assert theirs.losses[-1] < 0.9 * theirs.losses[0]
    torch.testing.assert_close(ours.losses, theirs.losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(recipe.losses, theirs.losses, rtol=1e-2, atol=0)  # 8-bit.


def its_own_checkpoint_loads(device, folder):
    theirs = train(folder, "switch")
    ours = train(folder, "switch", choose(optim.AdamW, ADAMW), resume=1)
    torch.testing.assert_close(ours.losses, theirs.losses[1:], rtol=1e-5, atol=0)


def resumes(name, kind, keywords, dtype="float32", **parallelism):
    def check(device, folder):
        run = functools.partial(train, folder, name, choose(kind, keywords), dtype, **parallelism)
        unbroken, resumed = run(), run(resume=1)
        assert len(resumed.losses) == 3 and torch.equal(resumed.losses, unbroken.losses[1:])
        assert all(map(torch.equal, resumed.weights, unbroken.weights))
        assert (
            unbroken.losses[-1] < unbroken.losses[0] or (unbroken.losses == -1).all()
        )  # A first stage.

    check.__name__ = f"{name}_resumes_to_the_bit"
    return check


EIGHT_BIT = {"state_dtype": "8bit"}
PIPELINE = {"pipeline_parallel_degree": 2, "pipeline_parallel_schedule": "GPipe"}
CHECKS = [
    the_loss_is_that_of_its_own_adamw,
    its_own_checkpoint_loads,
    resumes("adamw_8bit", optim.AdamW, ADAMW | EIGHT_BIT, "bfloat16"),
    resumes("adamw_master", optim.AdamW, ADAMW | {"master_weights": True}, "bfloat16"),
    resumes("muon", optim.Muon, MUON),
    resumes("muon_8bit", optim.Muon, MUON | EIGHT_BIT, "bfloat16"),
    resumes("lamb", optim.Lamb, {}),
    resumes("prodigy", optim.Prodigy, {"d0": 1e-4}),
    resumes("adafactor", optim.TransformersAdafactor, {"weight_decay": 0.1}),
    resumes("muon_tensor_parallel", optim.Muon, MUON, tensor_parallel_degree=2),
    resumes("muon_pipeline", optim.Muon, MUON, **PIPELINE),
]

if __name__ == "__main__":
    ranks.main(lambda world, device: CHECKS)
