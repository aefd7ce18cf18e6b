"""The two elementwise passes of a rule that goes by whole matrices, on a backend with tables.

The step's own table checks such tensors, measures their norm and advances their counts, but defers
their update. A pass is a further table, made from pieces of those rows and of a workspace.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypeAlias

from gpuopt import extension, rules
from gpuopt.arrays import Array, Device
from gpuopt.backends.protocol import Engine, Job, Plan
from gpuopt.dispatch.runner import Loaded, Runner, load_job
from gpuopt.spec import table

if TYPE_CHECKING:
    from gpuopt._native import Tables

PassCache: TypeAlias = dict[Hashable, tuple["Tables", Engine]]


def _as_second_pass(job: Job) -> Job:
    """The first pass has unscaled and clipped. An infinite limit still skips as the first did."""
    groups = [
        group._replace(rule=group.rule.second_pass) if isinstance(group.rule, rules.Muon) else group
        for group in job.groups
    ]
    limit = job.max_grad_norm and math.inf
    return dataclasses.replace(job, groups=groups, max_grad_norm=limit, grad_scale=1.0)


class Passes:
    """Loads the passes of one step, in the same order at every step."""

    def __init__(self, runner: Runner, loaded: Loaded, cache: PassCache) -> None:
        self._runner, self._loaded, self._cache = runner, loaded, cache
        self.request = loaded.request
        self._count = 0

    def load(
        self, device: Device, pieces: bytes, workspace: Array, *, first: bool
    ) -> Callable[[], None]:
        """Returns what runs the pass. `pieces` are packed as `table.PIECE`."""
        if not pieces:
            return lambda: None
        builder, backend = self._runner.builder, self._runner.backends[device]
        library = builder.libraries[device]
        self._count += 1
        if (key := (self._count, device, backend.name)) not in self._cache:
            engine = backend.engine(library, device, *self._runner.status_on(library, device))
            self._cache[key] = extension.native.Tables(), engine
        tables, engine = self._cache[key]
        view = library.view(workspace)
        tables.plan_pass(builder.binder, pieces, view.address, first, table.dtype_code(view.dtype))
        ((_, _, revision),) = tables.finish(builder.chunk_size)
        plan = Plan(tables, 0, revision, builder.chunk_size)
        job = dataclasses.replace(self._loaded.jobs[device], work=plan, counts_skips=False)
        load_job(self._loaded, backend, engine, job if first else _as_second_pass(job))
        return engine.update
