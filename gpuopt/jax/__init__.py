"""The JAX front end: pure functions on pytrees, through XLA's FFI. See docs/jax.md."""

from gpuopt.jax.serialization import register_with_flax
from gpuopt.jax.state import State, init, master_weights, pack, state_specs, unpack
from gpuopt.jax.stepping import step
from gpuopt.jax.transformation import as_optax

__all__ = ["State", "as_optax", "init", "master_weights", "pack", "state_specs", "step", "unpack"]

register_with_flax()
