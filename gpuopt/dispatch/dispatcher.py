"""One optimizer's steps, with the guards around them. Every eager front end calls `step`."""

import math
from collections import defaultdict
from collections.abc import Sequence

from gpuopt import arrays
from gpuopt.arrays import Array, Device
from gpuopt.backends.protocol import Engine
from gpuopt.backends.settings import host_value
from gpuopt.dispatch import verify
from gpuopt.dispatch.captures import Captures
from gpuopt.dispatch.interruptions import StepLock, with_signals_deferred
from gpuopt.dispatch.passes import PassCache, Passes
from gpuopt.dispatch.request import Request
from gpuopt.dispatch.runner import Runner, global_norm
from gpuopt.dispatch.skips import SkipWatcher
from gpuopt.options import Options
from gpuopt.state.entry import fit_entry, replace_entry


class Dispatcher:
    """Between steps it holds none of the optimizer's arrays, but for those of a captured graph."""

    def __init__(self) -> None:
        self.runner = Runner()
        self.captures = Captures()
        self._passes: PassCache = {}
        self._last_norm: Array | None = None
        self._watchers: dict[Device, SkipWatcher] = defaultdict(SkipWatcher)
        self._stepping = StepLock()  # Native code reads the table with the GIL released.

    @property
    def backend_name(self) -> str | None:
        return "+".join(sorted({backend.name for backend in self.runner.backends.values()})) or None

    @property
    def grad_norm(self) -> Array | None:
        norm = self._last_norm
        return None if norm is None else arrays.copy_beside(norm, norm)

    @property
    def skipped_steps(self) -> Array:
        counts = [skipped for _, skipped in self.runner.status.values()]
        if not counts:
            return 0
        with arrays.library_of(counts[0]).on(next(iter(self.runner.status))):
            first, *others = (arrays.copy_beside(count, counts[0]) for count in counts)
            return sum(others, first)

    def step(self, request: Request, options: Options) -> bool:
        """False if the step would have replaced state, but was skipped and left it as it was."""
        first = arrays.library_for(request.params[0].__class__) if request.params else None
        if first and first.is_fake(request.params[0]):
            _create_fake_state(request)
            return True
        for library in self.runner.builder.weight_libraries or filter(None, [first]):
            library.check_steps_are_real()
        with self._stepping.lock:
            try:
                return self._step(request, options)
            finally:
                self.runner.builder.release()

    def _step(self, request: Request, options: Options) -> bool:
        loaded = self.runner.load(request, options)
        update_matrices = None
        if request.matrices and loaded.work.has_table:  # NumPy does the whole rule by itself.
            update_matrices = request.matrices.load(Passes(self.runner, loaded, self._passes))
        for kernel in dict.fromkeys(loaded.unverified):
            verify.check(kernel)
        engines = loaded.engines
        crossings, is_captured = loaded.crossings, loaded.is_captured
        for engine, other in crossings:
            other.wait(engine.device)
        if is_captured:
            self.captures.keep(loaded)
        self._last_norm = self._norm(engines, request) if options.max_grad_norm else None
        # Only such a step waits to learn whether it is skipped.
        replaces = request.replaces_state or any(
            map(request.states.__getitem__, loaded.work.new_entries)
        )
        if keeps_old_state := replaces and self._is_skipped(request):
            loaded.work.new_entries.clear()

        def before_write_back() -> None:
            if update_matrices:
                update_matrices()
            for engine, _ in crossings:
                engine.library.wait(engine.device)

        with_signals_deferred(lambda: self.runner.write(loaded, before_write_back))
        if engines and (options.max_grad_norm or request.is_scaled) and not is_captured:
            self._watchers[engines[0].device].after_step(engines[0], scaled=request.is_scaled)
        return not keeps_old_state

    def _is_skipped(self, request: Request) -> bool:
        norm = 0 if self._last_norm is None else arrays.to_numpy(self._last_norm).item()
        return not math.isfinite(norm) or host_value("found_inf", request.found_inf) != 0

    def _norm(self, engines: Sequence[Engine], request: Request) -> Array | None:
        if engines:
            return global_norm(engines, request)
        if (shared := request.shared_norm) is None:
            return None
        # A rank with nothing to update must still take part in the others' norm.
        norm, skipped = self.runner.status_on(shared.library, shared.device)
        shared.library.fill(norm, 0)
        shared.combine(norm, request.found_inf)
        skipped += ~(norm < math.inf)
        return norm


def _create_fake_state(request: Request) -> None:
    """All that a memory estimator needs of a step."""
    if not all(arrays.library_of(param).is_fake(param) for param in request.params):
        raise TypeError("the parameters mix fake tensors with real ones")
    new = [i for i, grad in enumerate(request.grads) if grad is not None and not request.states[i]]
    for i, _, param in request.parameters(new):
        replace_entry(request.entry_of(i), fit_entry(param, {}))
