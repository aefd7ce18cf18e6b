"""Compiles every kernel of the pairwise cover for a backend, and prints what the compiler made."""

import collections
import json
import sys

from gpuopt import rules
from gpuopt.backends.gpu import Measure, PartialNorms, Prepare, TotalNorm, TotalSums
from gpuopt.dispatch import variants
from gpuopt.spec.rule import Traversal
from gpuopt.spec.table import Variant
from perf.compiled import offline
from perf.compiled.compiler_report import ADAMW_FORMATS

backend, part = sys.argv[1], int(sys.argv[2])
targets = [t for t in offline.TARGETS if backend == "triton" or t.startswith("sm")]
cover = variants.pairwise_cover()
norms = [PartialNorms(variant.grad, variant.traversal) for variant in cover]
others = [Prepare(tuple(rules.FORMULAS.values())), TotalNorm(), *dict.fromkeys(norms)]
measures = [Measure(variant) for variant in cover if variant.formula.measures]
preview = Prepare((rules.FORMULAS["Lamb"],), previews=True)
kernels = [*cover, *others, *measures, TotalSums(), preview]
# Everything for the target GPU. For the rest, a rotation and one kernel of each kind.
jobs = [(kernel, "sm_90") for kernel in [*kernels, *ADAMW_FORMATS.values()]]
rest = [t for t in targets if t != "sm_90"]
jobs += [(kernel, rest[k % len(rest)]) for k, kernel in enumerate(kernels[::4])]
samples = *others[:3], ADAMW_FORMATS["bf16, 8-bit state"], measures[0], TotalSums()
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
