"""One step as a pure function."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from gpuopt.errors import ArrayValueError, Naming
from gpuopt.jax import calls, partitioning
from gpuopt.jax.norm import varying_axes
from gpuopt.jax.packing import Entry, Packed, Place
from gpuopt.jax.rule_trees import rule_of_each
from gpuopt.jax.state import (
    ScheduledState,
    State,
    check_options,
    counting_steps,
    entry_arrays,
    format_of,
    has_schedule,
    is_sharded,
    named_leaves,
    refuse_sharding,
    steps_taken,
)
from gpuopt.options import Keywords, Options, options_from
from gpuopt.spec import formats
from gpuopt.spec.formats import EIGHT_BIT, Format
from gpuopt.spec.rule import Rule, distinct_rules
from gpuopt.spec.state import StateArray
from gpuopt.trees import Tree


def _check_entry(
    declared: list[StateArray], entry: Entry, param: jax.Array, format: Format
) -> None:
    found = {key: (array.dtype.name, array.shape) for key, array in entry.items()}
    needed = {array.key: (array.dtype, array.shape(param.shape, format)) for array in declared}
    in_8bit = format.state == EIGHT_BIT
    row = math.prod(param.shape[1:]) if param.ndim > 1 else param.size
    if in_8bit and varying_axes(param) and (found != needed or row % formats.SCALE_BLOCK):
        raise ArrayValueError(
            "an array is sharded in a way that splits the blocks of state_dtype='8bit'"
        )
    if found != needed:
        raise ArrayValueError(f"an array needs state {needed} for this rule, but has {found}")


def _checked(
    options: Options, rule: Rule, name: str, param: Any, grad: Any, entry: Entry
) -> tuple[list[StateArray], jax.Array]:
    """The arrays of the leaf's state, and its gradient as the kernels take it."""
    if any(isinstance(array, Place) for array in entry.values()) and is_sharded(param):
        refuse_sharding(name)
    format = format_of(
        rule, param, options, blocks=any(slot.codes_key in entry for slot in rule.slots)
    )
    declared = entry_arrays(rule, format)
    _check_entry(declared, entry, param, format)
    grad = jnp.asarray(grad)
    if grad.shape != param.shape:
        raise ArrayValueError(
            f"an array has shape {param.shape}, but its gradient has {grad.shape}"
        )
    with Naming(f"the gradient of {name}"):
        grad = grad.astype(formats.kernel_grad_dtype(format.weight, grad.dtype.name))
    if extra := varying_axes(grad) - varying_axes(param):
        raise ArrayValueError(
            f"an array is replicated over {set(extra)}, but its gradient is not: "
            "average it with pmean"
        )
    if missing := varying_axes(param) - varying_axes(grad):
        grad = jax.lax.pcast(grad, tuple(missing), to="varying")
    return declared, grad


def _spread_none(grad: Any, params: Tree) -> Any:
    return jax.tree.map(lambda _: None, params) if grad is None else grad


def step(
    rule: Tree, params: Tree, grads: Tree, state: State, **options: Unpack[Keywords]
) -> tuple[Tree, State]:
    """The new parameters and state: in place, if they are donated to `jax.jit`.

    `rule` may be a tree of rules, whose `lr` and `weight_decay` may be traced or schedules.
    A gradient of None leaves its parameter alone. Keywords replace those of `init`, for this step.
    """
    return advance(rule, params, grads, state, options, emits=False)


def advance(
    rule: Tree, params: Tree, grads: Tree, state: State, options: Mapping[str, Any], *, emits: bool
) -> tuple[Tree, State]:
    """If it `emits`, it returns the parameters' changes in their place."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from gpuopt.jax.init, not be a {type(state).__name__}")
    chosen = options_from("gpuopt.jax.step", options, state.options)
    rules = rule_of_each(rule, params)
    check_options(rules, chosen)
    names, weights, structure = named_leaves(params)
    if (state.counts.dtype, state.counts.shape) != (jnp.int32, (len(weights),)):
        raise ValueError(
            f"state.counts must be int32[{len(weights)}], not {jax.typeof(state.counts)}"
        )
    packed = state.entries if isinstance(state.entries, Packed) else None
    if packed:
        packed.check()
    try:
        grads = jax.tree.map(_spread_none, grads, params, is_leaf=lambda grad: grad is None)
        gradients = structure.flatten_up_to(grads)
        entries = packed.entries(structure) if packed else structure.flatten_up_to(state.entries)
    except ValueError as error:
        raise ValueError(f"grads or state is not nested like params: {error}") from error
    active = [k for k, grad in enumerate(gradients) if grad is not None]
    distinct, group_of = distinct_rules([rules[k] for k in active])
    leaves, states = [], []
    for k, group in zip(active, group_of, strict=True):
        with Naming(names[k]):
            declared, gradients[k] = _checked(
                chosen, rules[k], names[k], weights[k], gradients[k], entries[k]
            )
        own = [entries[k][array.key] for array in declared]
        leaves.append(
            calls.Leaf(k, group, tuple(declared), tuple(x for x in own if isinstance(x, Place)))
        )
        states.append([x for x in own if not isinstance(x, Place)])

    if len(active) < len(weights) and has_schedule(rules):
        state = counting_steps(state)
    steps, groups = steps_taken(state), tuple(map(calls.packed_group, distinct))
    plan = calls.Plan(tuple(leaves), groups, chosen.max_grad_norm or 0, chosen.seed, emits)
    zero, flat = jnp.zeros((), state.grad_norm.dtype), packed.flat if packed else {}
    norm, counts, flat, outputs, states = partitioning.run(
        plan,
        chosen.clip_group,
        [calls.rate_and_decay(own_rule, steps) for own_rule in distinct],
        [gradients[k] for k in active],
        calls.Arrays(zero, state.counts, flat, [weights[k] for k in active], states),
    )
    is_taken = jnp.isfinite(norm)
    if emits:  # A skipped step writes nothing.
        weights = [
            w if g is not None else jnp.zeros_like(w)
            for w, g in zip(weights, gradients, strict=True)
        ]
        outputs = [jnp.where(is_taken, x, 0) for x in outputs] if chosen.max_grad_norm else outputs
    for leaf, output, own in zip(leaves, outputs, states, strict=True):
        weights[leaf.position] = output
        if own:
            entries[leaf.position] = {a.key: x for a, x in zip(leaf.declared, own, strict=True)}
    nested = packed.replaced(structure, entries, flat) if packed else structure.unflatten(entries)
    state = dataclasses.replace(
        state,
        entries=nested,
        counts=counts,
        grad_norm=norm,
        skipped_steps=state.skipped_steps + ~is_taken,
    )
    if isinstance(state, ScheduledState):
        state = dataclasses.replace(state, steps=steps + is_taken)
    return structure.unflatten(weights), state
