"""Makes shadows, and pairs them with a model's tensors."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuopt import arrays
from gpuopt.errors import Naming

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_FORM = ("shape", "dtype", "device", "layout")


def local(tensor: Tensor) -> Tensor:
    shard: Tensor = arrays.library_of(tensor).local(tensor)
    return shard


def is_sharded(tensor: Tensor) -> bool:
    return local(tensor) is not tensor


def remade(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """`change` of this rank's part, spread as before. The same object if nothing changes."""
    with torch.inference_mode(False):  # Later steps write it.
        part = local(tensor)
        if (changed := change(part)) is part:
            return tensor
        spread: Tensor = arrays.library_of(tensor).spread_like(changed, tensor, tuple(tensor.shape))
        return spread


def shadow_of(param: Tensor) -> Tensor:
    # In 16 bits, a step of a slow average is less than half a spacing.
    is_narrow = param.is_floating_point() and param.dtype != torch.float64
    dtype = torch.float32 if is_narrow else param.dtype
    return remade(param, lambda part: part.detach().to(dtype, copy=True))


def loaded(saved: Sequence[Tensor], shadows: Sequence[Tensor]) -> list[Tensor]:
    """Copies of `saved`, each with its shadow's dtype, device, layout and sharding."""
    _check_pairs("shadow_params", saved, shadows, reshards=True)

    def copied(k: int, shadow: Tensor) -> Tensor:
        with Naming(f"shadow_params[{k}]"):
            values = arrays.library_of(shadow).local_like(saved[k], shadow).detach()
        return remade(shadow, lambda part: torch.empty_like(part).copy_(values))

    return [copied(k, shadow) for k, shadow in enumerate(shadows)]


def listed(parameters: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, torch.nn.Module | Tensor | set | frozenset):
        raise TypeError(
            "parameters must be tensors in a fixed order, such as model.parameters(), not a "
            + type(parameters).__name__
        )
    return list(parameters)


def checked(parameters: Iterable[Tensor]) -> list[Tensor]:
    for k, param in enumerate(params := listed(parameters)):
        _check_tensor(f"parameters[{k}]", param)
    return params


def _check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if hasattr(tensor, "ds_id"):
        raise TypeError(f"{name} is partitioned by DeepSpeed's ZeRO-3, which EMA does not support")
    if tensor.is_complex():
        raise TypeError(f"{name} is complex, which EMA does not support")
    with Naming(name):
        arrays.named("torch").view(local(tensor))  # Refuses sparse, meta and freed tensors.


def _check_pairs(
    label: str, tensors: Sequence[Tensor], own: Sequence[Tensor], *, reshards: bool = False
) -> None:
    """Refuses what a copy between the two lists would cut short, broadcast or truncate."""
    if len(tensors) != len(own):
        raise ValueError(f"{label} has {len(tensors)} tensors, but the EMA has {len(own)}")
    for k, (theirs, ours) in enumerate(zip(tensors, own, strict=True)):
        _check_tensor(name := f"{label}[{k}]", theirs)
        if theirs.shape != ours.shape:
            raise ValueError(
                f"{name} has shape {tuple(theirs.shape)}, but the EMA's has {tuple(ours.shape)}"
            )
        both_float = theirs.is_floating_point() and ours.is_floating_point()
        if theirs.dtype != ours.dtype and not both_float:
            raise TypeError(f"{name} is {theirs.dtype}, but the EMA's is {ours.dtype}")
        if _spread(theirs) != _spread(ours) and not (reshards and is_sharded(ours)):
            raise ValueError(
                f"{name} is {_spread(theirs) or 'whole'}, but the EMA's is "
                f"{_spread(ours) or 'whole'}: shard both alike, or gather with full_tensor()"
            )


def _spread(tensor: Any) -> tuple[object, object] | None:
    return (tensor.placements, tensor.device_mesh) if is_sharded(tensor) else None


def check_step(params: Sequence[Tensor], shadows: Sequence[Tensor]) -> None:
    _check_pairs("parameters", params, shadows)
    for k, (param, shadow) in enumerate(zip(params, shadows, strict=True)):
        theirs, ours = local(param).device, local(shadow).device
        if param.requires_grad and theirs != ours:
            raise ValueError(
                f"parameters[{k}] is on {theirs}, but its average is on {ours}: move the EMA with "
                "to() before the step"
            )


def write_into(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    _check_pairs("parameters", params, values)
    for k, part in enumerate(map(local, params)):
        if any(n > 1 and not stride for n, stride in zip(part.shape, part.stride(), strict=True)):
            raise ValueError(f"parameters[{k}] is broadcast, so it cannot be written")
    for param, value in zip(params, values, strict=True):
        # Past autograd's version check, as a swap that `restore` undoes must be.
        local(param).data.copy_(local(value))


class _Frozen:
    """Tensors to copy that are alike, as torch needs them to be for a multi-tensor kernel.

    Ours cannot copy: its arithmetic takes no integers, and makes NaN of an infinite mask.
    """

    def __init__(self, positions: list[int], params: list[Tensor], shadows: list[Tensor]) -> None:
        self._positions = positions
        self._shadows = [local(shadows[k]) for k in positions]
        self._is_sharded = is_sharded(params[positions[0]])
        spread = ("placements", "device_mesh") if self._is_sharded else ()
        self._form_of = operator.attrgetter(*_FORM, *spread)
        self._forms = self._forms_in(params)

    def _forms_in(self, params: list[Tensor]) -> list[object]:
        return list(map(self._form_of, map(params.__getitem__, self._positions)))

    def fits(self, params: list[Tensor]) -> bool:
        return self._forms_in(params) == self._forms

    def copy_from(self, params: list[Tensor]) -> None:
        sources = map(params.__getitem__, self._positions)
        with torch.no_grad():
            torch._foreach_copy_(
                self._shadows, list(map(local, sources) if self._is_sharded else sources)
            )


class Pairing:
    """One close look at the two lists, which holds while `fits` does.

    That runs no Python for each tensor. It leaves the averaged ones to the native planner.
    """

    def __init__(self, params: list[Tensor], shadows: list[Tensor]) -> None:
        check_step(params, shadows)
        self.shadows = list(shadows)
        self.devices = [local(shadow).device for shadow in shadows]
        self.group_of = [0] * len(shadows)
        self._types = list(map(type, params))
        self._is_averaged = list(map(_REQUIRES_GRAD, params))
        alike = defaultdict(list)
        for k, (param, shadow) in enumerate(zip(params, shadows, strict=True)):
            if not param.requires_grad:
                kinds = type(param), param.dtype, param.device, shadow.dtype, shadow.device
                alike[kinds].append(k)
        self.frozen = [_Frozen(positions, params, shadows) for positions in alike.values()]

    def fits(self, params: list[Tensor], shadows: list[Tensor]) -> bool:
        return (
            list(map(type, params)) == self._types
            and list(map(_REQUIRES_GRAD, params)) == self._is_averaged
            and len(shadows) == len(self.shadows)
            and all(map(operator.is_, shadows, self.shadows))
            and all(batch.fits(params) for batch in self.frozen)
        )

    def averaged(self, params: list[Tensor]) -> list[Any]:
        """With None for the frozen ones."""
        if not self.frozen:
            return params
        return [p if is_on else None for p, is_on in zip(params, self._is_averaged, strict=True)]
