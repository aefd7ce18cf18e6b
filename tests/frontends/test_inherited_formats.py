"""An unset `state_dtype` or `master_weights` keeps the precision of the state that it is given."""

import contextlib
import copy

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
from tests.frontends.test_checkpoints import clones, model, through_a_file
from tests.support.cases import FORMATS, each_format
from tests.support.runs import params_of, run, snapshot
from tests.support.targets import CPU


def trained(dtype, **options):
    return run(CPU.optimizer("AdamW", model(CPU, dtype), **options), 2)


def formats_of(optimizer):
    return [{key: x.dtype for key, x in entry.items()} for entry in optimizer.state.values()]


def loaded_from(source, dtype=None, **options):
    params = [CPU.param(p, dtype) for p in params_of(source)]
    optimizer = CPU.optimizer("AdamW", params, **options)
    optimizer.load_state_dict(through_a_file(source.state_dict()))
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *FORMATS.values(),
        (torch.bfloat16, {"master_weights": True}),
        (torch.bfloat16, {"state_dtype": "float32"}),
        (torch.float16, {"state_dtype": "bfloat16"}),
    ],
)
def test_a_default_optimizer_resumes_any_format_to_the_bit(dtype, options):
    first = trained(dtype, **options)
    third = loaded_from(run(loaded_from(first), 1, first=2))
    assert snapshot(run(third, 1, first=3)) == snapshot(run(first, 2, first=2))


def test_each_group_follows_its_own_state():
    def groups(params, *keywords):
        return [{"params": [p], **own} for p, own in zip(params, keywords, strict=True)]

    first = groups(model(CPU, torch.bfloat16), {"state_dtype": "8bit"}, {"master_weights": True})
    first = run(CPU.optimizer("AdamW", first), 1)
    second = CPU.optimizer("AdamW", groups(clones(CPU, first), {}, {}))
    second.load_state_dict(first.state_dict())
    assert snapshot(run(second, 1)) == snapshot(run(first, 1))


def test_a_group_that_had_no_state_yet_follows_the_others():
    def made(**options):
        return CPU.optimizer(
            "AdamW", [{"params": p} for p in model(CPU, torch.bfloat16)], **options
        )

    first, second = made(master_weights=True, state_dtype="float32"), made()
    params_of(first)[0].grad = torch.ones_like(params_of(first)[0])
    first.step()
    second.load_state_dict(first.state_dict())
    assert formats_of(run(second, 1)) == formats_of(run(first, 1))


@pytest.mark.parametrize("seed", [0, 42])
def test_our_float32_state_stays_so_for_weights_that_were_narrowed(seed):
    loaded = loaded_from(trained(torch.float32, seed=seed), torch.bfloat16)
    assert set(loaded.state_dtypes().values()) == {"float32"}


@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_torchs_state_that_a_wrapper_copies_in_takes_our_formats(dtypes):
    """As ZeroRedundancyOptimizer loads."""
    source = run(torch.optim.AdamW(model(CPU, dtypes[0])), 1)
    optimizer = CPU.optimizer("AdamW", model(CPU, dtypes[1]))
    optimizer.state.update(zip(params_of(optimizer), source.state.values(), strict=True))
    assert {entry["exp_avg"] for entry in formats_of(run(optimizer, 1))} == {dtypes[1]}


def test_refusing_master_weights_adds_no_key_and_outlives_a_copy():
    optimizer = copy.deepcopy(trained(torch.bfloat16, master_weights=False))
    optimizer.load_state_dict(trained(torch.bfloat16, master_weights=True).state_dict())
    assert "master_weights" not in optimizer.param_groups[0]
    assert formats_of(optimizer) == formats_of(trained(torch.bfloat16))


def test_keywords_that_are_set_convert():
    source = trained(torch.bfloat16, master_weights=True, state_dtype="float32")
    loaded = loaded_from(source, master_weights=False, state_dtype="bfloat16")
    assert formats_of(loaded) == formats_of(trained(torch.bfloat16))


def test_a_keyword_that_followed_one_checkpoint_follows_the_next():
    optimizer = loaded_from(trained(torch.bfloat16, state_dtype="8bit"))
    for options in ({"state_dtype": "float32", "master_weights": True}, {}):
        source = trained(torch.bfloat16, **options)
        optimizer.load_state_dict(source.state_dict())
        assert formats_of(run(optimizer, 1)) == formats_of(source)


def test_the_default_of_narrower_weights_is_not_followed():
    narrow, wide = trained(torch.bfloat16), formats_of(trained(torch.float32))
    assert formats_of(run(loaded_from(narrow, torch.float32), 1)) == wide
    for optimizer in (loaded_from(narrow), narrow):
        for p in params_of(optimizer):
            p.grad, p.data = None, p.data.float()
        assert formats_of(run(optimizer, 1)) == wide


def test_a_refused_checkpoint_leaves_the_keywords_unset():
    optimizer, saved = trained(torch.bfloat16), trained(torch.bfloat16, state_dtype="8bit")
    saved = saved.state_dict()
    saved["state"][1] = saved["state"][0]
    with pytest.raises(ValueError, match="shape"):
        optimizer.load_state_dict(saved)
    assert formats_of(run(optimizer, 1)) == formats_of(trained(torch.bfloat16))


@pytest.mark.parametrize(
    ("weights", "moments"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_moments_that_a_framework_has_made_keep_their_dtype(target, weights, moments):
    def make_moments(optimizer, *_):
        for p in params_of(optimizer):
            if not optimizer.state[p]:
                made.extend(torch.zeros_like(p, dtype=moments) for _ in range(2))
                step = torch.zeros((), device=p.device)
                optimizer.state[p] = {"step": step, "exp_avg": made[-2], "exp_avg_sq": made[-1]}

    optimizer, made = target.optimizer("AdamW", model(target, weights)), []
    optimizer.register_step_pre_hook(make_moments)
    asked = run(target.optimizer("AdamW", model(target, weights), state_dtype=moments), 2)
    run(optimizer, 2)
    assert optimizer.state[params_of(optimizer)[0]]["exp_avg"] is made[0]
    torch.testing.assert_close(params_of(optimizer), params_of(asked), rtol=0, atol=0)
    optimizer.load_state_dict(optimizer.state_dict())
    assert formats_of(optimizer) == formats_of(asked)


def test_moments_that_a_hook_casts_after_a_load_keep_their_dtype():
    def cast(optimizer):
        for entry in optimizer.state.values():
            entry |= {key: entry[key].bfloat16() for key in ("exp_avg", "exp_avg_sq")}

    optimizer = trained(torch.float32)
    optimizer.register_load_state_dict_post_hook(cast)
    optimizer.load_state_dict(optimizer.state_dict())
    assert set(run(optimizer, 1).state_dtypes().values()) == {"bfloat16"}


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_torchs_own_loader_keeps_8_bits_and_master_weights():
    source = trained(torch.bfloat16, state_dtype="8bit", master_weights=True)
    optimizer = CPU.optimizer("AdamW", clones(CPU, source))
    torch.optim.Optimizer.load_state_dict(optimizer, through_a_file(source.state_dict()))
    assert snapshot(run(optimizer, 1)) == snapshot(run(source, 1))


def test_a_checkpoint_of_torchs_is_cast_unless_torch_is_told_to_preserve_it():
    saved = run(torch.optim.AdamW(model(CPU)), 1).state_dict()
    contexts = {"bfloat16": contextlib.nullcontext}
    if torch.__version__ >= "2.16":
        contexts["float32"] = torch.optim.preserve_state_dtype_on_load
    for expected, context in contexts.items():
        optimizer = CPU.optimizer("AdamW", model(CPU, torch.bfloat16))
        with context():
            optimizer.load_state_dict(saved)
        assert set(optimizer.state_dtypes().values()) == {expected}


@each_format("fp32-bf16", "fp32-8bit", "bf16", "bf16-8bit", "bf16-master", "fp16-master")
def test_arrays_resume_any_format_by_default(dtype, options, tmp_path):
    kind = ml_dtypes.bfloat16 if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
    first = gpuopt.Optimizer(gpuopt.rules.AdamW(), np.ones((2, 32), kind), **options)
    grad = np.linspace(-1, 2, 64, dtype=np.float32).reshape(2, 32)
    first.step(grad)
    first.save(tmp_path / "state")
    second = gpuopt.Optimizer(gpuopt.rules.AdamW(), first.params.copy())
    second.load(tmp_path / "state")
    for optimizer in (first, second):
        optimizer.step(grad)
    np.testing.assert_equal(second.state_dict(), first.state_dict())
    np.testing.assert_equal(second.get_master_weights(), first.get_master_weights())
