"""Refuses the step of an ordinary optimizer whose gradients a step inside backward has freed.

A wrapper lists the same parameters, but calls the inner optimizer's `step()` within its own.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gpuopt.optim import groups
from gpuopt.optim.backward.buckets import Member

_records: "weakref.WeakSet[FreedGradients]" = weakref.WeakSet()


class FreedGradients:
    """Those of one optimizer's latest step."""

    def __init__(self) -> None:
        self._members: Iterable[Member] = ()
        self.strangers: set[int] = set()  # In their `step()`, and yet to call this optimizer's.

    def note(self, members: Iterable[Member]) -> None:
        self._members = members
        _hook_every_step()
        _records.add(self)

    def forget(self) -> None:
        self._members = ()

    def check(self, other: torch.optim.Optimizer) -> None:
        listed = (param for group in other.param_groups for param in group["params"])
        lacking = {id(p): k for k, p in enumerate(listed) if p.requires_grad and p.grad is None}
        for member in self._members if lacking else ():
            if (position := lacking.get(id(member.param))) is not None:
                raise RuntimeError(
                    f"{type(other).__name__}.step() found no gradient for "
                    f"{groups.Names(other.param_groups)(position)}, since an optimizer with "
                    "step_in_backward has used and freed it: give each weight to one optimizer"
                )


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for record in _records:
            record.strangers.add(id(optimizer))


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        for record in list(_records):
            if id(optimizer) in record.strangers:
                record.strangers.remove(id(optimizer))
                record.check(optimizer)


@functools.cache
def _hook_every_step() -> None:
    """For good: torch may be walking its hooks when the last record is collected."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
