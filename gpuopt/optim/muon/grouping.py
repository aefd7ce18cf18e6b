"""Sorts a model's parameters into those for Muon and those for AdamW."""

import re
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

Part: TypeAlias = nn.Module | Tensor | str

# An attribute of each tensor, by which ranks check that they list the same matrices. As
# `param_names` in the groups, paths would be demanded of every other group and of every
# distributed checkpoint, and a weak reference would keep torch from swapping the tensor.
PATH_ATTRIBUTE = "_gpuopt_path"

# Names that models give their output layers. The second kind is also used for hidden ones.
_HEAD = re.compile(r"(.*_)?head|heads|classifier|score|qa_outputs|seq_relationship")
_PERHAPS_HEAD = re.compile(r"fc|out|output")
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model)\.)+")
_TABLE = re.compile(r"(^|_)(emb|pos|positions?|tokens?|bias|wte|wpe|pe|A_log)(_|$)")
_LAYER_OF_TABLES = re.compile(r"Embedding|Norm")


def _parameters_of(model: nn.Module, part: Part) -> list[Tensor]:
    if isinstance(part, str):
        named = dict(model.named_modules(remove_duplicate=False))
        found = named.get(part, dict(model.named_parameters(remove_duplicate=False)).get(part))
        if found is None:
            raise ValueError(f"head={part!r} names no module or parameter of the model")
        return _parameters_of(model, found)
    params: list[Tensor] = [part] if isinstance(part, Tensor) else list(part.parameters())
    if not set(params) <= set(model.parameters()):
        raise ValueError("head is not a part of the model")
    return params


def _find_heads(model: nn.Module) -> list[nn.Module]:
    modules = list(model.named_modules())
    layers = [module for _, module in modules if isinstance(module, nn.Linear | _ConvNd)]
    tables = {module.weight for _, module in modules if isinstance(module, nn.Embedding)}
    heads: list[nn.Module] = [layer for layer in layers if layer.weight in tables]
    is_sure = False
    for path, module in modules:
        *outer, name = _WRAPPERS.sub("", f"{path}.").removesuffix(".").split(".")
        ask = getattr(module, "get_output_embeddings", None)  # Hugging Face's models know.
        if ask and isinstance(found := ask(), nn.Module):
            heads.append(found)
            is_sure |= not name  # The whole model has answered, and not only a part of it.
        is_last = bool(layers) and layers[-1] in module.modules()
        in_a_list = any(part.isdigit() for part in outer)
        named = _HEAD.fullmatch(name) and not in_a_list and (is_last or module in layers)
        if named or (_PERHAPS_HEAD.fullmatch(name) and not outer and is_last):
            heads.append(module)
    if not (is_sure or any(layer in head.modules() for head in heads for layer in layers[-1:])):
        raise ValueError(
            "muon_groups cannot tell which layer is the output head, which must not take Muon: "
            "pass head= as a module or its name, or head=() if there is none"
        )
    return heads


def _takes_adamw(path: str, module: nn.Module, param: Tensor) -> bool:
    parts = path.split(".")
    is_vector = sum(size > 1 for size in param.shape) < 2
    # A layer's own name counts unless it is a plain matrix, such as a Linear called `token_mixer`.
    names = parts[-1:] if isinstance(module, nn.Linear | _ConvNd) else parts[-2:]
    is_table = any(map(_TABLE.search, names)) or any("embed" in part for part in parts[-3:])
    kinds = (kind.__name__ for kind in type(module).__mro__)
    return is_vector or is_table or any(map(_LAYER_OF_TABLES.search, kinds))


def muon_groups(
    model: nn.Module,
    *,
    head: Part | Iterable[Part] | None = None,
    matrices: Literal["flattened", "stacked"] | None = None,
) -> list[dict[str, Any]]:
    """Groups for `Muon`: hidden matrices first, and last an AdamW group with the rest.

    `head` is the output layer, or several, where the model does not show which it is. `matrices`
    says how to read tensors of three or more dimensions that are neither convolutions nor experts.
    """
    if head is None:
        head = _find_heads(model)
    parts = [head] if isinstance(head, nn.Module | Tensor | str) else head
    for_adamw = {param for part in parts for param in _parameters_of(model, part)}
    owners: dict[Tensor, tuple[str, nn.Module]] = {}
    for prefix, module in model.named_modules():
        if isinstance(module, ParametrizationList):  # Its tensors stand for a layer's weight.
            layer = model.get_submodule(".".join(prefix.split(".")[:-2]))
        else:
            layer = module
        for path, param in module.named_parameters(prefix, recurse=False):
            if nn.parameter.is_lazy(param):
                raise ValueError(f"{path} has no shape yet: run the model once before muon_groups")
            if param in owners or _takes_adamw(path, layer, param):  # The former is tied.
                for_adamw.add(param)
            owners.setdefault(param, (path, layer))

    kinds: dict[str | None, list[Tensor]] = {None: [], "flattened": [], "stacked": [], "adamw": []}
    for tensor, (path, module) in owners.items():
        if not tensor.requires_grad:
            continue
        if tensor in for_adamw or tensor.ndim == 2:
            kind = "adamw" if tensor in for_adamw else None
        elif isinstance(module, _ConvNd):
            kind = "flattened"
        elif not (kind := matrices or ("stacked" if "expert" in path else None)):
            raise ValueError(
                f"muon_groups cannot tell whether {path}, of shape {tuple(tensor.shape)}, is one "
                "matrix or several: pass matrices='flattened' or matrices='stacked'"
            )
        kinds.setdefault(kind, []).append(tensor)
        setattr(tensor, PATH_ATTRIBUTE, path)
    keys = {None: {}, "adamw": {"algorithm": "adamw"}}
    return [
        {"params": params, **keys.get(kind, {"matrices": kind})}
        for kind, params in kinds.items()
        if params
    ]
