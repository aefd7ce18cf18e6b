"""Tells XLA that a step can run shard by shard, with one all-reduce for the norm."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.custom_batching import sequential_vmap
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import NamedSharding, PartitionSpec

from gpuopt.jax import calls, norm
from gpuopt.jax.calls import Arrays, Leaf, Plan
from gpuopt.spec.formats import SCALE_BLOCK
from gpuopt.spec.state import Extent


def _step(plan: Plan, measure: Callable[..., Any], numbers: Any, grads: Any, old: Arrays) -> Arrays:
    if plan.max_grad_norm:
        old = old._replace(norm=measure(grads, old.norm))
    return calls.update(plan, numbers, grads, old)


def _granules(leaf: Leaf, shape: tuple[int, ...]) -> list[int]:
    """For each dimension, what a shard's size must be a multiple of."""
    if leaf.places or not all(shape):
        return list(shape)
    if not any(array.extent is Extent.BLOCK for array in leaf.declared):
        return [1] * len(shape)
    if shape[-1] % SCALE_BLOCK:  # Blocks then run across dimensions, or the last one is short.
        return [1, *shape[1:]] if len(shape) > 1 else list(shape)
    return [1] * (len(shape) - 1) + [SCALE_BLOCK]


def _rule(plan: Plan, numbers: Any, old: Arrays, mesh: Any, *_: Any) -> SdyShardingRule:
    """A leaf's arrays share a factor for each dimension that can be cut. No other can be."""
    numbers_left, sizes = itertools.count(), dict[str, Any]()

    def uncut() -> str:
        return f"whole{next(numbers_left)}"

    def replicated(array: Any) -> ArrayMapping:
        return ArrayMapping(*(uncut() for _ in array.shape))

    like_weights, like_states = [], []
    for k, (leaf, weight, state) in enumerate(
        zip(plan.leaves, old.weights, old.states, strict=True)
    ):
        granules = _granules(leaf, weight.shape)
        shared = {d: f"d{k}_{d}" for d, size in enumerate(weight.shape) if granules[d] < size}
        dims: list[Any] = [shared.get(d) or uncut() for d in range(weight.ndim)]
        if (last := weight.ndim - 1) in shared and granules[last] > 1:
            if weight.shape[last] % (SCALE_BLOCK * max(1, mesh.size)):
                shared[last] += "_scales"  # Shardy might cut them along a part of an axis.
            else:
                dims[last] = CompoundFactor(dims[last], block := uncut())
                sizes[block] = SCALE_BLOCK
        like_weights.append(ArrayMapping(*dims))
        own = []
        for array, value in zip(leaf.declared, state, strict=False):
            if array.extent is Extent.BLOCK:
                own.append(ArrayMapping(*(shared.get(d) or uncut() for d in range(value.ndim))))
            else:
                own.append(
                    ArrayMapping(
                        *dims[: value.ndim], *(uncut() for _ in value.shape[weight.ndim :])
                    )
                )
        like_states += own
    small = [*map(replicated, jax.tree.leaves(old[:3]))]
    results = *small, *like_weights, *like_states
    operands = *map(replicated, numbers), *like_weights, *results
    factors = (f for dims in operands for d in dims for f in ([d] if isinstance(d, str) else d))
    # Shardy wants them in the order of their first use.
    whole = tuple(dict.fromkeys(factor for factor in factors if factor.startswith("whole")))
    return SdyShardingRule(operands, results, need_replication_factors=whole, **sizes)


def _axes_by_dim(
    mesh: Any, leaf: Leaf, array: Any, shape: tuple[int, ...]
) -> list[tuple[str, ...]]:
    """The array's, but for those that would split a block, or leave the shards unequal."""
    found = []
    spec = (*array.sharding.spec, *[None] * len(shape))
    for axes, size, granule in zip(spec, shape, _granules(leaf, shape), strict=False):
        axes = (axes,) if isinstance(axes, str) else tuple(axes or ())
        found.append(axes if size and not size % (granule * norm.size_of(mesh, axes)) else ())
    return found


def _partition(plan: Plan, mesh: Any, arguments: Any, _: Any) -> tuple[Any, ...]:
    numbers, _, old = arguments
    mesh = old.counts.sharding.mesh
    everywhere = NamedSharding(mesh, PartitionSpec())
    weights, states, cut_by = [], [], []
    for leaf, weight, state in zip(plan.leaves, old.weights, old.states, strict=True):
        # State may be cut finer than its weight, to save memory. Gathering it would undo that.
        choices = (_axes_by_dim(mesh, leaf, array, weight.shape) for array in (weight, *state[:1]))
        spec = max(choices, key=lambda own: math.prod(norm.size_of(mesh, axes) for axes in own))
        cut_by.append(tuple(axis for axes in spec for axis in axes))
        like = [NamedSharding(mesh, PartitionSpec(*spec[: x.ndim])) for x in (weight, *state)]
        weights.append(like[0])
        states.append(like[1:])
    new = Arrays(everywhere, everywhere, dict.fromkeys(old.flat, everywhere), weights, states)
    local = functools.partial(_step, plan, functools.partial(norm.over_mesh, mesh, cut_by))
    return mesh, local, new, ([everywhere] * len(numbers), weights, new)


def _refuse_derivative(*_: Any) -> NoReturn:
    raise TypeError("gpuopt.jax cannot be differentiated: use optax's own rule for meta-learning")


@functools.lru_cache(maxsize=64)
def _compiled(plan: Plan, clip_group: Any, *, may_be_sharded: bool) -> Callable[..., Arrays]:
    def whole(numbers: Any, grads: Any, old: Arrays) -> Arrays:
        measure = functools.partial(norm.global_norm, clip_group=clip_group)
        return _step(plan, measure, numbers, grads, old)

    def partitioned(numbers: Any, grads: Any, old: Arrays) -> Arrays:
        call: Any = custom_partitioning(whole)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (numbers, old))
        rule = functools.partial(_rule, plan, *shapes)
        call.def_partition(functools.partial(_partition, plan), sharding_rule=rule)
        new: Arrays = call(numbers, grads, old)
        return new

    guarded: Any = jax.custom_jvp(sequential_vmap(partitioned) if may_be_sharded else whole)
    guarded.defjvp(_refuse_derivative)
    return jax.jit(guarded, inline=True)


def run(plan: Plan, clip_group: Any, numbers: Any, grads: Any, old: Arrays) -> Arrays:
    """Inside `shard_map`, the arrays are shards already."""
    may_be_sharded = jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().manual_axes
    clip_group = tuple(clip_group) if isinstance(clip_group, list | set) else clip_group
    step = _compiled(plan, None if may_be_sharded else clip_group, may_be_sharded=may_be_sharded)
    shardings = jax.tree.map(lambda array: jax.typeof(array).sharding, old)
    meshes = (sharding.mesh for sharding in jax.tree.leaves(shardings))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None or not may_be_sharded:
        return step(numbers, grads, old)
    # Explicit axes are part of an array's type, which a custom call cannot infer.
    specs = jax.tree.map(lambda sharding: NamedSharding(mesh, sharding.spec), shardings)

    def with_automatic_axes(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(step, out_sharding=specs)(*arguments)

    new: Arrays = jax.jit(with_automatic_axes, inline=True)(numbers, grads, old)
    return new
