"""Runs the CUDA kernels' bodies on the host under the sanitizers, from the sources in argv[1]."""

import sys
from pathlib import Path

from gpuopt import arrays
from gpuopt.dispatch import variants, verify
from tests.support import host_cuda

host_cuda.install(Path(sys.argv[1]))
for variant in variants.pairwise_cover()[int(sys.argv[2]) :: int(sys.argv[3])]:
    library = arrays.named("torch" if variant.sparse else "numpy")
    if problem := verify.compare("cupy", library, arrays.CPU, variant, clipping=True).problem:
        sys.exit(f"{variant} disagrees with NumPy: {problem}")
