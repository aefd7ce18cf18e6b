"""`cautious_weight_decay`: only weights that the step already moves toward zero decay."""

import pickle

import numpy as np
import pytest

from gpuopt.optim import Adam, AdamW, Lion, Muon
from tests.support.cases import each_format
from tests.support.runs import assert_close, params_of, randn, raw, run, set_grads
from tests.support.targets import CPU, NUMPY

# Odd betas, so that no mean of round test values is zero, where rounding would pick the sign.
BETAS = {"betas": (0.6317, 0.8213)}
RULES = [("AdamW", BETAS), ("AdamW", {"amsgrad": True, "maximize": True, **BETAS}), ("Lion", BETAS)]
CAUTIOUS = {"lr": 0.1, "weight_decay": 0.5, "cautious_weight_decay": True}


@pytest.mark.parametrize(("name", "arguments"), [*RULES, ("Muon", {})], ids=str)
def test_only_weights_that_agree_with_the_move_decay(target, name, arguments):
    p, q = (target.param(randn(40, 129)) for _ in range(2))
    cautious = target.optimizer(name, [p], **CAUTIOUS, **arguments)
    undecayed = target.optimizer(name, [q], lr=0.1, weight_decay=0, **arguments)
    for step in range(3):
        old = q.data.copy_(p).clone()
        run(cautious, 1, step), run(undecayed, 1, step)
        agrees, moved = (old - q) * old > 0, q != old
        assert 0.3 < agrees.float().mean() < 0.7
        assert_close(p[moved], (q - 0.05 * old * agrees)[moved])


@pytest.mark.parametrize(("name", "arguments"), RULES, ids=str)
def test_signs_decide_where_their_product_underflows(target, name, arguments):
    p = target.param([1e-30, 1e-30, 1e-30])
    p.grad = target.tensor([1e-30, -1e-30, 0]) * (-1 if "maximize" in arguments else 1)
    # A rate so small that the move is lost, and a decay that halves.
    settings = CAUTIOUS | {"lr": 1e-37, "weight_decay": 0.5e37}
    target.optimizer(name, [p], **settings, **arguments).step()
    assert (p * 1e30).tolist() == pytest.approx([0.5, 1, 0.5], rel=1e-5)


@each_format("bf16", "bf16-8bit", "bf16-master")
def test_narrow_formats_follow_numpy(kernel_target, dtype, options):
    found, wanted = (
        run(t.optimizer("AdamW", [t.param(randn(64, 128), dtype)], **CAUTIOUS, **options), 1)
        for t in (kernel_target, NUMPY)
    )
    differs = ~found.get_master_weights()[0].cpu().isclose(
        wanted.get_master_weights()[0], atol=2e-6
    )
    assert differs.float().mean() < 0.01


def test_it_is_set_for_each_group_and_muons_adamw_groups_inherit_it():
    params = [CPU.param(randn(9, 8)) for _ in range(4)]
    groups = [{"params": [p], "algorithm": "adamw"} for p in params[:2]]
    groups[1]["cautious_weight_decay"] = False
    alone = [
        AdamW([p], **CAUTIOUS | {"cautious_weight_decay": flag})
        for p, flag in zip(params[2:], (True, False), strict=True)
    ]
    for p in params:
        p.grad = randn(9, 8, seed=1)
    for optimizer in (Muon(groups, **CAUTIOUS), *alone):
        optimizer.step()
    assert raw(params[0]) == raw(params[2]) != raw(params[1]) == raw(params[3])


@pytest.mark.parametrize("kind", [AdamW, Lion, Muon])
def test_a_checkpoint_must_have_the_same_kind_of_decay(kind):
    cautious = run(kind([CPU.param(randn(9, 8))], **CAUTIOUS), 1)
    plain = run(kind(params_of(cautious), weight_decay=0.1), 1)
    assert "cautious_weight_decay" not in plain.state_dict()["param_groups"][0]
    for into, source in ((plain, cautious), (cautious, plain)):
        with pytest.raises(ValueError, match="the checkpoint has cautious_weight_decay"):
            into.load_state_dict(source.state_dict())
    cautious.load_state_dict(cautious.state_dict())
    assert cautious.param_groups[0]["cautious_weight_decay"]
    if kind is not Lion:
        with pytest.raises(ValueError, match="has no cautious_weight_decay=True"):
            cautious.export_state_dict()


def test_other_rules_refuse_it():
    with pytest.raises(ValueError, match="Adam has no option cautious_weight_decay"):
        Adam([{"params": [CPU.param(randn(3))], "cautious_weight_decay": True}])


def test_arrays_and_jax_step_as_torch_does():
    import jax.numpy as jnp

    import gpuopt.jax

    settings = CAUTIOUS | {"lr": 0.125}  # JAX holds the rate in float32.
    optimizer = AdamW([p := CPU.param(randn(70))], **settings)
    set_grads(optimizer, 0)
    rule, grad = pickle.loads(pickle.dumps(gpuopt.rules.AdamW(**settings))), p.grad.numpy()
    in_numpy, in_jax = p.detach().numpy().copy(), jnp.array(p.detach().numpy())
    optimizer.step()
    gpuopt.Optimizer(rule, in_numpy).step(grad)
    in_jax, _ = gpuopt.jax.step(rule, in_jax, jnp.array(grad), gpuopt.jax.init(rule, in_jax))
    assert raw(p) == in_numpy.tobytes() == np.asarray(in_jax).tobytes()
