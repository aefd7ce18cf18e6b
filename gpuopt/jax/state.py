"""The state of gpuopt.jax: creating it, sharding it and reading it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gpuopt.errors import Naming
from gpuopt.jax.norm import varying_axes
from gpuopt.jax.rule_trees import rule_of_each
from gpuopt.options import Keywords, Options, options_from
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import EIGHT_BIT, Buffer, Format
from gpuopt.spec.rule import Rule
from gpuopt.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A pytree. `entries` is nested like the parameters, with a dict of arrays for each."""

    entries: Tree
    counts: Any  # A step count per parameter.
    grad_norm: Any  # The last step's, before clipping. Zero without `max_grad_norm`.
    skipped_steps: Any
    options: Options = dataclasses.field(metadata={"static": True})


def named_leaves(params: Tree) -> tuple[list[str], list[Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(params)
    names = [f"params{jax.tree_util.keystr(path)}" for path, _ in pairs]
    return names, [jnp.asarray(leaf) for _, leaf in pairs], structure


def check_options(rules: Sequence[Rule], options: Options) -> None:
    for rule in rules:
        formats.check_state_dtype(rule, options.state_dtype)
    if options.backend != "auto":
        raise ValueError(
            f"backend={options.backend!r} cannot be chosen in gpuopt.jax: XLA places the step"
        )


def format_of(rule: Rule, param: Any, options: Options, blocks: bool) -> Format:
    return formats.choose_format(
        rule, param.dtype.name, options.state_dtype, options.master_weights, blocks=blocks
    )


def buffers_of(rule: Rule, format: Format, shape: tuple[int, ...]) -> list[Buffer]:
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
    format = format_of(
        rule, param, options, formats.holds_blocks(param.shape, contiguous=True, sharded=sharded)
    )
    fills = _first_values(rule, format)
    entry = {}
    for key, dtype, shape in buffers_of(rule, format, param.shape):
        place = (
            sharding.update(spec=_buffer_spec(spec, len(shape)))
            if isinstance(sharding, NamedSharding)
            else sharding
        )
        if isinstance(param, jax.core.Tracer) and key == rule.formula.product:
            # Equal on all shards, which `full_like` would mark as varying.
            entry[key] = jnp.ones(shape, dtype, device=place if any(spec) else None)
        elif isinstance(param, jax.core.Tracer):
            # Only explicit mesh axes show in a tracer's type.
            entry[key] = jnp.full_like(
                param, fills.get(key, 0), dtype, shape, device=place if any(spec) else None
            )
        else:
            entry[key] = jnp.full(
                shape, fills.get(key, 0), dtype, device=place if param.committed else None
            )
    return entry


def init(rule: Tree, params: Tree, **options: Unpack[Keywords]) -> State:
    """Fresh state for a pytree of parameters, placed like them. `rule` may be a tree of rules."""
    chosen = options_from("gpuopt.jax.init", options)
    rules = rule_of_each(rule, params)
    check_options(rules, chosen)
    names, leaves, structure = named_leaves(params)
    entries = []
    for name, param, own in zip(names, leaves, rules, strict=True):
        with Naming(name):
            entries.append(_fresh_entry(own, param, chosen))
    counts = jnp.zeros(len(leaves), jnp.int32)
    return State(
        structure.unflatten(entries), counts, jnp.zeros((), float), jnp.zeros((), jnp.int32), chosen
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
