"""Trees of rules, schedules, optax and flax, as a JAX user meets them."""

import functools

import pytest

# First, since it sets up XLA.
from tests.frontends.test_jax import assert_trees_close, random_tree

# isort: split
import jax
import jax.numpy as jnp
import optax

import gpuopt.jax
from gpuopt.rules import SGD, AdamW, Lion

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
