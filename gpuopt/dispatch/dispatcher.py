"""One step, from a front end's request to the backends: plan, check, [norm], update."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpuopt import arrays, backends, extension
from gpuopt.arrays import Array, Device, Library
from gpuopt.backends.protocol import Backend, Engine, Job
from gpuopt.dispatch.interruptions import SignalsDeferred, StepLock
from gpuopt.dispatch.planning import Planned, Planner, Request
from gpuopt.dispatch.skips import SkipWatcher
from gpuopt.options import Options
from gpuopt.spec.table import Variant
from gpuopt.state.entry import fit_entry, replace_entry

# Holds a newly compiled variant against NumPy, with or without clipping, and raises on a mismatch.
Verifier: TypeAlias = Callable[[Backend, Library, Device, Variant, bool], None]


class Dispatcher:
    """Keeps one optimizer's plan and device buffers between steps. It holds none of its arrays."""

    def __init__(self, verifier: Verifier | None) -> None:
        self.planner = Planner()
        self.backends: dict[Device, Backend] = {}
        self._verifier = verifier
        self._engines: dict[tuple[Device, str], tuple[Backend, Engine]] = {}
        self._status: dict[Device, tuple[Array, Array]] = {}  # The norm and the count of skips.
        self._last_norm: Array | None = None
        self._watchers: dict[Device, SkipWatcher] = defaultdict(SkipWatcher)
        # Native code reads the plan with the GIL released.
        self._stepping = StepLock()

    @property
    def backend_name(self) -> str | None:
        return "+".join(sorted({backend.name for backend in self.backends.values()})) or None

    @property
    def grad_norm(self) -> Array | None:
        return None if self._last_norm is None else _copy(self._last_norm, self._last_norm)

    @property
    def skipped_steps(self) -> Array:
        counts = [skipped for _, skipped in self._status.values()]
        return sum(_copy(count, counts[0]) for count in counts) if counts else 0

    def step(self, request: Request, options: Options) -> None:
        with self._stepping.lock:
            try:
                self._step(request, options)
            finally:
                self.planner.release()

    def _step(self, request: Request, options: Options) -> None:
        first = arrays.library_for(request.params[0].__class__) if request.params else None
        if first and first.is_fake(request.params[0]):
            return _create_fake_state(request)
        for library in self.planner.weight_libraries or filter(None, [first]):
            library.check_steps_are_real()
        requested = options.requested_backend()
        plain = requested == "numpy" or extension.missing
        plan = self.planner.without_table if plain else self.planner.with_table
        planned = plan(request, options.seed)
        engines = [
            self._load(device, requested, request, options, planned) for device in planned.work
        ]
        crossings = self._other_streams(engines)
        for engine, other in crossings:
            other.wait(engine.device)
        self._last_norm = self._global_norm(engines, request) if options.max_grad_norm else None
        with SignalsDeferred():
            self._write(request, planned, engines)
        for engine, _ in crossings:
            engine.library.wait(engine.device)
        if engines and (options.max_grad_norm or request.is_scaled):
            self._watchers[engines[0].device].after_step(engines[0], scaled=request.is_scaled)

    def _other_streams(self, engines: Sequence[Engine]) -> list[tuple[Engine, Library]]:
        """The libraries whose arrays take part, but whose stream is not the one that we launch on.

        No library can wait for another's stream on the device, so the host waits, before and after.
        """
        return [
            (engine, other)
            for engine in engines
            for other in self.planner.seen_libraries
            if other.name != engine.library.name
            and other.has_streams
            and other.stream(engine.device) != engine.library.stream(engine.device)
        ]

    def _write(self, request: Request, planned: Planned, engines: Sequence[Engine]) -> None:
        """Everything has been checked by now."""
        for position, tensor in planned.admitted.items():
            if tensor.changes_state:
                replace_entry(request.entry_of(position), tensor.entry)
        self._mark_written(request, planned)
        try:
            for engine in engines:
                engine.update()
        finally:
            for tensor in planned.admitted.values():
                tensor.write_back()

    def _mark_written(self, request: Request, planned: Planned) -> None:
        params = request.params
        if planned.active < len(params):
            params = [p for p, grad in zip(params, request.grads, strict=True) if grad is not None]
        for library in self.planner.weight_libraries:
            own = params
            if len(self.planner.weight_libraries) > 1:
                own = [p for p in params if arrays.library_of(p).name == library.name]
            library.mark_written(own)

    def _status_on(self, library: Library, device: Device) -> tuple[Array, Array]:
        if device not in self._status:
            self._status[device] = (
                library.zeros((), "float64", device),
                library.zeros((), "int64", device),
            )
        return self._status[device]

    def _load(
        self, device: Device, requested: str, request: Request, options: Options, planned: Planned
    ) -> Engine:
        library = self.planner.libraries[device]
        capturing = library.is_capturing(device)
        if capturing and (
            (device, requested) not in self._engines
            or any(tensor.changes_state for tensor in planned.admitted.values())
        ):
            raise RuntimeError(
                "Capturing a step needs existing state: run one step before the capture"
            )
        if (device, requested) not in self._engines:
            backend = backends.choose(requested, library, device)
            engine = backend.engine(library, device, *self._status_on(library, device))
            self._engines[device, requested] = backend, engine
        backend, engine = self._engines[device, requested]
        self.backends[device] = backend
        job = Job(
            planned.work[device],
            request.groups,
            options.max_grad_norm,
            request.grad_scale,
            request.found_inf,
            counts_skips=device == next(iter(planned.work)),
            capturing=capturing,
        )
        clipping = options.max_grad_norm is not None
        for variant in engine.load(job):
            if self._verifier and (device, variant, clipping) not in backend.verified:
                if capturing:
                    raise RuntimeError(f"Run one step before the capture, to compile {variant}")
                self._verifier(backend, library, device, variant, clipping)
                backend.verified.add((device, variant, clipping))
        return engine

    def _global_norm(self, engines: Sequence[Engine], request: Request) -> Array | None:
        if not engines:
            return self._norm_without_gradients(request)
        for engine in engines:
            engine.measure_norm()
        lead, *others = engines
        if others:
            with lead.library.on(lead.device):
                lead.norm[...] = (
                    sum(_copy(engine.norm, lead.norm) ** 2 for engine in engines) ** 0.5
                )
        if request.shared_norm:
            request.shared_norm.combine(lead.norm, request.found_inf)
        for engine in others:
            arrays.assign(engine.norm, lead.norm)
        return lead.norm

    def _norm_without_gradients(self, request: Request) -> Array | None:
        """A rank with nothing to update must still take part in the others' norm."""
        if not request.shared_norm:
            return None
        norm, skipped = self._status_on(arrays.named("torch"), request.shared_norm.device)
        request.shared_norm.combine(norm.zero_(), request.found_inf)
        skipped += ~norm.isfinite()
        return norm


def _create_fake_state(request: Request) -> None:
    """All that a memory estimator needs of a step."""
    new = [i for i, grad in enumerate(request.grads) if grad is not None and not request.states[i]]
    if not all(arrays.library_of(param).is_fake(param) for param in request.params):
        raise TypeError("the parameters mix fake tensors with real ones")
    for i, _, param in request.parameters(new):
        replace_entry(request.entry_of(i), fit_entry(param, {}))


def _copy(source: Array, beside: Array) -> Array:
    library = arrays.library_of(beside)
    view = library.view(beside)
    return arrays.converted(source, library, view.dtype, view.device)
