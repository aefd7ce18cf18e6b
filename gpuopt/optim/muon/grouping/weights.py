"""A model's parameters, each with the modules around it."""

import re
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

_TABLE = re.compile(r"(^|_)(emb|pos|positions?|tokens?|bias|wte|wpe|pe|A_log)(_|$)")
_LAYER_OF_TABLES = re.compile(r"Embedding|Norm")


class Weight(NamedTuple):
    path: str
    tensor: Tensor
    layer: nn.Module  # It holds the tensor.
    name: str  # That of the layer if the tensor is its `weight`, and otherwise the tensor's own.
    owner: nn.Module  # It has that name as an attribute.
    is_tied: bool = False

    @property
    def is_plainly_no_matrix(self) -> bool:
        """A vector, a tied weight, or a table by its layer's class or by the usual names."""
        parts = self.path.split(".")
        is_vector = sum(size > 1 for size in self.tensor.shape) < 2
        # A layer's own name counts unless it is a plain matrix, as a Linear `token_mixer` is.
        names = parts[-1:] if isinstance(self.layer, nn.Linear | _ConvNd) else parts[-2:]
        is_table = any(map(_TABLE.search, names)) or any("embed" in part for part in parts[-3:])
        kinds = (kind.__name__ for kind in type(self.layer).__mro__)
        return is_vector or is_table or self.is_tied or any(map(_LAYER_OF_TABLES.search, kinds))


def trained_weights(model: nn.Module) -> list[Weight]:
    found: dict[Tensor, Weight] = {}
    for prefix, module in model.named_modules():
        parts = prefix.split(".")
        for path, tensor in module.named_parameters(prefix, recurse=False):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{path} has no shape yet: run the model once before muon_groups")
            if isinstance(module, ParametrizationList):  # Its tensors stand for a layer's weight.
                place, name = parts[:-2], parts[-1]
            else:
                place, name = parts, path.rpartition(".")[2]
            layer = owner = model.get_submodule(".".join(place))
            if name == "weight" and any(place):
                *outer, name = place[:-1] if place[-1] == "base_layer" else place  # peft's wrapper.
                owner = model.get_submodule(".".join(outer))
            first = found.get(tensor)
            found[tensor] = (
                first._replace(is_tied=True) if first else Weight(path, tensor, layer, name, owner)
            )
    return [weight for weight in found.values() if weight.tensor.requires_grad]
