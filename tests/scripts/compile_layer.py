"""Compiles every kernel of the pairwise cover for a backend, and prints what the compiler made."""

import collections
import json
import sys

from gpuopt import rules
from gpuopt.backends.gpu import Factor, Measure, PartialNorms, Prepare, TotalNorm, TotalSums
from gpuopt.dispatch import variants
from gpuopt.spec.rule import SweepKind, Traversal
from gpuopt.spec.table import Variant
from perf.compiled import offline
from perf.compiled.compiler_report import ADAMW_FORMATS

backend, part = sys.argv[1], int(sys.argv[2])
targets = [t for t in offline.TARGETS if backend == "triton" or t.startswith("sm")]
cover = variants.pairwise_cover()
norms = [PartialNorms(variant.grad, variant.traversal) for variant in cover]
others = [Prepare(tuple(rules.FORMULAS.values())), TotalNorm(), *dict.fromkeys(norms)]
measures = [Measure(variant) for variant in cover if variant.formula.measures]
preview = Prepare(tuple(f for f in rules.FORMULAS.values() if f.measures), previews=True)
factors = [Factor(SweepKind.FACTOR, grad) for grad in ("bfloat16", "float32", "float64")]
factors += [Factor(kind, "float32") for kind in (SweepKind.TOTAL_FACTORS, SweepKind.KEEP_FACTORS)]
kernels = [*cover, *others, *measures, TotalSums(), preview, *factors]
# Everything for the target GPU. For the rest, a rotation and one kernel of each kind.
jobs = [(kernel, "sm_90") for kernel in [*kernels, *ADAMW_FORMATS.values()]]
rest = [t for t in targets if t != "sm_90"]
jobs += [(kernel, rest[k % len(rest)]) for k, kernel in enumerate(kernels[::4])]
samples = *others[:3], ADAMW_FORMATS["bf16, 8-bit state"], measures[0], TotalSums(), factors[0]
jobs += [(kernel, target) for target in rest for kernel in samples]

for kernel, target in list(dict.fromkeys(jobs))[part::2]:
    variant = kernel if isinstance(kernel, Variant) else None
    dense_norm = isinstance(kernel, PartialNorms) and kernel.traversal is Traversal.DENSE
    report = {"kernel": str(kernel), "variant": variant, "dense_norm": dense_norm, "target": target}
    if target == "gfx942":
        report["binary_bytes"] = len(offline.triton_binary(kernel, target)[0])
    else:
        code = offline.compile_for(backend, kernel, target)
        report |= {
            "registers": code.registers,
            "spilled": code.spilled_bytes,
            "shared": code.shared_bytes,
        }
        report["generic"] = sum(i.opcode.split(".")[0] in ("LD", "ST") for i in code.instructions)
        report["widest_load"] = max(i.access_bits for i in code.instructions if "LD" in i.opcode)
        if variant and not variant.sparse:
            accesses = [f"{i.opcode[:2]}{i.access_bits}" for i in code.main_loop() if i.access_bits]
            report["accesses"] = collections.Counter(accesses)
    print(json.dumps(report, default=str))
