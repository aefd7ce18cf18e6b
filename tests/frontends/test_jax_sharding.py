"""Sharded parameters under a plain `jit`, on eight devices."""

import functools
import re

import pytest

# First, since it sets up XLA.
from tests.frontends.test_jax import assert_trees_close, random_tree

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gpuopt.jax
from gpuopt.rules import SGD, AdamW, NAdam

SHAPES = {"rows": (16, 64), "columns": (8, 256), "conv": (8, 32, 3, 3), "bias": (16,), "s": ()}
LAYOUTS = {
    "one axis": ((8,), {"rows": P("x"), "columns": P(None, "x"), "conv": P("x"), "bias": P("x")}),
    "two axes": ((2, 4), {"rows": P("y", "x"), "columns": P(("x", "y")), "conv": P("y")}),
}
FORMATS = [
    ("float32", {}),
    ("bfloat16", {"state_dtype": "8bit"}),
    ("bfloat16", {"master_weights": True, "state_dtype": "float32"}),
]


def mesh_of(sizes, axis_type=AxisType.Auto):
    return jax.make_mesh(
        sizes, ("x", "y")[: len(sizes)], (axis_type,) * len(sizes), devices=jax.devices("cpu")
    )


def placed(tree, mesh, specs):
    return {k: jax.device_put(x, NamedSharding(mesh, specs.get(k, P()))) for k, x in tree.items()}


def through_optax(rule, params, grads, state):
    updates, state = gpuopt.jax.as_optax(rule).update(grads, state, params)
    return optax.apply_updates(params, updates), state


def collectives(step, *arguments):
    text = step.lower(*arguments).compile().as_text()
    return re.findall(r" (all-\w+|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(", text)


@pytest.mark.parametrize("way", [gpuopt.jax.step, through_optax], ids=["step", "as_optax"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=["fp32", "8bit", "master"])
def test_nothing_is_gathered_and_a_clip_takes_one_all_reduce(
    way, axis_type, layout, dtype, options
):
    sizes, specs = LAYOUTS[layout]
    mesh, rule = mesh_of(sizes, axis_type), NAdam(0.01)
    whole = [random_tree(seed, dtype, SHAPES) for seed in range(2)]
    params, grads = (placed(tree, mesh, specs) for tree in whole)
    step = jax.jit(functools.partial(way, rule))
    for limit, expected in ((None, []), (1.0, ["all-reduce"])):
        state = gpuopt.jax.init(rule, params, max_grad_norm=limit, **options)
        assert collectives(step, params, grads, state) == expected
    new, state = step(params, grads, state)
    plain = step(*whole, gpuopt.jax.init(rule, whole[0], max_grad_norm=1.0, **options))
    assert_trees_close(state.grad_norm, plain[1].grad_norm)
    assert_trees_close(new, plain[0], 2e-6 if dtype == "float32" else 2**-7)  # Shards round apart.
    for name, param in params.items():
        for array in (new[name], *(x for x in state.entries[name].values() if x.ndim)):
            shards = (x.size // x.addressable_shards[0].data.size for x in (array, param))
            assert len(set(shards)) == 1


def test_many_leaves_share_the_all_reduce_inside_a_training_step():
    mesh, tx = mesh_of((8,)), gpuopt.jax.as_optax(AdamW(), max_grad_norm=1.0)
    params = [jax.device_put(jnp.ones((8, 2)), NamedSharding(mesh, P("x"))) for _ in range(120)]

    @jax.jit
    def step(params, state):
        updates, state = tx.update([jnp.sin(p) for p in params], state, params)
        return optax.apply_updates(params, updates), state

    state = jax.jit(tx.init)(params)  # It cannot see the sharding.
    assert collectives(step, params, state) == ["all-reduce"]
    assert step(params, state)[1].entries[119]["exp_avg"].sharding.spec[0] == "x"


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-12, 1.0, 1e18, 1e30, np.inf, np.nan])
def test_the_norm_holds_whatever_its_square(size):
    grads = jax.device_put(jnp.full(16, size, "float32"), NamedSharding(mesh_of((8,)), P("x")))
    state = gpuopt.jax.init(SGD(), grads, max_grad_norm=1.0)
    _, state = gpuopt.jax.step(SGD(), jnp.zeros_like(grads), grads, state)
    assert state.skipped_steps == (not np.isfinite(size))
    assert state.skipped_steps or state.grad_norm == pytest.approx(4 * size, rel=1e-6, abs=0)


def test_state_that_is_cut_finer_than_its_weight_stays_so():
    mesh, rule = mesh_of((8,)), AdamW()
    params, grads = (placed(random_tree(k, shapes={"w": (16, 4)}), mesh, {}) for k in range(2))
    state = gpuopt.jax.init(rule, params)
    specs = gpuopt.jax.state_specs(state, {"w": P("x")})
    cut = jax.device_put(state, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    step = jax.jit(functools.partial(through_optax, rule))
    new, cut = step(params, grads, cut)
    assert cut.entries["w"]["exp_avg"].sharding.spec[0] == "x"
    assert_trees_close((new, cut), step(params, grads, state), 0)


@pytest.mark.parametrize("options", [{"state_dtype": "8bit"}, {"packed": True}], ids=str)
def test_shards_that_the_state_cannot_follow_still_give_the_right_result(options):
    whole = [random_tree(k, shapes={"w": (4, 64), "conv": (2, 32, 3)}) for k in range(2)]
    specs = {"w": P(None, "x"), "conv": P(None, "x")}
    state, step = (
        gpuopt.jax.init(AdamW(), whole[0], **options),
        jax.jit(functools.partial(gpuopt.jax.step, AdamW())),
    )
    sharded = (placed(tree, mesh_of((8,)), specs) for tree in whole)
    assert_trees_close(step(*sharded, state), step(*whole, state), 0)
