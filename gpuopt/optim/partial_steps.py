"""Refuses to clip a step for which a wrapper has hidden some of the groups."""

from collections.abc import Sequence
from typing import Any


class WholeStepCheck:
    """DeepSpeed's ZeRO steps once for each group, and each step would see only that group's norm.

    Its first two stages swap the list of groups for a shorter one. Its third empties the others.
    """

    def __init__(self) -> None:
        self._list: Sequence[dict[str, Any]] = []
        self._sizes: list[int] = []  # Of its groups, when they last held parameters.

    def note(self, param_groups: Sequence[dict[str, Any]]) -> None:
        earlier = self._sizes + [0] * len(param_groups)
        self._list = param_groups
        self._sizes = [len(group["params"]) or earlier[k] for k, group in enumerate(param_groups)]

    def check(self, param_groups: Sequence[dict[str, Any]], user: str = "max_grad_norm") -> None:
        sizes = [len(group["params"]) for group in param_groups]
        if param_groups is self._list and sizes == self._sizes:
            return
        if param_groups is self._list and len(sizes) == len(self._sizes):
            is_hidden = any(old and not new for old, new in zip(self._sizes, sizes, strict=True))
        else:
            is_hidden = set(map(id, param_groups)) < set(map(id, self._list))
        if is_hidden and 0 < sum(sizes) < sum(self._sizes):
            raise RuntimeError(
                f"{user} needs all groups in one step, but some have been set aside, as "
                "DeepSpeed's ZeRO does: use its gradient_clipping instead. To drop a group for "
                "good, use `del optimizer.param_groups[index]`"
            )
        if any(sizes):
            self._list, self._sizes = param_groups, sizes
