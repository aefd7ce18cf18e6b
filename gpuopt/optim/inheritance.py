"""Lets a group's unset `state_dtype` and `master_weights` follow the state that it is given."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gpuopt.optim import groups
from gpuopt.optim.checkpoints import DEFAULT_SEED
from gpuopt.options import FORMAT_KEYS
from gpuopt.spec.rule import Rule
from gpuopt.state.inherited import Held, inherited_keywords


def _is_asked_to_preserve() -> bool:
    """Inside `torch.optim.preserve_state_dtype_on_load()`, which torch 2.16 has."""
    variable = getattr(sys.modules.get("torch.optim._utils"), "_preserve_state_dtype_on_load", None)
    return bool(variable and variable.get())


class Inheritance:
    def __init__(self, rule_type: type[Rule]) -> None:
        self._rule_type = rule_type
        self._inherited: dict[tuple[int, str], Any] = {}  # By group and keyword.
        # The groups in which a framework or a wrapper may have put state since our last step.
        self.unseen: list[dict[str, Any]] = []

    def _changes(
        self, index: int, group: Mapping[str, Any], entries: Sequence[Any], **trust: bool
    ) -> dict[tuple[int, str], Any]:
        rule = groups.rule_of(self._rule_type, group)
        held = [
            Held(rule, param, entry if isinstance(entry, Mapping) else {})
            for param, entry in zip(group["params"], entries, strict=True)
        ]
        wanted = inherited_keywords(held, **trust)
        return {
            (index, key): wanted.get(key)
            for key in FORMAT_KEYS
            if group.get(key) in (None, self._inherited.get((index, key)))
            and group.get(key) != wanted.get(key)
        }

    def of_checkpoint(
        self, loaded_groups: Sequence[Mapping[str, Any]], state_dict: Mapping[str, Any]
    ) -> dict[tuple[int, str], Any]:
        """What a load changes. As in torch, a checkpoint of torch's takes our formats."""
        changes: dict[tuple[int, str], Any] = {}
        preserves = _is_asked_to_preserve()
        for index, (group, saved) in enumerate(
            zip(loaded_groups, state_dict["param_groups"], strict=True)
        ):
            entries = [state_dict["state"].get(k) for k in saved["params"]]
            was_set = preserves or "state_dtype" in saved
            is_ours = was_set or "seed" in saved or DEFAULT_SEED in saved
            if any(entries):
                changes |= self._changes(index, group, entries, widen=is_ours, narrow=was_set)
        return changes

    def note(self, changes: Mapping[tuple[int, str], Any]) -> None:
        """They remain unset as far as the next checkpoint is concerned."""
        self._inherited |= changes

    def follow_unseen(
        self, param_groups: Sequence[dict[str, Any]], state: Mapping[Any, Any]
    ) -> None:
        unseen, self.unseen = set(map(id, self.unseen)), []
        for index, group in enumerate(param_groups):
            entries = list(map(state.get, group["params"])) if id(group) in unseen else []
            if any(entries):
                changes = self._changes(index, group, entries, widen=True, narrow=True)
                changes = {place: value for place, value in changes.items() if value}
                apply(changes, param_groups)
                self.note(changes)


def apply(changes: Mapping[tuple[int, str], Any], param_groups: Sequence[dict[str, Any]]) -> None:
    for (index, key), value in changes.items():
        param_groups[index][key] = value
