"""The JAX front end: pure functions on pytrees, through XLA's FFI. See docs/jax.md."""

import dataclasses
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gpuopt.errors import ArrayValueError, Naming
from gpuopt.jax import calls
from gpuopt.jax.norm import global_norm, varying_axes
from gpuopt.options import Keywords, Options, options_from
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT, Buffer, Format
from gpuopt.spec.rule import Rule
from gpuopt.trees import Tree

__all__ = ["State", "init", "master_weights", "state_specs", "step"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A pytree. `entries` is nested like the parameters, with a dict of arrays for each."""

    entries: Tree
    counts: Any  # A step count per parameter.
    grad_norm: Any  # The last step's, before clipping. Zero without `max_grad_norm`.
    skipped_steps: Any
    options: Options = dataclasses.field(metadata={"static": True})


def _named_leaves(params: Tree) -> tuple[list[str], list[Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(params)
    names = [f"params{jax.tree_util.keystr(path)}" for path, _ in pairs]
    return names, [jnp.asarray(leaf) for _, leaf in pairs], structure


def _check(rule: Rule, options: Options) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance from gpuopt.rules, such as Adam(), not {rule!r}")
    formats.check_state_dtype(rule, options.state_dtype)
    if options.backend != "auto":
        raise ValueError(
            f"backend={options.backend!r} cannot be chosen in gpuopt.jax: XLA places the step"
        )


def _format(rule: Rule, param: Any, options: Options, blocks: bool) -> Format:
    return formats.choose_format(
        rule, param.dtype.name, options.state_dtype, options.master_weights, blocks=blocks
    )


def _buffers(rule: Rule, format: Format, shape: tuple[int, ...]) -> list[Buffer]:
    key = rule.formula.product
    product = [Buffer(key, jnp.result_type(float).name, ())] if key else []
    return [*format.buffers(rule, shape), *product]


def _buffer_spec(param_spec: PartitionSpec, ndim: int) -> PartitionSpec:
    return PartitionSpec(*tuple(param_spec)[:ndim])


def _first_values(rule: Rule, format: Format) -> dict[str, Any]:
    """By key, what fills the arrays that do not start at zero."""
    fills: dict[str, Any] = {rule.formula.product: 1} if rule.formula.product else {}
    for slot in rule.slots:
        value = slot.first_value
        if value and format.state == EIGHT_BIT:
            as_array = np.array([value], np.float32)
            code, scale = encodings.encode_8bit(as_array, slot.signed, encodings.HALFWAY)
            fills |= {formats.codes_key(slot): code[0], formats.scales_key(slot): scale[0]}
        elif value:
            fills[slot.key] = complex(value, value) if format.weight in formats.COMPLEX else value
    return fills


def _fresh_entry(rule: Rule, param: Any, options: Options) -> dict[str, jax.Array]:
    sharding = jax.typeof(param).sharding if isinstance(param, jax.core.Tracer) else param.sharding
    spec = sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()
    sharded = any(axes is not None for axes in spec) or bool(varying_axes(param))
    format = _format(
        rule, param, options, formats.holds_blocks(param.shape, contiguous=True, sharded=sharded)
    )
    fills = _first_values(rule, format)
    entry = {}
    for key, dtype, shape in _buffers(rule, format, param.shape):
        place = (
            sharding.update(spec=_buffer_spec(spec, len(shape)))
            if isinstance(sharding, NamedSharding)
            else sharding
        )
        if isinstance(param, jax.core.Tracer):
            # Only explicit mesh axes show in a tracer's type.
            entry[key] = jnp.full_like(
                param, fills.get(key, 0), dtype, shape, device=place if any(spec) else None
            )
        else:
            entry[key] = jnp.full(
                shape, fills.get(key, 0), dtype, device=place if param.committed else None
            )
    return entry


def init(rule: Rule, params: Tree, **options: Unpack[Keywords]) -> State:
    """Fresh state for a pytree of parameters, placed like them."""
    chosen = options_from("gpuopt.jax.init", options)
    _check(rule, chosen)
    names, leaves, structure = _named_leaves(params)
    entries = []
    for name, param in zip(names, leaves, strict=True):
        with Naming(name):
            entries.append(_fresh_entry(rule, param, chosen))
    counts = jnp.zeros(len(leaves), jnp.int32)
    return State(
        structure.unflatten(entries), counts, jnp.zeros((), float), jnp.zeros((), jnp.int32), chosen
    )


def _check_entry(
    buffers: list[Buffer], entry: dict[str, Any], param: jax.Array, in_8bit: bool
) -> None:
    found = {key: (array.dtype.name, array.shape) for key, array in entry.items()}
    needed = {key: (dtype, shape) for key, dtype, shape in buffers}
    row = math.prod(param.shape[1:]) if param.ndim > 1 else param.size
    if in_8bit and varying_axes(param) and (found != needed or row % formats.SCALE_BLOCK):
        raise ArrayValueError(
            "an array is sharded in a way that splits the blocks of state_dtype='8bit'"
        )
    if found != needed:
        raise ArrayValueError(f"an array needs state {needed} for this rule, but has {found}")


def _leaf(
    rule: Rule,
    options: Options,
    position: int,
    name: str,
    param: Any,
    grad: Any,
    entry: dict[str, Any],
) -> tuple[calls.Leaf, list[str]]:
    """One parameter's operands, and the keys of its state among them."""
    format = _format(
        rule, param, options, blocks=any(formats.codes_key(slot) in entry for slot in rule.slots)
    )
    buffers = _buffers(rule, format, param.shape)
    _check_entry(buffers, entry, param, format.state == EIGHT_BIT)
    grad = jnp.asarray(grad)
    if grad.shape != param.shape:
        raise ArrayValueError(
            f"an array has shape {param.shape}, but its gradient has {grad.shape}"
        )
    with Naming(f"the gradient of {name}"):
        grad = grad.astype(formats.kernel_grad_dtype(format.weight, grad.dtype.name))
    if extra := varying_axes(grad) - varying_axes(param):
        raise ArrayValueError(
            f"an array is replicated over {set(extra)}, but its gradient is not: "
            "average it with pmean"
        )
    if missing := varying_axes(param) - varying_axes(grad):
        grad = jax.lax.pcast(grad, tuple(missing), to="varying")
    keys = [buffer.key for buffer in buffers]
    layout = (
        len(rule.slots),
        len(format.scale_keys(rule)),
        format.master,
        bool(rule.formula.product),
    )
    return calls.Leaf(position, grad, [param, *(entry[key] for key in keys)], layout), keys


def _spread_none(grad: Any, params: Tree) -> Any:
    return jax.tree.map(lambda _: None, params) if grad is None else grad


def step(
    rule: Rule, params: Tree, grads: Tree, state: State, **options: Unpack[Keywords]
) -> tuple[Tree, State]:
    """The new parameters and state: in place, if they are donated to `jax.jit`.

    `rule.lr` may be traced. A gradient of None leaves its parameter alone. Keywords replace those
    given to `init`, for this step.
    """
    if not isinstance(state, State):
        raise TypeError(f"state must come from gpuopt.jax.init, not be a {type(state).__name__}")
    chosen = options_from("gpuopt.jax.step", vars(state.options) | options)
    _check(rule, chosen)
    names, weights, structure = _named_leaves(params)
    if (state.counts.dtype, state.counts.shape) != (jnp.int32, (len(weights),)):
        raise ValueError(
            f"state.counts must be int32[{len(weights)}], not {jax.typeof(state.counts)}"
        )
    try:
        grads = jax.tree.map(_spread_none, grads, params, is_leaf=lambda grad: grad is None)
        gradients, entries = structure.flatten_up_to(grads), structure.flatten_up_to(state.entries)
    except ValueError as error:
        raise ValueError(f"grads or state is not nested like params: {error}") from error
    leaves, keys = [], []
    for position, (name, grad) in enumerate(zip(names, gradients, strict=True)):
        if grad is not None:
            with Naming(name):
                leaf, own_keys = _leaf(
                    rule, chosen, position, name, weights[position], grad, entries[position]
                )
            leaves.append(leaf)
            keys.append(own_keys)

    norm = jnp.zeros((), state.grad_norm.dtype)
    if chosen.max_grad_norm:
        norm = global_norm([leaf.grad for leaf in leaves], norm, chosen.clip_group)
    counts, updated = calls.update(
        rule, chosen, jnp.asarray(rule.lr, float), norm, state.counts, leaves
    )
    for leaf, own_keys, (weight, *buffers) in zip(leaves, keys, updated, strict=True):
        weights[leaf.position] = weight
        entries[leaf.position] = dict(zip(own_keys, buffers, strict=True))
    skipped = state.skipped_steps + ~jnp.isfinite(norm)
    return structure.unflatten(weights), State(
        structure.unflatten(entries), counts, norm, skipped, state.options
    )


def state_specs(state: State, param_specs: Tree) -> State:
    """The PartitionSpecs of `state` for `jax.shard_map`, given those of the parameters."""

    def below(spec: PartitionSpec, entries: Tree) -> Tree:
        return jax.tree.map(lambda buffer: _buffer_spec(spec, buffer.ndim), entries)

    entries = jax.tree.map(
        below, param_specs, state.entries, is_leaf=lambda x: isinstance(x, PartitionSpec)
    )
    return State(entries, PartitionSpec(), PartitionSpec(), PartitionSpec(), state.options)


def master_weights(params: Tree, state: State) -> Tree:
    """The weights that the next step starts from, as NumPy arrays of float32 or wider."""

    def exact(param: Any, entry: dict[str, Any]) -> Any:
        return encodings.master_values(
            np.asarray(param), {key: np.asarray(x) for key, x in entry.items() if "master" in key}
        )

    return jax.tree.map(exact, params, state.entries)
