"""One list of ways to use an optax transformation, each run with `optax.adamw` and with ours."""

import functools

import pytest

# First, since it sets up XLA.
from tests.frontends.test_jax import assert_trees_close, random_tree

# isort: split
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import gpuopt.jax
from gpuopt.rules import AdamW, NAdam
from tests.support.nnx_training import trained_leaves

SHAPES = {"w": (8, 64), "b": (8,)}
MATRICES = {"w": True, "b": False}
X = np.linspace(-1, 1, 128, dtype=np.float32).reshape(4, 32)


def theirs(learning_rate=0.125):
    return optax.adamw(learning_rate, 0.5, 0.75, 0.01, weight_decay=0.5)


def ours(learning_rate=0.125):
    return gpuopt.jax.as_optax(AdamW(learning_rate, (0.5, 0.75), 0.01, 0.5))


def tree(seed, dtype):
    return random_tree(seed, dtype, SHAPES)


def trained(tx, dtype, start=lambda params: params, **extra):
    @jax.jit
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = tx.init(params := start(tree(0, dtype)))
    for seed in range(1, 5):
        params, state = step(params, tree(seed, dtype), state)
    return params


def wrapped(wrap, **extra):
    return lambda make, dtype: trained(wrap(make), dtype, **extra)


def not_masked(mask):
    return {key: not value for key, value in mask.items()}


def eagerly(make, dtype):
    tx, params = make(), tree(0, dtype)
    return tx.update(tree(1, dtype), tx.init(params), params)[0]


def in_a_scan(make, dtype):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    tx, params = make(), tree(0, dtype)
    grads = jax.tree.map(lambda *each: jnp.stack(each), tree(1, dtype), tree(2, dtype))
    return jax.lax.scan(step, (params, tx.init(params)), grads)[0][0]


def under_vmap(make, dtype):
    def one_run(rate, params, grads):
        tx = make(rate)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    stacked = [jax.tree.map(lambda x: jnp.stack([x, -2 * x]), tree(k, dtype)) for k in range(2)]
    return jax.jit(jax.vmap(one_run))(jnp.array([0.125, 0.0625]), *stacked)


def from_shapes_alone(make, dtype):
    tx, params = make(), tree(0, dtype)
    shapes = jax.eval_shape(lambda: params)
    template = jax.eval_shape(tx.init, shapes)
    assert jax.eval_shape(tx.update, shapes, template, shapes) == (shapes, template)
    assert jax.eval_shape(lambda: tx.init(shapes)) == template
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), template)
    return [tx.update(tree(1, dtype), state, params)[0] for state in (zeros, tx.init(shapes))]


def walking_the_state(make, dtype):
    tx, params = optax.chain(optax.clip(9.0), optax.inject_hyperparams(make)(0.125)), tree(0, dtype)
    _, state = tx.update(tree(1, dtype), tx.init(params), params)
    state = optax.tree_map_params(tx, lambda moment: moment / 2, state)
    assert optax.tree.get(state, "learning_rate") == 0.125
    state = optax.tree.set(state, learning_rate=jnp.asarray(0.25, dtype))
    return tx.update(tree(2, dtype), state, params)[0]


def with_lookahead(make, dtype):
    return trained(optax.lookahead(make(), 2, 0.5), dtype, optax.LookaheadParams.init_synced)


def with_equinox(make, dtype):
    model = eqx.nn.MLP(32, 1, 8, 1, jnp.tanh, key=jax.random.key(0), dtype=jnp.dtype(dtype))
    tx = make()
    state = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: jnp.square(jax.vmap(m)(X) - 1).mean())(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    return jax.tree.leaves(eqx.filter(step(*step(model, state))[0], eqx.is_array))


def auto_mesh():
    return jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])


def specs_of_matrices(state, specs):
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(specs), strict=True)
    return [spec for array, spec in pairs if array.ndim == 2]


def with_linens_annotations(make, dtype):
    init = linen.with_partitioning(linen.initializers.ones, ("x", None))
    model = linen.Dense(8, kernel_init=init, param_dtype=jnp.dtype(dtype))

    def create():
        return TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), X), tx=make())

    shardings = linen.get_sharding(jax.eval_shape(create), auto_mesh())
    state = jax.jit(create, out_shardings=shardings)()
    matrices = [x for x in jax.tree.leaves(state.opt_state) if x.ndim == 2]
    assert [x.sharding.spec[0] for x in matrices] == ["x", "x"]
    loss = lambda p: jnp.square(model.apply(p, X) - 1).mean()  # noqa: E731
    step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
    return step(step(state)).params


def with_nnxs_annotations(make, dtype):
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), ("x", None))
    with jax.set_mesh(auto_mesh()):
        model = nnx.Linear(32, 8, kernel_init=init, param_dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, make(), wrt=nnx.Param)
        state = nnx.state(optimizer)
        assert specs_of_matrices(state, nnx.get_partition_spec(state)) == [P("x", None)] * 2
        return trained_leaves(model, optimizer, X, steps=2)


def on_nnx_states(make, dtype):
    params, tx = nnx.state(nnx.Linear(4, 2, param_dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0))), make()
    state = tx.init(params)
    updates, new = tx.update(params, state, params)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    return optax.apply_updates(params, updates)


WRAPPERS = {
    "alone": lambda make: make(),
    "a schedule": lambda make: make(optax.linear_schedule(0.125, 0.0, 8)),
    "last in a chain": lambda make: optax.chain(optax.clip_by_global_norm(1.0), make()),
    "named_chain": lambda make: optax.named_chain(("clip", optax.clip(1.0)), ("adamw", make())),
    "apply_if_finite": lambda make: optax.apply_if_finite(make(), 3),
    "conditionally": lambda make: optax.conditionally_transform(
        make(), lambda step, **_: step >= 0
    ),
    "MultiSteps": lambda make: optax.MultiSteps(make(), 2),
    "inject_hyperparams": lambda make: optax.inject_hyperparams(make)(0.125),
    "flatten": lambda make: optax.flatten(make()),
    "partition": lambda make: optax.partition({0: make(), 1: optax.sgd(0.125)}, {"w": 0, "b": 1}),
    "masked": lambda make: optax.chain(
        optax.masked(make(), MATRICES), optax.masked(make(0.0625), not_masked(MATRICES))
    ),
}
USES = {name: wrapped(wrap) for name, wrap in WRAPPERS.items()} | {
    "an extra argument": wrapped(WRAPPERS["alone"], value=1.0)
}
USES |= {
    use.__name__: use
    for use in (
        *(eagerly, in_a_scan, under_vmap, from_shapes_alone, walking_the_state, with_lookahead),
        *(with_equinox, with_linens_annotations, with_nnxs_annotations, on_nnx_states),
    )
}
PLATEAU = optax.contrib.reduce_on_plateau(patience=1)
FOLLOWED = {
    "a plateau": wrapped(lambda make: optax.chain(make(), PLATEAU), value=1.0),
    "named": wrapped(lambda make: optax.named_chain(("a", make()), ("b", optax.scale(0.1)))),
    "nested": wrapped(lambda make: optax.chain(optax.chain(make()), optax.ema(0.5))),
    "masked": wrapped(lambda make: optax.chain(optax.masked(make(), MATRICES), optax.scale(0.1))),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_works_where_optax_does(use, dtype):
    found, expected = (USES[use](make, dtype) for make in (ours, theirs))
    assert {x.dtype.name for x in jax.tree.leaves(found)} == {dtype}
    # In bfloat16, each side's four roundings of a weight below 4 may add up.
    assert_trees_close(found, expected, 2e-6 if dtype == "float32" else 2**-5)


@pytest.mark.parametrize("use", FOLLOWED)
def test_anything_may_follow_it_but_for_rounded_updates(use):
    assert_trees_close(*(FOLLOWED[use](make, "float32") for make in (ours, theirs)))
    with pytest.raises(ValueError, match="must come last in a chain"):
        FOLLOWED[use](ours, "bfloat16")


def test_updates_far_below_the_weights_precision_are_exact():
    found, expected = (eagerly(functools.partial(make, 1e-9), "float32") for make in (ours, theirs))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-15)


@pytest.mark.parametrize("cautious", [False, True])
def test_masks_skips_and_missing_gradients_give_no_update(cautious):
    rule = AdamW(0.1, weight_decay=0.5, cautious_weight_decay=cautious)
    tx, params = gpuopt.jax.as_optax(rule, max_grad_norm=1.0), tree(0, "float32")
    params["b"] = params["b"].at[0].set(-jnp.inf)
    state, grads = tx.init(params), tree(1, "float32")
    stepped = optax.apply_updates(params, tx.update(grads, state, params)[0])
    assert_trees_close(stepped, gpuopt.jax.step(rule, params, grads, state)[0])
    for idle in ({"w": grads["w"] * jnp.nan, "b": grads["b"]}, {"w": None, "b": None}):
        assert not any(x.any() for x in jax.tree.leaves(tx.update(idle, state, params)[0]))


def test_what_it_cannot_do_names_the_cause():
    tx, params = gpuopt.jax.as_optax(NAdam()), tree(0, "float32")
    state = tx.init(params)
    with pytest.raises(ValueError, match="state_specs"):
        optax.tree_map_params(tx, lambda _, spec: spec, state, {"w": P("x"), "b": P()})
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda grads: tx.update(grads, state, params)[0]["b"].sum())(params)
    with pytest.raises(TypeError, match=r"params\['f'\] is a function"):
        tx.init({"f": lambda: None})
