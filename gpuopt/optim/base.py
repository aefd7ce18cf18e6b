"""Everything that the classes of gpuopt.optim share."""

import contextlib
import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Unpack, overload

import torch
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import extension, rules
from gpuopt.arrays import pinned
from gpuopt.dispatch.captures import check_graph_can_follow
from gpuopt.dispatch.dispatcher import Dispatcher
from gpuopt.dispatch.interruptions import with_signals_deferred
from gpuopt.dispatch.request import Request
from gpuopt.optim import checkpoints, graphs, groups, inheritance, keywords
from gpuopt.optim.backward import BackwardStepper
from gpuopt.optim.coded_entry import CodedEntry
from gpuopt.optim.distributed import SharedNormCache, check_clip_group, copyable
from gpuopt.optim.partial_steps import WholeStepCheck
from gpuopt.optim.scaling import Handover
from gpuopt.options import FORMAT_KEYS, Options, TorchKeywords, options_from
from gpuopt.spec.formats import EIGHT_BIT
from gpuopt.spec.rule import Rule
from gpuopt.state import master
from gpuopt.state.entry import Entry
from gpuopt.state.loading import is_held_once, is_unseen
from gpuopt.state.parameter import Group


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its `rule_type` and passes on its hyperparameters.

    It also inherits from its torch.optim namesake, for `isinstance` alone: the calls below go
    straight to `Optimizer`, past the namesake's own code.
    """

    rule_type: ClassVar[type[Rule]]
    default_max_grad_norm: ClassVar[float | None] = None
    can_step_in_backward: ClassVar[bool] = True
    _given_so_far: set[torch.Tensor] | None = None  # While the constructor adds its groups.

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], **options: Unpack[TorchKeywords]
    ) -> None:
        given: Any = params
        carried: dict[str, Any] = {"max_grad_norm": self.default_max_grad_norm}
        # torch has its own errors for a lone tensor and for a set.
        if isinstance(given, Iterable) and not isinstance(given, torch.Tensor | set):
            given = list(given)
            carried |= keywords.keywords_in(given)
        chosen = options_from(type(self).__name__, {**carried, **options}, torch=True)
        check_clip_group(chosen.clip_group)
        fields = groups.field_names(self.rule_type)
        rule = self.rule_type(**{key: defaults[key] for key in fields if key in defaults})
        formats = {key: getattr(chosen, key) for key in FORMAT_KEYS if getattr(chosen, key)}
        defaults = groups.defaults_of(self.rule_type, defaults) | formats
        groups.check_hints(defaults, is_adam="fused" in defaults and isinstance(rule, rules.Adam))
        groups.check_new_group(self.rule_type, defaults)
        self._start_afresh(chosen)
        self._inheritance.refuses_masters = options.get("master_weights") is False
        self._given_so_far = set()
        torch.optim.Optimizer.__init__(self, given, defaults)
        self._given_so_far = None
        self._whole_step.note(self._reconciled_groups())
        self._in_backward.follow()

    def _start_afresh(self, options: Options) -> None:
        self._check_options(options)
        self._dispatcher = Dispatcher()
        self._kept: dict[str, Any] = {}  # By `_complete`, for steps of all parameters at once.
        self._in_backward = BackwardStepper(self)
        self._keeper = keywords.OptionsKeeper(options)
        self._groups = groups.GroupReader(self.rule_type, self._keeper)
        self._inheritance = inheritance.Inheritance(self.rule_type)
        self._shared_norms = SharedNormCache()
        self._handover = Handover()
        self._whole_step = WholeStepCheck()
        self._sparse_dims: dict[torch.Tensor, int] = {}
        self._state_is_new = True

    def _check_options(self, options: Options) -> None:
        if options.step_in_backward and not self.can_step_in_backward:
            raise ValueError(
                f"{type(self).__name__} cannot have step_in_backward: its step size needs every "
                "gradient before the first update"
            )

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """With state on the host, this waits for the kernels that are writing it."""
        if self.options.state_device:
            pinned.wait()
        return self._state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        vars(self)["state"] = state

    @property
    def _state(self) -> defaultdict[torch.Tensor, Any]:
        if "state" not in vars(self):  # A wrapper that inherits from us then looks in its own way.
            raise AttributeError("state")
        state: defaultdict[torch.Tensor, Any] = vars(self)["state"]
        return state

    def __getstate__(self) -> dict[str, Any]:
        options = dataclasses.replace(self.options, clip_group=copyable(self.options.clip_group))
        refuses_masters = self._inheritance.refuses_masters
        return {**super().__getstate__(), "options": options, "refuses_masters": refuses_masters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = {
            key: value for key, value in state.items() if key not in ("options", "refuses_masters")
        }
        keys = {*attributes.get("defaults", getattr(self, "defaults", ()))}
        torch.optim.Optimizer.__setstate__(self, attributes)
        if "differentiable" not in keys:  # torch adds it, though SparseAdam takes no such argument.
            del self.defaults["differentiable"]
        if "options" in state:
            self._start_afresh(state["options"])
            self._inheritance.refuses_masters = state.get("refuses_masters", False)
        else:  # As from torch's own loader.
            self._inheritance.was_loaded = True
        self._state_is_new = True
        self._whole_step.note(self._reconciled_groups())
        self._in_backward.abandon_step()
        self._in_backward.follow()

    def _reconciled_groups(self) -> list[dict[str, Any]]:
        self._keeper.reconcile(self.param_groups, self.defaults)
        return self.param_groups

    @property
    def options(self) -> Options:
        return self._keeper.options

    @options.setter
    def options(self, options: Options) -> None:
        self._check_options(options)
        if self.options.state_device:
            pinned.wait()
        self._groups.forget()
        self._keeper.set_options(options, self.param_groups, self.defaults)
        self._in_backward.follow()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._given_so_far is None or not self.param_groups:
            self._reconciled_groups()
        if isinstance(param_group, dict):
            keywords.drop_placeholders(param_group)
            keywords.check_whole_optimizer_keys(param_group, self.options)
            groups.check_new_group(self.rule_type, self.defaults | param_group)
        if self._given_so_far is None:
            super().add_param_group(param_group)
            self._whole_step.note(self._reconciled_groups())
        else:
            self._add_given_group(param_group, self._given_so_far)
        self._inheritance.new_groups.append(param_group)
        self._in_backward.hook(param_group["params"])

    def _add_given_group(self, group: dict[str, Any], earlier: set[torch.Tensor]) -> None:
        """torch walks all earlier groups for each new one, so it is shown only the first."""
        added, self.param_groups = self.param_groups, self.param_groups[:1]
        super().add_param_group(group)
        if not earlier.isdisjoint(group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        earlier.update(group["params"])
        added.append(group)
        self.param_groups = added

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler's question: may it hand over its scale, and leave the gradients scaled?"""
        return bool(self._handover.accepts(self))

    @property
    def backend(self) -> str | None:
        """The backend that ran the last step."""
        return self._dispatcher.backend_name

    @property
    def max_grad_norm(self) -> float | None:
        return self.options.max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self.options = dataclasses.replace(self.options, max_grad_norm=limit)

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's norm, unscaled and before clipping. None without `max_grad_norm`."""
        return self._dispatcher.grad_norm

    @property
    def skipped_steps(self) -> torch.Tensor:
        """How many steps the kernel skipped for a non-finite norm or GradScaler's overflow."""
        return torch.as_tensor(self._dispatcher.skipped_steps)

    def accumulating(self, enabled: bool = True) -> contextlib.AbstractContextManager[None]:
        """With `step_in_backward`, the backward passes inside it only add to the gradients."""
        return self._in_backward.accumulating(enabled)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.options.step_in_backward:
            self._in_backward.before_zero_grad()
        super().zero_grad(set_to_none)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. `closure` computes the loss first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    # Compiled code calls this as it is, so it gives the eager result and has nothing to recompile.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(self) -> None:
        if self._in_backward.has_begun:
            return self._in_backward.end_step()
        read = self._groups_for_a_step()
        if self.options.step_in_backward:
            self._in_backward.follow()
            self._in_backward.check_ranks()
        params, names = self._all_params(), groups.Names(self.param_groups)
        request = self._request(params, read, self._groups.group_of(self.param_groups), names)
        request.grad_scale, request.found_inf = self._handover.scale_and_overflow(self)
        if self.options.max_grad_norm:
            self._whole_step.check(self.param_groups)
            request.shared_norm = self._shared_norms.get(params, self.options.clip_group)
        self._dispatch(request, self._dispatcher, self._kept)
        if self.options.step_in_backward:
            self._in_backward.serve_unseen(params)

    def _groups_for_a_step(self) -> list[Group]:
        if self._inheritance.new_groups or self._inheritance.was_loaded:
            self._inheritance.follow_unseen(self._reconciled_groups(), self._state)
        return self._read_groups()

    def _request(
        self,
        params: list[torch.Tensor],
        read: list[Group],
        group_of: list[int],
        name_of: Callable[[int], str],
    ) -> Request:
        state = self._state
        if extension.missing or type(state) not in (dict, defaultdict):
            grads, entries = [p.grad for p in params], [state.get(p) for p in params]
        else:
            grads, entries = extension.native.gather(params, state)
        return Request(
            read,
            group_of,
            params,
            grads,
            entries,
            name_of,
            lambda k: self._entry_to_fill(params[k], read[group_of[k]]),
        )

    def _dispatch(self, request: Request, dispatcher: Dispatcher, kept: dict[str, Any]) -> None:
        self._complete(request, kept)
        dispatcher.step(request, self.options)
        if self._state_is_new:
            self._note_sparse_gradients(request.params)
            self._state_is_new = False

    def _complete(self, request: Request, kept: dict[str, Any]) -> None:
        """Adds what a rule needs between its sweeps. `kept` is these tensors' own cache."""

    def _read_groups(self) -> list[Group]:
        return self._groups.read(self.param_groups, self.defaults)

    def _entry_to_fill(self, param: torch.Tensor, group: Group) -> Entry:
        self._state_is_new = True
        entry: Entry = self._state.setdefault(
            param, CodedEntry() if group.state_dtype == EIGHT_BIT else {}
        )
        return entry

    def _note_sparse_gradients(self, params: list[torch.Tensor]) -> None:
        """For the export, by which time the gradients are usually gone."""
        for param in params:
            if param.grad is not None and param.grad.is_sparse:
                self._sparse_dims[param] = param.grad.sparse_dim()
            elif param.grad is not None:
                self._sparse_dims.pop(param, None)

    def _all_params(self) -> list[torch.Tensor]:
        params = []
        for group in self.param_groups:
            params += group["params"]
        return params

    def state_dtypes(self) -> dict[torch.Tensor, str]:
        """The format that each parameter's state takes: not every shape can have 8-bit blocks."""
        found = groups.parameters(self.rule_type, self._reconciled_groups())
        return {param.array: param.format.state for param in found.values()}

    def get_master_weights(self) -> list[torch.Tensor]:
        """Copies of the weights that the next step starts from, in float32 or wider."""
        found = groups.parameters(self.rule_type, self._reconciled_groups())
        return [
            master.read_master(found[k], self.state.get(p, {}))
            if k in found
            else p.detach().clone()
            for k, p in enumerate(self._all_params())
        ]

    def set_master_weights(self, values: Iterable[torch.Tensor | None]) -> None:
        """Sets the floating-point parameters and their master weights. None leaves one alone."""
        values, count = list(values), len(self._all_params())
        if len(values) != count:
            raise ValueError(f"got {len(values)} master weights for {count} parameters")
        found = groups.parameters(self.rule_type, self._reconciled_groups())
        params = list(found.values())
        master.write_masters(
            params,
            [self.state.get(param.array) for param in params],
            [values[k] for k in found],
            lambda k: self.state.setdefault(params[k].array, {}),
        )

    def state_dict(self) -> StateDict:
        self._reconciled_groups()
        # First, so that the user's own hooks see the finished dict.
        with self.register_state_dict_post_hook(type(self)._finish_state_dict, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def _finish_state_dict(self, state_dict: StateDict) -> None:
        checkpoints.finish(self.rule_type, self.param_groups, self.defaults, state_dict)
        if self.options.state_device:
            checkpoints.gather_on_host(state_dict["state"])
        graphs.copy_tensor_numbers(state_dict["param_groups"])

    def export_state_dict(self) -> StateDict:
        """A copy of the state that the torch.optim namesake loads, whatever the format here."""
        saved_groups = self.state_dict()["param_groups"]
        exported = [checkpoints.exported_group(self.rule_type, group) for group in saved_groups]
        ids = [index for group in saved_groups for index in group["params"]]
        found = groups.parameters(
            self.rule_type, self.param_groups, lambda _, tensor: bool(self.state.get(tensor))
        )
        state = {
            ids[k]: checkpoints.exported_entry(
                param, self.state[param.array], self._sparse_dims.get(param.array)
            )
            for k, param in found.items()
        }
        return {"state": state, "param_groups": copy.deepcopy(exported)}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Copies a gpuopt or torch.optim checkpoint into our formats, or changes nothing."""
        # Not the inherited loader, which casts all state to the parameter's dtype.
        state_dict = dict(state_dict)
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, state_dict) or state_dict
        saved_groups = state_dict["param_groups"]
        param_groups = checkpoints.loaded_groups(
            self.rule_type, self._reconciled_groups(), state_dict, self.defaults
        )
        seed = checkpoints.saved_seed(saved_groups, otherwise=self.options.seed)
        options = dataclasses.replace(self.options, seed=seed)
        is_captured = bool(self._dispatcher.captures)
        inherited = self._inheritance.of_checkpoint(param_groups, state_dict)
        if is_captured:
            check_graph_can_follow(key for _, key in inherited)
        inheritance.apply(inherited, param_groups)
        is_free = graphs.unseen_beside(state_dict) if is_captured else is_unseen
        may_overwrite = (
            is_free if "state" in vars(self) and is_held_once(vars(self), "state") else None
        )
        state, load = checkpoints.loaded_state(
            self.rule_type, param_groups, state_dict, self.state, may_overwrite
        )
        numbers = graphs.keep_tensor_numbers(
            self.rule_type, self.param_groups, param_groups, is_captured=is_captured
        )

        def write() -> None:
            load.write()
            if is_captured:
                graphs.load_in_place(self.rule_type, self, state)
            graphs.write_numbers(numbers)
            self.__setstate__({"state": defaultdict(dict, state), "param_groups": param_groups})
            self.options = options
            self._inheritance.note(inherited)

        with_signals_deferred(write)
        load.wait()
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)
        self._inheritance.follow_unseen(self._reconciled_groups(), self.state)  # A hook may cast.
