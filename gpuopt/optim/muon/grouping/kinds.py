"""Decides one weight's group: AdamW's, or Muon's with the keys that say how to read it."""

import re
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from gpuopt.optim.muon.grouping.fused import CannotTell, is_conv1d, parts_of
from gpuopt.optim.muon.grouping.weights import Weight

ADAMW = {"algorithm": "adamw"}

# For tensors that are no layer's `weight`, whose own names must tell.
_TABLE = re.compile(
    r"(^|_)(table|quer(y|ies)|latents?|biases|codevectors|codebook|prototypes|anchors|probe|ape"
    r"|rel|positional|encoding|modulation|gamma|scale|A)\d*(_|$)"
)
_RIGHT_FACTOR = re.compile(
    r"proj|(text|image)_projection|mm_input_projection_weight"
)  # As `x @ w`.
_MATRIX = re.compile(r"(^|_)weight(_|$)")


def _are_transposed(weight: Weight) -> bool:
    """Whether stacked experts are stored as (inputs, outputs)."""
    layer = weight.layer
    up, down = (getattr(layer, name, None) for name in ("gate_up_proj", "down_proj"))
    if hasattr(layer, "is_transposed") or not all(isinstance(x, nn.Parameter) for x in (up, down)):
        return bool(getattr(layer, "is_transposed", False))
    assert up is not None and down is not None
    return bool(up.shape[-2] == down.shape[-1])  # Otherwise it would be twice that.


def _reading_of_bare(weight: Weight, matrices: str | None) -> dict[str, Any] | None:
    shape, name = weight.tensor.shape, weight.path.rpartition(".")[2]
    is_expert = "expert" in weight.path or "Expert" in type(weight.layer).__name__
    is_broadcast = len(shape) > 2 and 1 in shape[:2] and not (is_expert or matrices)
    if is_broadcast or (_TABLE.search(name) and not _MATRIX.search(name)):
        return None
    if len(shape) > 2:
        if not (matrices or is_expert):
            choices = "{'matrices': 'stacked'}. Or pass matrices='flattened' or 'stacked' for all"
            raise CannotTell("whether one matrix or several make up", choices)
        return {"matrices": matrices or "stacked", "transposed": _are_transposed(weight)}
    if _RIGHT_FACTOR.fullmatch(name):
        return {"transposed": True}
    if not (_MATRIX.search(name) or weight.name != name):
        choices = (
            "{'algorithm': 'adamw'}, {} for a matrix of (outputs, inputs), or {'transposed': True}"
        )
        raise CannotTell("whether a table or a matrix is", choices)
    return {}


def keys_for(weight: Weight, matrices: str | None) -> dict[str, Any]:
    layer, shape = weight.layer, weight.tensor.shape
    plain_path = re.sub(r"parametrizations\.|\.original\d*$", "", weight.path)
    if weight.is_plainly_no_matrix or weight._replace(path=plain_path).is_plainly_no_matrix:
        return ADAMW
    keys: dict[str, Any] | None
    if isinstance(layer, _ConvNd):
        if layer.groups > 1 and layer.groups == layer.in_channels:  # Depthwise: no channels mix.
            return ADAMW
        keys = {"matrices": "flattened" if len(shape) > 2 else None, "transposed": layer.transposed}
    elif len(shape) == 2 and (isinstance(layer, nn.Linear) or is_conv1d(layer)):
        keys = {"transposed": is_conv1d(layer)}
    elif (keys := _reading_of_bare(weight, matrices)) is None:
        return ADAMW
    sizes = shape[-2:] if keys.get("matrices") == "stacked" else shape[:2]
    outputs, inputs = sizes[::-1] if keys.get("transposed") else sizes
    if getattr(layer, "groups", 1) == 1:
        keys["split"] = parts_of(weight, inputs, outputs)
    return {key: value for key, value in keys.items() if value}
