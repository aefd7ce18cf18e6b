"""Keeps alive what captured graphs read and write, since a graph holds only addresses."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from gpuopt import arrays
from gpuopt.arrays import Library
from gpuopt.dispatch.runner import Loaded


@dataclass(eq=False)
class _Kept:
    objects: list[Any]


class Captures:
    """True while a graph of this optimizer's step may still be replayed."""

    def __init__(self) -> None:
        self._live: weakref.WeakSet[_Kept] = weakref.WeakSet()
        self._without_a_graph: list[_Kept] = []

    def __bool__(self) -> bool:
        return bool(self._live)

    def keep(self, loaded: Loaded, tables: object) -> None:
        """For as long as the graph lives, or this object where the library does not name it."""
        library = loaded.engines[0].library
        self._live.add(kept := _Kept(_arrays_of(loaded, library)))
        if (graph := library.capturing_graph()) is None:
            self._without_a_graph.append(kept)
        else:
            vars(graph).setdefault("_gpuopt_keeps", []).append((kept, tables))


def check_graph_can_follow(changed_keywords: Iterable[str]) -> None:
    for key in changed_keywords:
        raise ValueError(
            f"the checkpoint has another {key} than the one for which a step was captured: load "
            f"it before the capture, or set {key} to have it converted"
        )


def _arrays_of(loaded: Loaded, library: Library) -> list[Any]:
    request, found = loaded.request, []
    for param, grad, entry in zip(request.params, request.grads, request.states, strict=True):
        if grad is not None:
            found += [param, *entry.values()]
    if not library.graphs_own_temporaries:
        found += request.grads
        for tensor in loaded.work.admitted.values():
            found += [tensor.grad, tensor.keys, *tensor.written.values()]
    return [own.alias(x) for x in found if (own := arrays.library_for(x.__class__))]
