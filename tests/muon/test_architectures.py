"""muon_groups on real models, and on checkpoints that have its earlier groups."""

import copy
import re

import pytest
import torch
from torch import nn

from gpuopt.optim import Muon, muon_groups
from tests.muon.architectures import ADAMW, ARCHITECTURES, hf
from tests.support.no_deps import timm_models  # noqa: F401
from tests.support.runs import ROOT, raw, run


def keys_by_name(model, **hints):
    groups, names = muon_groups(model, **hints), {p: n for n, p in model.named_parameters()}
    found = {
        names[p]: {key: value for key, value in group.items() if key != "params"}
        for group in groups
        for p in group["params"]
    }
    Muon(groups)
    return found


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_real_model(name, request):
    build, expected, *hints = ARCHITECTURES[name]
    if "timm" in build.__qualname__:
        request.getfixturevalue("timm_models")
    with torch.device("meta"):
        model = build()
    wanted, used = {}, set()
    for path, param in model.named_parameters():
        pattern = next((pattern for pattern in expected if re.search(pattern, path)), None)
        if param.requires_grad and param.squeeze().ndim > 1:
            wanted[path] = expected.get(pattern, "no pattern")
            used.add(pattern)
        elif param.requires_grad:
            wanted[path] = ADAMW
    assert keys_by_name(model, **dict(*hints)) == wanted
    assert used == expected.keys()


def test_torchs_own_layers():
    model = nn.Module()
    model.lm_head = nn.Linear(8, 9)  # It need not come last.
    model.attention, model.up = nn.MultiheadAttention(8, 2), nn.ConvTranspose2d(8, 4, 2)
    found = keys_by_name(model)
    assert found["lm_head.weight"] == ADAMW
    assert found["attention.in_proj_weight"] == {"split": (8, 8, 8)}
    assert found["up.weight"] == {"matrices": "flattened", "transposed": True}


def test_q_k_and_v_move_alike_whatever_their_gradients():
    attention = nn.MultiheadAttention(32, 4)
    start, optimizer = (
        attention.in_proj_weight.detach().clone(),
        Muon(muon_groups(attention, head=()), lr=1, weight_decay=0),
    )
    sizes = torch.tensor([0.1, 0.1, 1]).repeat_interleave(32)[:, None]
    attention.in_proj_weight.grad = torch.randn(96, 32) * sizes
    optimizer.step()
    moved = [part.norm().item() for part in (attention.in_proj_weight - start).split(32)]
    assert moved == pytest.approx([5] * 3, rel=0.1)


def test_what_it_cannot_tell_is_asked_for_and_can_be_told():
    block = nn.Module()
    block.qkv, block.mystery = nn.Linear(8, 20), nn.Parameter(torch.ones(3, 8))
    model, told = nn.Sequential(block), {}
    for pattern, keys in [("*.mystery", ADAMW), ("*.qkv.weight", {"split": (12, 4, 4), "lr": 0.1})]:
        with pytest.raises(ValueError, match=re.escape(f"overrides={{'{pattern}'")):
            muon_groups(model, head=(), overrides=told)
        told[pattern] = keys
    assert keys_by_name(model, head=(), overrides=told)["0.qkv.weight"] == told["*.qkv.weight"]
    with pytest.raises(ValueError, match="matches no trained parameter"):
        muon_groups(model, head=(), overrides={"*.typo": {}})


def test_its_work_grows_with_the_model(monkeypatch):
    def visits(count):
        model = nn.ModuleDict({f"task{k}_head": nn.Linear(2, 2) for k in range(count)})
        calls.clear()
        muon_groups(model)
        return len(calls)

    calls, named_modules = [], nn.Module.named_modules
    monkeypatch.setattr(
        nn.Module, "named_modules", lambda *a, **k: calls.append(None) or named_modules(*a, **k)
    )
    assert visits(200) < 11 * visits(20)


def released_model():
    """Of the checkpoint. Its fused, transposed and depthwise weights have changed groups."""
    torch.manual_seed(0)
    model = hf("GPT2", "LMHeadModel", n_embd=8, n_head=2, n_layer=1, vocab_size=9, n_positions=4)()
    model.filters, model.hidden = nn.Conv1d(8, 8, 3, groups=8), nn.Linear(32, 4)
    return model


@pytest.mark.parametrize("version", [None, "0.3"])
def test_a_checkpoint_of_the_earlier_groups_opens_whole(version):
    saved, model = torch.load(ROOT / "tests/data/0.3.0/muon-groups.pt"), released_model()
    model.load_state_dict(saved["weights"])
    optimizer = Muon(muon_groups(model, version=version), state_dtype="8bit")
    count = len(optimizer.param_groups)
    broken = copy.deepcopy(saved["state_dict"])
    broken["state"][0]["step"] = -1
    with pytest.raises(ValueError, match="step"):
        optimizer.load_state_dict(broken)
    assert len(optimizer.param_groups) == count
    optimizer.load_state_dict(saved["state_dict"])
    for index, entry in optimizer.state_dict()["state"].items():
        assert {k: raw(x) for k, x in entry.items()} == {
            k: raw(x) for k, x in saved["state_dict"]["state"][index].items()
        }
    run(optimizer, 1, 2)
    # Muon's products are in bfloat16 on some CPUs, and in float32 on others.
    torch.testing.assert_close(model.state_dict(), saved["next"], rtol=0, atol=5e-4)


def test_other_groups_name_the_upgrade_step():
    model = released_model()
    saved = Muon([{"params": list(model.parameters()), "algorithm": "adamw"}]).state_dict()
    with pytest.raises(ValueError, match=r"version='0\.3'"):
        Muon(muon_groups(model)).load_state_dict(saved)
