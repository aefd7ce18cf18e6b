"""Compiles the GPU kernels without a GPU, and reads their machine code."""

import itertools
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from gpuopt.backends.cupy import compiler
from gpuopt.backends.gpu import Kernel, Tuning
from gpuopt.backends.triton import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_DEFAULT = Tuning()
_ALL_WIDTHS = (8, 16, 32, 64, 128)


class StandInDriver:
    """Lets `kernel[grid](...)` really compile, and records the launch in place of making it."""

    # Shared, since a cached kernel keeps the launcher that it was first given.
    launches: list[tuple[int, Any]] = []  # noqa: RUF012

    def __init__(self, target: str) -> None:
        self.target, self.utils = target, self
        self.launches.clear()
        triton.runtime.driver.set_active(self)

    def get_current_device(self) -> str:
        return self.target  # Keys Triton's cache of compiled kernels.

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> Any:
        return TARGETS[self.target]

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": 64 * 1024}

    def load_binary(self, name: str, binary: bytes, shared: int, *rest: object) -> tuple[Any, ...]:
        return 1, (binary, shared), 0, 0, 1024

    def unload_module(self, module: object) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        return lambda blocks, y, z, stream, function, *rest: self.launches.append(
            (blocks, function)
        )


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str
    operands: str

    @property
    def jump(self) -> int | None:
        target = re.search(r"0x([0-9a-f]+)\s*$", self.operands)
        return int(target[1], 16) if target and self.opcode.startswith("BRA") else None

    @property
    def access_bits(self) -> int:
        """The width of a global load or store, and 0 for any other instruction."""
        if not self.opcode.startswith(("LDG", "STG")):
            return 0
        width = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(width[1]) if width else 32


class Code(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: list[Instruction]

    def loops(self) -> Iterator[list[Instruction]]:
        for last in self.instructions:
            if last.jump is not None and last.jump < last.address:
                yield [i for i in self.instructions if last.jump <= i.address <= last.address]

    def main_loop(self) -> list[Instruction]:
        """The loop for aligned tensors and usual options. Rare cases are branched around."""

        def average_width(loop: list[Instruction]) -> float:
            widths = [i.access_bits for i in loop if i.access_bits]
            return sum(widths) / len(widths) if any(i.opcode.startswith("STG") for i in loop) else 0

        widest = max(map(average_width, self.loops()))
        loops = (loop for loop in self.loops() if average_width(loop) == widest)
        paths = map(_shortest_path, loops)
        return min(paths, key=lambda path: len(path) / (bits_moved(path) or 1))

    def loop_of_accesses(self, widths: Collection[int]) -> list[Instruction]:
        """The shortest way round any loop, among those that move the most at these widths."""
        paths = (_shortest_path(loop, widths) for loop in self.loops())
        return min(paths, key=lambda path: _cost(path, widths))


def bits_moved(path: list[Instruction], widths: Collection[int] = _ALL_WIDTHS) -> int:
    return sum(i.access_bits for i in path if i.access_bits in widths)


def _cost(path: list[Instruction], widths: Collection[int]) -> tuple[int, int]:
    return -bits_moved(path, widths), len(path)


def _shortest_path(
    loop: list[Instruction], widths: Collection[int] = _ALL_WIDTHS
) -> list[Instruction]:
    """Through the loop, among the paths that make the most accesses of these widths."""
    onwards: dict[int, list[Instruction]] = {loop[-1].address: loop[-1:]}
    for here, following in reversed(list(itertools.pairwise(loop))):
        falls_through = here.jump is None or here.conditional or "P" in here.operands
        targets = [here.jump, *[following.address] * falls_through]
        if paths := [onwards[target] for target in targets if target in onwards]:
            onwards[here.address] = [here, *min(paths, key=lambda path: _cost(path, widths))]
    return onwards.get(loop[0].address, loop)


def disassemble(cubin: bytes, shared_bytes: int | None = None) -> Code:
    """Reads a cubin of one kernel with the tools in Triton's wheel."""
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output(
            [tools.cuobjdump.path, "-res-usage", "-sass", file.name],
            text=True,
            env={"PATH": str(Path(tools.nvdisasm.path).parent)},
        )
    usage = {name: int(n) for name, n in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", text)}
    instructions = [
        Instruction(int(address, 16), bool(guard), opcode, operands)
        for address, guard, opcode, operands in _INSTRUCTION.findall(text)
        if opcode != "NOP"
    ]
    shared = usage["SHARED"] if shared_bytes is None else shared_bytes
    return Code(usage["REG"], usage["STACK"] + usage["LOCAL"], shared, instructions)


def triton_binary(kernel: Kernel, target: str, tuning: Tuning = _DEFAULT) -> tuple[bytes, int]:
    """What the backend's own launcher compiles, and its shared memory."""
    driver = StandInDriver(target)
    launch.build(kernel, tuning)(1, (0, 0, 0, 1, 16), 0)
    ((_, compiled),) = driver.launches
    return compiled[0], compiled[1]


def compile_for(
    backend: str,
    kernel: Kernel,
    target: str = "sm_90",
    tuning: Tuning = _DEFAULT,
) -> Code:
    if backend == "triton":
        return disassemble(*triton_binary(kernel, target, tuning))
    name = compiler.kernel_name(kernel)
    return disassemble(compiler.compile_kernel(name, target.removeprefix("sm_"), tuning)[0])
