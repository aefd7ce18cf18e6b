"""Runs requests on the backends in three phases: load, which checks; the norm; and write."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuopt import arrays, backends, extension
from gpuopt.arrays import Array, Device, Library
from gpuopt.backends.protocol import Backend, Engine, Job
from gpuopt.dispatch.planning import Work, WorkBuilder
from gpuopt.dispatch.request import Request
from gpuopt.options import Options
from gpuopt.spec.formats import EIGHT_BIT
from gpuopt.spec.table import Variant
from gpuopt.state.entry import replace_entry


class Unverified(NamedTuple):
    """A kernel that was compiled on demand, and has yet to be held against NumPy."""

    backend: Backend
    library: Library
    device: Device
    variant: Variant
    clipping: bool


class Loaded(NamedTuple):
    """A step that has passed every check, and written nothing."""

    request: Request
    work: Work
    engines: list[Engine]
    unverified: list[Unverified]
    jobs: dict[Device, Job]
    # The libraries whose arrays take part, but whose stream is not the one that we launch on.
    # The host waits for them before the step, and for us after it.
    crossings: list[tuple[Engine, Library]]
    engines_memory: list[object]  # In a capture: their tables, which the graph reads.

    @property
    def is_captured(self) -> bool:
        return any(job.capturing for job in self.jobs.values())


class Runner:
    """Keeps one table, and its device buffers, between steps."""

    def __init__(self) -> None:
        self.builder = WorkBuilder()
        self.backends: dict[Device, Backend] = {}
        self.engines: dict[tuple[Device, str], tuple[Backend, Engine]] = {}
        self.status: dict[Device, tuple[Array, Array]] = {}  # The norm and the count of skips.

    def load(self, request: Request, options: Options) -> Loaded:
        requested = options.requested_backend()
        plain = requested == "numpy" or extension.missing
        build = self.builder.without_table if plain else self.builder.with_table
        loaded = Loaded(request, build(request, options.seed), [], [], {}, [], [])
        for device in loaded.work.by_device:
            self._load_device(loaded, device, requested, options)
        return loaded

    def _load_device(
        self, loaded: Loaded, device: Device, requested: str, options: Options
    ) -> None:
        request, work = loaded.request, loaded.work
        library = self.builder.libraries[device]
        others = [
            other
            for other in self.builder.seen_libraries
            if other.name != library.name
            and other.has_streams
            and other.stream(device) != library.stream(device)
        ]
        is_new = (device, requested) not in self.engines
        if capturing := any(one.is_capturing(device) for one in (library, *others)):
            _check_capturable(work, device, has_run=not is_new, is_one_stream=not others)
            if request.matrices:
                library.check_capture_is_own("Muon, whose products allocate memory")
        if is_new:
            in_8bit = any(group.state_dtype == EIGHT_BIT for group in request.groups)
            backend = backends.choose(requested, library, device, in_8bit)
            engine = backend.engine(library, device, *self.status_on(library, device))
            self.engines[device, requested] = backend, engine
        backend, engine = self.engines[device, requested]
        self.backends[device] = backend
        job = loaded.jobs[device] = Job(
            work.by_device[device],
            request.groups,
            options.max_grad_norm,
            request.grad_scale,
            request.found_inf,
            counts_skips=not loaded.engines,
            capturing=capturing,
        )
        load_job(loaded, backend, engine, job)
        loaded.engines.append(engine)
        loaded.crossings.extend((engine, other) for other in others)

    def status_on(self, library: Library, device: Device) -> tuple[Array, Array]:
        if device not in self.status:
            self.status[device] = (
                library.zeros((), "float64", device),
                library.zeros((), "int64", device),
            )
        return self.status[device]

    def write(self, loaded: Loaded, then: Callable[[], None] | None = None) -> None:
        """With clipping, `global_norm` must have run. `then` precedes the write-backs."""
        for position, entry in loaded.work.new_entries.items():
            replace_entry(loaded.request.entry_of(position), entry)
        self._mark_written(loaded.request, loaded.work)
        try:
            for engine in loaded.engines:
                engine.update()
            if then:
                then()
        finally:
            for tensor in loaded.work.admitted.values():
                tensor.write_back()

    def _mark_written(self, request: Request, work: Work) -> None:
        params, libraries = request.params, self.builder.weight_libraries
        if work.active < len(params):
            params = [p for p, grad in zip(params, request.grads, strict=True) if grad is not None]
        for library in libraries:
            own = params
            if len(libraries) > 1:
                own = [p for p in params if arrays.library_of(p).name == library.name]
            library.mark_written(own)


def _check_capturable(work: Work, device: Device, *, has_run: bool, is_one_stream: bool) -> None:
    if not has_run or work.new_entries:
        raise RuntimeError("Capturing a step needs existing state: run one step before the capture")
    if elsewhere := [other for other in work.by_device if other != device]:
        raise RuntimeError(
            f"A CUDA graph cannot capture the step of a parameter on {elsewhere[0]} beside those "
            f"on {device}: give each device an optimizer"
        )
    if not is_one_stream:
        raise RuntimeError(
            "A CUDA graph cannot capture a step on torch and CuPy arrays whose current streams "
            "differ: make them one stream"
        )


def load_job(loaded: Loaded, backend: Backend, engine: Engine, job: Job) -> None:
    device, clipping = engine.device, job.max_grad_norm is not None
    new = [v for v in engine.load(job) if (device, v, clipping) not in backend.verified]
    if new and job.capturing:
        raise RuntimeError(f"Run one step before the capture, to compile {new[0]}")
    loaded.unverified.extend(Unverified(backend, engine.library, device, v, clipping) for v in new)
    if job.capturing:
        loaded.engines_memory.append(engine.hand_over_memory())


def global_norm(engines: Sequence[Engine], request: Request) -> Array:
    """Leaves the norm over all engines, and all ranks that share it, in each engine."""
    for engine in engines:
        engine.measure_norm()
    lead, *others = engines
    if others:
        with lead.library.on(lead.device):
            squares = (arrays.copy_beside(engine.norm, lead.norm) ** 2 for engine in engines)
            lead.norm[...] = sum(squares) ** 0.5
    if request.shared_norm:
        request.shared_norm.combine(lead.norm, request.found_inf)
    for engine in others:
        arrays.assign(engine.norm, lead.norm)
    return lead.norm
