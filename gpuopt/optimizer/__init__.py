"""The front ends for NumPy, CuPy and DLPack arrays, which are updated in place."""

import dataclasses
import operator
import os
from collections.abc import Mapping
from typing import Any, TypeAlias, Unpack

import numpy as np

from gpuopt import arrays, backends
from gpuopt.arrays import Array, dlpack
from gpuopt.dispatch.admission import check_disjoint
from gpuopt.dispatch.captures import check_graph_can_follow
from gpuopt.dispatch.dispatcher import Dispatcher
from gpuopt.dispatch.interruptions import with_signals_deferred
from gpuopt.dispatch.request import Request
from gpuopt.errors import Naming
from gpuopt.optimizer import loading, npz, rule_trees
from gpuopt.optimizer.rule_trees import Assignment
from gpuopt.options import FORMAT_KEYS, Keywords, Options, options_from
from gpuopt.spec import formats
from gpuopt.spec.rule import Rule
from gpuopt.state import master
from gpuopt.state.entry import Entry, fit_entry
from gpuopt.state.inherited import Held, inherited_keywords
from gpuopt.state.parameter import Group, Parameter
from gpuopt.trees import Structure, Tree

# A rule, or a tree of rules that is a prefix of the parameters' tree.
Rules: TypeAlias = Any


def _groups(rules: Assignment, options: Options) -> list[Group]:
    if options.clip_group not in (None, "local"):
        raise ValueError(
            "clip_group can only be 'local' here: gpuopt.optim sums over process groups"
        )
    for rule in rules.rules:
        formats.check_state_dtype(rule, options.state_dtype)
    return [
        Group(rule, rule.lr, options.state_dtype, options.master_weights) for rule in rules.rules
    ]


class State:
    """What `init` returns. `entries` holds a dict of arrays for each of `paths`."""

    _families: list[type[Rule]] | None = None  # Of the rules that `entries` belong to.
    _assignment: Assignment | None = None
    _unset: tuple[str, ...] = ()  # The format keywords that follow a checkpoint.

    def __init__(self, structure: Structure, options: Options) -> None:
        self.structure, self.options = structure, options
        self.entries: list[Entry] = []
        self._dispatcher = Dispatcher()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in ("_dispatcher", "_assignment")
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _dispatcher=Dispatcher())

    @property
    def paths(self) -> list[str]:
        return self.structure.paths

    @property
    def backend(self) -> str | None:
        """The backend that ran the last step."""
        return self._dispatcher.backend_name

    @property
    def grad_norm(self) -> Array | None:
        """The last step's norm before clipping, on the device. None without `max_grad_norm`."""
        return self._dispatcher.grad_norm

    @property
    def skipped_steps(self) -> Array:
        return self._dispatcher.skipped_steps

    def state_dict(self, rule: Rules) -> dict[str, Any]:
        """A copy of the state as NumPy arrays, with the rules and the seed."""
        rules = self._assign(rule)
        entries = dict(zip(self.paths, self._entries_for(rules), strict=True))
        return npz.snapshot(rules, self.options, entries)

    def load_state_dict(self, rule: Rules, params: Tree, state_dict: Mapping[str, Any]) -> Rules:
        """Copies a checkpoint in, converting it to this state's formats. Returns its rules."""
        own = self._assign(rule)
        each, seed, saved = npz.restore(state_dict, own, self.paths)
        is_captured = bool(self._dispatcher.captures)
        each, numbers = loading.keeping_array_numbers(own.each, each, is_captured=is_captured)
        loaded = self.structure.rebuild_like(rule, each)
        weights, _ = self._leaves(params, "params", writable=True)
        held = [Held(*triple) for triple in zip(each, weights, saved, strict=True)]
        kept = inherited_keywords(held, widen=True, narrow="state_dtype" in state_dict)
        inherited: dict[str, Any] = {key: kept.get(key) for key in self._unset}
        options = dataclasses.replace(self.options, seed=seed, **inherited)
        if is_captured:
            check_graph_can_follow(
                k for k in inherited if vars(options)[k] != vars(self.options)[k]
            )
        found = self._parameters(loaded, params, options)
        # No graph has the state of another rule.
        is_replayed = is_captured and self._entries_for(own) is self.entries
        if is_replayed:
            loading.check_formats(found, self.entries)
        load = loading.load_of(found, saved, self, is_replayed=is_replayed)

        def write() -> None:
            load.write()
            entries = load.entries
            if is_replayed:
                entries = [fit_entry(*pair) for pair in zip(found, entries, strict=True)]
                loading.move_into(found, self.entries, entries)
            self.entries, self.options, self._families = entries, options, own.families
            for array, value in numbers:
                arrays.assign(array, np.array(value))

        with_signals_deferred(write)
        load.wait()
        return loaded

    def save(self, rule: Rules, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file, without pickle."""
        npz.write(path, self.state_dict(rule))

    def load(self, rule: Rules, params: Tree, path: str | os.PathLike[str]) -> Rules:
        return self.load_state_dict(rule, params, npz.read(path))

    def _assign(self, rule: Rules) -> Assignment:
        """The last one serves again if the same rules stand in the same places."""
        each = self.structure.spread(rule, "rules", rule_trees.is_leaf)
        if not (self._assignment and all(map(operator.is_, each, self._assignment.each))):
            self._assignment = Assignment(self.structure, each)
        return self._assignment

    def _entries_for(self, rules: Assignment) -> list[Entry]:
        """Our own list, or a new one in which a rule of another family starts afresh."""
        if self._families is None or self._families == rules.families:
            return self.entries
        return [
            entry if old is new else master.only_master(entry)
            for entry, old, new in zip(self.entries, self._families, rules.families, strict=True)
        ]

    def _leaves(self, tree: Tree, name: str, *, writable: bool) -> tuple[list[Array], list[Array]]:
        """The tree's arrays, and which of them are views of a foreign library's."""
        leaves, foreign = self.structure.leaves(tree, name), []
        kinds = {kind for kind in set(map(type, leaves)) if arrays.library_for(kind) is None}
        if not writable:
            kinds.discard(type(None))
        for k, leaf in enumerate(leaves if kinds else ()):
            if type(leaf) in kinds:
                with Naming(name + self.paths[k]):
                    leaves[k] = dlpack.view_of(leaf, writable=writable)
                foreign.append(leaves[k])
        return leaves, foreign

    def _name_of(self, position: int) -> str:
        return f"params{self.paths[position]}"

    def _parameters(
        self, rule: Rules, params: Tree, options: Options | None = None
    ) -> list[Parameter]:
        leaves, _ = self._leaves(params, "params", writable=True)
        rules = self._assign(rule)
        groups = _groups(rules, options or self.options)
        found = [
            Parameter(self._name_of(k), leaf, groups[rules.group_of[k]])
            for k, leaf in enumerate(leaves)
        ]
        for param in found:
            if param.local is not param.array:
                raise TypeError(f"{param.name} is a DTensor: use gpuopt.optim")
        return found


def init(rule: Rules, params: Tree, **options: Unpack[Keywords]) -> State:
    """Fresh state for an array, or for lists, tuples and dicts of them."""
    state = State(Structure(params), options_from("gpuopt.init", options))
    state._unset = tuple(key for key in FORMAT_KEYS if options.get(key) is None)
    found = state._parameters(rule, params)
    if not found:
        raise ValueError("params holds no arrays")
    check_disjoint([param.name for param in found], [param.view for param in found])
    for library, device in {(param.library, param.view.device) for param in found}:
        backends.choose(state.options.requested_backend(), library, device)
    state.entries = [fit_entry(param, {}) for param in found]
    state._families = state._assign(rule).families
    return state


def step(rule: Rules, params: Tree, grads: Tree, state: State, **options: Unpack[Keywords]) -> None:
    """Updates `params` and `state` in place. A gradient of None leaves its parameter alone.

    Keywords replace those given to `init`, for this step.
    """
    if not isinstance(state, State):
        raise TypeError(f"state must come from gpuopt.init, not be a {type(state).__name__}")
    chosen = options_from("gpuopt.step", options, state.options) if options else state.options
    weights, foreign_weights = state._leaves(params, "params", writable=True)
    gradients, foreign_gradients = state._leaves(grads, "grads", writable=False)
    rules = state._assign(rule)
    entries = state._entries_for(rules)

    def entry_to_fill(position: int) -> Entry:
        # Only once the step writes, so that one that raises or skips keeps the old rules' state.
        state.entries, state._families = entries, rules.families
        return entries[position]

    request = Request(
        _groups(rules, chosen),
        rules.group_of,
        weights,
        gradients,
        entries,
        state._name_of,
        entry_to_fill,
        replaces_state=entries is not state.entries,
    )
    if state._dispatcher.step(request, chosen):
        state.entries, state._families = entries, rules.families
    dlpack.finish_work_on(foreign_weights + foreign_gradients)


class Optimizer:
    """Rules, parameters and state. `rule` and `params` may be replaced between steps."""

    def __init__(self, rule: Rules, params: Tree, **options: Unpack[Keywords]) -> None:
        self.rule, self.params = rule, params
        options_from(type(self).__name__, options)
        self.state = init(rule, params, **options)

    def step(self, grads: Tree) -> None:
        """`grads` is nested like the parameters."""
        step(self.rule, self.params, grads, self.state)

    @property
    def lr(self) -> Tree:
        """The rate that all rules share. If theirs differ, a tree of rates, nested like them."""
        return rule_trees.rates_of(self.rule)

    @lr.setter
    def lr(self, lr: Tree) -> None:
        self.rule = rule_trees.with_rates(self.rule, lr)

    @property
    def backend(self) -> str | None:
        return self.state.backend

    @property
    def grad_norm(self) -> Array | None:
        return self.state.grad_norm

    @property
    def skipped_steps(self) -> Array:
        return self.state.skipped_steps

    def state_dict(self) -> dict[str, Any]:
        return self.state.state_dict(self.rule)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.rule = self.state.load_state_dict(self.rule, self.params, state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        self.state.save(self.rule, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        self.rule = self.state.load(self.rule, self.params, path)

    def state_dtypes(self) -> Tree:
        """The format that each parameter's state takes."""
        found = self.state._parameters(self.rule, self.params)
        return self.state.structure.rebuild([param.format.state for param in found])

    def get_master_weights(self) -> Tree:
        """Copies of the weights that the next step starts from, in float32 or wider."""
        pairs = zip(self.state._parameters(self.rule, self.params), self.state.entries, strict=True)
        return self.state.structure.rebuild([master.read_master(*pair) for pair in pairs])

    def set_master_weights(self, values: Tree) -> None:
        """Sets the parameters, and their master weights, from values nested like them."""
        found = self.state._parameters(self.rule, self.params)
        leaves, _ = self.state._leaves(values, "values", writable=False)
        master.write_masters(found, self.state.entries, leaves, self.state.entries.__getitem__)
        dlpack.finish_work_on(self.state._leaves(self.params, "params", writable=True)[1])
