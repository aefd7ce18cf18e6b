"""The global gradient norm, across the shards of a `shard_map` or of a partitioned call."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gpuopt.jax import calls


def varying_axes(array: jax.Array) -> frozenset[Any]:
    """The mesh axes along which shards of the array differ."""
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _summed_axes(clip_group: Any) -> frozenset[Any]:
    """The axes to sum over besides those that JAX tracks."""
    if clip_group is None:
        manual = jax.sharding.get_abstract_mesh().manual_axes
        if manual and not varying_axes(jax.lax.axis_index(manual[0])):
            raise ValueError(
                "max_grad_norm needs clip_group under pmap or check_vma=False: 'local' if each "
                "device holds all gradients, or else the axes over which all of them are sharded"
            )
    if clip_group in (None, "local"):
        return frozenset()
    return frozenset([clip_group] if isinstance(clip_group, str) else clip_group)


def _combined(norms: Sequence[jax.Array], axes: tuple[Any, ...]) -> jax.Array:
    """Scaled by the largest, since the squares may not fit float32."""
    stacked = jnp.stack(norms)
    largest = jax.lax.pmax(stacked.max(), axes) if axes else stacked.max()
    # Bounded, because XLA may multiply by the inverse and flush a denormal one.
    scale = jnp.clip(
        jnp.nan_to_num(largest), 2.0**-100, 2.0**100 if stacked.itemsize == 4 else None
    )
    squares = jnp.square(stacked / scale).sum()
    return scale * jnp.sqrt(jax.lax.psum(squares, axes) if axes else squares)


def global_norm(grads: Sequence[jax.Array], zero: jax.Array, clip_group: Any) -> jax.Array:
    """Replicas count once: a gradient is only summed over the axes along which it varies."""
    extra = _summed_axes(clip_group)
    by_axes: dict[tuple[Any, ...], list[jax.Array]] = {}
    for grad in grads:
        by_axes.setdefault(tuple(sorted(varying_axes(grad) | extra)), []).append(grad)
    norms = [zero]
    for axes, members in by_axes.items():
        like = jax.lax.pcast(zero, axes, to="varying")
        norms.append(_combined(calls.partial_norms(members, like), axes))
    return _combined(norms, ())


def size_of(mesh: Any, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def over_mesh(
    mesh: Any, cut_by: Sequence[tuple[str, ...]], grads: Sequence[jax.Array], zero: jax.Array
) -> jax.Array:
    """By one all-reduce. Each of `grads` is this device's shard along the axes in `cut_by`."""
    axes = tuple(name for name in mesh.axis_names if any(name in own for own in cut_by))
    by_copies: dict[int, list[jax.Array]] = {}
    for grad, own in zip(grads, cut_by, strict=True):
        by_copies.setdefault(size_of(mesh, axes) // size_of(mesh, own), []).append(grad)
    parts = (
        p / copies**0.5 for copies, own in by_copies.items() for p in calls.partial_norms(own, zero)
    )
    local = _combined([zero, *parts], ())
    if not axes:
        return local
    # The square may not fit the dtype, so it travels at three scales, of which one does.
    shift = 2.0 ** (jnp.finfo(zero.dtype).maxexp * 9 // 16)
    scales = jnp.array([1 / shift, 1, shift], zero.dtype)
    scaled = jax.lax.optimization_barrier(local * scales)  # Or XLA squares each factor by itself.
    small, plain, large = jnp.sqrt(jax.lax.psum(jnp.square(scaled), axes)) / scales
    return jnp.where(jnp.isfinite(large), large, jnp.where(jnp.isfinite(plain), plain, small))
