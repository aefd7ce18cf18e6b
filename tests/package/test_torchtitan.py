"""The adapter in torchtitan's container, scheduler and state dicts. trainers/ has its Trainer."""

import functools
import importlib
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp

from gpuopt import optim
from tests.package import recipes
from tests.support import cases
from tests.support.no_deps import NO_DEPS
from tests.support.runs import randn

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
PACKAGES = ("", ".components", ".components.optim", ".components.checkpointer", ".config")
RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("Adagrad", {"initial_accumulator_value": 0.5, "lr_decay": 0.2}),
    ("Adam", {"weight_decay": 0.1}),
    ("TransformersAdafactor", {"weight_decay": 0.1}),
    *((name, {}) for name in ("AdamW", "RMSprop", "NAdam", "RAdam", "Lion")),
    *((name, {}) for name in ("Adafactor", "Lamb", "Muon")),
    ("Prodigy", {"d0": 1e-3}),
]


@pytest.fixture(scope="module")
def titan():
    """Bare packages, since their `__init__` files import all of torchtitan's dependencies."""
    for suffix in (*PACKAGES, ".observability"):
        package = sys.modules[f"torchtitan{suffix}"] = types.ModuleType(f"torchtitan{suffix}")
        package.__path__ = [str(NO_DEPS.joinpath(*package.__name__.split(".")))]
    from torchtitan.config.configurable import Configurable

    sys.modules["torchtitan.config"].Configurable = Configurable
    sys.modules["torchtitan.distributed.flex_shard"] = types.SimpleNamespace(
        BucketConfig=None, ComputeLayout=None, DistMuon=type("DistMuon", (), {})
    )
    from torchtitan.components.optim import lr_scheduler, optimizer, utils

    adapter = importlib.import_module("gpuopt.integrations.torchtitan")

    yield types.SimpleNamespace(
        **vars(lr_scheduler) | vars(utils) | vars(optimizer) | vars(adapter)
    )
    for name in [name for name in sys.modules if "torchtitan" in name.split(".")]:
        del sys.modules[name]


def network(dtype=torch.float32):
    """As in torchtitan's models, a fused projection is a stack."""
    torch.manual_seed(0)
    model = torch.nn.Module()
    model.tok_embeddings, model.w13 = torch.nn.Embedding(8, 32), torch.nn.Linear(32, 8, False)
    model.w13.weight = torch.nn.Parameter(model.w13.weight.detach().unflatten(0, (2, 4)))
    model.wo, model.lm_head = torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)
    return model.to(dtype)


class Run:
    def __init__(self, titan, entries, dtype=torch.float32, container=None, **build):
        self.model = network(dtype)
        config = (container or titan.GpuoptContainer).Config(optimizers=entries)
        self.optimizers = config.build(model_parts=[self.model], **build)
        schedule = titan.LRSchedulersContainer.Config(warmup_steps=2)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=5)
        self.parts = {"model": self.model, "optimizer": self.optimizers, "lr": self.schedulers}

    def train(self, steps):
        for step in steps:
            set_grads(self.model, step)
            self.optimizers.step()
            self.schedulers.step()
        return self


def set_grads(model, step):
    for k, p in enumerate(model.parameters()):
        p.grad = (randn(*p.shape, seed=k) + randn(*p.shape, seed=10 + step)).to(p.dtype)


def entry(titan, name, pattern=".*", groups=None, **keywords):
    kind = getattr(optim, name)
    return titan.GpuoptConfig(pattern=pattern, optimizer=kind, keywords=keywords, groups=groups)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def check_resumes(start, folder):
    """SGD's and Muon's own state dicts differ in their keys after 0, 1 and 2 steps."""
    unbroken, saving = start().train(range(4)), start()
    assert not torch.equal(unbroken.model.wo.weight, saving.model.wo.weight)
    for step in range(3):
        dcp.save(saving.parts, checkpoint_id=folder / str(step))
        saving.train([step])
        dcp.load((resumed := start()).parts, checkpoint_id=folder / str(step))
        assert_same(resumed.train(range(step, 4)).model, unbroken.model)
    assert_same(saving.train([3]).model, unbroken.model)  # Saving has changed nothing.


@cases.each_rule(RULES)
@cases.each_format("fp32", "bf16", "bf16-8bit", "bf16-master")
def test_a_resume_gives_the_same_bits(titan, tmp_path, name, arguments, dtype, options):
    entries = [entry(titan, name, **arguments, **options)]
    check_resumes(functools.partial(Run, titan, entries, dtype), tmp_path)


@cases.each_rule([("Adam", {"amsgrad": True}), ("Adadelta", {}), ("Adamax", {})])
@cases.each_format("fp32", "bf16", "bf16-master")
def test_so_does_a_rule_without_8_bit_state(titan, tmp_path, name, arguments, dtype, options):
    test_a_resume_gives_the_same_bits(titan, tmp_path, name, arguments, dtype, options)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
@cases.each_format("fp64", "fp32-bf16", "fp32-8bit", "fp16", "fp16-master")
def test_so_do_the_other_formats(titan, tmp_path, name, dtype, options):
    test_a_resume_gives_the_same_bits(titan, tmp_path, name, {"seed": 7}, dtype, options)


@pytest.mark.parametrize("name", ["AdamW", "Lion", "Muon", "Lamb", "Prodigy"])
def test_the_rates_may_be_tensors_as_for_a_graph(titan, tmp_path, name):
    entries = [entry(titan, name, state_dtype="8bit")]
    start = functools.partial(Run, titan, entries, enable_cuda_graph=True)
    assert all(torch.is_tensor(g["lr"]) for opt in start().optimizers for g in opt.param_groups)
    check_resumes(start, tmp_path)


def test_another_container_takes_entries_beside_its_own(titan, tmp_path):
    entries = [entry(titan, "NAdam", "wo", state_dtype="8bit"), titan.AdamW.Config(pattern=".*")]
    start = functools.partial(Run, titan, entries, container=titan.OptimizersContainer)
    check_resumes(start, tmp_path)
    with pytest.raises(ValueError, match=r"need the model: use GpuoptContainer\.Config"):
        Run(titan, [entry(titan, "Muon")], container=titan.OptimizersContainer)


def test_the_recipe_has_the_settings_of_torchtitans_adamw(titan):
    config = types.SimpleNamespace(optim=types.SimpleNamespace())
    recipes.run("torchtitan", config=config)
    (recipe,) = config.optim.optimizer.optimizers
    assert "8bit" in Run(titan, [recipe]).optimizers.optimizers[0].state_dtypes().values()
    del recipe.keywords["state_dtype"]
    ours, theirs = (Run(titan, [e]) for e in (recipe, titan.AdamW.Config(pattern=".*")))
    torch.testing.assert_close(*(run.train(range(4)).model.state_dict() for run in (ours, theirs)))


def kinds(container):
    return {
        name: group.get("algorithm") or group.get("matrices")
        for opt in container
        for group in opt.param_groups
        for name in group["param_names"]
    }


def test_muon_takes_what_its_pattern_matches_from_muon_groups(titan):
    run = Run(titan, [entry(titan, "Lion", "bias"), entry(titan, "Muon")])
    assert kinds(run.optimizers.optimizers[1:]) == {
        "tok_embeddings.weight": "adamw",
        "w13.weight": "stacked",
        "wo.weight": None,
        "lm_head.weight": "adamw",
    }


def test_muon_serves_a_pipeline_stage_without_the_head(titan):
    first, last = network(), network()
    first.lm_head = last.tok_embeddings = last.w13 = last.wo = None
    config = titan.GpuoptContainer.Config(optimizers=[entry(titan, "Muon")])
    found = kinds(config.build(model_parts=[first, last]))
    assert found["wo.weight"] is None and found["lm_head.weight"] == "adamw"


def test_groups_keep_their_keys(titan, tmp_path):
    def groups(model):
        rest = [p for p in model.parameters() if p is not model.wo.weight]
        return [
            {"params": [model.wo.weight], "split": (24, 8), "transposed": True},
            {"params": rest, "algorithm": "adamw", "lr": 0.01},
        ]

    start = functools.partial(Run, titan, [entry(titan, "Muon", groups=groups)])
    first, second = start().optimizers.optimizers[0].param_groups
    assert (first["split"], first["transposed"], second["initial_lr"]) == ((24, 8), True, 0.01)
    check_resumes(start, tmp_path)
    with pytest.raises(ValueError, match=r"leaves out wo\.weight"):
        Run(titan, [entry(titan, "Muon", groups=lambda model: groups(model)[1:])])


def test_only_torchtitan_clips(titan):
    assert Run(titan, [entry(titan, "Lamb")]).optimizers.optimizers[0].max_grad_norm is None
    for key in ("max_grad_norm", "step_in_backward"):
        with pytest.raises(ValueError, match=f"{key} is refused"):
            entry(titan, "AdamW", **{key: 1})
    with pytest.raises(TypeError, match=r"a class of gpuopt\.optim"):
        titan.GpuoptConfig(pattern=".*", optimizer=torch.optim.AdamW)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@cases.each_format("fp32", "bf16-8bit", "bf16-master")
def test_plain_adam_survives_torchtitans_own_way_to_create_state(titan, name, dtype, options):
    models = network(dtype), network(dtype)
    pair = [getattr(optim, name)(m.parameters(), weight_decay=0.1, **options) for m in models]
    titan.init_optim_state(pair[0])
    assert len(pair[0].state) == len(list(models[0].parameters()))
    for step in range(2):
        for model, opt in zip(models, pair, strict=True):
            set_grads(model, step)
            opt.step()
    assert_same(*models)


@pytest.mark.parametrize("name", ["Lion", "Muon", "Adafactor"])
def test_a_plain_class_passes_torchtitans_check_for_graphs(titan, name):
    def build(params):
        return getattr(optim, name)([params[0] | {"algorithm": "adamw"}])

    plain = types.SimpleNamespace(pattern=".*", build=build)
    run = Run(titan, [plain], container=titan.OptimizersContainer, enable_cuda_graph=True)
    assert not torch.equal(run.train(range(2)).model.wo.weight, network().wo.weight)
