"""DTensors: torch tensors spread over ranks. Kernels only ever see the local shard."""

import math
import sys
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from gpuopt import arrays
from gpuopt.arrays.base import Array, Shape, View
from gpuopt.arrays.torch import TorchLibrary
from gpuopt.errors import ArrayTypeError, ArrayValueError
from gpuopt.spec.rule import Dims


def _placements(param: Array, dims: Dims | None) -> tuple[Any, ...]:
    """An array that lacks a dimension along which `param` is cut is whole on those ranks."""

    def followed(placement: Any) -> Any:
        if dims is None or placement.is_replicate():
            return placement
        if (dim := placement.dim % param.ndim) not in dims:
            return Replicate()
        strided = (
            {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
        )
        return type(placement)(dims.index(dim), **strided)

    return tuple(map(followed, param.placements))


class DTensorLibrary(TorchLibrary):
    def native_access(self, array_type: type) -> object:
        return "sharded"

    def view(self, array: Array) -> View:
        raise ArrayTypeError("an array is a DTensor, but its parameter is not")

    def local(self, array: Array) -> Array:
        return array._local_tensor

    def whole(self, array: Array) -> Array:
        return array.to(array.device_mesh.device_type).full_tensor()

    def local_like(self, value: Array, param: Array, dims: Dims | None = None) -> Array:
        mesh, placements = param.device_mesh, _placements(param, dims)
        if not isinstance(value, DTensor):
            # Every rank holds the whole value, so each cuts out its own part.
            whole = value if isinstance(value, torch.Tensor) else self._from_numpy(value)
            value = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
        elif value.device_mesh != mesh:
            raise ArrayValueError(
                f"an array is on {value.device_mesh}, but its parameter is on {mesh}"
            )
        elif value.placements != placements:
            # Tensor parallelism leaves some gradients as partial sums.
            value = value.redistribute(placements=placements)
        return value._local_tensor

    def can_fetch(self, array: Array, param: Array) -> bool:
        is_in_place = isinstance(param, DTensor) and array.placements == param.placements
        return is_in_place and arrays.named("torch").can_fetch(array._local_tensor, param)

    def _from_numpy(self, value: Array) -> Array:
        return arrays.converted(value, arrays.named("torch"), value.dtype.name, arrays.CPU)

    def spread_like(
        self, local: Array, param: Array, shape: Shape, dims: Dims | None = None
    ) -> Array:
        order = arrays.named("torch").view(local).memory_order()
        # Outside the mesh, shards are flat and empty.
        if order is None or len(order) != len(shape):
            order = tuple(range(len(shape)))
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        spread = DTensor.from_local(
            # from_local would move an offloaded shard to the mesh's device, but leaves meta alone.
            torch.empty_like(local, device="meta"),
            param.device_mesh,
            _placements(param, dims),
            shape=torch.Size(shape),
            stride=strides,
        )
        return DTensor(local, spread._spec, requires_grad=False)

    def is_spread_like(self, value: Array, param: Array, dims: Dims | None) -> bool:
        spread = value.device_mesh, value.placements
        return bool(spread == (param.device_mesh, _placements(param, dims)))

    def owns_memory_alone(self, array: Array) -> bool:
        is_held = sys.getrefcount(array._local_tensor) > 2
        return not is_held and super().owns_memory_alone(array._local_tensor)

    def shards(self, param: Array) -> tuple[int, dict[int, int]]:
        mesh = param.device_mesh
        coordinate = mesh.get_coordinate() or [0] * mesh.ndim
        index, parts, cuts = 0, dict[int, int](), dict[int, int]()
        for axis, placement in enumerate(param.placements):
            if placement.is_partial():
                raise ArrayValueError(
                    f"an array has placement {placement}, which cannot be updated shard by shard"
                )
            if not placement.is_replicate():
                index = index * mesh.size(axis) + coordinate[axis]
                dim = placement.dim % param.ndim
                parts[dim] = parts.get(dim, 1) * mesh.size(axis)
                # A strided shard is several separate pieces.
                pieces = parts[dim] * int(getattr(placement, "split_factor", 1))
                cuts[dim] = math.lcm(cuts.get(dim, 1), pieces)
        return index, cuts


LIBRARY = DTensorLibrary()
