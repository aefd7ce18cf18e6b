"""Trees of rules, schedules, optax and flax, as a JAX user meets them."""

import functools
import re

import pytest

# First, since it sets up XLA.
from tests.frontends.test_jax import FORMATS, assert_trees_close, random_tree

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState

import gpuopt.jax
from gpuopt.rules import SGD, AdamW, Lion, NAdam
from tests.support.nnx_training import trained_leaves
from tests.support.runs import ROOT, python

SHAPES = {"body": {"w": (8, 64), "b": (8,)}, "head": [(4, 32), (4,)]}
SCHEDULE = optax.warmup_cosine_decay_schedule(0, 0.125, 2, 6)
RULES = {
    "body": {"w": AdamW(SCHEDULE, weight_decay=0.5), "b": AdamW(SCHEDULE, weight_decay=0)},
    "head": SGD(0.25, momentum=0.5),
}


def tree(seed, dtype="float32"):
    return random_tree(seed, dtype, SHAPES)


def stepped(rules, steps=4, dtype="float32", **options):
    params, step = tree(0, dtype), jax.jit(functools.partial(gpuopt.jax.step, rules))
    state = gpuopt.jax.init(rules, params, **options)
    for seed in range(1, 1 + steps):
        params, state = step(params, tree(seed, dtype), state)
    return params, state


def optimized(tx, steps=4, dtype="float32"):
    @jax.jit
    def step(params, grads, state):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = tree(0, dtype)
    state = tx.init(params)
    for seed in range(1, 1 + steps):
        params, state = step(params, tree(seed, dtype), state)
    return params, state


def test_mixed_rules_with_a_schedule_and_one_clip_match_optax():
    adamw = optax.adamw(
        SCHEDULE, weight_decay=0.5, mask={"body": {"w": True, "b": False}, "head": False}
    )
    parts = optax.partition(
        {"body": adamw, "head": optax.sgd(0.25, 0.5)}, {"body": "body", "head": "head"}
    )
    expected, _ = optimized(optax.chain(optax.clip_by_global_norm(1.0), parts))
    assert_trees_close(stepped(RULES, max_grad_norm=1.0)[0], expected, 1e-5)


def test_a_schedule_counts_from_0_and_waits_for_skipped_steps_and_a_late_leaf_joins_it():
    rule, params = SGD(lambda count: 10.0**count), [jnp.zeros(1), jnp.zeros(1)]
    state, one = gpuopt.jax.init(rule, params, max_grad_norm=9.0), jnp.ones(1)
    for grads in ([one, None], [one * jnp.nan, one], [one, None], [one, one]):
        params, state = gpuopt.jax.step(rule, params, grads, state)
    assert_trees_close(params, [-111, -100])


def test_weight_decay_may_be_traced_or_a_schedule():
    w = jnp.ones(3)
    state, traces = gpuopt.jax.init(AdamW(), w), []

    @jax.jit
    def decayed(decay):
        traces.append(decay)
        return gpuopt.jax.step(AdamW(0.5, weight_decay=decay), w, 0 * w, state)[0]

    assert_trees_close([decayed(0.5), decayed(1.0)], [0.75, 0.5])
    assert len(traces) == 1
    rule = AdamW(0.5, weight_decay=lambda count: 0.5 + count)
    assert_trees_close(gpuopt.jax.step(rule, w, 0 * w, state)[0], 0.75)


def test_interleaved_rules_take_no_more_calls_than_one():
    params = [jnp.zeros(1)] * 120
    rules = [SGD(1.0 + k % 2) if k % 3 else Lion(3.0) for k in range(120)]
    step, state = jax.jit(functools.partial(gpuopt.jax.step, rules)), gpuopt.jax.init(rules, params)
    grads = [jnp.ones(1)] * 120
    one_rule = jax.jit(functools.partial(gpuopt.jax.step, SGD()))
    lowered = (
        step.lower(params, grads, state),
        one_rule.lower(params, grads, gpuopt.jax.init(SGD(), params)),
    )
    assert len({each.as_text().count("gpuopt_step") for each in lowered}) == 1
    assert_trees_close(step(params, grads, state)[0], [-rule.lr for rule in rules])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"body": SGD()}, r"params\['head'\]\[0\] has no rule"),
        ({**RULES, "head": None}, r"params\['head'\]\[0\] has no rule"),
        ({**RULES, "tail": SGD()}, r"rules\['tail'\] matches no parameter"),
        ({**RULES, "head": [SGD(), {"w": SGD()}]}, r"rules\['head'\]\[1\]\['w'\] matches no"),
        ({**RULES, "head": "sgd"}, r"rules\['head'\] must be an instance"),
        (SGD(lambda count: jnp.ones(2)), r"schedule for lr gave shape \(2,\)"),
    ],
)
def test_a_tree_that_does_not_fit_names_the_path(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepped(rules)


def assert_trees_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


@pytest.mark.parametrize(("dtype", "options"), FORMATS)
def test_as_optax_gives_the_direct_steps_weights_and_state(dtype, options):
    options = {**options, "max_grad_norm": 1.0, "seed": 3}
    params, state = stepped(RULES, dtype=dtype, **options)
    updates, ours = gpuopt.jax.as_optax(RULES, **options).update(tree(9, dtype), state, params)
    expected, expected_state = gpuopt.jax.step(RULES, params, tree(9, dtype), state)
    assert_trees_equal(ours, expected_state)
    applied = optax.apply_updates(params, updates)
    if jnp.dtype(dtype).itemsize > 2:  # The update and the sum each round once.
        return assert_trees_close(applied, expected, 2e-7)
    for leaves in zip(*map(jax.tree.leaves, (params, updates, applied, expected)), strict=True):
        assert {leaf.dtype for leaf in leaves} == {jnp.dtype(dtype)}
        old, update, new, wanted = (np.asarray(leaf, np.float64) for leaf in leaves)
        # A difference of 16-bit numbers is one too, if they lie within a factor of two.
        is_exact = (wanted / old >= 0.5) & (wanted / old <= 2)
        assert np.all(
            abs(new - wanted) <= np.where(is_exact, 0, abs(update) * jnp.finfo(dtype).eps)
        )


@pytest.mark.parametrize("master_weights", [False, True])
def test_as_optax_keeps_updates_far_below_a_bf16_step(master_weights):
    tx = gpuopt.jax.as_optax(SGD(1e-4), master_weights=master_weights)

    def step(carry, _):
        updates, state = tx.update(jnp.ones(4096, jnp.bfloat16), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    w = jnp.ones(4096, jnp.bfloat16).at[0].set(-jnp.inf)
    (w, _), _ = jax.lax.scan(step, (w, tx.init(w)), length=1000)
    assert w[0] == -jnp.inf
    assert w[1:].astype(float).mean() == pytest.approx(0.9, abs=0.002)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_as_optax_in_a_chain_and_in_multisteps(dtype):
    def run(adamw):
        chained = optax.chain(optax.clip_by_global_norm(1.0), adamw)
        return optimized(optax.MultiSteps(chained, 2), steps=8, dtype=dtype)

    ours, state = run(gpuopt.jax.as_optax(AdamW(SCHEDULE, (0.5, 0.75), 0.01, 0.5)))
    expected, _ = run(optax.adamw(SCHEDULE, 0.5, 0.75, 0.01, weight_decay=0.5))
    assert state.inner_opt_state[1].counts.tolist() == [4] * 4
    assert_trees_close(ours, expected, 2e-6 if dtype == "float32" else 2**-5)


def test_as_optax_asks_for_params():
    tx = gpuopt.jax.as_optax(SGD())
    with pytest.raises(ValueError, match="needs params"):
        tx.update(tree(1), tx.init(tree(0)))


def test_optax_and_flax_stay_optional():
    script = "import sys; sys.modules.update(optax=None, flax=None); import gpuopt.jax as j, gpuopt"
    assert (
        python("-c", f"{script}; print(j.init(gpuopt.rules.SGD(), 1.0).counts)").stdout == "[0]\n"
    )


X = np.linspace(-1, 1, 128, dtype=np.float32).reshape(4, 32)


def decaying_matrices(params):
    rule = functools.partial(AdamW, SCHEDULE, eps=0.01)
    return jax.tree.map(lambda p: rule(weight_decay=0.5 if p.ndim > 1 else 0), params)


def optax_twin():
    matrices = functools.partial(jax.tree.map, lambda p: p.ndim > 1)
    return optax.adamw(SCHEDULE, eps=0.01, weight_decay=0.5, mask=matrices)


@pytest.mark.parametrize("boxed", [False, True], ids=["plain", "partitioned"])
def test_flaxs_train_state_follows_optax(boxed):
    init = linen.initializers.ones
    model = linen.Dense(
        8, kernel_init=linen.with_partitioning(init, ("x", None)) if boxed else init
    )
    params = model.init(jax.random.key(0), X)

    def trained(tx):
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        loss = lambda p: jnp.square(model.apply(p, X) - 1).mean()  # noqa: E731
        step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params)))
        return functools.reduce(lambda state, _: step(state), range(4), state).params

    assert_trees_close(
        trained(gpuopt.jax.as_optax(decaying_matrices(params))), trained(optax_twin()), 1e-5
    )


@pytest.mark.parametrize("rules", ["mapped", "dict"])
def test_nnx_optimizer_follows_optax(rules):
    def trained(make_tx):
        model = nnx.Sequential(
            nnx.Linear(32, 8, rngs=nnx.Rngs(0)), nnx.Linear(8, 1, rngs=nnx.Rngs(1))
        )
        optimizer = nnx.Optimizer(model, make_tx(nnx.state(model, nnx.Param)), wrt=nnx.Param)
        return trained_leaves(model, optimizer, X, steps=4)

    def ours(params):
        return gpuopt.jax.as_optax(
            decaying_matrices(params if rules == "mapped" else nnx.to_pure_dict(params))
        )

    assert_trees_close(trained(ours), trained(lambda _: optax_twin()), 1e-5)


def through_flax(saved, template, folder):
    return serialization.from_bytes(template, serialization.to_bytes(saved))


def through_orbax(saved, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", template)


@pytest.mark.parametrize("through", [through_flax, through_orbax])
@pytest.mark.parametrize(("dtype", "options"), FORMATS[:5])
def test_the_state_saves_and_resumes_to_the_bit(tmp_path, through, dtype, options):
    rules = {"body": {"w": AdamW(SCHEDULE), "b": NAdam()}, "head": SGD()}
    saved = stepped(rules, 2, dtype, max_grad_norm=1.0, **options)
    params, state = through(saved, stepped(rules, 0, dtype, max_grad_norm=1.0, **options), tmp_path)
    assert_trees_equal((params, state), saved)
    resumed = gpuopt.jax.step(rules, params, tree(3, dtype), state)
    assert_trees_equal(resumed, stepped(rules, 3, dtype, max_grad_norm=1.0, **options))


@pytest.mark.parametrize("start", [1e-3, 0.3])
def test_a_schedule_that_ends_a_rounding_below_zero_ends_at_zero(start):
    def schedule(count):
        return jnp.where(count < 2, start, -start * 2.0**-24)

    for rule in (SGD(schedule, weight_decay=schedule), SGD(optax.linear_schedule(start, 0, 7))):
        step = jax.jit(functools.partial(gpuopt.jax.step, rule), donate_argnums=(0, 2))
        params, state, seen = jnp.ones(3), gpuopt.jax.init(rule, jnp.ones(3)), []
        for _ in range(10):
            params, state = step(params, jnp.ones(3), state)
            seen.append(params.tolist())
        assert seen[7] == seen[9] != seen[0]


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
def test_the_manuals_accumulation_goes_on_after_a_bad_gradient(bad):
    (line,) = re.findall(r"^accumulating = (.*)", (ROOT / "docs/jax.md").read_text(), re.MULTILINE)
    tx = eval(line, {"optax": optax, "tx": gpuopt.jax.as_optax(SGD(1.0), max_grad_norm=10.0)})
    params = jnp.zeros(2)
    state = tx.init(params)
    for step in range(13):
        updates, state = tx.update(jnp.array([1, bad if step == 5 else 1.0]), state, params)
        params = optax.apply_updates(params, updates)
    assert params.tolist() == [-3, -3]


@pytest.mark.parametrize("made_for", ["a schedule", "a number"])
def test_a_schedule_counts_steps_in_which_leaves_take_turns(made_for):
    rule, params = SGD(lambda count: 1.0 + count), [jnp.zeros(()), jnp.zeros(())]
    first = gpuopt.jax.init(rule if made_for == "a schedule" else SGD(), params, max_grad_norm=9)
    state, step = first, jax.jit(functools.partial(gpuopt.jax.step, rule))
    for grads in ([1.0, None], [None, 1.0], [jnp.nan, None], [1.0, None], [None, 1.0]):
        params, state = step(params, grads, state)
        state = serialization.from_bytes(first, serialization.to_bytes(state))
    assert params == [-4, -6] and state.counts.tolist() == [2, 2]
    if made_for == "a schedule":
        assert jax.tree.structure(state) == jax.tree.structure(first)
