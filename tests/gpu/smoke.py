"""A few seconds on one backend, against NumPy: `python -m tests.gpu.smoke cupy cuda`."""

import sys
import time

import torch

import gpuopt
from tests.support import targets
from tests.support.cases import FORMATS
from tests.support.runs import assert_close, params_of, randn, run

# Several chunks with a partial last one, and a tensor shorter than a vector.
SHAPES = [(100, 128), (5,)]


def trained(target, dtype, options):
    params = [target.param(randn(*shape), dtype) for shape in SHAPES]
    return run(target.optimizer("AdamW", params, lr=0.1, max_grad_norm=1.0, **options), 3)


backend, device = sys.argv[1:]
(target,) = (t for t in targets.ALL if t.backend == backend)
print(target, gpuopt.__file__)
assert target.device == device
for name, tolerance in (("fp32", 1e-5), ("bf16-8bit", 1e-3)):
    start = time.perf_counter()
    ours, reference = (trained(t, *FORMATS[name]) for t in (target, targets.NUMPY))
    found, expected = (
        torch.cat([p.detach().cpu().float().flatten() for p in params_of(optimizer)])
        for optimizer in (ours, reference)
    )
    # The mean, since a last bit of the arithmetic may tip a rare stochastic rounding.
    error = (found - expected).abs().mean().item()
    print(f"clip + AdamW {name}: mean error {error:.1e}, {time.perf_counter() - start:.1f} s")
    assert error < tolerance
    assert_close(ours.grad_norm, reference.grad_norm, 1e-6)
