"""Binds each kernel to its Triton function and to the constants that it is compiled for.

The constants are frozen dataclasses, since Triton keys its cache on their repr.
"""

import functools
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import triton
import triton.language as tl

from gpuopt import extension
from gpuopt.backends import formula_index
from gpuopt.backends.gpu import (
    Arguments,
    Factor,
    Kernel,
    Launcher,
    Measure,
    PartialNorms,
    Prepare,
    TotalNorm,
    TotalSums,
    Tuning,
)
from gpuopt.backends.triton import factor, formulas, measure, norm, prepare, update
from gpuopt.spec import formats, table
from gpuopt.spec.rule import Coding, Measured, Slot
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
class Constants:
    sources: str
    threads: int


@dataclass(frozen=True)
class FormulaChain:
    """A linked list, because kernels cannot index a tuple of functions."""

    index: int
    prepare: Any
    measures: bool
    has_next: bool
    next: "FormulaChain | None"


@dataclass(frozen=True)
class PrepareConstants(Constants):
    formulas: FormulaChain | None
    previews: bool


@dataclass(frozen=True)
class GradientConstants(Constants):
    grad: Any
    real: Any
    traversal: int


@dataclass(frozen=True)
class UpdateConstants(GradientConstants):
    ptx: bool  # Compiled for NVIDIA, as opposed to AMD or interpreted.
    update: Any
    emits: bool
    measures: bool
    may_be_cautious: bool
    takes_l2: bool
    is_factored: bool
    sums: int
    first_slot: int
    slots: int
    codings: int  # Two bits for each slot.
    has_moments: bool
    has_master: bool
    weight: Any
    master: Any
    state: Any
    wide_tile: Tile
    misaligned_tile: Tile
    masked_tile: Tile
    masked_wide_tile: Tile
    row_tile: Tile
    # The same for tensors without unusual flags, as `Mode{}` in kernels/formula_parts.h.
    is_usual: bool = False
    has_usual: bool = False
    usual: "UpdateConstants | None" = None


@functools.cache
def _sources_digest() -> str:
    """Triton's own key misses the functions and constants that reach a kernel from elsewhere."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(table.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _arithmetic(dtype: str) -> Any:
    return tl.float64 if dtype == "float64" else tl.float32


def _update_constants(variant: Variant, tuning: Tuning, ptx: bool) -> UpdateConstants:
    threads, eviction = 32 * tuning.warps, "evict_first" if tuning.evict_first else ""
    slots = variant.formula.slots
    weight, grad, state = (_STORED[name] for name in (variant.weight, variant.grad, variant.state))
    master = tl.float32 if variant.weight == "float16" else tl.uint16
    moved = [weight, grad, *[master] * variant.master, *[state] * len(slots)]
    vector = 128 // max(dtype.primitive_bitwidth for dtype in moved)
    wide = threads * min(8, 2 * vector)
    constants = UpdateConstants(
        sources=_sources_digest(),
        threads=threads,
        grad=grad,
        real=_arithmetic(variant.weight),
        traversal=int(variant.traversal),
        ptx=ptx,
        update=formulas.FORMULAS[variant.formula.name][1],
        emits=variant.formula.emits,
        measures=variant.formula.measures,
        may_be_cautious=variant.formula.may_be_cautious,
        takes_l2=variant.formula.takes_l2,
        is_factored=variant.formula.is_factored,
        sums=table.MAX_SUMS if variant.formula.measured is Measured.SLOTS else 2,
        first_slot=0,
        slots=len(slots),
        codings=sum(slot.coding << 2 * k for k, slot in enumerate(slots)),
        has_moments=variant.formula.has_moments,
        has_master=variant.master,
        weight=weight,
        master=master,
        state=state,
        wide_tile=Tile(wide, vector, False, eviction),
        misaligned_tile=Tile(wide, 1, False, ""),
        # Triton would give loads of the wide tile's size its layout too, and then convert.
        masked_tile=Tile(wide // 2, 1, True, eviction),
        masked_wide_tile=Tile(wide, 1, True, ""),
        row_tile=Tile(threads, 1, True, ""),
    )
    # Only formats that round have so many instructions that a further loop pays.
    rounds = state.primitive_bitwidth < 32 or (
        weight.primitive_bitwidth < 32 and not variant.master
    )
    # That loop has no fine codes.
    if (
        not (ptx and rounds)
        or variant.formula.is_factored
        or (variant.state == "uint8" and any(slot.coding is Coding.FINE for slot in slots))
    ):
        return constants
    # With 8-bit state, a tile twice as long halves the instructions that go to its six addresses.
    tile = Tile(
        wide * (2 if variant.state == "uint8" and vector == 8 else 1), vector, False, eviction
    )
    usual = replace(constants, is_usual=True, wide_tile=tile)
    return replace(constants, has_usual=True, usual=usual)


def _measure_constants(variant: Variant, tuning: Tuning, ptx: bool) -> UpdateConstants:
    tuning = tuning._replace(evict_first=False)  # The update will read the same bytes again.
    if (formula := variant.formula).measured is not Measured.SAMPLES:
        return _update_constants(variant, tuning, ptx)
    dtype = formats.statistics_dtype(
        formula.measured, variant.weight, variant.state, variant.master
    )
    of_samples = replace(formula, slots=(Slot("", Coding.SIGNED),) * 2)
    constants = _update_constants(variant._replace(formula=of_samples, state=dtype), tuning, ptx)
    return replace(constants, update=formulas.SAMPLES[1], first_slot=table.STATISTICS)


def _function_and_constants(kernel: Kernel, tuning: Tuning, ptx: bool) -> tuple[Any, Constants]:
    shared = _sources_digest(), 32 * tuning.warps
    if isinstance(kernel, Variant):
        function = update.update_sparse if kernel.sparse else update.update_dense
        return function, _update_constants(kernel, tuning, ptx)
    if isinstance(kernel, Measure):
        return measure.measure, _measure_constants(kernel.variant, tuning, ptx)
    if isinstance(kernel, Factor):
        constants = GradientConstants(*shared, _STORED[kernel.grad], _arithmetic(kernel.grad), 0)
        return getattr(factor, kernel.kind.name.lower()), constants
    if isinstance(kernel, TotalSums):
        return measure.total_sums, Constants(*shared)
    if isinstance(kernel, PartialNorms):
        gradients = _STORED[kernel.grad], _arithmetic(kernel.grad), int(kernel.traversal)
        return norm.partial_norms, GradientConstants(*shared, *gradients)
    if isinstance(kernel, Prepare):
        chain = None
        for formula in kernel.formulas:
            samples = kernel.previews and formula.measured is Measured.SAMPLES
            own_prepare, _ = formulas.SAMPLES if samples else formulas.FORMULAS[formula.name]
            chain = FormulaChain(
                formula_index.INDEX[formula],
                own_prepare,
                formula.measures,
                chain is not None,
                chain,
            )
        return prepare.prepare, PrepareConstants(*shared, chain, kernel.previews)
    return norm.total_norm, Constants(*shared)


def _options(kernel: Kernel, constants: Constants, target: Any) -> dict[str, int]:
    options = {
        "num_warps": max(1, constants.threads // (target.warp_size if target else 32)),
        "num_stages": 1,
        "enable_fp_fusion": False,
        "sanitize_overflow": False,  # The noise wraps around on purpose, under TRITON_DEBUG too.
    }
    ptx = target is not None and target.backend == "cuda"
    if (
        ptx
        and isinstance(kernel, Variant)
        and kernel.state == "uint8"
        and not kernel.formula.is_factored
    ):
        spare = 8 if target.arch >= 100 else 0  # There Triton 3.6 would spill.
        options["maxnreg"] = extension.native.REGISTERS_FOR_8BIT + spare
    elif ptx and (isinstance(kernel, Prepare) or getattr(kernel, "weight", None) == "float64"):
        options["maxnreg"] = 128  # In float64, ptxas would rather spill than pass 80.
    return options


def build(kernel: Kernel, tuning: Tuning) -> Launcher:
    interpreted = triton.knobs.runtime.interpret
    target = None if interpreted else triton.runtime.driver.active.get_current_target()
    ptx = target is not None and target.backend == "cuda"
    function, constants = _function_and_constants(kernel, tuning, ptx)
    options = _options(kernel, constants, target)
    compiled = None

    def launch(blocks: int, arguments: Arguments, stream: int) -> None:
        nonlocal compiled
        if compiled is None:  # The interpreter returns none. Triton takes torch's current stream.
            compiled = function[(blocks,)](*arguments, constants, **options)
        else:  # No argument makes another variant, so there is no need to hash the constants again.
            compiled[blocks, 1, 1](*arguments, constants, stream=stream)

    return launch


@functools.cache
def compile_error(target: object) -> str | None:
    """Why Triton cannot compile even the smallest kernel for the current GPU, which is `target`."""
    function, constants = _function_and_constants(TotalNorm(), Tuning(), ptx=False)
    try:
        function.warmup(
            0, 0, 0, 0, 0, constants, grid=(1,), **_options(TotalNorm(), constants, target)
        )
    except Exception as error:  # Its ptxas may be older than the GPU, or its LLVM.
        return str(error).strip()
    return None
