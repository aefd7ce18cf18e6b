"""Tells from a saved group's keys which optimizer wrote it, since a checkpoint does not say."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from gpuopt import rules
from gpuopt.optim.groups import field_names, torch_arguments
from gpuopt.optim.keywords import is_placeholder
from gpuopt.spec.rule import TEXTBOOK_FLAGS, Rule

# Keys that say nothing of the rule, and that older releases of torch did not save.
_COMMON = {"lr", "maximize", "foreach", "fused", "capturable", "differentiable"}


@functools.cache
def _signatures() -> dict[str, frozenset[str]]:
    """The keys that each optimizer of torch or gpuopt saves in every group."""
    found = {name: keys for name in torch.optim.__all__ if (keys := torch_arguments(name))}
    for rule in rules.RULES:
        found.setdefault(rule.__name__, frozenset(field_names(rule)) - {*TEXTBOOK_FLAGS})
    return {name: keys - _COMMON for name, keys in found.items()}


def check_same_rule(
    rule_type: type[Rule], own: Mapping[str, Any], saved: Mapping[str, Any]
) -> None:
    """Refuses a group that lacks one of this rule's keys, or has all those of a longer rule.

    Other keys, such as a wrapper's, are ignored. What passes must still have the rule's state.
    """
    keys = {key for key, value in saved.items() if not is_placeholder(value)}
    needed = {key for key in field_names(rule_type) if key in own}
    needed -= {*_COMMON, *TEXTBOOK_FLAGS, "matrices"}
    matches = {name: signature for name, signature in _signatures().items() if signature <= keys}
    if needed <= keys:
        matches = {
            name: signature
            for name, signature in matches.items()
            if needed <= signature and signature - own.keys()
        }
        if not matches:
            return
    theirs = max(matches, key=lambda name: len(matches[name]), default="another rule")
    raise ValueError(f"the checkpoint is of {theirs}, but this optimizer is {rule_type.__name__}")
