"""The groups that `muon_groups` made up to release 0.3, for that release's checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.modules.conv import _ConvNd

from gpuopt.optim.groups import MATRIX_KEYS
from gpuopt.optim.muon.grouping.kinds import ADAMW
from gpuopt.optim.muon.grouping.weights import Weight

_KINDS: tuple[dict[str, str], ...] = ({}, {"matrices": "flattened"}, {"matrices": "stacked"}, ADAMW)
_ATTRIBUTE = "_gpuopt_former_place"  # Of each tensor: its group and its rank in the model.


def keys_for(weight: Weight, matrices: str | None) -> dict[str, Any]:
    if weight.is_plainly_no_matrix:
        return ADAMW
    if weight.tensor.ndim == 2:
        return {}
    return {"matrices": "flattened" if isinstance(weight.layer, _ConvNd) else matrices or "stacked"}


def note(weights: Sequence[Weight], keys: Sequence[dict[str, Any]]) -> None:
    for rank, (weight, own) in enumerate(zip(weights, keys, strict=True)):
        setattr(weight.tensor, _ATTRIBUTE, (_KINDS.index(own), rank))


def _outline(groups: Sequence[Mapping[str, Any]]) -> list[tuple[int, bool]]:
    return [(len(group["params"]), group.get("algorithm") == "adamw") for group in groups]


def groups_to_load(
    own: Sequence[Mapping[str, Any]], saved: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]] | None:
    """The former groups of `own`'s tensors, if `saved` are those, and not `own`."""
    params: list[Tensor] = [param for group in own for param in group["params"]]
    is_former = not any(key in group for group in saved for key in MATRIX_KEYS[1:])
    if not (is_former and all(hasattr(param, _ATTRIBUTE) for param in params)):
        return None
    former: dict[int, dict[str, Any]] = {}
    for param in sorted(params, key=lambda param: getattr(param, _ATTRIBUTE)):
        kind, _ = getattr(param, _ATTRIBUTE)
        former.setdefault(kind, {"params": [], **_KINDS[kind]})["params"].append(param)
    if _outline(saved) == _outline(own):
        return None
    if _outline(saved) != _outline(groups := list(former.values())):
        raise ValueError(
            "the checkpoint has other groups than this optimizer. If gpuopt 0.3 or earlier saved "
            "it, make them with muon_groups(model, version='0.3')"
        )
    return groups
