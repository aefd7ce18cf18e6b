"""Run in a clean environment outside the checkout: trains a model and compiles with NVRTC."""

import sys

import numpy as np

import gpuopt
from gpuopt import _xla
from gpuopt.backends.cupy import compiler
from gpuopt.backends.gpu import Tuning
from gpuopt.dispatch.variants import pairwise_cover

assert gpuopt.__file__.startswith(sys.prefix)
assert _xla.workspace_size(1, 1) > 0

x = np.random.default_rng(0).standard_normal((64, 3))
y, z = x @ [1, -2, 3], np.zeros(3)
optimizer = gpuopt.Optimizer(gpuopt.rules.Adam(lr=0.1), z)
for _ in range(300):
    optimizer.step(x.T @ (x @ z - y) / len(x))
assert optimizer.backend == "cpu"
np.testing.assert_allclose(z, [1, -2, 3], atol=1e-3)

cubin, _ = compiler.compile_kernel(compiler.kernel_name(pairwise_cover()[-1]), "90", Tuning())
assert cubin.startswith(b"\x7fELF")
