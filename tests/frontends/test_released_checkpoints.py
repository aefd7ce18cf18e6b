"""What the first release saved opens whole. The files in tests/data must never be regenerated."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.support.runs import ROOT, params_of, raw
from tests.support.targets import CPU

DATA = ROOT / "tests/data"
EXPECTED = torch.load(DATA / "format-1-expected.pt", weights_only=True)
STATE_DICTS = torch.load(DATA / "format-1.pt", weights_only=True)
STATE_DICT_OPTIONS = {
    "fp32-bf16": {"state_dtype": "bfloat16"},
    "fp32-8bit": {"state_dtype": "8bit"},
    "bf16-8bit": {"state_dtype": "8bit"},
    "bf16-master": {"master_weights": True, "state_dtype": "float32"},
    "fp16-master": {"master_weights": True},
}


def bits(entries):
    return [{key: (x.dtype, x.shape, raw(x)) for key, x in entry.items()} for entry in entries]


def assert_state_and_next_step(optimizer, state, saved, slack=0):
    """Releases may differ in their rounding noise, and so by one unit of a 16-bit weight."""
    params = params_of(optimizer)
    assert bits(optimizer.state[p] for p in params) == bits(state)
    for p, grad in zip(params, saved["next_grads"], strict=True):
        p.grad = grad
    optimizer.step()
    rounds = params[0].element_size() == 2 and not optimizer.options.master_weights
    unit = torch.finfo(params[0].dtype).eps if rounds else 0
    torch.testing.assert_close(
        optimizer.get_master_weights(), saved["next_weights"], rtol=unit, atol=slack
    )


@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict_opens(name):
    saved = STATE_DICTS[name]
    params = [CPU.param(weights) for weights in saved["weights"]]
    optimizer = CPU.optimizer("AdamW", params, **STATE_DICT_OPTIONS.get(name, {}))
    optimizer.load_state_dict(saved["optimizer"])
    assert optimizer.options.seed == saved["optimizer"]["param_groups"][0]["seed"]
    assert_state_and_next_step(optimizer, saved["optimizer"]["state"].values(), saved)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_pickled_optimizer_opens(name):
    optimizer = pickle.loads((DATA / "format-1-optimizers.pickle").read_bytes())[name]
    expected = EXPECTED[name]
    assert (optimizer.options.seed, optimizer.max_grad_norm) == (expected["seed"], 2)
    assert expected["options"].items() <= optimizer.param_groups[0].items()
    assert_state_and_next_step(optimizer, expected["state"], expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("folder", ["format-1-dcp", "format-1-dcp-flattened"])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_distributed_checkpoint_opens(name, folder):
    expected = EXPECTED[name]
    model = torch.nn.Linear(32, 2)
    model.weight, model.bias = map(CPU.param, expected["weights"])
    keywords = {"max_grad_norm": 2.0, **expected["options"]}
    if expected["seed"] and not keywords.keys() & {"state_dtype", "master_weights"}:
        keywords["seed"] = 1  # With 0, these ask for no seed, so that torch's files load.
    optimizer = CPU.optimizer(expected["optimizer"], model.parameters(), **keywords)
    layout = StateDictOptions(flatten_optimizer_state_dict=folder.endswith("flattened"))
    loaded = {name: get_optimizer_state_dict(model, optimizer, options=layout)}
    dcp.load(loaded, checkpoint_id=DATA / folder)
    set_optimizer_state_dict(model, optimizer, loaded[name], options=layout)
    assert optimizer.options.seed == expected["seed"]
    assert expected["options"].items() <= optimizer.param_groups[0].items()
    assert_state_and_next_step(optimizer, expected["state"], expected)
