"""Teaches `flax.serialization` our state, which it would otherwise take for one opaque leaf."""

import dataclasses
from typing import Any

from gpuopt.jax.packing import Packed
from gpuopt.jax.state import ScheduledState, State, counting_steps


def _arrays_of(node: State | Packed) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(node) if not field.metadata.get("static")]
    return {field.name: getattr(node, field.name) for field in fields}


def register_with_flax() -> None:
    try:
        from flax import serialization
    except Exception:  # It is missing, or does not suit this JAX. Nothing else here needs it.
        return

    def save(node: State | Packed) -> Any:
        return serialization.to_state_dict(_arrays_of(node))

    def restore(node: State | Packed, saved: dict[str, Any]) -> State | Packed:
        if isinstance(node, State) and "steps" in saved:
            node = counting_steps(node)
        elif isinstance(node, ScheduledState):  # 0.2.0 saved no such count.
            saved = {"steps": saved["counts"].max(initial=0), **saved}
        return dataclasses.replace(node, **serialization.from_state_dict(_arrays_of(node), saved))

    for kind in (State, ScheduledState, Packed):
        serialization.register_serialization_state(kind, save, restore, override=True)
