"""Teaches `flax.serialization` our state, which it would otherwise take for one opaque leaf."""

import dataclasses
from typing import Any

from gpuopt.jax.state import State

_ARRAYS = [field.name for field in dataclasses.fields(State) if not field.metadata.get("static")]


def register_with_flax() -> None:
    try:
        from flax import serialization
    except Exception:  # It is missing, or does not suit this JAX. Nothing else here needs it.
        return

    def arrays_of(state: State) -> dict[str, Any]:
        return {name: getattr(state, name) for name in _ARRAYS}

    def save(state: State) -> Any:
        return serialization.to_state_dict(arrays_of(state))

    def restore(state: State, saved: dict[str, Any]) -> State:
        return dataclasses.replace(state, **serialization.from_state_dict(arrays_of(state), saved))

    serialization.register_serialization_state(State, save, restore, override=True)
