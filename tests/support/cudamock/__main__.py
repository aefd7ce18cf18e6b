"""Runs Python with the mock in place of CUDA. The processes that it starts inherit the mock."""

import os
import sys
from pathlib import Path

from tests.support.cudamock import CACHE, RUNTIME
from tests.support.cudamock.build import libraries

folder = libraries()
first_in_lists = {
    "LD_PRELOAD": folder / RUNTIME,
    "LD_LIBRARY_PATH": folder,
    "PYTHONPATH": Path(__file__).with_name("site"),
}
for name, path in first_in_lists.items():
    os.environ[name] = os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
# A cubin can only run if the mock saw it being compiled, so these have caches of their own.
for name in ("GPUOPT", "CUPY", "TRITON", "TORCHINDUCTOR"):
    os.environ[f"{name}_CACHE_DIR"] = str(CACHE / name.lower())
os.environ |= {
    "CUDAMOCK": "1",
    "TRITON_LIBCUDA_PATH": str(folder),
    "CUPY_ACCELERATORS": "",  # CUB's kernels are built in, and have no PTX.
}
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
