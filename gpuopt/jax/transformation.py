"""gpuopt's step as an optax transformation."""

import dataclasses
import sys
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp

from gpuopt.jax import callers
from gpuopt.jax.packing import Packed
from gpuopt.jax.state import State, check_packed, counting_steps, has_schedule, init
from gpuopt.jax.stepping import advance
from gpuopt.options import Keywords, options_from
from gpuopt.trees import Tree

if TYPE_CHECKING:
    import optax


def _is_box(node: Any) -> bool:
    """nnx.Optimizer passes Variables to `init`, but their bare arrays to `update`."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _unboxed(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.get_value() if _is_box(x) else x, tree, is_leaf=_is_box)


def _structure(tree: Tree) -> Any:
    return jax.tree.structure(tree)


def _like(boxed: Tree, bare: Tree) -> Tree:
    return _structure(boxed).unflatten(jax.tree.leaves(bare))


def _boxed_like(param: Any, entry: dict[str, Any]) -> dict[str, Any]:
    """A Variable's annotations, such as its sharding, pass to the arrays that they fit."""
    if not _is_box(param):
        return entry
    return {key: _like(param, x) if x.ndim >= param.ndim else x for key, x in entry.items()}


def _nested_entries(state: State) -> Tree:
    return state.entries.loose if isinstance(state.entries, Packed) else state.entries


def _with_nested_entries(state: State, nested: Tree) -> State:
    is_packed = isinstance(state.entries, Packed)
    entries = dataclasses.replace(state.entries, loose=nested) if is_packed else nested
    return dataclasses.replace(state, entries=entries)


def _trained(params: Tree, state: State) -> Tree:
    """equinox makes state for a model's arrays alone, and then passes the whole model."""
    try:
        return jax.tree.map(lambda p, e: None if e is None else p, params, _nested_entries(state))
    except (AttributeError, ValueError):  # The step says what is wrong.
        return params


def _in_dtype_of(change: jax.Array, grad: Any) -> jax.Array:
    """As optax's own, which its wrappers rely on."""
    return change.astype(jnp.result_type(change, grad))


def as_optax(
    rule: Tree, *, packed: bool = False, **options: Unpack[Keywords]
) -> "optax.GradientTransformationExtraArgs":
    """For a rule or a tree of rules. Its `update` needs `params`."""
    import optax

    options_from("gpuopt.jax.as_optax", options)
    check_packed(packed)

    def start(params: Tree) -> State:
        if callers.is_placeholder(params):
            callers.check_walk(packed=packed)
            state = init((), params, **options)
            return counting_steps(state) if has_schedule(jax.tree.leaves(rule)) else state
        state = init(rule, _unboxed(params), packed=packed, **options)
        nested = jax.tree.map(_boxed_like, params, _nested_entries(state), is_leaf=_is_box)
        return _with_nested_entries(state, nested)

    def update(updates: Tree, state: State, params: Tree = None, **_: Any) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("gpuopt.jax.as_optax needs params: call update(grads, state, params)")
        bare, grads = _unboxed(state), _unboxed(updates)
        trained = _trained(_unboxed(params), bare)
        changes, new = advance(rule, trained, grads, bare, {}, emits=True)
        if any(change.dtype.itemsize == 2 for change in jax.tree.leaves(changes)):
            callers.check_comes_last()
        if _structure(changes) == _structure(grads):
            changes = _like(updates, jax.tree.map(_in_dtype_of, changes, grads))
        return changes, _like(state, new) if _structure(new) == _structure(bare) else new

    return optax.GradientTransformationExtraArgs(start, update)
