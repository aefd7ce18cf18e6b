"""gpuopt's step as an optax transformation."""

import sys
from typing import TYPE_CHECKING, Any, Unpack

import jax
import jax.numpy as jnp

from gpuopt.jax.state import State, check_packed, init
from gpuopt.jax.stepping import step
from gpuopt.options import Keywords, options_from
from gpuopt.trees import Tree

if TYPE_CHECKING:
    import optax


def _difference(old: jax.Array, new: jax.Array) -> jax.Array:
    """What `optax.apply_updates` must add. In 16 bits the sum would lose our rounding."""
    wide = jnp.promote_types(new.dtype, jnp.float32)
    return jnp.where(new == old, 0, new.astype(wide) - jnp.asarray(old, wide))  # Spares infinities.


def _unboxed(params: Tree) -> Tree:
    """nnx.Optimizer passes Variables to `init`, but their bare arrays to `update`."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())

    def is_box(node: Any) -> bool:
        return isinstance(node, variable)

    return jax.tree.map(lambda x: x.get_value() if is_box(x) else x, params, is_leaf=is_box)


def as_optax(
    rule: Tree, *, packed: bool = False, **options: Unpack[Keywords]
) -> "optax.GradientTransformation":
    """For a rule or a tree of rules. Its `update` needs `params`, and comes last in a chain."""
    import optax

    options_from("gpuopt.jax.as_optax", options)
    check_packed(packed)

    def update(updates: Tree, state: State, params: Tree = None) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("gpuopt.jax.as_optax needs params: call update(grads, state, params)")
        new_params, state = step(rule, params, updates, state)
        return jax.tree.map(_difference, params, new_params), state

    return optax.GradientTransformation(
        lambda params: init(rule, _unboxed(params), packed=packed, **options), update
    )
