"""The compiled extension, which a bare source tree lacks.

It loads with the package, so that it sees every later fork.
"""

import importlib
import os
from typing import TYPE_CHECKING

missing: str | None = None

if TYPE_CHECKING:
    from gpuopt import _native as native
else:
    try:
        native = importlib.import_module("gpuopt._native")
    except ImportError as error:
        native = None
        missing = (
            f"gpuopt's compiled extension did not load ({error}); run `pip install .` in its source"
        )

__all__ = ["instruction_set", "missing", "native"]


def instruction_set() -> tuple[int, str]:
    """The index and name of this processor's fastest, or of the one in GPUOPT_CPU_ISA."""
    supported = native.instruction_sets()
    name = os.environ.get("GPUOPT_CPU_ISA") or supported[0]
    if name not in supported:
        raise ValueError(
            f"GPUOPT_CPU_ISA is {name!r}, but this processor runs {', '.join(supported)}"
        )
    return supported.index(name), name
