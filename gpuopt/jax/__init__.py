"""The JAX front end: pure functions on pytrees, through XLA's FFI. See docs/jax.md."""

from gpuopt.jax.state import State, init, master_weights, state_specs
from gpuopt.jax.stepping import step

__all__ = ["State", "init", "master_weights", "state_specs", "step"]
