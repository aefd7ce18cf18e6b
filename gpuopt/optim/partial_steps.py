"""Refuses to clip a step for which a wrapper has hidden some of the groups."""

from collections.abc import Sequence
from typing import Any


class WholeStepCheck:
    """DeepSpeed's ZeRO steps once for each group, and each step would see only that group's norm.

    Its first two stages swap the list of groups for a shorter one. Its third empties the others.
    """

    def __init__(self) -> None:
        self._list: Sequence[dict[str, Any]] = []
        self._filled: set[int] = set()  # The ids of its groups that held parameters.

    def note(self, param_groups: Sequence[dict[str, Any]]) -> None:
        self._list = param_groups
        self._filled = {id(group) for group in param_groups if group["params"]}

    def check(self, param_groups: Sequence[dict[str, Any]]) -> None:
        if param_groups is self._list and all(group["params"] for group in param_groups):
            return
        shown = {id(group) for group in param_groups if group["params"]}
        if shown and shown < self._filled.intersection(map(id, self._list)):
            raise RuntimeError(
                "max_grad_norm needs all groups in one step, but some have been set aside, as "
                "DeepSpeed's ZeRO does: use its gradient_clipping instead. To drop a group for "
                "good, use `del optimizer.param_groups[index]`"
            )
        self.note(param_groups)
