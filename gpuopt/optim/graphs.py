"""Loads a checkpoint into the memory that a captured CUDA graph reads and writes.

torch's loader replaces the state, so that a replay goes on with the old one, in freed memory.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpuopt import arrays
from gpuopt.optim import groups
from gpuopt.spec.rule import Rule
from gpuopt.state.entry import fit_entry


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else [value]


def _numbers_to_fill(
    rule_type: type[Rule], own_groups: Sequence[Mapping[str, Any]], loaded: Sequence[dict[str, Any]]
) -> dict[torch.Tensor, float]:
    """Puts the live groups' tensor hyperparameters into `loaded`, and returns their new values."""
    values: dict[torch.Tensor, float] = {}
    for own, group in zip(own_groups, loaded, strict=True):
        for key in own.keys() & groups.field_names(groups.rule_type_of(rule_type, own)):
            if not any(map(torch.is_tensor, _leaves(own[key]))):
                continue
            kept = []
            for live, saved in zip(_leaves(own[key]), _leaves(group[key]), strict=True):
                if torch.is_tensor(live) and values.setdefault(live, float(saved)) != float(saved):
                    raise ValueError(
                        f"A captured graph reads one tensor as the {key} of several groups, which "
                        "differ in this checkpoint: give each group a tensor of its own"
                    )
                kept.append(live if torch.is_tensor(live) else saved)
            group[key] = tuple(kept) if isinstance(own[key], (tuple, list)) else kept[0]
    return values


def _can_hold(old: Any, new: torch.Tensor) -> bool:
    """False for state that was replaced, or whose format changed, since the last step."""
    if type(old) is not type(new) or (old.shape, old.device) != (new.shape, new.device):
        return False
    return old.dtype == new.dtype or new.ndim == 0


def _take_over_memory(old: torch.Tensor, new: torch.Tensor) -> None:
    """`old` keeps its values in a copy, since an earlier state dict may hold it."""
    old, new = (arrays.library_of(tensor).local(tensor) for tensor in (old, new))
    captured, old.data = old.data, old.detach().clone()
    new.data = captured.copy_(new)


def load_in_place(
    rule_type: type[Rule],
    optimizer: torch.optim.Optimizer,
    loaded_groups: Sequence[dict[str, Any]],
    loaded_state: dict[Any, Any],
) -> None:
    """Moves what was loaded to the addresses of what it will replace, or changes nothing."""
    numbers = _numbers_to_fill(rule_type, optimizer.param_groups, loaded_groups)
    stepped = groups.parameters(
        rule_type, optimizer.param_groups, lambda _, tensor: bool(optimizer.state.get(tensor))
    )
    pairs = []
    for param in stepped.values():
        old = optimizer.state[param.array]
        # Where the checkpoint has no state, a replay must find it fresh.
        new = loaded_state[param.array] = fit_entry(param, loaded_state.get(param.array, {}))
        for key in old.keys() & param.state_keys():
            if _can_hold(old[key], new[key]):
                pairs.append((old[key], new[key]))
    for pair in pairs:
        _take_over_memory(*pair)
    for tensor, value in numbers.items():
        tensor.detach().fill_(value)
