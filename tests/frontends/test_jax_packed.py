"""Packed state, which must give the bits of the default layout."""

import functools
import pickle

import pytest

# First, since it sets up XLA.
from tests.frontends.test_jax import FORMATS, mesh_of, random_tree

# isort: split
import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import gpuopt.jax
from gpuopt.jax.packing import LARGEST_PACKED
from gpuopt.rules import SGD, Adagrad, AdamW, NAdam
from tests.frontends.test_jax_recipes import (
    X,
    assert_trees_equal,
    optimized,
    through_flax,
    through_orbax,
)
from tests.support.nnx_training import trained_leaves

# More leaves than one call takes, and one that is too large to pack.
SHAPES = {
    "adam": [(3, 32), (), (0, 3), (LARGEST_PACKED + 1,), *[(5,)] * 50],
    "nadam": [(2, 64), (7,)],
    "adagrad": [(1, 32), (3,)],
    "sgd": (4,),
}
RULES = {
    "adam": AdamW(0.125),
    "nadam": NAdam(0.25),
    "adagrad": [Adagrad(0.5, initial_accumulator_value=x) for x in (0.25, 2.0)],
    "sgd": SGD(0.5),
}
step = jax.jit(functools.partial(gpuopt.jax.step, RULES))


def stepped(steps, dtype="float32", **options):
    params = random_tree(0, dtype, SHAPES)
    state = gpuopt.jax.init(RULES, params, max_grad_norm=1.0, **options)
    for seed in range(1, 1 + steps):
        grads = random_tree(seed, dtype, SHAPES)
        grads["adam"][4] = grads["nadam"][1] = None
        params, state = step(params, grads, state)
    return params, state


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_packed_state_gives_the_same_bits(dtype, options):
    params, state = stepped(2, dtype, packed=True, **options)
    expected = stepped(2, dtype, **options)
    assert_trees_equal((params, gpuopt.jax.unpack(state)), expected)
    assert_trees_equal(gpuopt.jax.pack(*expected), state)
    assert_trees_equal(
        gpuopt.jax.master_weights(params, state), gpuopt.jax.master_weights(*expected)
    )


def test_a_donated_step_updates_a_few_aligned_arrays_where_they_lie():
    params, grads = ([jnp.ones(1001) for _ in range(120)] for _ in range(2))
    state = gpuopt.jax.init(AdamW(), params, packed=True)
    assert [x.shape for x in jax.tree.leaves(state.entries)] == [(120 * 1008,)] * 2
    donating = jax.jit(functools.partial(gpuopt.jax.step, AdamW()), donate_argnums=(0, 2))
    compiled = donating.lower(params, grads, state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 120 * 1001 * 4 / 2
    before = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.entries)]
    _, state = compiled(params, grads, state)
    assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(state.entries)] == before


def test_packed_state_under_jit_scan_and_vmap():
    def descend(packed, w):
        def once(carry, _):
            return gpuopt.jax.step(NAdam(0.25), carry[0], carry[0], carry[1]), None

        start = w, gpuopt.jax.init(NAdam(), w, packed=packed)
        return jax.lax.scan(once, start, length=3)[0][0]

    w = random_tree(0, shapes=[(2, 5), (2, 3)])
    assert_trees_equal(*(jax.vmap(functools.partial(descend, p))(w) for p in (True, False)))


def test_as_optax_packs_too():
    ours, state = optimized(gpuopt.jax.as_optax(AdamW(0.125), packed=True))
    assert len(jax.tree.leaves(state.entries)) == 2
    expected = optimized(gpuopt.jax.as_optax(AdamW(0.125)))
    assert_trees_equal((ours, gpuopt.jax.unpack(state)), expected)


def test_nnx_optimizer_holds_packed_state():
    def trained(packed):
        model = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
        tx = gpuopt.jax.as_optax(AdamW(0.125), packed=packed)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        return trained_leaves(model, optimizer, X, steps=2)

    assert_trees_equal(trained(True), trained(False))


def through_pickle(saved, template, folder):
    return pickle.loads(pickle.dumps(saved))


@pytest.mark.parametrize("through", [through_flax, through_orbax, through_pickle])
def test_packed_state_resumes_to_the_bit(tmp_path, through):
    run = functools.partial(
        stepped, dtype="bfloat16", packed=True, state_dtype="8bit", master_weights=False
    )
    params, state = run(1)
    state = through(state, run(0)[1], tmp_path)
    grads = random_tree(2, "bfloat16", SHAPES)
    grads["adam"][4] = grads["nadam"][1] = None
    assert_trees_equal(step(params, grads, state), run(2))


def test_packed_state_that_does_not_fit_is_refused():
    params = [jnp.ones(3), jnp.ones(40)]
    state = gpuopt.jax.init(AdamW(), params, packed=True)
    shorter = gpuopt.jax.init(AdamW(), [jnp.ones(3)] * 2, packed=True)
    with pytest.raises(ValueError, match="packed state needs arrays"):
        gpuopt.jax.step(AdamW(), params, params, through_flax(shorter, state, None))
    with pytest.raises(ValueError, match=r"params\[1\] needs state"):
        gpuopt.jax.step(AdamW(), params, params, shorter)
    with pytest.raises(ValueError, match=r"params\[0\] needs state"):
        gpuopt.jax.step(SGD(), params, params, state)
    with pytest.raises(TypeError, match="packed must be True or False"):
        gpuopt.jax.as_optax(AdamW(), packed="no")


def test_sharded_leaves_stay_loose_and_a_packed_one_cannot_be_sharded():
    mesh, specs = mesh_of(jax.sharding.AxisType.Auto), {"w": P("x"), "b": P()}
    whole = random_tree(0, shapes={"w": (4, 32), "b": (8,)})
    params = jax.device_put(whole, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})

    def sharded_step(state, state_specs):
        mapped = jax.shard_map(
            lambda params, state: gpuopt.jax.step(AdamW(), params, params, state),
            mesh=mesh,
            in_specs=(specs, state_specs),
            out_specs=(specs, state_specs),
        )
        return jax.jit(mapped)(params, state)

    state = gpuopt.jax.init(AdamW(), params, packed=True)
    assert state.entries.loose["w"] and not state.entries.loose["b"]
    new, state = sharded_step(state, gpuopt.jax.state_specs(state, specs))
    expected = gpuopt.jax.step(AdamW(), whole, whole, gpuopt.jax.init(AdamW(), whole))
    assert_trees_equal((new, gpuopt.jax.unpack(state)), expected)

    too_early = jax.device_get(gpuopt.jax.init(AdamW(), whole, packed=True))
    message = r"params\['w'\] is sharded, but its state is packed"
    with pytest.raises(ValueError, match=message):
        gpuopt.jax.state_specs(too_early, specs)
    with pytest.raises(ValueError, match=message):
        sharded_step(too_early, P())


@pytest.mark.parametrize("packed", [False, True])
def test_a_repacked_state_outlives_the_donation_of_its_original(packed):
    params = {"large": jnp.ones(LARGEST_PACKED + 1), "small": jnp.ones(16)}
    state = gpuopt.jax.init(AdamW(), params, packed=packed)
    copies = gpuopt.jax.unpack(state), gpuopt.jax.pack(params, state)
    jax.jit(functools.partial(gpuopt.jax.step, AdamW()), donate_argnums=2)(params, params, state)
    assert state.counts.is_deleted()
    assert not any(leaf.any() for leaf in jax.tree.leaves(copies))


def test_plain_state_unpacks_from_shapes_alone():
    shapes = jax.eval_shape(lambda: gpuopt.jax.init(AdamW(), jnp.ones(3)))
    assert gpuopt.jax.unpack(shapes) == shapes
