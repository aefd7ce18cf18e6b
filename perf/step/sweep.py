"""Tries the GPU launch parameters on scratch tensors, and says which to make the defaults."""

import functools
import itertools
import json
import statistics
from pathlib import Path
from typing import Any

import torch

import gpuopt.optim
from gpuopt import backends, extension
from gpuopt.backends.gpu import GpuBackend, Tuning
from perf import markdown
from perf.step import shapes
from perf.step.contenders import Contender, Work
from perf.step.measure import time_step

_FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "8-bit": (torch.bfloat16, {"state_dtype": "8bit"}),
}
_TUNINGS = [Tuning(warps, evict_first) for warps in (4, 8, 2) for evict_first in (False, True)]
_CHUNKS = (extension.native.CHUNK_SIZE, 2048, 8192, 16384)
_STEPS_PER_SAMPLE = 8


class _Repeated(Contender):
    """Steps back to back, so that the host's time hides behind the kernels'."""

    def repeat(self) -> None:
        for _ in range(_STEPS_PER_SAMPLE if self.device == "cuda" else 1):
            self.optimizer.step()


def _time_setting(contender: _Repeated, chunk: int, samples: int) -> float:
    assert isinstance(contender.optimizer, gpuopt.optim.FusedOptimizer)
    contender.optimizer._dispatcher.planner.chunk_size = chunk
    contender.run = contender.repeat
    times = [time_step(contender, contender.device)[0] for _ in range(samples + 1)]
    return statistics.median(times[1:]) / _STEPS_PER_SAMPLE


def sweep(device: str, names: list[str], quick: bool, out: Path) -> None:
    """Writes after each setting, so that a run cut short still tells something."""
    rows: list[dict[str, Any]] = []
    work: shapes.Shapes = [(40, 64)] if quick else shapes.gpt2()
    contenders = {
        (name, format): _Repeated(
            Work(work, dtype),
            device,
            functools.partial(gpuopt.optim.AdamW, backend=name, **options),
        )
        for name in names
        for format, (dtype, options) in _FORMATS.items()
    }
    for tuning, name in itertools.product(_TUNINGS[:: 3 if quick else 1], names):
        backend = backends.named(name)
        assert isinstance(backend, GpuBackend)
        backend.tuning = tuning
        backend.verified.clear()  # A faster setting must still be right.
        for chunk in _CHUNKS[: 2 if quick else None]:
            times = {
                format: _time_setting(contenders[name, format], chunk, 1 if quick else 3)
                for format in _FORMATS
            }
            rows.append({"backend": name, **tuning._asdict(), "chunk": chunk, **times})
        backend.tuning = Tuning()
        _write(rows, out)
    print((out / "sweep.md").read_text())


def _write(rows: list[dict[str, Any]], out: Path) -> None:
    ranked = sorted(
        rows, key=lambda row: statistics.geometric_mean(row[format] for format in _FORMATS)
    )
    best = ranked[0]
    cells = [[f"{x:.3f}" if isinstance(x, float) else x for x in row.values()] for row in ranked]
    (out / "sweep.md").write_text(
        f"Fastest over all formats: {best['backend']} with Tuning(warps={best['warps']}, "
        f"evict_first={best['evict_first']}) and chunks of {best['chunk']}. "
        "docs/development.md says where these are set.\n\n"
        + markdown.table("Backend; Warps; Evict first; Chunk; fp32 ms; bf16 ms; 8-bit ms", cells)
    )
    (out / "sweep.json").write_text(json.dumps(ranked, indent=1))
