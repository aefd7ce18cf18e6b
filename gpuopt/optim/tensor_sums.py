"""Makes a measure's sums those of whole tensors, where a step sees only parts of them."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpuopt import arrays
from gpuopt.backends.protocol import Cut
from gpuopt.dispatch.request import Request, SharedSums
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.distributed import check_ranks_agree, groups_that_cut, meeting_device, summed
from gpuopt.optim.groups import given_name
from gpuopt.options import Options
from gpuopt.spec.rule import Rule
from gpuopt.state.parameter import is_under_fsdp1

_VECTOR = 4  # A GPU reads so many aligned statistics at once.
_FORM = operator.attrgetter("device", "dtype", "shape")


class _Part(NamedTuple):
    """What one process group adds up of an array."""

    group: Any
    device_type: str | None  # Where it meets.
    indices: Tensor | None  # None for all.

    @classmethod
    def of(cls, group: Any, indices: Sequence[range], array_size: int, device: Any) -> "_Part":
        chosen = None
        if sum(map(len, indices)) < array_size:
            runs = [torch.arange(run.start, run.stop, device="cpu") for run in indices]
            chosen = torch.cat(runs).to(device)
        return cls(group, meeting_device(group), chosen)


def _combine(parts: Sequence[_Part], sums: Tensor) -> None:
    for group, device_type, indices in parts:
        if indices is None:
            sums.copy_(summed(sums, group, device_type))
        else:
            cut = summed(sums.index_select(0, indices), group, device_type)
            sums.index_copy_(0, indices, cut.to(sums.device))


def _axes_that_cut(param: Any, dim: int) -> list[int]:
    """Of its mesh."""
    return [
        axis
        for axis, placement in enumerate(param.placements)
        if not placement.is_replicate()
        and placement.dim % param.ndim == dim % param.ndim
        and param.device_mesh.size(axis) > 1
    ]


def _shared_factors(
    params: Mapping[int, Any], groups: Iterable[Any], dtype: torch.dtype
) -> tuple[Tensor, list[_Part], dict[int, Cut]]:
    """One array for all statistics that ranks must sum, and each tensor's place in it."""
    places, size = {}, 0
    of_group: dict[Any, list[range]] = {group: [] for group in groups}
    for position, param in params.items():
        *stack, height, width = param._local_tensor.shape
        # A row's sum crosses the ranks that cut the columns, and the reverse.
        of_rows, of_columns = _axes_that_cut(param, -1), _axes_that_cut(param, -2)
        own: list[slice | None] = []
        for axes, count in ((of_rows, height), (of_columns, width), (of_rows + of_columns, 1)):
            start, count = size, math.prod(stack) * count * bool(axes)
            size += -(-count // _VECTOR) * _VECTOR
            own.append(slice(start, start + count) if axes else None)
            for axis in axes:
                of_group[param.device_mesh.get_group(axis)].append(range(start, size))
        coordinate = param.device_mesh.get_coordinate()
        leads = [not any(coordinate[axis] for axis in axes) for axes in (of_rows, of_columns)]
        places[position] = own, leads
    with torch.inference_mode(False):
        array = torch.zeros(size, dtype=dtype, device=param._local_tensor.device)
    cuts = {}
    for position, (own, leads) in places.items():
        rows, columns, means = (None if part is None else array[part] for part in own)
        whole_height, whole_width = params[position].shape[-2:]
        cuts[position] = Cut(
            whole_height, whole_width, (rows, columns), means, (leads[0], leads[1])
        )
    parts = [_Part.of(g, runs, size, array.device) for g, runs in of_group.items() if runs]
    return array, parts, cuts


def _shared_sums(
    rule_type: type[Rule], params: Sequence[Tensor], name_of: Callable[[int], str]
) -> SharedSums | None:
    if not (cut := groups_that_cut(params)):
        return None
    name, sharded = rule_type.__name__, sorted({k for own in cut.values() for k in own})
    shards = [arrays.library_of(params[k]).local(params[k]) for k in sharded]
    if len(devices := {shard.device for shard in shards}) > 1:
        raise ValueError(
            f"{name} needs a rank's shards on one device, not on {sorted(map(str, devices))}: "
            "give each device an optimizer"
        )
    parts, device = [], shards[0].device
    for group, positions in cut.items():
        listed = [(given_name(name_of(k)), params[k].shape) for k in positions]
        check_ranks_agree(group, listed, device, f"{name} different sharded tensors")
        parts.append(_Part.of(group, [range(k, k + 1) for k in positions], len(params), device))
    by_dtype: dict[torch.dtype, dict[int, Tensor]] = {}
    for k in sharded if rule_type.formulas[0].is_factored else ():
        p = params[k]
        if p.ndim > 1 and p.numel() and (_axes_that_cut(p, -1) or _axes_that_cut(p, -2)):
            by_dtype.setdefault(torch.promote_types(p.dtype, torch.float32), {})[k] = p
    factors = [_shared_factors(own, cut, dtype) for dtype, own in by_dtype.items()]

    def combine_factors() -> None:
        for array, own_parts, _ in factors:
            _combine(own_parts, array)

    library = arrays.named("torch")
    return SharedSums(
        functools.partial(_combine, parts),
        library,
        library.view(shards[0]).device,
        {position: one for *_, cuts in factors for position, one in cuts.items()},
        [array for array, *_ in factors],
        combine_factors,
    )


class _SumsCache:
    """Looks at the parameters again only when they have been replaced or moved."""

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._forms: list[Any] = []  # Of the parameters, if some are sharded.
        self.shared: SharedSums | None = None

    def is_stale(self, params: list[Tensor]) -> bool:
        is_same = len(params) == len(self._params) and all(map(operator.is_, params, self._params))
        return not is_same or bool(self.shared and self._forms != [*map(_FORM, params)])

    def renew(self, rule_type: type[Rule], request: Request) -> None:
        self.shared = _shared_sums(rule_type, params := request.params, request.name_of)
        self._params, self._forms = params, [*map(_FORM, params)] if self.shared else []


class _FlatteningCheck:
    def __init__(self, rule_type: type[Rule]) -> None:
        self._rule_type = rule_type
        self._given: set[Any] = set()  # The ids and shapes of the parameters as they were added.
        self._lone_vectors: set[int] = set()  # The groups that flattening would not change.

    def note(self, group: dict[str, Any]) -> None:
        shapes = [param.shape for param in group["params"] if not torch.nn.parameter.is_lazy(param)]
        self._given |= {*map(id, group["params"]), *shapes}
        if len(group["params"]) == 1 and [*map(len, shapes)] == [1]:
            self._lone_vectors.add(id(group))

    def check(self, groups: Sequence[dict[str, Any]]) -> None:
        for index, group in enumerate(groups):
            own = group["params"]
            is_new = len(own) == 1 and self._given.isdisjoint((id(own[0]), own[0].shape))
            is_flat = is_new and own[0].ndim == 1 and id(group) not in self._lone_vectors
            if is_flat or any(map(is_under_fsdp1, own)):
                raise ValueError(
                    f"{self._rule_type.__name__} needs sums over each tensor, but those of group "
                    f"{index} have been flattened, as FSDP1 and DeepSpeed do: use FSDP2 or DDP"
                )


class WithTensorSums(FusedOptimizer):
    """The base of the optimizers whose rule has sums over each tensor."""

    def _start_afresh(self, options: Options) -> None:
        super()._start_afresh(options)
        self._flattening = _FlatteningCheck(self.rule_type)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "options" in state:  # A copy, which has started afresh.
            for group in self.param_groups:
                self._flattening.note(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._flattening.note(param_group)

    def _complete(self, request: Request, kept: dict[str, Any]) -> None:
        if (cache := kept.setdefault("sums", _SumsCache())).is_stale(request.params):
            self._flattening.check(self.param_groups)
            cache.renew(self.rule_type, request)
        request.shared_sums = cache.shared
