"""The state of gpuopt.jax: creating it, sharding it and reading it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from gpuopt.errors import Naming
from gpuopt.jax import packing
from gpuopt.jax.norm import varying_axes
from gpuopt.jax.packing import Packed
from gpuopt.jax.rule_trees import rule_of_each
from gpuopt.options import Keywords, Options, options_from
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import Format
from gpuopt.spec.rule import Rule, check_one_pass, is_schedule
from gpuopt.spec.state import COUNT, StateArray, state_arrays
from gpuopt.trees import Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A pytree. `entries` is nested like the parameters, with a dict of arrays for each.

    In packed state it is a `Packed` instead.
    """

    entries: Tree
    counts: Any  # A step count per parameter.
    grad_norm: Any  # The last step's, before clipping. Zero without `max_grad_norm`.
    skipped_steps: Any
    options: Options = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScheduledState(State):
    """Also counts the optimizer's steps, which outnumber every leaf's if leaves take turns."""

    steps: Any


def steps_taken(state: State) -> jax.Array:
    steps = state.steps if isinstance(state, ScheduledState) else state.counts.max(initial=0)
    return jnp.asarray(steps)


def counting_steps(state: State) -> ScheduledState:
    fields: dict[str, Any] = {**vars(state), "steps": steps_taken(state)}
    return ScheduledState(**fields)


def has_schedule(rules: Sequence[Rule]) -> bool:
    return any(is_schedule(rule.lr) or is_schedule(rule.weight_decay) for rule in rules)


def named_leaves(params: Tree) -> tuple[list[str], list[Any], Any]:
    pairs, structure = jax.tree.flatten_with_path(params)
    names = [f"params{jax.tree_util.keystr(path)}" for path, _ in pairs]
    return names, [_as_array(*pair) for pair in zip(names, pairs, strict=True)], structure


def _as_array(name: str, pair: tuple[Any, Any]) -> Any:
    """State can be made from shapes alone."""
    try:
        return pair[1] if isinstance(pair[1], jax.ShapeDtypeStruct) else jnp.asarray(pair[1])
    except TypeError:
        raise TypeError(f"{name} is a {type(pair[1]).__name__}, not an array") from None


def check_options(rules: Sequence[Rule], options: Options) -> None:
    for rule in rules:
        check_one_pass(rule)
        formats.check_state_dtype(rule, options.state_dtype)
    if options.backend != "auto":
        raise ValueError(
            f"backend={options.backend!r} cannot be chosen in gpuopt.jax: XLA places the step"
        )


def check_packed(packed: object) -> None:
    if packed not in (False, True):
        raise TypeError(f"packed must be True or False, not {packed!r}")


def format_of(rule: Rule, param: Any, options: Options, blocks: bool) -> Format:
    return formats.choose_format(
        rule, param.dtype.name, options.state_dtype, options.master_weights, blocks=blocks
    )


def entry_arrays(rule: Rule, format: Format) -> list[StateArray]:
    """All leaves' counts are one array, and other numbers take JAX's float."""
    own = [array for array in state_arrays(rule, format) if array is not COUNT]
    numbers = [a._replace(dtype=jnp.result_type(float).name) for a in own if a.is_number]
    return [array for array in own if not array.is_number] + numbers


def _buffer_spec(param_spec: PartitionSpec, ndim: int) -> PartitionSpec:
    return PartitionSpec(*tuple(param_spec)[:ndim])


def _placement(param: Any) -> tuple[Any, PartitionSpec]:
    sharding = jax.typeof(param).sharding if isinstance(param, jax.core.Tracer) else param.sharding
    return sharding, sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec()


def _splits(spec: PartitionSpec) -> bool:
    return any(axes is not None for axes in spec)


def is_sharded(param: Any) -> bool:
    varies = isinstance(param, jax.core.Tracer) and bool(varying_axes(param))
    return varies or _splits(_placement(param)[1])


def _fresh_entry(rule: Rule, param: Any, options: Options) -> dict[str, jax.Array]:
    sharding, spec = _placement(param)
    blocks = formats.holds_blocks(param.shape, sharded=is_sharded(param))
    format = format_of(rule, param, options, blocks)
    entry = {}
    for array in entry_arrays(rule, format):
        shape, value, dtype = array.shape(param.shape, format), array.first_value, array.dtype
        place = (
            sharding.update(spec=_buffer_spec(spec, len(shape)))
            if isinstance(sharding, NamedSharding)
            else sharding
        )
        if not isinstance(param, jax.core.Tracer):
            fresh = jnp.full(
                shape, value, dtype, device=place if getattr(param, "committed", True) else None
            )
        elif array.is_number:  # Equal on all shards, which `full_like` would mark as varying.
            fresh = jnp.full(shape, value, dtype, device=place if any(spec) else None)
        else:  # Only explicit mesh axes show in a tracer's type.
            fresh = jnp.full_like(param, value, dtype, shape, device=place if any(spec) else None)
        entry[array.key] = fresh
    return entry


def init(rule: Tree, params: Tree, *, packed: bool = False, **options: Unpack[Keywords]) -> State:
    """Fresh state for a pytree of parameters, placed like them. `rule` may be a tree of rules.

    `packed=True` applies `pack`, which makes a step on many small parameters faster.
    """
    check_packed(packed)
    chosen = options_from("gpuopt.jax.init", options)
    rules = rule_of_each(rule, params)
    check_options(rules, chosen)
    names, leaves, structure = named_leaves(params)
    entries = []
    for name, param, own in zip(names, leaves, rules, strict=True):
        with Naming(name):
            entries.append(_fresh_entry(own, param, chosen))
    counts = jnp.zeros(len(leaves), jnp.int32)
    state = State(
        structure.unflatten(entries), counts, jnp.zeros((), float), jnp.zeros((), jnp.int32), chosen
    )
    state = counting_steps(state) if has_schedule(rules) else state
    return _packed(params, state) if packed else state


def pack(params: Tree, state: State) -> State:
    """The same state, with that of small unsharded parameters in a few flat arrays."""
    return _copied(_packed(params, state))


def _packed(params: Tree, state: State) -> State:
    _, leaves, structure = named_leaves(params)
    entries = structure.flatten_up_to(_plain_entries(state))
    chosen = [leaf.size <= packing.LARGEST_PACKED and not is_sharded(leaf) for leaf in leaves]
    return dataclasses.replace(state, entries=packing.pack(structure, entries, chosen))


def unpack(state: State) -> State:
    """The same state, with a dict of arrays for each parameter."""
    return _copied(dataclasses.replace(state, entries=_plain_entries(state)))


def _plain_entries(state: State) -> Tree:
    return packing.unpack(state.entries) if isinstance(state.entries, Packed) else state.entries


def _copied(state: State) -> State:
    """A step that is given the original deletes its arrays."""
    copy: State = jax.tree.map(lambda x: x.copy() if isinstance(x, jax.Array) else x, state)
    return copy


def refuse_sharding(name: str) -> NoReturn:
    raise ValueError(
        f"{name} is sharded, but its state is packed: shard it before gpuopt.jax.init or "
        "gpuopt.jax.pack, or leave out packed=True"
    )


def _entry_specs(entries: Tree, param_specs: Tree) -> Tree:
    specs = jax.tree.broadcast(param_specs, entries)
    return jax.tree.map(lambda spec, buffer: _buffer_spec(spec, buffer.ndim), specs, entries)


def _packed_specs(packed: Packed, param_specs: Tree) -> Packed:
    like_params = packed.structure.unflatten(range(len(packed.places)))
    pairs = jax.tree.leaves_with_path(jax.tree.broadcast(param_specs, like_params))
    for (path, spec), places in zip(pairs, packed.places, strict=True):
        if places and _splits(spec):
            refuse_sharding(f"params{jax.tree_util.keystr(path)}")
    return dataclasses.replace(
        packed,
        loose=_entry_specs(packed.loose, param_specs),
        flat=dict.fromkeys(packed.flat, PartitionSpec()),
    )


def state_specs(state: State, param_specs: Tree) -> State:
    """The PartitionSpecs of `state` for `jax.shard_map`, given those of the parameters."""
    specs_of = _packed_specs if isinstance(state.entries, Packed) else _entry_specs
    replicated = jax.tree.map(lambda _: PartitionSpec(), dataclasses.replace(state, entries=None))
    specs: State = dataclasses.replace(replicated, entries=specs_of(state.entries, param_specs))
    return specs


def master_weights(params: Tree, state: State) -> Tree:
    """The weights that the next step starts from, as NumPy arrays of float32 or wider."""

    def exact(param: Any, entry: dict[str, Any]) -> Any:
        return encodings.master_values(
            np.asarray(param), {key: np.asarray(x) for key, x in entry.items() if "master" in key}
        )

    return jax.tree.map(exact, params, _plain_entries(state))
