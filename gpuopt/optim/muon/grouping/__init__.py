"""Sorts a model's parameters into those for Muon and those for AdamW."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch import nn

from gpuopt import rules
from gpuopt.optim.muon.grouping import former, heads, kinds
from gpuopt.optim.muon.grouping.fused import CannotTell
from gpuopt.optim.muon.grouping.heads import Part
from gpuopt.optim.muon.grouping.kinds import ADAMW
from gpuopt.optim.muon.grouping.weights import Weight, trained_weights

# An attribute of each tensor, by which ranks check that they list the same matrices. As
# `param_names` in the groups, paths would be demanded of every other group and of every
# distributed checkpoint, and a weak reference would keep torch from swapping the tensor.
PATH_ATTRIBUTE = "_gpuopt_path"


def _told(weights: list[Weight], overrides: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """By path. The first pattern that matches counts."""
    paths, told = [weight.path for weight in weights], dict[str, Any]()
    for pattern, keys in reversed(list(overrides.items())):
        if not (matches := fnmatch.filter(paths, pattern)):
            raise ValueError(f"overrides has {pattern!r}, which matches no trained parameter")
        told |= dict.fromkeys(matches, keys)
    return told


def _keys_for(weight: Weight, matrices: str | None) -> dict[str, Any]:
    try:
        return kinds.keys_for(weight, matrices)
    except CannotTell as doubt:
        pattern = ".".join("*" if part.isdigit() else part for part in weight.path.split("."))
        raise ValueError(
            f"muon_groups cannot tell {doubt.args[0]} {weight.path}, of shape "
            f"{tuple(weight.tensor.shape)}: pass overrides={{{pattern!r}: keys}}, with keys "
            f"such as {doubt.args[1]}"
        ) from None


def _rank(group: Mapping[str, Any]) -> tuple[bool, bool, str]:
    is_plain = group.keys() <= {"params", "matrices", "algorithm"}
    return group.get("algorithm") == "adamw", not is_plain, group.get("matrices") or ""


def muon_groups(
    model: nn.Module,
    *,
    head: Part | Iterable[Part] | None = None,
    matrices: Literal["flattened", "stacked"] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    version: Literal["0.3"] | None = None,
) -> list[dict[str, Any]]:
    """Groups for `Muon`: hidden matrices first, and AdamW's last. See docs/muon.md.

    `head` is the output layer, or several, where the model does not show which it is. `matrices`
    says how to read tensors of three or more dimensions that are neither convolutions nor experts.
    `overrides` gives the group's keys for the parameters whose names match a pattern.
    """
    if version not in (None, "0.3"):
        raise ValueError(f"version must be '0.3' or None, not {version!r}")
    rules.Muon(matrices=matrices)  # For its check.
    weights = trained_weights(model)
    found = heads.find_heads(model) if head is None else head
    if found is None:
        raise ValueError(
            "muon_groups cannot tell which layer is the output head, which must not take Muon: "
            "pass head= as a module or its name, or head=() if there is none"
        )
    in_head = former_head = heads.parameters_of(model, found)
    if head is None and (then := heads.find_heads(model, trusts_names=False)):
        former_head = heads.parameters_of(model, then)
    old = [ADAMW if w.tensor in former_head else former.keys_for(w, matrices) for w in weights]
    told = _told(weights, overrides or {})
    groups: dict[str, dict[str, Any]] = {}
    for weight, keys in zip(weights, old, strict=True):
        if weight.path in told:
            keys = told[weight.path]
        elif version is None:
            keys = ADAMW if weight.tensor in in_head else _keys_for(weight, matrices)
        group = groups.setdefault(repr(sorted(keys.items())), {"params": [], **keys})
        group["params"].append(weight.tensor)
        setattr(weight.tensor, PATH_ATTRIBUTE, weight.path)
    former.note(weights, old)
    return sorted(groups.values(), key=_rank)
