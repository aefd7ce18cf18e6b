"""Loads a checkpoint into the arrays that their owner, or a captured graph, goes on using."""

import dataclasses
from collections.abc import Sequence
from numbers import Real
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.spec.rule import Rule
from gpuopt.state.entry import Entry
from gpuopt.state.parameter import Parameter


def keeping_array_numbers(
    own: Sequence[Rule], saved: Sequence[Rule]
) -> tuple[list[Rule], list[tuple[Array, float]]]:
    """The saved rules with our hyperparameters that are arrays, and the value for each array."""
    values: dict[int, tuple[Array, float]] = {}

    def kept(name: str, ours: Any, theirs: Any) -> Any:
        if isinstance(ours, tuple):
            return tuple(kept(name, *pair) for pair in zip(ours, theirs, strict=True))
        if isinstance(ours, Real) or not hasattr(ours, "shape"):
            return theirs
        if values.setdefault(id(ours), (ours, theirs))[1] != theirs:
            several = "rates" if name == "lr" else "values"
            raise ValueError(
                f"the checkpoint has several {several} for rules that share one {name} array"
            )
        return ours

    made: dict[tuple[int, int], Rule] = {}
    for ours, theirs in zip(own, saved, strict=True):
        if (id(ours), id(theirs)) not in made:
            names = ours.__match_args__
            fields = {n: kept(n, getattr(ours, n), getattr(theirs, n)) for n in names}
            made[id(ours), id(theirs)] = dataclasses.replace(theirs, **fields)
    rules = [made[id(ours), id(theirs)] for ours, theirs in zip(own, saved, strict=True)]
    return rules, list(values.values())


def _kind(array: Array) -> object:
    library = arrays.library_for(array.__class__)
    view = library and library.view(array)
    return view and (library, view.shape, view.dtype, view.device)


def move_into(param: Parameter, old: Entry, new: Entry) -> None:
    """Gives `new` the arrays of `old`, with its own values, wherever the format is the same."""
    for key in old.keys() & param.state_keys():
        if _kind(old[key]) == _kind(new[key]):
            arrays.assign(old[key], new[key])
            new[key] = old[key]
