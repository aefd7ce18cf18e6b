"""Refuses the uses of `as_optax` that would be wrong. Only optax's own frames show them."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def _optax_frames() -> Iterator[tuple[str, dict[str, Any]]]:
    """The qualified name and the locals of each, from the innermost."""
    frame: FrameType | None = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname, frame.f_locals


def _is_masked(update: Any) -> bool:
    return getattr(update, "__qualname__", "").startswith(("masked.", "freeze."))


def check_comes_last() -> None:
    """An update of a 16-bit weight is a few whole units of its last place, most often 0 or 1."""
    is_masked = False
    for name, own in _optax_frames():
        is_masked |= name.startswith("masked.")
        if name.startswith("chain."):
            later = own["update_fns"][len(own["new_state"]) + 1 :]
        elif name.startswith("named_chain."):
            later = [tx.update for _, tx in own["transforms"][len(own["new_state"]) + 1 :]]
        else:
            continue
        # A chain of masked transformations gives each its own leaves.
        if not all(is_masked and _is_masked(update) for update in later):
            raise ValueError(
                "With 16-bit parameters, as_optax must come last in a chain: its updates are "
                "already rounded, and scaled down they would be lost. Give the rule its rate as a "
                "schedule, or through optax.inject_hyperparams"
            )


def is_placeholder(params: Any) -> bool:
    """tree_map_params passes one to `init`, to learn where the state follows the parameters."""
    return type(params).__name__ == "_ParamsPlaceholder"


def check_walk(*, packed: bool) -> None:
    if packed:
        raise ValueError("tree_map_params cannot walk packed state: leave out packed=True")
    for name, own in _optax_frames():
        if name == "tree_map_params" and own["rest"] and own["is_leaf"] is None:
            raise ValueError(
                "as_optax keeps a dict of arrays for each parameter, which tree_map_params cannot "
                "pair with further trees: for specs, use gpuopt.jax.state_specs(state, specs)"
            )
