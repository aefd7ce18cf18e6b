"""The front ends for NumPy, CuPy and DLPack arrays, which are updated in place."""

import dataclasses
import os
from collections.abc import Mapping
from numbers import Real
from typing import Any, Unpack

import numpy as np

from gpuopt import arrays, backends
from gpuopt.arrays import Array, dlpack
from gpuopt.dispatch.admission import check_disjoint
from gpuopt.dispatch.dispatcher import Dispatcher
from gpuopt.dispatch.request import Request
from gpuopt.errors import Naming
from gpuopt.optimizer import npz
from gpuopt.options import Keywords, Options, options_from
from gpuopt.spec import formats
from gpuopt.spec.rule import Number, Rule
from gpuopt.state import master
from gpuopt.state.entry import Entry, fit_entry, load_entry
from gpuopt.state.parameter import Group, Parameter
from gpuopt.trees import Structure, Tree


def _group(rule: Rule, options: Options) -> Group:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance from gpuopt.rules, such as Adam(), not {rule!r}")
    formats.check_state_dtype(rule, options.state_dtype)
    if options.clip_group not in (None, "local"):
        raise ValueError(
            "clip_group can only be 'local' here: gpuopt.optim sums over process groups"
        )
    return Group(rule, rule.lr, options.state_dtype, options.master_weights)


def _family(rule: Rule) -> type[Rule]:
    """Rules of one family, such as Adam and AdamW, can take over each other's state."""
    return next(kind for kind in type(rule).__mro__ if Rule in kind.__bases__)


class State:
    """What `init` returns. `entries` holds a dict of arrays for each of `paths`."""

    _family: type[Rule] | None = None  # Of the rule that `entries` belong to.

    def __init__(self, structure: Structure, options: Options) -> None:
        self.structure, self.options = structure, options
        self.entries: list[Entry] = []
        self._dispatcher = Dispatcher()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_dispatcher"}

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

    def state_dict(self, rule: Rule) -> dict[str, Any]:
        """A copy of the state as NumPy arrays, with the rule and the seed."""
        return npz.snapshot(
            rule, self.options.seed, dict(zip(self.paths, self.entries, strict=True))
        )

    def load_state_dict(self, rule: Rule, params: Tree, state_dict: Mapping[str, Any]) -> Rule:
        """Copies a checkpoint in, converting it to this state's formats. Returns its rule."""
        saved_rule, seed, saved = npz.restore(state_dict, rule, self.paths)
        options = dataclasses.replace(self.options, seed=seed)
        pairs = zip(self._parameters(saved_rule, params), saved, strict=True)
        self.entries = [load_entry(param, entry) for param, entry in pairs]
        self.options, self._family = options, _family(rule)
        if isinstance(rule.lr, Real):
            return saved_rule
        arrays.assign(rule.lr, np.array(saved_rule.lr))  # Its owner goes on changing it in place.
        return dataclasses.replace(saved_rule, lr=rule.lr)

    def save(self, rule: Rule, path: str | os.PathLike[str]) -> None:
        """Writes an .npz file, without pickle."""
        npz.write(path, self.state_dict(rule))

    def load(self, rule: Rule, params: Tree, path: str | os.PathLike[str]) -> Rule:
        return self.load_state_dict(rule, params, npz.read(path))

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

    def _parameters(self, rule: Rule, params: Tree) -> list[Parameter]:
        leaves, _ = self._leaves(params, "params", writable=True)
        group = _group(rule, self.options)
        found = [Parameter(self._name_of(k), leaf, group) for k, leaf in enumerate(leaves)]
        for param in found:
            if param.local is not param.array:
                raise TypeError(f"{param.name} is a DTensor: use gpuopt.optim")
        return found


def init(rule: Rule, params: Tree, **options: Unpack[Keywords]) -> State:
    """Fresh state for an array, or for lists, tuples and dicts of them."""
    state = State(Structure(params), options_from("gpuopt.init", options))
    found = state._parameters(rule, params)
    if not found:
        raise ValueError("params holds no arrays")
    check_disjoint([param.name for param in found], [param.view for param in found])
    for library, device in {(param.library, param.view.device) for param in found}:
        backends.choose(state.options.requested_backend(), library, device)
    state.entries, state._family = [fit_entry(param, {}) for param in found], _family(rule)
    return state


def step(rule: Rule, params: Tree, grads: Tree, state: State, **options: Unpack[Keywords]) -> None:
    """Updates `params` and `state` in place. A gradient of None leaves its parameter alone.

    Keywords replace those given to `init`, for this step.
    """
    if not isinstance(state, State):
        raise TypeError(f"state must come from gpuopt.init, not be a {type(state).__name__}")
    chosen = (
        options_from("gpuopt.step", vars(state.options) | options) if options else state.options
    )
    weights, foreign_weights = state._leaves(params, "params", writable=True)
    gradients, foreign_gradients = state._leaves(grads, "grads", writable=False)
    groups = [_group(rule, chosen)]
    entries, family = state.entries, _family(rule)
    if state._family not in (None, family):
        entries = [master.only_master(entry) for entry in entries]
    request = Request(
        groups, [0] * len(weights), weights, gradients, entries, state._name_of, entries.__getitem__
    )
    try:
        state._dispatcher.step(request, chosen)
    finally:  # A step that raised before it wrote has left the new entries without a count.
        if state._family is None or entries is state.entries or any("step" in e for e in entries):
            state.entries, state._family = entries, family
    dlpack.finish_work_on(foreign_weights + foreign_gradients)


class Optimizer:
    """A rule, its parameters and their state. `rule` and `params` may be replaced between steps."""

    def __init__(self, rule: Rule, params: Tree, **options: Unpack[Keywords]) -> None:
        self.rule, self.params = rule, params
        options_from(type(self).__name__, options)
        self.state = init(rule, params, **options)

    def step(self, grads: Tree) -> None:
        """`grads` is nested like the parameters."""
        step(self.rule, self.params, grads, self.state)

    @property
    def lr(self) -> Number:
        return self.rule.lr

    @lr.setter
    def lr(self, lr: Number) -> None:
        self.rule = dataclasses.replace(self.rule, lr=lr)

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
