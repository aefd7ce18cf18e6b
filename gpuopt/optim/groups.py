"""Reads torch's parameter groups, which schedulers and users rewrite between steps."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from gpuopt import rules
from gpuopt.optim.keywords import KEYWORDS, OptionsKeeper
from gpuopt.options import FORMAT_KEYS, Options
from gpuopt.spec import formats
from gpuopt.spec.rule import TEXTBOOK_FLAGS, Rule, check_number
from gpuopt.state.parameter import Group, Parameter

# How a Muon group reads its tensors. A group has these only where they are set.
MATRIX_KEYS = ("matrices", "split", "transposed")


def field_names(rule_type: type[Rule]) -> list[str]:
    return [field.name for field in dataclasses.fields(rule_type)]


def named_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's, from its `locals()`."""
    return {
        k: v for k, v in arguments.items() if k not in ("self", "params", "options", "__class__")
    }


def rule_type_of(rule_type: type[Rule], group: Mapping[str, Any]) -> type[Rule]:
    """The optimizer's own, unless it is Muon and the group asks for AdamW."""
    if rule_type is not rules.Muon or (algorithm := group.get("algorithm", "muon")) == "muon":
        return rule_type
    if algorithm != "adamw":
        raise ValueError(f"a group's algorithm must be 'muon' or 'adamw', not {algorithm!r}")
    return rules.AdamW


@functools.cache
def torch_arguments(name: str) -> frozenset[str]:
    """The group keys of `torch.optim.<name>`, or none if there is no such optimizer."""
    found = getattr(torch.optim, name, None)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        return frozenset()
    classes = found.__mro__[: found.__mro__.index(torch.optim.Optimizer)]
    return frozenset(key for c in classes for key in inspect.signature(c).parameters) - {"params"}


def flags_torch_lacks(rule_type: type[Rule]) -> list[str]:
    return [flag for flag in TEXTBOOK_FLAGS if flag not in torch_arguments(rule_type.__name__)]


def defaults_of(rule_type: type[Rule], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """torch's keys, and gpuopt's only where set: loaders look for every key that a group has."""
    ours = flags_torch_lacks(rule_type)
    return {key: value for key, value in arguments.items() if key not in ours or value}


def rule_of(rule_type: type[Rule], group: Mapping[str, Any]) -> Rule:
    """Without the rate, which a finished scheduler may have left below zero."""
    rule_type = rule_type_of(rule_type, group)
    values = {
        name: group[name] for name in field_names(rule_type) if name in group and name != "lr"
    }
    for flag in TEXTBOOK_FLAGS:
        if group.get(flag) and flag not in values:
            raise ValueError(f"{rule_type.__name__} has no option {flag}")
    momentum = values.get("momentum")
    if values.get("nesterov") and isinstance(momentum, Real) and momentum == 0:
        values["nesterov"] = False  # As in torch, where only the constructor objects.
    return rule_type(**values)


def read_group(rule_type: type[Rule], group: Mapping[str, Any]) -> Group:
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: a fused step records no graph")
    rule = rule_of(rule_type, group)
    options = Options(**{key: group[key] for key in (*FORMAT_KEYS, "state_device") if key in group})
    formats.check_state_dtype(rule, options.state_dtype)
    return Group(
        rule, group["lr"], options.state_dtype, options.master_weights, options.state_device
    )


def check_new_group(rule_type: type[Rule], group: Mapping[str, Any]) -> None:
    """Reads tensors' values too, which waits for their device."""
    rule = read_group(rule_type, group).rule
    if rule.uses_rate and group["lr"] is None and "relative_step" in group:
        raise ValueError("relative_step=False needs an lr")
    for name, value in (
        rule.hyperparameters | {"lr": group["lr"] if rule.uses_rate else 0}
    ).items():
        check_number(name, value)
        if isinstance(value, torch.Tensor) and not value.is_meta:
            check_number(name, value.item())


def check_hints(group: Mapping[str, Any], *, is_adam: bool) -> None:
    """torch's constructor errors for the hints that choose among its own implementations."""
    if group.get("fused") and group.get("differentiable"):
        raise RuntimeError("`fused` does not support `differentiable`")
    if group.get("fused") and group.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if not is_adam:
        return
    first, second = (isinstance(beta, torch.Tensor) for beta in group["betas"])
    if first != second:
        raise ValueError("betas must be either both floats or both Tensors")
    if group["foreach"] and not group["capturable"]:
        for name, is_tensor in (("lr", isinstance(group["lr"], torch.Tensor)), ("betas[0]", first)):
            if is_tensor:
                raise ValueError(
                    f"{name} as a Tensor is not supported for capturable=False and foreach=True"
                )


class GroupReader:
    """Rebuilds a group's rule only when something other than its rate has changed."""

    def __init__(self, rule_type: type[Rule], keeper: OptionsKeeper) -> None:
        self._rule_type, self._keeper = rule_type, keeper
        self._own_keys = [*KEYWORDS, *TEXTBOOK_FLAGS]
        others = {*field_names(rule_type), "differentiable"}
        if rule_type is rules.Muon:
            others |= {"algorithm", *field_names(rules.AdamW)}
        others -= {"lr", *self._own_keys}
        self._keys = [*self._own_keys, *others]
        self._known: dict[int, tuple[list[Any], Group]] = {}
        self._sizes: list[int] = []
        self._group_of: list[int] = []

    def group_of(self, param_groups: Sequence[Mapping[str, Any]]) -> list[int]:
        """The index of each parameter's group."""
        if (sizes := [len(group["params"]) for group in param_groups]) != self._sizes:
            self._sizes = sizes
            self._group_of = [index for index, size in enumerate(sizes) for _ in range(size)]
        return self._group_of

    def forget(self) -> None:
        self._known.clear()

    def read(self, param_groups: Sequence[dict[str, Any]], defaults: dict[str, Any]) -> list[Group]:
        groups, reconciled = [], False
        for index, group in enumerate(param_groups):
            values = list(map(group.get, self._keys))
            known = self._known.get(index)
            if known is None or not all(map(operator.is_, values, known[0])):
                own = values[: len(self._own_keys)]
                if not reconciled and (known is None or not all(map(operator.is_, own, known[0]))):
                    self._keeper.reconcile_for_a_step(param_groups, defaults)
                    values, reconciled = list(map(group.get, self._keys)), True
                # Betas may change in place, so a list is kept as a copy, which never matches.
                values = [list(value) if isinstance(value, list) else value for value in values]
                known = self._known[index] = values, read_group(self._rule_type, group)
            rule, _, state_dtype, master_weights, place = known[1]
            groups.append(Group(rule, group["lr"], state_dtype, master_weights, place))
        return groups


def name_in(group: Mapping[str, Any], index: int, k: int) -> str:
    given = group.get("param_names", ())
    return f"parameter {given[k]!r}" if k < len(given) else f"parameter {k} of group {index}"


class Names:
    """A parameter's name in messages, by its position among all groups."""

    def __init__(self, param_groups: Sequence[Mapping[str, Any]]) -> None:
        self._groups = param_groups

    @functools.cached_property
    def _names(self) -> list[str]:
        return [
            name_in(group, index, k)
            for index, group in enumerate(self._groups)
            for k in range(len(group["params"]))
        ]

    def __call__(self, position: int) -> str:
        return self._names[position]


def given_name(name: str) -> str:
    """What the user gave of one of `Names`, if anything. Only that is the same on all ranks."""
    return name.partition("'")[2]


def parameters(
    rule_type: type[Rule],
    param_groups: Sequence[Mapping[str, Any]],
    wanted: Callable[[int, torch.Tensor], bool] = lambda *_: True,
) -> dict[int, Parameter]:
    """By position, a close look at each `wanted` parameter. Frozen integer ones are left out."""
    read = [read_group(rule_type, group) for group in param_groups]
    members = [
        (tensor, own)
        for group, own in zip(param_groups, read, strict=True)
        for tensor in group["params"]
    ]
    name_of = Names(param_groups)
    return {
        k: Parameter(name_of(k), tensor, own)
        for k, (tensor, own) in enumerate(members)
        if (tensor.is_floating_point() or tensor.is_complex()) and wanted(k, tensor)
    }
