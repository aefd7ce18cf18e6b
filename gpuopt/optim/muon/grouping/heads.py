"""Finds a model's output layers, which must not take Muon."""

import re
from collections.abc import Iterable
from typing import TypeAlias

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

Part: TypeAlias = nn.Module | Tensor | str

# The names of output layers. The first kind says so wherever it comes in the model, and the last is
# also used for hidden layers.
_SURE_HEAD = re.compile(r"lm_head|proj_out(_2)?|conv_out|final_layer|final_conv")
_HEAD = re.compile(r"(.*_)?head|heads|classifier|score|qa_outputs|seq_relationship")
_PERHAPS_HEAD = re.compile(r"fc|out|output")
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model\.model)\.)+")
_OUTERMOST = {"model", "transformer", "unet", "encoder", "decoder"}


def parameters_of(model: nn.Module, head: Part | Iterable[Part]) -> set[Tensor]:
    named: dict[str, nn.Module | Tensor] = dict(model.named_parameters(remove_duplicate=False))
    named |= dict(model.named_modules(remove_duplicate=False))
    params: set[Tensor] = set()
    for part in [head] if isinstance(head, nn.Module | Tensor | str) else head:
        if (found := named.get(part) if isinstance(part, str) else part) is None:
            raise ValueError(f"head={part!r} names no module or parameter of the model")
        params.update([found] if isinstance(found, Tensor) else found.parameters())
    if not params <= set(model.parameters()):
        raise ValueError("head is not a part of the model")
    return params


def find_heads(model: nn.Module, *, trusts_names: bool = True) -> list[nn.Module] | None:
    """None if it cannot tell."""
    modules = list(model.named_modules())
    layers = [module for _, module in modules if isinstance(module, nn.Linear | _ConvNd)]
    tables = {module.weight for _, module in modules if isinstance(module, nn.Embedding)}
    heads: list[nn.Module] = [layer for layer in layers if layer.weight in tables]
    places = model.named_modules(remove_duplicate=False)
    around_last = {
        model.get_submodule(".".join(path.split(".")[:depth]))
        for path, module in places
        if layers and module is layers[-1]
        for depth in range(path.count(".") + 2)
    }
    is_sure = False
    for path, module in modules:
        *outer, name = _WRAPPERS.sub("", f"{path}.").removesuffix(".").split(".")
        ask = getattr(module, "get_output_embeddings", None)  # Hugging Face's models know.
        if ask and isinstance(found := ask(), nn.Module):
            heads.append(found)
            is_sure |= not name  # The whole model has answered, and not only a part of it.
        is_last, is_layer = module in around_last, isinstance(module, nn.Linear | _ConvNd)
        in_a_list = any(part.isdigit() for part in outer)
        named = _HEAD.fullmatch(name) and not in_a_list and (is_last or is_layer)
        surely = trusts_names and _SURE_HEAD.fullmatch(name) and _OUTERMOST.issuperset(outer)
        if named or surely or (_PERHAPS_HEAD.fullmatch(name) and not outer and is_last):
            heads.append(module)
            is_sure |= bool(surely)
    return heads if is_sure or not around_last.isdisjoint(heads) else None
