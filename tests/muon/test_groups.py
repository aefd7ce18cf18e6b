"""muon_groups, and Muon in the hands of other libraries."""

import copy

import numpy as np
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions

import gpuopt.jax
from examples.gpt import GPT
from gpuopt.integrations.transformers import use_gpuopt
from gpuopt.optim import Muon, muon_groups
from tests.frontends.test_groups import move_through_dcp
from tests.support.runs import assert_params_close, params_of, raw, run
from tests.support.trainers import logged, trainer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def for_muon(model, **keywords):
    """Each name that takes Muon, and how its matrices are read."""
    groups, names = muon_groups(model, **keywords), {p: n for n, p in model.named_parameters()}
    assert {*params_of(Muon(groups))} == {p for p in names if p.requires_grad}
    return {
        names[p]: g.get("matrices") for g in groups if "algorithm" not in g for p in g["params"]
    }


def test_the_demos_gpt():
    layers = ("qkv", "out", "mlp.1", "mlp.3")
    assert {*for_muon(GPT())} == {f"blocks.{k}.{name}.weight" for k in range(3) for name in layers}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("task", ["CausalLM", "SequenceClassification"])
def test_hugging_faces_models(task, tied):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.MixtralConfig(
        **sizes, num_hidden_layers=1, num_key_value_heads=2, tie_word_embeddings=tied
    )
    found = for_muon(getattr(transformers, f"MixtralFor{task}")(config))
    assert all(name.startswith("model.layers.0.") and "norm" not in name for name in found)
    assert {kind for name, kind in found.items() if "experts" in name} == {"stacked"}
    assert sum("self_attn" in name for name in found) == 4


def test_convolutions_tables_ties_and_frozen_layers():
    model = nn.Module()
    model.cls_token, model.pos_embed = (nn.Parameter(torch.ones(1, n, 4)) for n in (1, 5))
    model.conv, model.norm = nn.Conv2d(2, 4, 3), nn.LayerNorm((4, 4))
    model.a, model.b, model.c, model.frozen, model.fc = (nn.Linear(4, 4) for _ in range(5))
    model.b.weight = model.a.weight
    model.frozen.requires_grad_(False)
    assert for_muon(model) == {"c.weight": None, "conv.weight": "flattened"}
    model.mixer = nn.Parameter(torch.ones(2, 3, 4))
    with pytest.raises(ValueError, match=r"mixer.*matrices='flattened'"):
        muon_groups(model)
    assert for_muon(model, matrices="stacked")["mixer"] == "stacked"


def test_tables_and_norms_of_a_models_own_making():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4, 4))

    model = nn.Module()
    model.wpe, model.tok_emb = nn.Parameter(torch.ones(4, 4)), Table()
    model.a, model.q = type("OwnLayerNorm", (Table,), {})(), Table()
    model.words = nn.utils.parametrizations.weight_norm(nn.Embedding(4, 4))
    model.token_mixer, model.head = nn.Linear(4, 4), nn.Linear(4, 4)
    assert [*for_muon(model)] == ["q.weight", "token_mixer.weight"]
    model.actor = nn.Linear(4, 4)  # It comes after the head that was found.
    with pytest.raises(ValueError, match="head="):
        muon_groups(model)


def test_it_asks_for_a_head_that_it_cannot_find():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="head="):
        muon_groups(model)
    for head in (model[1], "1", model[1].weight, ["1.weight"]):
        assert [*for_muon(model, head=head)] == ["0.weight"]
    assert len(for_muon(model, head=())) == 2
    for head in ("2", nn.Linear(4, 4)):
        with pytest.raises(ValueError, match="the model"):
            muon_groups(model, head=head)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("source", ["torch", "mixed", "8bit"])
def test_a_distributed_checkpoint_resumes(source, flat, tmp_path):
    def make(model, **arguments):
        options = {"state_dtype": "8bit"} if source == "8bit" else {}
        return Muon(muon_groups(model, head=()), **arguments, **options)

    model = nn.Linear(32, 4, bias=source != "torch")
    first = torch.optim.Muon(model.parameters(), 0.1) if source == "torch" else make(model, lr=0.1)
    run(first, 3).zero_grad()
    second = make(twin := copy.deepcopy(model))
    layout = StateDictOptions(flatten_optimizer_state_dict=flat)
    move_through_dcp(first, second, model, twin, layout, tmp_path)
    assert_params_close(run(second, 1, 3), run(first, 1, 3), 2e-3 if source == "torch" else 1e-12)


def test_a_scheduler_moves_every_groups_rate_and_the_momentum():
    optimizer = Muon(muon_groups(nn.Linear(4, 4), head=()))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=10)
    for step in range(2):
        run(optimizer, 1, step)
        scheduler.step()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.01])
    assert run(optimizer, 1).param_groups[0]["momentum"] == pytest.approx(0.85)


def test_trainer_trains_and_resumes_to_the_bit(tmp_path, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))

    def trained(folder, **resume):
        made = trainer(folder, torch.bfloat16, max_grad_norm=0.2)
        use_gpuopt(made, optimizer=Muon, state_dtype="8bit").train(**resume)
        return made

    whole = trained(tmp_path)
    keys = ("algorithm", "weight_decay", "betas", "eps")
    assert [tuple(map(group.get, keys)) for group in whole.optimizer.param_groups] == [
        *[(None, 0.3, None, 1e-7)] * 2,
        ("adamw", 0.3, (0.7, 0.8), 1e-4),
        ("adamw", 0.0, (0.7, 0.8), 1e-4),
    ]
    assert min(logged(whole, "grad_norm")) > 0.2
    resumed = trained(tmp_path / "again", resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [*map(raw, resumed.model.parameters())] == [*map(raw, whole.model.parameters())]


@pytest.mark.parametrize("tree", [False, True])
def test_the_other_front_ends_refuse_muon_by_name(tree):
    params = {"w": np.ones((2, 2), np.float32)}
    rule = {"w": gpuopt.rules.Muon()} if tree else gpuopt.rules.Muon()
    for start in (gpuopt.Optimizer, gpuopt.init, gpuopt.jax.init):
        with pytest.raises(TypeError, match="Muon is only available for torch"):
            start(rule, params)
    for front_end in (gpuopt, gpuopt.jax):
        with pytest.raises(TypeError, match="Muon is only available for torch"):
            front_end.step(rule, params, params, front_end.init(gpuopt.rules.SGD(), params))


@pytest.mark.parametrize(
    "scheduler",
    [
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: torch.optim.lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, step_size_up=2),
    ],
    ids=["OneCycleLR", "CyclicLR"],
)
def test_a_scheduler_cycles_the_first_beta_of_an_adamw_group(scheduler):
    def bias_after_a_run(make):
        optimizer = make({"params": [nn.Parameter(torch.ones(5))], "weight_decay": 0.1})
        schedule = scheduler(optimizer)
        for step in range(6):
            run(optimizer, 1, first=step)
            schedule.step()
        return optimizer, params_of(optimizer)[0]

    matrix = {"params": [nn.Parameter(torch.ones(4, 4))]}
    ours, bias = bias_after_a_run(lambda group: Muon([group | {"algorithm": "adamw"}, matrix]))
    theirs, expected = bias_after_a_run(lambda group: torch.optim.AdamW([group]))
    torch.testing.assert_close(bias, expected, rtol=0, atol=2e-6)
    rebuilt = run(Muon(ours.param_groups), 1)
    assert rebuilt.param_groups[0]["betas"] == theirs.param_groups[0]["betas"]
    rebuilt.param_groups[0]["betas"] = 0.5, 0.9
    assert run(rebuilt, 1).param_groups[0]["betas"] == (0.5, 0.9)


@pytest.mark.parametrize(
    ("keywords", "factor"),
    [
        ({}, 0.2 * 32**0.5),
        ({"adjust_lr_fn": "original"}, 1),
        ({"groups": lambda model: [g | {"lr": 0.01} for g in muon_groups(model)]}, 1),
    ],
    ids=["default", "chosen", "own rate"],
)
def test_trainers_rate_moves_a_matrix_as_far_as_adamw_would(tmp_path, keywords, factor):
    made = use_gpuopt(trainer(tmp_path, weight_decay=0), Muon, **keywords)
    made.create_optimizer()
    AcceleratorState._reset_state(reset_partial_state=True)
    square = made.model.transformer.h[0].attn.c_proj.weight
    plain = Muon([reference := square.detach().clone()], lr=0.01 * factor, weight_decay=0)
    square.grad = reference.grad = torch.eye(32, device=square.device) / 32
    made.optimizer.step()
    plain.step()
    torch.testing.assert_close(square.detach(), reference, rtol=0, atol=2e-4)


def test_use_gpuopt_passes_the_head_on(tmp_path):
    made = use_gpuopt(trainer(tmp_path), Muon, head="transformer.h.0.mlp")
    made.create_optimizer()
    in_muon = [p for g in made.optimizer.param_groups if "algorithm" not in g for p in g["params"]]
    assert [tuple(p.shape) for p in in_muon] == [(32, 96), (32, 32)]
    with pytest.raises(ValueError, match="head is for muon_groups"):
        use_gpuopt(trainer(tmp_path), head="lm_head")
    AcceleratorState._reset_state(reset_partial_state=True)


def test_muon_groups_leaves_parameters_swappable():
    layer = nn.Linear(4, 4)
    muon_groups(layer, head=())
    torch.utils.swap_tensors(layer.weight, nn.Parameter(torch.ones(4, 4)))
    assert layer.weight.sum() == 16
