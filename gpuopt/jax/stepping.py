"""One step as a pure function."""

import dataclasses
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from gpuopt.errors import ArrayValueError, Naming
from gpuopt.jax import calls
from gpuopt.jax.norm import global_norm, varying_axes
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
from gpuopt.spec.rule import Rule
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


def _leaf(
    options: Options, position: int, rule: Rule, name: str, param: Any, grad: Any, entry: Entry
) -> calls.Leaf:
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
    return calls.Leaf(position, rule, grad, [param, *(entry[a.key] for a in declared)], declared)


def _spread_none(grad: Any, params: Tree) -> Any:
    return jax.tree.map(lambda _: None, params) if grad is None else grad


def step(
    rule: Tree, params: Tree, grads: Tree, state: State, **options: Unpack[Keywords]
) -> tuple[Tree, State]:
    """The new parameters and state: in place, if they are donated to `jax.jit`.

    `rule` may be a tree of rules, whose `lr` and `weight_decay` may be traced or schedules.
    A gradient of None leaves its parameter alone. Keywords replace those of `init`, for this step.
    """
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
    leaves, each = [], zip(rules, names, weights, gradients, entries, strict=True)
    for position, (own_rule, name, param, grad, entry) in enumerate(each):
        if grad is not None:
            with Naming(name):
                leaves.append(_leaf(chosen, position, own_rule, name, param, grad, entry))

    norm = jnp.zeros((), state.grad_norm.dtype)
    if chosen.max_grad_norm:
        norm = global_norm([leaf.grad for leaf in leaves], norm, chosen.clip_group)
    flat = packed.flat if packed else {}
    if len(leaves) < len(weights) and has_schedule(rules):
        state = counting_steps(state)
    steps = steps_taken(state)
    counts, flat, updated = calls.update(chosen, norm, steps, state.counts, flat, leaves)
    for leaf, new in zip(leaves, updated, strict=True):
        weights[leaf.position], entries[leaf.position] = new
    nested = packed.replaced(structure, entries, flat) if packed else structure.unflatten(entries)
    is_taken = jnp.isfinite(norm)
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
