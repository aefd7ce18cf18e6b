"""Refuses a checkpoint on evidence that another rule wrote it, since a checkpoint does not say."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuopt import rules
from gpuopt.optim.groups import MATRIX_KEYS, field_names, torch_arguments
from gpuopt.optim.keywords import is_placeholder
from gpuopt.spec.rule import TEXTBOOK_FLAGS, Rule, Slot
from gpuopt.state.reading import has_slot

# They say nothing of the rule. But other libraries save none, and older releases of torch not all.
_HINTS = {"maximize", "foreach", "fused", "capturable", "differentiable"}
# Other libraries' names for a choice that torch and gpuopt do not offer.
_BIAS_CORRECTION = ("bias_correction", "correct_bias")
# The keys that give away other libraries' rules, some of which have Adam's state.
_MARKS = {
    **dict.fromkeys(("max_coeff", "grad_averaging", "trust_clip"), "LAMB"),
    "d_numerator": "Prodigy",
    "relative_step": "transformers' Adafactor",
}


@functools.cache
def _signatures() -> dict[str, frozenset[str]]:
    """The keys that each optimizer of torch or gpuopt saves in every group."""
    found = {name: keys for name in torch.optim.__all__ if (keys := torch_arguments(name))}
    for rule in rules.RULES:
        found.setdefault(rule.__name__, frozenset(field_names(rule)) - {*TEXTBOOK_FLAGS})
    return found


def _slots_of(rule_type: type[Rule]) -> set[Slot]:
    return {
        *rule_type.optional_slots,
        *(s for formula in rule_type.formulas for s in formula.slots),
    }


def _could_have_written(name: str, keys: set[str], entry: Mapping[str, Any]) -> bool:
    signature = _signatures()[name]
    if not signature - {"lr", *_HINTS} <= keys or (signature & _HINTS and not keys & _HINTS):
        return False
    rule_type = getattr(rules, name, None)
    return not (entry and rule_type) or all(has_slot(entry, s) for s in rule_type.formulas[0].slots)


def _check_foreign_state(rule_type: type[Rule], entry: Mapping[str, Any]) -> None:
    """Where the group does not vouch for it, the state must be this rule's and no other's."""
    name, own = rule_type.__name__, {slot.key for slot in _slots_of(rule_type)}
    others = {slot.key for rule in rules.RULES for slot in _slots_of(rule)} - own
    if extra := sorted(others & entry.keys()):
        raise ValueError(f"the checkpoint is not of {name}: its state has {extra[0]!r}")
    for slot in rule_type.formulas[0].slots:
        if not has_slot(entry, slot):
            raise ValueError(
                f"the saved state has no {slot.key!r}, which {name} needs, only {list(entry)}"
            )


def check_same_rule(
    rule_type: type[Rule], own: Mapping[str, Any], saved: Mapping[str, Any], entries: Sequence[Any]
) -> None:
    """`entries` are the saved group's. Keys that no rule has, such as a wrapper's, are ignored."""
    keys = {key for key, value in saved.items() if not is_placeholder(value)}
    entry = next((entry for entry in entries if entry and isinstance(entry, Mapping)), {})
    needed = {key for key in field_names(rule_type) if key in own}
    needed -= {"lr", *_HINTS, *TEXTBOOK_FLAGS, *MATRIX_KEYS}
    writers = [
        name
        for name, signature in _signatures().items()
        if needed & keys <= signature
        and (needed - keys or signature - _HINTS - own.keys())
        and _could_have_written(name, keys, entry)
    ]
    marked = [name for key, name in _MARKS.items() if key in keys and key not in own]
    if writers or marked:
        theirs = next(iter(marked), None) or max(
            writers, key=lambda n: len(_signatures()[n] - _HINTS)
        )
        raise ValueError(
            f"the checkpoint is of {theirs}, but this optimizer is {rule_type.__name__}"
        )
    for key in _BIAS_CORRECTION:
        if key not in own and not saved.get(key, True):
            raise ValueError(f"the checkpoint has {key}=False, which {rule_type.__name__} lacks")
    if entry and (needed - keys or (own.keys() & _HINTS - {"capturable"} and not keys & _HINTS)):
        _check_foreign_state(rule_type, entry)
