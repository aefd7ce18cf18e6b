"""One optimizer's steps, with the guards around them. Every eager front end calls `step`."""

import math
from collections import defaultdict

from gpuopt import arrays
from gpuopt.arrays import Array, Device
from gpuopt.backends.settings import host_value
from gpuopt.dispatch import verify
from gpuopt.dispatch.captures import Captures
from gpuopt.dispatch.engines import Engines
from gpuopt.dispatch.interruptions import StepLock, with_signals_deferred
from gpuopt.dispatch.planning import Planner
from gpuopt.dispatch.request import Request
from gpuopt.dispatch.skips import SkipWatcher
from gpuopt.dispatch.step import Step
from gpuopt.options import Options
from gpuopt.state.entry import fit_entry, replace_entry


class Dispatcher:
    """Between steps it holds none of the optimizer's arrays, but for those of a captured graph."""

    def __init__(self) -> None:
        self.planner, self.engines = Planner(), Engines()
        self.captures = Captures()
        self._last_norm: Array | None = None
        self._watchers: dict[Device, SkipWatcher] = defaultdict(SkipWatcher)
        self._stepping = StepLock()  # Native code reads the table with the GIL released.

    def for_a_part(self) -> "Dispatcher":
        """One with tables of its own, whose backends and captures count as this one's."""
        part = Dispatcher()
        part.captures, part.engines.backend_names = self.captures, self.engines.backend_names
        return part

    @property
    def backend_name(self) -> str | None:
        return "+".join(sorted({*self.engines.backend_names.values()})) or None

    @property
    def grad_norm(self) -> Array | None:
        norm = self._last_norm
        return None if norm is None else arrays.copy_beside(norm, norm)

    @property
    def skipped_steps(self) -> Array:
        counts = [skipped for _, skipped in self.engines.status.values()]
        if not counts:
            return 0
        with arrays.library_of(counts[0]).on(next(iter(self.engines.status))):
            first, *others = (arrays.copy_beside(count, counts[0]) for count in counts)
            return sum(others, first)

    def step(self, request: Request, options: Options) -> bool:
        """False if the step would have replaced state, but was skipped and left it as it was."""
        first = arrays.library_for(request.params[0].__class__) if request.params else None
        if first and first.is_fake(request.params[0]):
            _create_fake_state(request)
            return True
        for library in self.planner.weight_libraries or filter(None, [first]):
            library.check_steps_are_real()
        with self._stepping.lock:
            try:
                return self._step(request, options)
            finally:
                self.planner.release()

    def _step(self, request: Request, options: Options) -> bool:
        step = Step(self.planner, self.engines, request, options)
        for engine, variant in step.unverified:
            verify.check(engine, variant, step.clips)
        if step.graph_memory:
            self.captures.keep(step)
        self._last_norm = step.measure_norm()
        # Only such a step waits to learn whether it is skipped.
        new_entries = step.plan.new_entries
        replaces = request.replaces_state or any(map(request.states.__getitem__, new_entries))
        if keeps_old_state := replaces and self._is_skipped(request):
            new_entries.clear()
        with_signals_deferred(step.write)
        if step.engines and (step.clips or request.is_scaled) and not step.graph_memory:
            lead = next(iter(step.engines.values()))
            self._watchers[lead.device].after_step(lead, scaled=request.is_scaled)
        return not keeps_old_state

    def _is_skipped(self, request: Request) -> bool:
        norm = 0 if self._last_norm is None else arrays.to_numpy(self._last_norm).item()
        return not math.isfinite(norm) or host_value("found_inf", request.found_inf) != 0


def _create_fake_state(request: Request) -> None:
    """All that a memory estimator needs of a step."""
    if not all(arrays.library_of(param).is_fake(param) for param in request.params):
        raise TypeError("the parameters mix fake tensors with real ones")
    new = [i for i, grad in enumerate(request.grads) if grad is not None and not request.states[i]]
    for i, _, param in request.parameters(new):
        replace_entry(request.entry_of(i), fit_entry(param, {}))
