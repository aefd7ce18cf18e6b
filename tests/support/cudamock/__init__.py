"""Two mock GPUs, on which the real CUDA build of torch, the real Triton and the real CuPy run.

`python -m tests.support.cudamock ARGUMENTS` runs Python on them. native/ is the CUDA runtime and
driver, kernels.py runs their launches, and operators.py stands in for torch's built-in kernels.
docs/development.md says what this can and cannot show.
"""

import os
from pathlib import Path

CACHE = Path(__file__).parents[3] / "build" / "cudamock"
RUNTIME = "libcudart.so.13"
IS_ACTIVE = "CUDAMOCK" in os.environ
