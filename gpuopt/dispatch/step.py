"""One step in three phases: making it checks everything, then `measure_norm`, then `write`."""

import math

from gpuopt import arrays, extension
from gpuopt.arrays import Array, Device, Library
from gpuopt.backends.protocol import Engine, Settings
from gpuopt.dispatch.engines import Engines
from gpuopt.dispatch.planning import Planner
from gpuopt.dispatch.request import Request
from gpuopt.options import Options
from gpuopt.spec.formats import EIGHT_BIT
from gpuopt.spec.table import (
    MEASURE_STAGE,
    NORM_STAGE,
    PREVIEW_STAGE,
    UPDATE_STAGE,
    Variant,
    stages_of_wave,
)
from gpuopt.state.entry import replace_entry


class Step:
    def __init__(
        self, planner: Planner, known: Engines, request: Request, options: Options
    ) -> None:
        self._planner, self._known, self.request = planner, known, request
        self.clips = options.max_grad_norm is not None
        requested = options.requested_backend()
        plain = requested == "numpy" or extension.missing
        self.plan = (planner.without_table if plain else planner.with_table)(request, options.seed)
        self.engines: dict[Device, Engine] = {}
        # Compiled on demand, and yet to be held against NumPy.
        self.unverified: list[tuple[Engine, Variant]] = []
        # The libraries whose arrays take part, but whose stream is not the one that we launch on.
        # The host waits for them before the step, and for us after it.
        self._crossings: list[tuple[Engine, Library]] = []
        self.graph_memory: list[object] = []  # In a capture: the tables, which the graph reads.
        for device in self.plan.tables:
            self._load(device, requested, options)

    def _load(self, device: Device, requested: str, options: Options) -> None:
        request, library = self.request, self._planner.libraries[device]
        others = [
            other
            for other in self._planner.seen_libraries
            if other.name != library.name
            and other.has_streams
            and other.stream(device) != library.stream(device)
        ]
        is_new = (device, requested) not in self._known
        if capturing := any(one.is_capturing(device) for one in (library, *others)):
            self._check_capturable(device, has_run=not is_new, is_one_stream=not others)
        if is_new:
            groups = request.all_groups or request.groups
            in_8bit = any(group.state_dtype == EIGHT_BIT for group in groups)
            self._known.add(library, device, requested, in_8bit=in_8bit)
        engine = self._known[device, requested]
        self._known.backend_names[device] = engine.backend.name
        settings = Settings(
            request.groups,
            options.max_grad_norm,
            request.grad_scale,
            request.found_inf,
            counts_skips=not self.engines,
            capturing=capturing,
        )
        if self._planner.measures:
            settings.sums = self._known.sums_on(library, device, len(request.params))
        for variant in engine.load(self.plan.tables[device], settings):
            if (device, variant, self.clips) not in engine.backend.verified:
                if capturing:
                    raise RuntimeError(f"Run one step before the capture, to compile {variant}")
                self.unverified.append((engine, variant))
        if capturing:
            self.graph_memory.append(engine.hand_over_memory())
        self.engines[device] = engine
        self._crossings += [(engine, other) for other in others]

    def _check_capturable(self, device: Device, *, has_run: bool, is_one_stream: bool) -> None:
        if not has_run or self.plan.new_entries:
            raise RuntimeError(
                "Capturing a step needs existing state: run one step before the capture"
            )
        if elsewhere := [other for other in self.plan.tables if other != device]:
            raise RuntimeError(
                f"A CUDA graph cannot capture the step of a parameter on {elsewhere[0]} beside "
                f"those on {device}: give each device an optimizer"
            )
        if not is_one_stream:
            raise RuntimeError(
                "A CUDA graph cannot capture a step on torch and CuPy arrays whose current streams "
                "differ: make them one stream"
            )

    def measure_norm(self) -> Array | None:
        """The gradients', if the step clips. This only reads."""
        for engine, other in self._crossings:
            other.wait(engine.device)
        self._norm = self._global_norm() if self.clips else None
        return self._norm

    def _measure_together(self) -> None:
        """For sums that reach over several ranks, or over all tensors."""
        request, shared = self.request, self.request.shared_sums
        places = {device: engine.library for device, engine in self.engines.items()}
        if shared:
            places[shared.device] = shared.library
        sums = {d: self._known.sums_on(own, d, len(request.params)) for d, own in places.items()}
        for array in (*sums.values(), *(shared.factors if shared else ())):
            arrays.library_of(array).fill(array, 0)  # A tensor without a gradient adds nothing.
        self._run(PREVIEW_STAGE)
        if shared:
            shared.combine_factors()
        self._run(MEASURE_STAGE)
        if shared:
            shared.combine(sums[shared.device])
        if request.after_measure:
            request.after_measure(list(sums.values()))

    def _run(self, stage: int) -> None:
        for engine in self.engines.values():
            engine.run(stage)

    def _global_norm(self) -> Array | None:
        """Leaves the norm over all engines, and all ranks that share it, in each engine."""
        shared, found_inf = self.request.shared_norm, self.request.found_inf
        if not self.engines:
            if shared is None:
                return None
            # A rank with nothing to update must still take part in the others' norm.
            norm, skipped = self._known.status_on(shared.library, shared.device)
            shared.library.fill(norm, 0)
            shared.combine(norm, found_inf)
            skipped += ~(norm < math.inf)
            return norm
        self._run(NORM_STAGE)
        lead, *others = self.engines.values()
        if others:
            with lead.library.on(lead.device):
                squares = (arrays.copy_beside(e.norm, lead.norm) ** 2 for e in (lead, *others))
                lead.norm[...] = sum(squares) ** 0.5
        if shared:
            shared.combine(lead.norm, found_inf)
        for engine in others:
            arrays.assign(engine.norm, lead.norm)
        return lead.norm

    def write(self) -> None:
        if is_shared := bool(self.request.shared_sums or self.request.after_measure):
            self._measure_together()
        for position, entry in self.plan.new_entries.items():
            replace_entry(self.request.entry_of(position), entry)
        self._mark_written()
        try:
            if is_shared or not self._planner.needs_preview:
                self._run(UPDATE_STAGE)
            else:
                for engine in self.engines.values():
                    engine.run_from_preview()
            for index, wave in enumerate(self.plan.waves):
                emit, absorb = stages_of_wave(index)
                if wave.pieces:
                    self.engines[wave.device].run(emit)
                wave.transform()
                if wave.pieces:
                    self.engines[wave.device].run(absorb)
            if self.request.after_write:
                self.request.after_write(self._norm)
            for engine, _ in self._crossings:
                engine.library.wait(engine.device)
        finally:
            for tensor in self.plan.admitted.values():
                tensor.write_back()

    def _mark_written(self) -> None:
        params, libraries = self.request.params, self._planner.weight_libraries
        if self.plan.active < len(params):
            grads = self.request.grads
            params = [p for p, grad in zip(params, grads, strict=True) if grad is not None]
        for library in libraries:
            own = params
            if len(libraries) > 1:
                own = [p for p in params if arrays.library_of(p).name == library.name]
            library.mark_written(own)
