"""Loads a checkpoint into the arrays that their owner, or a captured graph, goes on using."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.dispatch.captures import check_holds
from gpuopt.optimizer.rule_trees import map_pairs
from gpuopt.spec.formats import dtype_name_of
from gpuopt.spec.rule import Rule
from gpuopt.state.entry import Entry
from gpuopt.state.loading import Load, Loaded, is_held_once, is_unseen, spare_arrays
from gpuopt.state.parameter import Parameter


def keeping_array_numbers(
    own: Sequence[Rule], saved: Sequence[Rule], *, is_captured: bool
) -> tuple[list[Rule], list[tuple[Array, float]]]:
    """The saved rules with our rates that are arrays, and the value to write into each array.

    After a capture the same goes for every hyperparameter.
    """
    values: dict[int, tuple[Array, float]] = {}

    def kept(name: str, ours: Any, theirs: Any) -> Any:
        if isinstance(ours, tuple):
            return tuple(kept(name, *pair) for pair in zip(ours, theirs, strict=True))
        library = arrays.library_for(ours.__class__)
        if not library or not (is_captured or name == "lr"):
            return theirs
        if not library.view(ours).writable:
            raise ValueError(f"{name} is a read-only array, but a load writes into it")
        if is_captured:
            check_holds(name, dtype_name_of(ours), theirs)
        elif "int" in dtype_name_of(ours) and theirs % 1:
            raise ValueError(
                f"{name} is an array of integers, which cannot hold the saved {theirs}"
            )
        if values.setdefault(id(ours), (ours, theirs))[1] != theirs:
            several = "rates" if name == "lr" else "values"
            raise ValueError(
                f"the checkpoint has several {several} for rules that share one {name} array"
            )
        return ours

    def merged(ours: Rule, theirs: Rule) -> Rule:
        fields = {n: kept(n, getattr(ours, n), getattr(theirs, n)) for n in ours.__match_args__}
        return dataclasses.replace(theirs, **fields)

    return map_pairs(merged, own, saved), list(values.values())


def check_formats(params: Sequence[Parameter], captured: Sequence[Entry]) -> None:
    for param, live in zip(params, captured, strict=True):
        for array in param.state_arrays:
            value = live.get(array.key)
            has_shape = getattr(value, "shape", None) == param.shapes_of(array)[0]
            if not (has_shape and param.can_use(array, value)):
                raise ValueError(
                    f"A captured graph holds the state of {param.name} in another format than "
                    "this optimizer's: load before the capture, or give its keywords to init"
                )


def load_of(
    params: Sequence[Parameter], saved: Sequence[Entry], state: Any, *, is_replayed: bool
) -> Load:
    """It overwrites the arrays of `state` that a graph uses, or that nothing else holds."""
    loaded, is_own = [], is_held_once(vars(state), "entries")
    for k, (param, entry) in enumerate(zip(params, saved, strict=True)):
        spare = {}
        if is_replayed or (is_own and is_held_once(state.entries, k)):
            is_free = is_unseen if not is_replayed else lambda live, key: True
            spare = spare_arrays(param, state.entries[k], is_free)
        loaded.append(Loaded(param, entry, {}, spare))
    return Load(loaded)


def move_into(params: Sequence[Parameter], old: Sequence[Entry], new: Sequence[Entry]) -> None:
    """Gives the new entries the old ones' arrays, with their own values."""
    for param, live, loaded in zip(params, old, new, strict=True):
        for key in param.state_keys():
            if live[key] is not loaded[key]:
                arrays.assign(live[key], loaded[key])
                loaded[key] = live[key]
