"""Compiles every kernel of the pairwise cover for a backend, and prints what the compiler made."""

import collections
import json
import sys

from gpuopt.backends.gpu import norm_variant
from gpuopt.dispatch import variants
from perf import offline
from perf.compiler_report import ADAMW_FORMATS

backend, part = sys.argv[1], int(sys.argv[2])
targets = [t for t in offline.TARGETS if backend == "triton" or t.startswith("sm")]
cover = variants.pairwise_cover()
others = [("prepare", None), ("total_norm", None)]
others += [("partial_norms", variant) for variant in dict.fromkeys(map(norm_variant, cover))]
kernels = [*(("update", variant) for variant in cover), *others]
# Everything for the target GPU. For the rest, a rotation and one kernel of each kind.
jobs = [(*kernel, "sm_90") for kernel in kernels + [("update", v) for v in ADAMW_FORMATS.values()]]
rest = [t for t in targets if t != "sm_90"]
jobs += [(*kernel, rest[k % len(rest)]) for k, kernel in enumerate(kernels[::4])]
jobs += [
    (*kernel, target)
    for target in rest
    for kernel in (*others[:3], ("update", ADAMW_FORMATS["bf16, 8-bit state"]))
]

for stage, variant, target in list(dict.fromkeys(jobs))[part::2]:
    report = {"stage": stage, "variant": variant, "target": target}
    if target == "gfx942":
        report["binary_bytes"] = len(offline.triton_binary(stage, variant, target)[0])
    else:
        code = offline.compile_for(backend, stage, variant, target)
        report |= {
            "registers": code.registers,
            "spilled": code.spilled_bytes,
            "shared": code.shared_bytes,
        }
        report["generic"] = sum(i.opcode.split(".")[0] in ("LD", "ST") for i in code.instructions)
        report["widest_load"] = max(i.access_bits for i in code.instructions if "LD" in i.opcode)
        if stage == "update" and not variant.sparse:
            accesses = [f"{i.opcode[:2]}{i.access_bits}" for i in code.main_loop() if i.access_bits]
            report["accesses"] = collections.Counter(accesses)
    print(json.dumps(report))
