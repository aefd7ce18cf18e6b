"""What the compilers make of each sweep on sm_90, beside what an H100 can issue."""

from typing import NamedTuple

from gpuopt.backends.gpu import Factor, Kernel, Measure
from gpuopt.rules import FORMULAS
from gpuopt.spec.formats import numpy_dtype
from gpuopt.spec.rule import SweepKind
from gpuopt.spec.table import Variant
from perf import markdown
from perf.compiled import offline

ADAMW_FORMATS = {
    name: Variant(FORMULAS["Adam"], weight, weight, state, master, sparse=False)
    for name, (weight, state, master) in {
        "fp32": ("float32", "float32", False),
        "fp32, bf16 state": ("float32", "bfloat16", False),
        "fp32, 8-bit state": ("float32", "uint8", False),
        "bf16": ("bfloat16", "bfloat16", False),
        "bf16, master, fp32 state": ("bfloat16", "float32", True),
        "bf16, 8-bit state": ("bfloat16", "uint8", False),
        "fp16": ("float16", "float32", False),
        "fp16, master": ("float16", "float32", True),
    }.items()
}

# 132 multiprocessors issue 128 thread-instructions a clock at 1.755 GHz, over a 3.0 TB/s copy.
H100_INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.755e9 / 3.0e12
# Logic, shifts, comparisons and integer sums share a pipe of half that rate.
_HALF_RATE = (
    "LOP3",
    "SHF",
    "PRMT",
    "SEL",
    "FSEL",
    "FMNMX",
    "FSETP",
    "ISETP",
    "VIMNMX",
    "IADD3",
    "LEA",
    "SGXT",
    "BMSK",
)
# The most instructions that an element may take.
TARGETS = {"bf16": 40, "bf16, 8-bit state": 55}


def bytes_moved(variant: Variant) -> float:
    weight = numpy_dtype(variant.weight).itemsize
    master = {"bfloat16": 2, "float16": 4}[variant.weight] if variant.master else 0
    slot = numpy_dtype(variant.state).itemsize + (variant.state == "uint8") / 32
    return 3 * weight + 2 * master + 4 * slot


def elements_in(loop: list[offline.Instruction], variant: Variant) -> float:
    """How many elements one thread updates in one turn of the loop. Scales do not count."""
    moved = sum(i.access_bits for i in loop if i.access_bits > 8) / 8
    return moved / int(bytes_moved(variant))


def _adamw_table() -> str:
    rows = []
    for name, variant in ADAMW_FORMATS.items():
        for backend in ("triton", "cupy"):
            code = offline.compile_for(backend, variant)
            loop = code.main_loop()
            elements = elements_in(loop, variant)
            widths = ", ".join(map(str, sorted({i.access_bits for i in loop} - {0}, reverse=True)))
            budget = elements * bytes_moved(variant) * H100_INSTRUCTIONS_PER_BYTE
            half_rate = sum(i.opcode.startswith(_HALF_RATE) for i in loop)
            count = f"{len(loop) / elements:.1f}", TARGETS.get(name, "")
            load = f"{len(loop) / budget:.0%}", f"{2 * half_rate / budget:.0%}"
            rows.append((name, backend, widths, code.registers, code.spilled_bytes, *count, *load))
    return markdown.table(
        "AdamW; Backend; Access bits; Registers; Spills; Instructions per element; Target; "
        "Issue slots used; Half-rate pipe used",
        rows,
    )


class Sweep(NamedTuple):
    kernel: Kernel
    streamed: int  # Bytes for an element, to and from the GPU's memory.
    cached: int = 0  # Those of its column's factor.
    widths: tuple[int, ...] = (64, 128)  # Of the accesses that move both.


def _in_bf16(formula: str, state: str = "bfloat16", weight: str = "bfloat16") -> Variant:
    return Variant(FORMULAS[formula], weight, "bfloat16", state, master=False, sparse=False)


# In bf16, which leaves half as many instructions for an element as fp32 does.
SWEEPS = {
    "Lamb, measure": Sweep(Measure(_in_bf16("Lamb")), 8),
    "Lamb, update": Sweep(_in_bf16("Lamb"), 14),
    "Prodigy, measure": Sweep(Measure(_in_bf16("ProdigyMomentum")), 12),
    "Prodigy, update": Sweep(_in_bf16("ProdigyMomentum"), 14),
    "Adafactor, factor": Sweep(Factor(SweepKind.FACTOR, "bfloat16"), 2, widths=(16,)),
    "Adafactor, measure": Sweep(Measure(_in_bf16("Adafactor", "float32")), 4, cached=4),
    "Adafactor, update": Sweep(_in_bf16("Adafactor", "float32"), 6, cached=4),
    "Muon, emit": Sweep(_in_bf16("Muon", weight="float32"), 10),
}
ISSUE_TARGET = 0.6


def cost_of(sweep: Sweep, backend: str) -> tuple[offline.Code, float]:
    """Also the instructions that an element takes."""
    code = offline.compile_for(backend, sweep.kernel)
    loop = code.loop_of_accesses(sweep.widths)
    elements = offline.bits_moved(loop, sweep.widths) / 8 / (sweep.streamed + sweep.cached)
    return code, len(loop) / elements


def _sweeps_table() -> str:
    rows = []
    for name, sweep in SWEEPS.items():
        for backend in ("triton", "cupy"):
            code, count = cost_of(sweep, backend)
            share = count / (sweep.streamed * H100_INSTRUCTIONS_PER_BYTE)
            load = f"{count:.1f}", f"{share:.0%}", f"{ISSUE_TARGET:.0%}"
            rows.append((name, backend, code.registers, code.spilled_bytes, *load))
    return markdown.table(
        "Sweep in bf16; Backend; Registers; Spills; Instructions per element; Issue slots used; "
        "Target",
        rows,
    )


def report() -> str:
    return f"{_adamw_table()}\n\n{_sweeps_table()}"
