"""A short tour of every kind of kernel, for compute-sanitizer to watch."""

from gpuopt import arrays
from gpuopt.arrays.base import CUDA
from gpuopt.dispatch import verify
from gpuopt.rules import FORMULAS
from gpuopt.spec.table import Variant

VARIANTS = [
    Variant(FORMULAS["Adam"], "float32", "float32", "float32", master=False, sparse=False),
    Variant(FORMULAS["Adam"], "bfloat16", "bfloat16", "uint8", master=True, sparse=False),
    Variant(FORMULAS["Amsgrad"], "float16", "float16", "bfloat16", master=False, sparse=False),
    Variant(FORMULAS["Adadelta"], "float64", "float64", "float64", master=False, sparse=False),
    Variant(FORMULAS["Adagrad"], "bfloat16", "float32", "uint8", master=False, sparse=True),
    Variant(FORMULAS["Momentum"], "float16", "float16", "float32", master=True, sparse=True),
    *(
        Variant(FORMULAS[name], "bfloat16", "bfloat16", "bfloat16", master=False, sparse=False)
        for name in ("Lamb", "ProdigyMomentum", "TransformersAdafactorMomentum")
    ),
    Variant(FORMULAS["Muon"], "float32", "bfloat16", "uint8", master=False, sparse=False),
]

for backend in ("cupy", "triton"):
    for variant in VARIANTS:
        outcome = verify.compare(
            backend, arrays.named("torch"), arrays.Device(CUDA, 0), variant, clipping=True
        )
        print(backend, variant, outcome)
        assert outcome.problem is None
