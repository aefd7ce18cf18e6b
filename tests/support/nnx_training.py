"""A few steps of a flax nnx model, as its users write them."""

import jax
import jax.numpy as jnp
from flax import nnx


def trained_leaves(model, optimizer, inputs, steps):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.square(m(inputs) - 1).mean())(model))

    for _ in range(steps):
        step(model, optimizer)
    return jax.tree.leaves(nnx.state(model))
