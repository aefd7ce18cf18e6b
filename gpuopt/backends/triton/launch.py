"""Binds a variant to its Triton kernel."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from gpuopt import rules
from gpuopt.backends.gpu import Arguments, Launcher, Stage, Tuning
from gpuopt.backends.triton import norm, prepare, update
from gpuopt.dispatch.variants import example_rule
from gpuopt.rules import Kernel
from gpuopt.spec import table
from gpuopt.spec.table import Variant

_STORED = {
    "float64": tl.float64,
    "float32": tl.float32,
    "bfloat16": tl.uint16,
    "float16": tl.float16,
    "uint8": tl.uint8,
}


@dataclass(frozen=True)
class Tile:
    size: int
    vector: int  # Elements that every pointer is aligned to. One count for all keeps one layout.
    masked: bool
    eviction: str


@dataclass(frozen=True)
class Static:
    """All that a kernel is compiled for. Triton keys its cache on the repr."""

    sources: str
    threads: int
    ptx: bool  # Compiled for NVIDIA, as opposed to AMD or interpreted.
    rule: int
    slots: int
    signed_slots: int  # A bit per slot.
    sparse: bool
    has_master: bool
    weight: Any
    master: Any
    grad: Any
    state: Any
    real: Any
    wide_tile: Tile
    misaligned_tile: Tile
    masked_tile: Tile
    row_tile: Tile


@functools.cache
def _sources_digest() -> str:
    """Triton's own cache key misses constants that a kernel reads from another module."""
    files = [
        *sorted(Path(__file__).parent.glob("*.py")),
        Path(table.__file__),
        Path(rules.__file__),
    ]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def specialise(variant: Variant, tuning: Tuning, ptx: bool) -> Static:
    threads, eviction = 32 * tuning.warps, "evict_first" if tuning.streaming else ""
    slots = example_rule(variant.kernel).slots
    weight, grad, state = (_STORED[name] for name in (variant.weight, variant.grad, variant.state))
    master = tl.float32 if variant.weight == "float16" else tl.uint16
    moved = [weight, grad, *[master] * variant.master, *[state] * len(slots)]
    vector = 128 // max(dtype.primitive_bitwidth for dtype in moved)
    wide = threads * min(8, 2 * vector)
    return Static(
        sources=_sources_digest(),
        threads=threads,
        ptx=ptx,
        rule=int(variant.kernel),
        slots=len(slots),
        signed_slots=sum(slot.signed << k for k, slot in enumerate(slots)),
        sparse=variant.sparse,
        has_master=variant.master,
        weight=weight,
        master=master,
        grad=grad,
        state=state,
        real=tl.float64 if variant.weight == "float64" else tl.float32,
        wide_tile=Tile(wide, vector, False, eviction),
        misaligned_tile=Tile(wide, 1, False, ""),
        # Triton would give loads of the wide tile's size its layout too, and then convert.
        masked_tile=Tile(wide // 2, 1, True, eviction),
        row_tile=Tile(threads, 1, True, ""),
    )


def build(stage: Stage, variant: Variant | None, tuning: Tuning) -> Launcher:
    if variant is None:  # These kernels are the same for all variants and cache hints.
        variant = Variant(Kernel.SGD, "float32", "float32", "float32", False, False)
        tuning = Tuning(tuning.warps)
    kernel = {
        "partial_norms": norm.partial_norms,
        "total_norm": norm.total_norm,
        "prepare": prepare.prepare,
        "update": update.update_sparse if variant.sparse else update.update_dense,
    }[stage]
    interpreted = triton.knobs.runtime.interpret
    target = None if interpreted else triton.runtime.driver.active.get_current_target()
    static = specialise(variant, tuning, ptx=target is not None and target.backend == "cuda")
    warps = max(1, static.threads // (target.warp_size if target else 32))

    options = {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False}
    if static.ptx and variant.state == "uint8":
        options["maxnreg"] = 96  # Left to itself, ptxas spills to stay at 80.

    def launch(blocks: int, arguments: Arguments, stream: int) -> None:
        # Triton takes torch's current stream by itself.
        kernel[(blocks,)](*arguments, static, **options)

    return launch
