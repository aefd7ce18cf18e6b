"""Makes a measure's sums those of whole tensors, where a step sees only parts of them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpuopt import arrays
from gpuopt.dispatch.request import SharedSums
from gpuopt.optim.distributed import check_ranks_agree, groups_that_cut, meeting_device, summed
from gpuopt.optim.groups import given_name
from gpuopt.state.parameter import is_under_fsdp1


def _combine(parts: Sequence[tuple[Any, str | None, Tensor | None]], sums: Tensor) -> None:
    """Each part is a process group, where it meets, and the positions that it cuts unless all."""
    for group, device_type, positions in parts:
        if positions is None:
            sums.copy_(summed(sums, group, device_type))
        else:
            cut = summed(sums.index_select(0, positions), group, device_type)
            sums.index_copy_(0, positions, cut.to(sums.device))


def _shared_sums(
    rule_name: str, params: Sequence[Tensor], name_of: Callable[[int], str]
) -> SharedSums | None:
    if not (cut := groups_that_cut(params)):
        return None
    shards = [arrays.library_of(params[k]).local(params[k]) for own in cut.values() for k in own]
    if len(devices := {shard.device for shard in shards}) > 1:
        raise ValueError(
            f"{rule_name} needs a rank's shards on one device, not on {sorted(map(str, devices))}: "
            "give each device an optimizer"
        )
    parts, device = [], shards[0].device
    for group, positions in cut.items():
        listed = [(given_name(name_of(k)), params[k].shape) for k in positions]
        check_ranks_agree(group, listed, device, f"{rule_name} different sharded tensors")
        is_all = len(positions) == len(params)
        indices = None if is_all else torch.tensor(positions, device=device)
        parts.append((group, meeting_device(group), indices))
    library = arrays.named("torch")
    return SharedSums(functools.partial(_combine, parts), library, library.view(shards[0]).device)


class TensorSums:
    """Looks at the parameters again only when they have been replaced or moved."""

    def __init__(self, rule_name: str) -> None:
        self._rule_name = rule_name
        self._given: set[Any] = set()  # The ids and shapes of the parameters as they were added.
        self._lone_vectors: set[int] = set()  # The groups that flattening would not change.
        self._params: list[Tensor] = []
        self._devices: list[torch.device] = []  # Of the parameters, if some are sharded.
        self._shared: SharedSums | None = None

    def note(self, group: dict[str, Any]) -> None:
        shapes = [param.shape for param in group["params"] if not torch.nn.parameter.is_lazy(param)]
        self._given |= {*map(id, group["params"]), *shapes}
        if len(group["params"]) == 1 and [*map(len, shapes)] == [1]:
            self._lone_vectors.add(id(group))

    def shared(
        self, groups: Sequence[dict[str, Any]], params: list[Tensor], name_of: Callable[[int], str]
    ) -> SharedSums | None:
        is_same = len(params) == len(self._params) and all(map(operator.is_, params, self._params))
        if not is_same or (self._shared and self._devices != [p.device for p in params]):
            self._check_not_flattened(groups)
            self._shared = _shared_sums(self._rule_name, params, name_of)
            self._params, self._devices = params, [p.device for p in params]
        return self._shared

    def _check_not_flattened(self, groups: Sequence[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            own = group["params"]
            is_new = len(own) == 1 and self._given.isdisjoint((id(own[0]), own[0].shape))
            is_flat = is_new and own[0].ndim == 1 and id(group) not in self._lone_vectors
            if is_flat or any(map(is_under_fsdp1, own)):
                raise ValueError(
                    f"{self._rule_name} needs sums over each tensor, but those of group {index} "
                    "have been flattened, as FSDP1 and DeepSpeed do: use FSDP2 or DDP"
                )
