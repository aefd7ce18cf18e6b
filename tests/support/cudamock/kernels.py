"""Runs any library's kernel on tests/support/ptx, which by itself takes only kernels like ours."""

import ctypes
import functools
import re
from collections.abc import Callable

from tests.support.cudamock.library import native
from tests.support.ptx.kernel import Kernel

_MATRIX_MOVE = re.compile(
    r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124]\.shared(?:::cta)?\.b16\s([^;]+);"
)


def _without_matrix_move(found: re.Match[str]) -> str:
    """Lane 8k + j holds the address of row j of matrix k, and four lanes share each row."""
    kind, operands = found.groups()
    base, offset = re.search(r"\[\s*([%\w]+)\s*(\+\s*\d+)?\s*\]", operands).groups("")
    code = f".reg .b32 base, row, at; mov.b32 base, {base};"
    for k, register in enumerate(re.search(r"\{(.*)\}", operands)[1].split(",")):
        access = f"{register}, [at{offset}]" if kind == "ld" else f"[at{offset}], {register}"
        code += (
            f" shr.u32 row, %laneid, 2; add.u32 row, row, {8 * k};"
            " shfl.sync.idx.b32 row, base, row, 31, -1;"
            f" and.b32 at, %laneid, 3; mad.lo.u32 at, at, 4, row; {kind}.shared.b32 {access};"
        )
    return f"{{ {code} }}"


class Function:
    def __init__(self, ptx: str, name: str) -> None:
        entry = re.search(rf"\.entry\s+{re.escape(name)}\s*\((.*?)\)", ptx, re.DOTALL)
        if not entry:
            raise LookupError(f"the module has no kernel {name}")
        # The translator knows only parameters of 64 bits, so each becomes one or more of those.
        self._sizes, words = [], []
        for declared in entry[1].split(","):
            bits, param, count = re.search(
                r"\.[a-z](\d+)\s.*?([\w$]+)(?:\[(\d+)\])?\s*$", declared
            ).groups()
            self._sizes.append(int(bits) // 8 * int(count or 1))
            words += [param + "_" * k for k in range(-(-self._sizes[-1] // 8))]
        declared = ", ".join(f".param .u64 {word}" for word in words)
        ptx = ptx[: entry.start(1)] + declared + ptx[entry.end(1) :]
        ptx = _MATRIX_MOVE.sub(_without_matrix_move, ptx)
        # Where ptxas may fuse an operation, it is run unfused.
        self._ptx = re.sub(r"\b(add|sub|mul)((?:\.ftz)?\.f(?:32|64))\b", r"\1.rn\2", ptx)

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self._ptx, ctypes.cast(native.cudamock_reaches, ctypes.c_void_p))

    def bind(self, blocks: int, threads: int, shared: int, parameters: int) -> Callable[[], None]:
        """Copies the arguments, as a launch does, and returns what runs the kernel."""
        addresses = (ctypes.c_void_p * len(self._sizes)).from_address(parameters)
        data = b"".join(
            ctypes.string_at(address, size) + bytes(-size % 8)
            for address, size in zip(addresses, self._sizes, strict=True)
        )
        return functools.partial(
            self._kernel, blocks, threads, [*memoryview(data).cast("q")], shared
        )
