"""Reads torch's parameter groups, which schedulers and users rewrite between steps."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from gpuopt.options import Options
from gpuopt.spec import formats
from gpuopt.spec.rule import TEXTBOOK_FLAGS, Rule, check_number
from gpuopt.state.parameter import Group, Parameter

# Keywords that hold for a whole optimizer. Every group repeats them, and so does `defaults`.
WHOLE_OPTIMIZER = ("backend", "max_grad_norm", "clip_group", "seed")
FORMAT_KEYS = ("state_dtype", "master_weights")
KEYWORDS = (*WHOLE_OPTIMIZER, *FORMAT_KEYS)
_UNSET = Options()


def field_names(rule_type: type[Rule]) -> list[str]:
    return [field.name for field in dataclasses.fields(rule_type)]


def is_placeholder(value: Any) -> bool:
    """`{}` stands in a state dict for a value that is left out. See checkpoints.py."""
    return isinstance(value, dict) and not value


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


def defaults_of(
    rule_type: type[Rule], arguments: Mapping[str, Any], options: Options
) -> dict[str, Any]:
    """torch's keys, and gpuopt's only where set: loaders look for every key that a group has."""
    ours = flags_torch_lacks(rule_type)
    defaults = {key: value for key, value in arguments.items() if key not in ours or value}
    return defaults | {key: getattr(options, key) for key in FORMAT_KEYS if getattr(options, key)}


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
    for key in (*KEYWORDS, *TEXTBOOK_FLAGS):
        if is_placeholder(group.get(key)):
            del group[key]


def has_own_encodings(group: Mapping[str, Any]) -> bool:
    """Whether the group asks for state under keys that torch never saves."""
    state_dtype = formats.state_dtype_name(group.get("state_dtype"))
    return bool(group.get("master_weights")) or state_dtype == formats.EIGHT_BIT


def rule_of(rule_type: type[Rule], group: Mapping[str, Any]) -> Rule:
    """Without the rate, which a finished scheduler may have left below zero."""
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


def read_group(rule_type: type[Rule], group: Mapping[str, Any], size: int) -> Group:
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: a fused step records no graph")
    rule = rule_of(rule_type, group)
    options = Options(**{key: group[key] for key in FORMAT_KEYS if key in group})
    formats.check_state_dtype(rule, options.state_dtype)
    return Group(rule, group["lr"], size, options.state_dtype, options.master_weights)


def _only_for_the_whole(key: str) -> ValueError:
    return ValueError(f"{key} can only be set for the whole optimizer, not in one group")


def check_whole_optimizer_keys(group: Mapping[str, Any], options: Options) -> None:
    for key in WHOLE_OPTIMIZER:
        if key in group and group[key] != getattr(options, key):
            raise _only_for_the_whole(key)


def check_new_group(rule_type: type[Rule], group: Mapping[str, Any]) -> None:
    """Reads tensors' values too, which waits for their device."""
    rule = read_group(rule_type, group, 0).rule
    for name, value in (rule.hyperparameters | {"lr": group["lr"]}).items():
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
    """Holds the options, keeps the groups and `defaults` in agreement with them, and reads rules.

    Wrappers that forward attributes share this one object.
    """

    def __init__(self, rule_type: type[Rule], options: Options) -> None:
        self.options = options
        self._rule_type = rule_type
        self._own_keys = [*KEYWORDS, *TEXTBOOK_FLAGS]
        others = {*field_names(rule_type), "differentiable"} - {"lr", *self._own_keys}
        self._keys = [*self._own_keys, *others]
        self._known: dict[int, tuple[list[Any], Group]] = {}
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
        self._known.clear()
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

    def read(self, param_groups: Sequence[dict[str, Any]], defaults: dict[str, Any]) -> list[Group]:
        """Rebuilds a group's rule only when something other than its rate has changed."""
        groups, reconciled = [], False
        for index, group in enumerate(param_groups):
            values, size = list(map(group.get, self._keys)), len(group["params"])
            known = self._known.get(index)
            if known is None or not all(map(operator.is_, values, known[0])):
                own = values[: len(self._own_keys)]
                if not reconciled and (known is None or not all(map(operator.is_, own, known[0]))):
                    self.reconcile(param_groups, defaults)
                    self._replaced.clear()
                    values, reconciled = list(map(group.get, self._keys)), True
                # Betas may change in place, so a list is kept as a copy, which never matches.
                values = [list(value) if isinstance(value, list) else value for value in values]
                known = self._known[index] = values, read_group(self._rule_type, group, size)
            rule, _, _, state_dtype, master_weights = known[1]
            groups.append(Group(rule, group["lr"], size, state_dtype, master_weights))
        return groups


class Names:
    """A parameter's name in messages, by its position among all groups."""

    def __init__(self, param_groups: Sequence[Mapping[str, Any]]) -> None:
        self._groups = param_groups

    @functools.cached_property
    def _names(self) -> list[str]:
        names = []
        for index, group in enumerate(self._groups):
            given = group.get("param_names", ())
            for k in range(len(group["params"])):
                names.append(
                    f"parameter {given[k]!r}"
                    if k < len(given)
                    else f"parameter {k} of group {index}"
                )
        return names

    def __call__(self, position: int) -> str:
        return self._names[position]


def parameters(
    rule_type: type[Rule],
    param_groups: Sequence[Mapping[str, Any]],
    wanted: Callable[[int, torch.Tensor], bool] = lambda *_: True,
) -> dict[int, Parameter]:
    """By position, a close look at each `wanted` parameter. Frozen integer ones are left out."""
    read = [read_group(rule_type, group, 0) for group in param_groups]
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
