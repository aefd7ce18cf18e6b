"""Keeps gpuopt's keywords the same in the options, in `defaults` and in every group."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from gpuopt.options import FORMAT_KEYS, Options
from gpuopt.spec import formats
from gpuopt.spec.rule import TEXTBOOK_FLAGS

# Keywords that hold for a whole optimizer. Every group repeats them, and so does `defaults`.
WHOLE_OPTIMIZER = (
    "backend",
    "max_grad_norm",
    "clip_group",
    "seed",
    "state_device",
    "step_in_backward",
)
KEYWORDS = (*WHOLE_OPTIMIZER, *FORMAT_KEYS)
_UNSET = Options()


def is_placeholder(value: Any) -> bool:
    """`{}` stands in a state dict for a value that is left out. See checkpoints.py."""
    return isinstance(value, dict) and not value


def keywords_in(params: Sequence[Any]) -> dict[str, Any]:
    """The whole-optimizer keywords that come with another optimizer's groups."""
    if not params or not all(isinstance(group, dict) for group in params):
        return {}
    return {
        key: params[0][key]
        for key in WHOLE_OPTIMIZER
        if all(key in group and not is_placeholder(group[key]) for group in params)
    }


def drop_placeholders(group: dict[str, Any]) -> None:
    for key in (*KEYWORDS, *TEXTBOOK_FLAGS, "capturable"):
        if is_placeholder(group.get(key)):
            del group[key]


def has_own_encodings(group: Mapping[str, Any]) -> bool:
    """Whether the group asks for state under keys that torch never saves."""
    state_dtype = formats.state_dtype_name(group.get("state_dtype"))
    return bool(group.get("master_weights")) or state_dtype == formats.EIGHT_BIT


def _only_for_the_whole(key: str) -> ValueError:
    return ValueError(f"{key} can only be set for the whole optimizer, not in one group")


def check_whole_optimizer_keys(group: Mapping[str, Any], options: Options) -> None:
    for key in WHOLE_OPTIMIZER:
        given = group.get(key, own := getattr(options, key))
        if (given.type if isinstance(given, torch.device) else given) != own:
            raise _only_for_the_whole(key)


class OptionsKeeper:
    """Wrappers that forward attributes share this one object, and so one set of options."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._last_groups: list[dict[str, Any]] = []
        self._replaced: dict[str, Any] = {}  # Keywords' values before this step's `set_options`.

    def set_options(
        self, options: Options, param_groups: Sequence[dict[str, Any]], defaults: dict[str, Any]
    ) -> None:
        for key in WHOLE_OPTIMIZER:
            if getattr(options, key) != getattr(self.options, key):
                # ZeRO will write its own copy of the old value back before the next step.
                self._replaced.setdefault(key, getattr(self.options, key))
                for group in param_groups:
                    if key in group:
                        group[key] = getattr(options, key)
        self.options = options
        self.reconcile(param_groups, defaults)

    def reconcile(self, param_groups: Sequence[dict[str, Any]], defaults: dict[str, Any]) -> None:
        """Takes over a keyword that was written into every group, and fills in missing ones."""
        self._restore_formats(param_groups)
        for key in WHOLE_OPTIMIZER:
            self._follow(key, param_groups)
            value = getattr(self.options, key)
            shown = key in defaults or any(key in group for group in param_groups)
            if key == "seed":  # A checkpoint holds the seed if its groups do.
                shown = shown or any(map(has_own_encodings, param_groups))
            # A process group cannot be copied or saved, as groups often are.
            if isinstance(value, str | Real | None) and (shown or value != getattr(_UNSET, key)):
                for group in (defaults, *param_groups):
                    group[key] = value
            else:
                defaults.pop(key, None)

    def _restore_formats(self, param_groups: Sequence[dict[str, Any]]) -> None:
        """A wrapper that inherits torch's loader swaps in saved groups, which have no formats."""
        last = {id(group["params"]): group for group in self._last_groups}
        for group in param_groups:
            drop_placeholders(group)
            group.setdefault("capturable", True)  # torchtitan captures no optimizer without it.
            replaced = last.get(id(group["params"]), group)
            for key in FORMAT_KEYS:
                if key in replaced:
                    group.setdefault(key, replaced[key])
        self._last_groups = list(param_groups)

    def _follow(self, key: str, param_groups: Sequence[Mapping[str, Any]]) -> None:
        current = getattr(self.options, key)
        familiar = current, self._replaced.get(key, current)
        new = [group[key] for group in param_groups if group.get(key, current) not in familiar]
        if new:
            if new != [new[0]] * len(param_groups):
                raise _only_for_the_whole(key)
            self.options = dataclasses.replace(self.options, **{key: new[0]})

    def reconcile_for_a_step(
        self, param_groups: Sequence[dict[str, Any]], defaults: dict[str, Any]
    ) -> None:
        self.reconcile(param_groups, defaults)
        self._replaced.clear()
