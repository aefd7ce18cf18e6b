"""`step_in_backward`: hooks that update each weight once its gradient is whole, and free that."""

import contextlib
import operator
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from gpuopt.optim import groups
from gpuopt.optim.backward import engine, refusals
from gpuopt.optim.backward.buckets import Bucket, Buckets, Member, members_of
from gpuopt.optim.backward.starved import FreedGradients
from gpuopt.state.parameter import Group, reserve_pinned

_CLOSELY_WATCHED_STEPS = 2
_VERSION = operator.attrgetter("_version")
_hooked: "weakref.WeakSet[BackwardStepper]" = weakref.WeakSet()


def _value_of(number: Any) -> object:
    """Without reading a GPU's memory."""
    if isinstance(number, torch.Tensor):
        return id(number), number.is_inference() or number._version
    return number


def _hyperparameters(read: Iterable[Group]) -> list[list[object]]:
    return [[*map(_value_of, (g.lr, *g.rule.hyperparameters.values()))] for g in read]


class _Step:
    """From the first gradient that steps until `optimizer.step()`."""

    def __init__(self, read: list[Group], param_groups: Any, *, steps_plain: bool) -> None:
        self.read, self.hyperparameters = read, _hyperparameters(read)
        self.name_of = groups.Names(param_groups)
        self.steps_plain = steps_plain  # Otherwise only DTensors step before the end.
        self.arrived: set[Member] = set()
        self.written: set[Member] = set()
        self.task: int | None = None  # Autograd's, of the last hook.
        self.ended_task: int | None = None
        self.weights: list[torch.Tensor] = []  # The written ones, as backward left them.
        self.versions: list[int] = []
        self.pinned: object = None
        self.watch: refusals.ClipWatch | None = None


class BackwardStepper:
    """The hooks hold this object, which holds its optimizer weakly."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._handles: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._params: list[torch.Tensor] = []
        self._sizes: list[int] = []
        self._members: dict[int, Member] = {}
        self._lock = threading.RLock()  # Each device has a thread for its hooks.
        self._accumulations, self._has_accumulated = 0, False
        self._step: _Step | None = None
        self._steps = 0
        self._freed = FreedGradients()
        # If so, only an earlier pass tells whose gradient comes whole.
        self._may_come_in_parts: bool | None = None
        self._whole: set[Member] = set()
        self._in_parts: set[Member] = set()
        weakref.finalize(optimizer, self._unhook).atexit = False

    @property
    def has_begun(self) -> bool:
        return self._step is not None

    @contextlib.contextmanager
    def accumulating(self, enabled: bool) -> Iterator[None]:
        self.follow()
        self._accumulations += bool(enabled)
        self._has_accumulated |= bool(enabled)
        try:
            yield
        finally:
            self._accumulations -= bool(enabled)

    def hook(self, params: Iterable[torch.Tensor]) -> None:
        """Frozen ones too, since they may thaw."""
        if not self._optimizer().options.step_in_backward:
            return
        _hooked.add(self)
        on_gradient = torch.compiler.disable(self._on_gradient)
        for param in params:
            can_thaw = param.is_leaf and (param.is_floating_point() or param.is_complex())
            if id(param) in self._handles or torch.nn.parameter.is_lazy(param) or not can_thaw:
                continue
            requires_grad, param.requires_grad = param.requires_grad, True
            self._handles[id(param)] = param, param.register_post_accumulate_grad_hook(on_gradient)
            param.requires_grad = requires_grad

    def _unhook(self, kept: Iterable[int] = ()) -> None:
        for key in self._handles.keys() - kept:
            self._handles.pop(key)[1].remove()
        if not self._handles:
            self.abandon_step()
            _hooked.discard(self)
            self._freed.forget()
            self._params, self._members = [], {}
            vars(self).pop("_buckets", None)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def follow(self) -> None:
        """Hooks the parameters that the groups hold now: wrappers swap them."""
        optimizer = self._optimizer()
        if self._step:
            return
        if not optimizer.options.step_in_backward:
            return self._unhook()
        optimizer._check_options(optimizer.options)
        params, sizes = optimizer._all_params(), [len(g["params"]) for g in optimizer.param_groups]
        is_same = sizes == self._sizes and len(self._members) == len(params)
        if not (is_same and all(map(operator.is_, params, self._params))):
            self.hook(params)
            self._unhook(kept=map(id, params))
            self._params, self._sizes = params, sizes
            self._members = members_of(optimizer.param_groups)
            self._buckets = Buckets(optimizer._dispatcher, self._step_bucket)
            self._whole, self._in_parts = set(), set()

    def check_ranks(self) -> bool:
        return refusals.plain_gradients_are_final(
            self._members, self._optimizer().options.clip_group
        )

    def _on_gradient(self, param: torch.Tensor) -> None:
        with self._lock:
            step, task = self._step, torch._C._current_graph_task_id()
            if (step is None or task != step.task) and not (step := self._enter(param, task)):
                return
            member = self._members.get(id(param))
            if member is None or not (step.steps_plain or member.is_sharded):
                return
            if is_again := member in step.arrived:
                self._check_unwritten(step, member)
                self._may_come_in_parts = True
                self._in_parts.add(member)
            step.arrived.add(member)
            may_grow = self._may_come_in_parts and (is_again or member not in self._whole)
            # FSDP2 reduces an accumulated gradient at each use of its layer. All gradients exist
            # by then, so waiting costs no memory.
            if may_grow or (member.is_sharded and self._has_accumulated):
                self._buckets.hold_back(member, may_be_queued=is_again)
            else:
                self._buckets.add(member)

    def _enter(self, param: torch.Tensor, task: int) -> _Step | None:
        """For the first gradient of a pass, which may be a checkpoint's. None if it only adds."""
        step = self._step
        if step and step.ended_task not in (None, task):
            param.grad = None  # The step would take it for one that no hook has seen.
            raise RuntimeError(
                "With step_in_backward, a second backward pass came before step(), but the first "
                "has already updated the weights: run all but the last inside "
                "`with optimizer.accumulating():`"
            )
        if self._accumulations:
            self._freed.forget()
            return None
        roots = engine.running_roots()
        if step is None and (step := self._begin(roots)) is None:
            return None
        self._may_come_in_parts = self._may_come_in_parts or len(roots) > 1
        step.task = task
        if task >= 0:  # Pipelining calls FSDP2's hooks from outside any pass.
            engine.when_backward_ends(torch.compiler.disable(lambda: self._end_backward(step)))
        return step

    def _begin(self, roots: list[list[Any]]) -> _Step | None:
        if refusals.holds_without_garbage(self._has_a_rival):
            raise RuntimeError(
                "A second optimizer with step_in_backward is hooked to the same parameters, and "
                "only one can have each gradient: delete the old one, and its scheduler"
            )
        if (optimizer := self._optimizer()) is None:  # It was that garbage.
            return None
        with torch.no_grad():
            read = optimizer._groups_for_a_step()
        self.follow()
        if not self._members:
            return None
        if torch.is_grad_enabled():
            raise RuntimeError(
                "step_in_backward cannot be combined with create_graph=True, whose graph needs "
                "the old weights: run that pass inside `with optimizer.accumulating():`"
            )
        refusals.check_not_scaled(roots)
        step = _Step(read, optimizer.param_groups, steps_plain=self.check_ranks())
        if optimizer.options.state_device and not optimizer._state:  # Fails before any write.
            trained = groups.parameters(
                optimizer.rule_type, optimizer.param_groups, lambda _, p: p.requires_grad
            )
            step.pinned = reserve_pinned((param, None) for param in trained.values())
        if self._may_come_in_parts is None:
            self._may_come_in_parts = engine.may_give_parts(roots)
        self._buckets.start_over()
        self._freed.note(step.written)
        self._step = step
        return step

    def _has_a_rival(self) -> bool:
        others = (other._handles.keys() for other in list(_hooked) if other is not self)
        return not all(map(self._handles.keys().isdisjoint, others))

    def _check_unwritten(self, step: _Step, member: Member) -> None:
        if member in step.written:
            self._in_parts.add(member)
            self._whole.discard(member)
            member.param.grad = None
            raise RuntimeError(
                f"With step_in_backward, {step.name_of(member.position)} got a second gradient "
                "after the first had updated it. Call step() after a backward pass that raised, "
                "and give checkpoint() use_reentrant=False"
            )

    def _step_bucket(self, bucket: Bucket, *, ends_step: bool = False) -> None:
        optimizer, step = self._optimizer(), self._step
        assert step is not None
        request = optimizer._request(
            bucket.params,
            [step.read[index] for index in bucket.groups],
            bucket.group_of,
            lambda k: step.name_of(bucket.members[k].position),
        )
        request.ends_step, request.all_groups = ends_step, step.read
        optimizer._dispatch(request, bucket.dispatcher, bucket.kept)
        step.written.update(bucket.members)
        for param in bucket.params:
            param.grad = None

    def _end_backward(self, step: _Step) -> None:
        with self._lock:
            if step is not self._step:
                return
            step.task, step.ended_task = None, torch._C._current_graph_task_id()
            self._buckets.finish()
            if self._may_come_in_parts:
                self._whole = (self._whole | step.arrived) - self._in_parts
            step.weights = [member.param for member in step.written]
            step.versions = list(map(_VERSION, step.weights))
            if not step.watch:  # A loop that clips shows it at once.
                is_early = self._steps < _CLOSELY_WATCHED_STEPS
                step.watch = refusals.ClipWatch(step.weights if is_early else step.weights[:1])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_zero_grad(self) -> None:
        """Gives up a backward pass that has raised, as for want of memory."""
        if (step := self._step) and step.written:
            warnings.warn(
                "With step_in_backward, zero_grad() before step() cannot drop a batch: backward "
                f"has already updated {len(step.written)} of the weights",
                RuntimeWarning,
                stacklevel=3,
            )
        if step and step.ended_task is None:
            self.abandon_step()
        self.follow()

    def serve_unseen(self, params: list[torch.Tensor]) -> None:
        """After a step whose gradients no hook has seen."""
        self._freed.strangers.clear()
        for param in params:
            param.grad = None
            if id(param) in self._handles:  # `swap_tensors` leaves autograd without them.
                param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks

    def end_step(self) -> None:
        """Serves the gradients that no hook has."""
        step = self._step
        assert step is not None
        were_edited = step.versions != list(map(_VERSION, step.weights))
        self._steps += 1
        self._freed.strangers.clear()
        try:
            self._end_watch()
            self._buckets.finish()
            for member in step.written:
                if member.param.grad is not None:
                    raise RuntimeError(
                        f"With step_in_backward, {step.name_of(member.position)} was given a "
                        "gradient after backward had updated it"
                    )
            is_late = (
                _hyperparameters(self._optimizer()._groups_for_a_step()) != step.hyperparameters
            )
            rest = [member for member in self._members.values() if member not in step.written]
            self._step_bucket(self._buckets.bucket("rest", rest), ends_step=True)
        finally:
            self.abandon_step()
        if were_edited:
            raise RuntimeError(
                "With step_in_backward, a weight was written between backward and step(), when it "
                "had already been updated: change it after step()"
            )
        if is_late:
            raise RuntimeError(
                "With step_in_backward, a hyperparameter such as lr changed between backward and "
                "step(), too late for this step: set it before backward"
            )
        self.follow()

    def _end_watch(self) -> None:
        if self._step and self._step.watch:
            self._step.watch.end()

    def abandon_step(self) -> None:
        self._end_watch()
        self._step, self._has_accumulated = None, False

    def release(self) -> None:
        """Leaves the parameters to another optimizer, until this one is used again."""
        self._unhook()
