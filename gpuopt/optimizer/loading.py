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


def _kind(array: Array) -> object:
    library = arrays.library_for(array.__class__)
    view = library and library.view(array)
    return view and (library, view.shape, view.dtype, view.device)


def move_into(params: Sequence[Parameter], old: Sequence[Entry], new: Sequence[Entry]) -> None:
    """Gives the new entries the old ones' arrays, with their own values, or changes nothing."""
    places = []
    for param, live, loaded in zip(params, old, new, strict=True):
        for key in param.state_keys():
            if _kind(live.get(key)) != _kind(loaded[key]):
                raise ValueError(
                    f"A captured graph holds the state of {param.name} in another format than "
                    "this optimizer's: load before the capture, or give its keywords to init"
                )
            places.append((live[key], loaded, key))
    for array, loaded, key in places:
        arrays.assign(array, loaded[key])
        loaded[key] = array
