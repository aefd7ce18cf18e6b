"""Finds the parts of fused projections, from their names and from the layers beside them."""

import re
from typing import Any

from torch import nn
from torch.nn.modules.conv import _ConvNd

from gpuopt.optim.muon.grouping.weights import Weight

_QKV = re.compile(r"(.*_)?qkv(_proj)?|Wqkv|c_attn|att_proj|in_proj_weight|query_key_value")
_KV = re.compile(r"(to_|to_added_)?kv|kv_proj|c_attn")
_GATE_AND_UP = re.compile(r"(.*_)?gate_up(_proj)?")
_PERHAPS_GATE_AND_UP = re.compile(
    r"(linear_)?fc1|[Ww]i|w1[23]?|input_linear|weights_in|dense_h_to_4h"
)
_GATED_UNIT = re.compile(r"GEGLU|SwiGLU|.*GatedLinearUnit")  # Each has one layer, `proj`.
_QUERIES = ("q", "to_q", "q_proj", "q_attn")
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "proj", "dense", "wo", "Wo", "to_out", "out")
# These lay out Q, K and V head by head, so no run of outputs is a part.
_BY_HEAD = re.compile(r"CodeGen|Ergo|MiniMaxLightning|HaloAttn|\.(levit|tiny_vit|efficientvit_m)")


class CannotTell(Exception):
    """Its text reads on from "cannot tell", and its second argument shows keys to pass."""


def is_conv1d(layer: nn.Module) -> bool:
    """transformers' class of that name is a linear layer, stored as (inputs, outputs)."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def _sizes(layer: Any) -> tuple[int, int] | None:
    """The inputs and the outputs of a layer, or of the first in a list."""
    if isinstance(layer, nn.ModuleList | nn.Sequential) and len(layer):
        layer = layer[0]
    layer = getattr(layer, "base_layer", layer)
    if isinstance(layer, _ConvNd):
        return layer.in_channels, layer.out_channels
    shape: Any = getattr(getattr(layer, "weight", None), "shape", ())
    if len(shape) < 2:
        return None
    return (shape[-2], shape[-1]) if is_conv1d(layer) else (shape[-1], shape[-2])


def _neighbour(owner: nn.Module, names: tuple[str, ...]) -> tuple[int, int] | None:
    return next(filter(None, (_sizes(getattr(owner, name, None)) for name in names)), None)


def _is_interleaved(weight: Weight) -> bool:
    owner, kind = weight.owner, type(weight.owner)
    if weight.name == "query_key_value" or hasattr(owner, "multi_query"):
        is_falcon2 = getattr(owner, "new_decoder_architecture", False)
        return is_falcon2 or not getattr(owner, "multi_query", False)
    is_told = getattr(owner, "head_first", False) or not getattr(owner, "is_concatenated", True)
    return is_told or bool(_BY_HEAD.search(f"{kind.__module__}.{kind.__name__}"))


def _qkv_parts(weight: Weight, inputs: int, outputs: int) -> tuple[int, ...]:
    if following := _neighbour(weight.owner, _OUTPUTS):
        attended, (other, odd) = following[0], divmod(outputs - following[0], 2)
        if other > 0 and not odd and not attended % other:
            # In linear attention it is the queries and keys that are few.
            return (
                (other, other, attended)
                if weight.name == "in_proj_qkv"
                else (attended, other, other)
            )
    if outputs == 3 * inputs:
        return (inputs,) * 3
    raise CannotTell("the sizes of Q, K and V in", "{'split': (q, k, v)}, or {} to keep it whole")


def _is_gate_and_up(weight: Weight, inputs: int, outputs: int) -> bool:
    if _GATE_AND_UP.fullmatch(weight.name):
        return True
    if weight.name == "proj":
        return bool(_GATED_UNIT.fullmatch(type(weight.owner).__name__))
    if not _PERHAPS_GATE_AND_UP.fullmatch(weight.name):
        return False
    beside = set(map(_sizes, weight.owner.children()))
    return (outputs // 2, inputs) in beside and (outputs, inputs) not in beside


def parts_of(weight: Weight, inputs: int, outputs: int) -> tuple[int, ...] | None:
    if _is_interleaved(weight):
        return None
    half, odd = divmod(outputs, 2)
    queries = _neighbour(weight.owner, _QUERIES) if _KV.fullmatch(weight.name) else None
    if not odd and (
        (queries and not queries[1] % half) or _is_gate_and_up(weight, inputs, outputs)
    ):
        return half, half
    return _qkv_parts(weight, inputs, outputs) if _QKV.fullmatch(weight.name) else None
