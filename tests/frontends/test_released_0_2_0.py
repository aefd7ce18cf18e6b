"""What release 0.2.0 saved opens whole. The files in tests/data must never be regenerated."""

import copy
import functools
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flax import serialization
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gpuopt.jax
from gpuopt import rules
from gpuopt.optimizer import npz
from gpuopt.spec import encodings
from gpuopt.spec.rule import Coding
from tests.frontends.test_released_checkpoints import assert_state_and_next_step
from tests.support.pages import script_of
from tests.support.runs import ROOT, run
from tests.support.targets import CPU

DATA = ROOT / "tests/data/0.2.0"
SAVED = torch.load(DATA / "state-dicts.pt", weights_only=True)
IN_DCP = ["AdamW-bf16-8bit", "AdamW-bf16-master", "Muon-fp32", "Muon-bf16-8bit", "NAdam-bf16-8bit"]
# Their optimizers no longer take the format that these were saved in. Its values fit in bfloat16.
MIGRATED = ["Adadelta-bf16-8bit", "AdamW-channels_last"]
UNCHANGED = [name for name in SAVED if name not in MIGRATED]
JAX_RULES = {
    "fp32": rules.NAdam(0.01),
    "bf16-8bit": rules.AdamW(0.01),
    "scheduled": rules.AdamW(lambda count: 0.01 / (1 + count)),
}

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def unpickled(file):
    return pickle.loads((DATA / file).read_bytes())


def migration(name):
    page = {}
    exec(script_of(ROOT / "docs/migrations.md"), page)
    return page[name]


def model_and_optimizer(saved, **options):
    model = torch.nn.Linear(32, 2)
    model.weight, model.bias = params = list(map(CPU.param, saved["weights"]))
    if saved["rule"] == "Muon":
        params = [{"params": params[:1]}, {"params": params[1:], "algorithm": "adamw"}]
    return model, CPU.optimizer(saved["rule"], params, max_grad_norm=2.0, **options)


def assert_resumes(optimizer, saved):
    assert optimizer.options.seed == 7
    # Muon's products are in bfloat16 on some CPUs, and in float32 on others.
    slack = 5e-4 if saved["rule"] == "Muon" else 0
    assert_state_and_next_step(optimizer, saved["state"], saved, slack)


@pytest.mark.parametrize("name", UNCHANGED)
@pytest.mark.parametrize("keywords", ["same", "unset"])
def test_a_state_dict_opens(name, keywords):
    options = SAVED[name]["options"] if keywords == "same" else {}
    _, optimizer = model_and_optimizer(SAVED[name], **options)
    optimizer.load_state_dict(SAVED[name]["optimizer"])
    assert_resumes(optimizer, SAVED[name])


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_pickled_optimizer_opens(name):
    assert_resumes(unpickled("optimizers.pickle")[name], SAVED[name])


@pytest.mark.parametrize("folder", ["dcp", "dcp-flattened"])
@pytest.mark.parametrize("name", IN_DCP)
def test_a_distributed_checkpoint_opens(name, folder):
    model, optimizer = model_and_optimizer(SAVED[name], seed=1, **SAVED[name]["options"])
    layout = StateDictOptions(flatten_optimizer_state_dict=folder.endswith("flattened"))
    loaded = {name: get_optimizer_state_dict(model, optimizer, options=layout)}
    dcp.load(loaded, checkpoint_id=DATA / folder)
    set_optimizer_state_dict(model, optimizer, loaded[name], options=layout)
    saved = copy.deepcopy(SAVED[name])
    if name == "Muon-fp32":  # As in torch it asks for no count, on which no update depends.
        saved["state"][0]["step"].fill_(1)
    assert_resumes(optimizer, saved)


def assert_holds_every_value(optimizer, saved):
    torch.testing.assert_close(
        optimizer.export_state_dict()["state"], saved["exported"], rtol=0, atol=0
    )
    assert optimizer.options.seed == 7
    run(optimizer, 1)


@pytest.mark.parametrize("name", MIGRATED)
def test_a_retired_format_opens_in_bfloat16(name):
    for source in (SAVED[name]["optimizer"], unpickled("optimizers.pickle")[name].state_dict()):
        _, optimizer = model_and_optimizer(SAVED[name], state_dtype="bfloat16")
        optimizer.load_state_dict(source)
        assert_holds_every_value(optimizer, SAVED[name])


@pytest.mark.parametrize("folder", ["dcp", "dcp-flattened"])
@pytest.mark.parametrize("name", MIGRATED)
def test_a_distributed_checkpoint_of_a_retired_format_migrates(name, folder, tmp_path):
    model, optimizer = model_and_optimizer(SAVED[name], state_dtype="bfloat16")
    migration("load_whole")(model, optimizer, DATA / folder, name, tmp_path / "whole.pt")
    assert_holds_every_value(optimizer, SAVED[name])


def test_8bit_adadelta_of_arrays_opens_in_bfloat16():
    saved = unpickled("arrays.pickle")["adadelta"]
    options = {"state_dtype": "bfloat16", "master_weights": True}
    optimizer = gpuopt.Optimizer(rules.Adadelta(), saved["optimizer"].params, **options)
    for source in (npz.read(DATA / "adadelta.npz"), saved["optimizer"].state_dict()):
        optimizer.load_state_dict(source)
        assert_decodes(saved["state"]["state"]["['w']"], optimizer.state.entries[1])


def assert_decodes(old, new):
    for key in ("square_avg", "acc_delta"):
        codes, scales = (np.ravel(old[f"{key}_{part}"]) for part in ("codes", "scales"))
        values = encodings.decode_8bit(codes, scales, Coding.NON_NEGATIVE)
        np.testing.assert_array_equal(np.ravel(new[key]).astype(np.float32), values)


def test_8bit_adadelta_of_jax_migrates():
    saved = unpickled("jax-packed.pickle")["adadelta"]

    def restore(template):
        return serialization.from_bytes(template, saved["flax"])

    state = migration("widened_adadelta")(saved["params"], restore, packed=True, seed=7)
    assert_decodes(saved["entries"]["w"], state.entries["w"])
    _, state = gpuopt.jax.step(rules.Adadelta(), saved["params"], saved["next_grads"], state)
    assert state.counts.tolist() == [4, 4]


def test_arrays_with_a_tree_of_rules_open():
    saved = unpickled("arrays.pickle")["format-2"]
    pickled, params = saved["optimizer"], saved["optimizer"].params
    from_file = gpuopt.Optimizer(
        {"w": rules.NAdam(), "b": rules.SGD(momentum=0.5)},
        {name: x.copy() for name, x in params.items()},
        state_dtype="8bit",
        master_weights=True,
    )
    from_file.load(DATA / "format-2.npz")
    for optimizer in (pickled, from_file):
        np.testing.assert_equal(optimizer.state_dict(), saved["state"])
        optimizer.step(saved["next_grads"])
        np.testing.assert_equal(optimizer.get_master_weights(), saved["next_weights"])


def assert_jax_resumes(rule, state, saved):
    jax.tree.map(np.testing.assert_array_equal, gpuopt.jax.unpack(state).entries, saved["entries"])
    stepped = gpuopt.jax.step(rule, saved["params"], saved["next_grads"], state)
    np.testing.assert_equal(gpuopt.jax.master_weights(*stepped), saved["next_weights"])


def jax_template(rule, saved):
    return gpuopt.jax.init(rule, saved["params"], packed=True, seed=7, **saved["options"])


@pytest.mark.parametrize("name", JAX_RULES)
def test_packed_jax_state_opens_from_pickle_and_flax(name):
    saved, rule = unpickled("jax-packed.pickle")[name], JAX_RULES[name]
    restored = serialization.from_bytes(jax_template(rule, saved), saved["flax"])
    for state in (saved["state"], restored):
        assert_jax_resumes(rule, state, saved)


def test_packed_jax_state_opens_from_orbax():
    saved, rule = unpickled("jax-packed.pickle")["bf16-8bit"], JAX_RULES["bf16-8bit"]
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(DATA / "orbax-bf16-8bit", jax_template(rule, saved))
    assert_jax_resumes(rule, state, saved)


def test_scheduled_jax_state_opens_from_orbax():
    saved, rule = unpickled("jax-packed.pickle")["scheduled"], JAX_RULES["scheduled"]
    with ocp.StandardCheckpointer() as checkpointer:
        restore = functools.partial(checkpointer.restore, DATA / "orbax-scheduled")
        assert_jax_resumes(rule, migration("with_steps")(jax_template(rule, saved), restore), saved)
