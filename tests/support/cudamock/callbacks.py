"""What the native library calls."""

import gc
from collections.abc import Callable

from tests.support.cudamock import cubins, kernels

ptx_of_image, ptx_of_file = cubins.ptx_of_image, cubins.ptx_of_file
function, bind = kernels.Function, kernels.Function.bind


def run(task: Callable[[], None]) -> None:
    """The caller may be an allocator that holds its lock, so no collection may free an array."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        task()
    finally:
        if collecting:
            gc.enable()
