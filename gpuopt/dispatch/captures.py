"""Keeps alive what captured graphs read and write, since a graph holds only addresses."""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuopt import arrays
from gpuopt.dispatch.step import Step
from gpuopt.spec.formats import numpy_dtype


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

    def keep(self, step: Step) -> None:
        """For as long as the graph lives, or this object where the library cannot say."""
        self._live.add(kept := _Kept([*_arrays_of(step), *step.graph_memory]))
        if not next(iter(step.engines.values())).library.give_to_graph(kept):
            self._without_a_graph.append(kept)


def check_graph_can_follow(changed_keywords: Iterable[str]) -> None:
    for key in changed_keywords:
        raise ValueError(
            f"the checkpoint has another {key} than the one for which a step was captured: load "
            f"it before the capture, or set {key} to have it converted"
        )


def check_holds(name: str, dtype: str, value: float) -> None:
    """For a hyperparameter that a load must write into the array that a graph reads."""
    if not math.isclose(np.array(value).astype(numpy_dtype(dtype)).item(), value, rel_tol=0.01):
        raise ValueError(
            f"A captured graph reads {name} as {dtype}, which cannot hold the checkpoint's {value}"
        )


def _arrays_of(step: Step) -> list[Any]:
    request = step.request
    found = [*request.shared_sums.factors] if request.shared_sums else []
    for param, grad, entry in zip(request.params, request.grads, request.states, strict=True):
        if grad is not None:
            found += [param, *entry.values()]
            # Held here, a captured backward pass could not reuse its gradients' memory.
            found += [] if arrays.library_of(grad).graphs_own_temporaries else [grad]
    for position, tensor in step.plan.admitted.items():
        is_staged = tensor.grad is not request.grads[position]
        found += [*[tensor.grad] * is_staged, tensor.keys, *tensor.written.values()]
    return [own.alias(x) for x in found if (own := arrays.library_for(x.__class__))]
