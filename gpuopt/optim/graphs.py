"""Loads a checkpoint into the memory that a CUDA graph reads and writes.

torch's loader replaces the state, so that a replay goes on with the old one, in freed memory.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from gpuopt import arrays
from gpuopt.dispatch.captures import check_holds
from gpuopt.optim import groups
from gpuopt.spec.formats import dtype_name_of
from gpuopt.spec.rule import Rule
from gpuopt.state.entry import fit_entry
from gpuopt.state.loading import is_held_once


def _leaves(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else [value]


def _is_on_a_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda


def keep_tensor_numbers(
    rule_type: type[Rule],
    own_groups: Sequence[Mapping[str, Any]],
    loaded: Sequence[dict[str, Any]],
    *,
    is_captured: bool,
) -> dict[torch.Tensor, Any]:
    """Puts the live groups' hyperparameters that are on a GPU into `loaded`.

    Returns the value to write into each. They are there to be captured, now or after the load.
    """
    values: dict[torch.Tensor, Any] = {}

    def kept(key: str, live: Any, saved: Any) -> Any:
        if not _is_on_a_gpu(live):
            return saved
        # Unless a graph reads it, a tensor that is part of another, or too narrow, is replaced.
        is_plain = live._base is None and live.dtype in (torch.float32, torch.float64)
        if is_captured and not is_plain:
            check_holds(key, dtype_name_of(live), float(saved))
        if is_captured or is_plain:
            first = values.setdefault(live, saved)
            if first is saved or float(first) == float(saved):
                return live
        if is_captured:
            raise ValueError(
                f"A captured graph reads one tensor as the {key} of several groups, which "
                "differ in this checkpoint: give each group a tensor of its own"
            )
        replacement = torch.empty_like(live, dtype=live.dtype if is_plain else torch.float64)
        values[replacement] = saved
        return replacement

    for own, group in zip(own_groups, loaded, strict=True):
        for key in own.keys() & groups.field_names(groups.rule_type_of(rule_type, own)):
            if any(map(_is_on_a_gpu, _leaves(own[key]))):
                pairs = zip(_leaves(own[key]), _leaves(group[key]), strict=True)
                numbers = tuple(kept(key, *pair) for pair in pairs)
                group[key] = numbers if isinstance(own[key], (tuple, list)) else numbers[0]
    return values


def write_numbers(values: Mapping[torch.Tensor, Any]) -> None:
    library = arrays.named("torch")
    for tensor, value in values.items():
        if _is_on_a_gpu(value):
            library.copy(tensor, value.reshape(tensor.shape))
        else:
            library.fill(tensor, float(value))


def copy_tensor_numbers(saved_groups: Sequence[dict[str, Any]]) -> None:
    """A later load writes into the live ones, which must not change this state dict."""
    copy_of = functools.cache(lambda tensor: tensor.detach().clone())
    for group in saved_groups:
        for key, value in group.items():
            if key != "params" and any(map(_is_on_a_gpu, _leaves(value))):
                group[key] = tree_map_only(torch.Tensor, copy_of, value)


def _memory_of(tensor: torch.Tensor) -> int:
    local = arrays.library_of(tensor).local(tensor)
    return local.untyped_storage()._cdata if local.layout == torch.strided else 0


def unseen_beside(state_dict: Mapping[str, Any]) -> Callable[[Mapping[str, Any], str], bool]:
    """Tells which arrays a load may overwrite, although a graph shares their memory."""
    saved = (leaf for leaf in tree_leaves(state_dict["state"]) if isinstance(leaf, torch.Tensor))
    read = set(map(_memory_of, saved))
    return lambda live, key: is_held_once(live, key) and _memory_of(live[key]) not in read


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
    rule_type: type[Rule], optimizer: torch.optim.Optimizer, loaded_state: dict[Any, Any]
) -> None:
    """Moves what was loaded to the addresses of what it will replace, or changes nothing."""
    stepped = groups.parameters(
        rule_type, optimizer.param_groups, lambda _, tensor: bool(optimizer.state.get(tensor))
    )
    pairs = []
    for param in stepped.values():
        old = optimizer.state[param.array]
        # Where the checkpoint has no state, a replay must find it fresh.
        new = loaded_state[param.array] = fit_entry(param, loaded_state.get(param.array, {}))
        for key in old.keys() & param.state_keys():
            if old[key] is not new[key] and _can_hold(old[key], new[key]):
                pairs.append((old[key], new[key]))
    for pair in pairs:
        _take_over_memory(*pair)


def check_own_capture(state: torch.Tensor, whose: str) -> None:
    """For state that torch's operators advance, which another library's capture cannot hold."""
    library = arrays.named("torch")
    if state.is_cuda and library.is_capturing(library.view(state).device):
        library.check_capture_is_own(f"{whose} takes temporary memory")
