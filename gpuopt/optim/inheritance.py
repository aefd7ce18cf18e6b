"""Lets a group's unset `state_dtype` and `master_weights` follow the state that it is given."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gpuopt.optim import groups
from gpuopt.optim.checkpoints import DEFAULT_SEED
from gpuopt.options import FORMAT_KEYS
from gpuopt.spec.formats import dtype_name_of
from gpuopt.spec.rule import Rule
from gpuopt.spec.state import NUMBER_DTYPE
from gpuopt.state.inherited import Held, inherited_keywords


def _is_asked_to_preserve() -> bool:
    """Inside `torch.optim.preserve_state_dtype_on_load()`, which torch 2.16 has."""
    variable = getattr(sys.modules.get("torch.optim._utils"), "_preserve_state_dtype_on_load", None)
    return bool(variable and variable.get())


Changes: TypeAlias = dict[tuple[int, str], Any]  # By group and keyword.


def _entries_of(group: Mapping[str, Any], state: Mapping[Any, Any]) -> list[Mapping[str, Any]]:
    found = map(state.get, group["params"])
    return [entry if isinstance(entry, Mapping) else {} for entry in found]


def _is_ours(saved: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> bool:
    has_our_counts = any(dtype_name_of(entry.get("step")) == NUMBER_DTYPE for entry in entries)
    return has_our_counts or any(key in saved for key in ("seed", DEFAULT_SEED, *FORMAT_KEYS))


def _is_fresh(group: Mapping[str, Any], entries: Sequence[Mapping[str, Any]]) -> bool:
    """Made for a whole group's first step, and not copied in from a checkpoint, as by ZeRO."""
    pairs = zip(group["params"], entries, strict=True)
    is_whole = all(entry or param.grad is None for param, entry in pairs)
    return is_whole and not next(filter(None, entries)).get("step", 0)


class Inheritance:
    def __init__(self, rule_type: type[Rule]) -> None:
        self._rule_type = rule_type
        self.refuses_masters = False  # Not in the groups, where loaders would look for it.
        self._inherited: Changes = {}
        # The groups in which a framework or a wrapper may have put state since our last step.
        self.new_groups: list[dict[str, Any]] = []
        self.was_loaded = False  # torch's loader casts state, so any other dtype is meant.

    def _wanted(
        self, group: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], **trust: bool
    ) -> dict[str, Any]:
        rule = groups.rule_of(self._rule_type, group)
        held = [Held(rule, *pair) for pair in zip(group["params"], entries, strict=True)]
        return inherited_keywords(held, **trust)

    def _changes(self, index: int, group: Mapping[str, Any], wanted: Mapping[str, Any]) -> Changes:
        return {
            (index, key): wanted.get(key)
            for key in (("state_dtype",) if self.refuses_masters else FORMAT_KEYS)
            if group.get(key) in (None, self._inherited.get((index, key)))
            and group.get(key) != wanted.get(key)
        }

    def of_checkpoint(
        self, loaded_groups: Sequence[Mapping[str, Any]], state_dict: Mapping[str, Any]
    ) -> Changes:
        """What a load changes. As in torch, a checkpoint of torch's takes our formats."""
        saved_groups, preserves = state_dict["param_groups"], _is_asked_to_preserve()
        wanted: dict[int, dict[str, Any]] = {}
        for index, (group, saved) in enumerate(zip(loaded_groups, saved_groups, strict=True)):
            if any(entries := _entries_of(saved, state_dict["state"])):
                widen, narrow = _is_ours(saved, entries), "state_dtype" in saved
                wanted[index] = self._wanted(
                    group, entries, widen=widen or preserves, narrow=narrow or preserves
                )
        # A group without state says only that it had a keyword. The others show its value.
        shown = {key: value for keywords in wanted.values() for key, value in keywords.items()}
        changes: Changes = {}
        for index, (group, saved) in enumerate(zip(loaded_groups, saved_groups, strict=True)):
            own = wanted.get(index, {key: shown[key] for key in shown if key in saved})
            if wanted:
                changes |= self._changes(index, group, own)
        return changes

    def note(self, changes: Changes) -> None:
        """They remain unset as far as the next checkpoint is concerned."""
        self._inherited |= changes

    def follow_unseen(
        self, param_groups: Sequence[dict[str, Any]], state: Mapping[Any, Any]
    ) -> None:
        new, was_loaded = set(map(id, self.new_groups)), self.was_loaded
        self.new_groups, self.was_loaded = [], False
        for index, group in enumerate(param_groups):
            if not ((was_loaded or id(group) in new) and any(entries := _entries_of(group, state))):
                continue
            wanted = self._wanted(group, entries, widen=True, narrow=True)
            if wanted and not (was_loaded or _is_fresh(group, entries)):
                wanted = self._wanted(group, entries, widen=_is_ours({}, entries), narrow=False)
            changes = {
                k: value for k, value in self._changes(index, group, wanted).items() if value
            }
            apply(changes, param_groups)
            self.note(changes)


def apply(changes: Changes, param_groups: Sequence[dict[str, Any]]) -> None:
    for (index, key), value in changes.items():
        param_groups[index][key] = value
