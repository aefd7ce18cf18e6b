"""Lists the variants that kernels are compiled for, with a rule that exercises each."""

import itertools
from collections.abc import Iterator

from gpuopt import rules
from gpuopt.rules import Kernel, Rule
from gpuopt.spec import formats
from gpuopt.spec.table import Variant

# The steps are large, so that a wrong one shows even in 16 bits.
_EXAMPLES: dict[Kernel, Rule] = {
    Kernel.SGD: rules.SGD(lr=0.3, weight_decay=0.1),
    Kernel.MOMENTUM: rules.SGD(lr=0.3, momentum=0.8, nesterov=True, maximize=True),
    Kernel.ADAGRAD: rules.Adagrad(lr=0.3, lr_decay=0.1, eps=0.01),
    Kernel.ADADELTA: rules.Adadelta(lr=0.5, rho=0.7, eps=0.01, weight_decay=0.1),
    Kernel.RMSPROP: rules.RMSprop(lr=0.3, alpha=0.7, eps=0.05, eps_inside_sqrt=True),
    Kernel.RMSPROP_MOMENTUM: rules.RMSprop(lr=0.3, alpha=0.7, momentum=0.6),
    Kernel.RMSPROP_CENTERED: rules.RMSprop(lr=0.3, alpha=0.7, centered=True),
    Kernel.RMSPROP_CENTERED_MOMENTUM: rules.RMSprop(lr=0.3, alpha=0.7, momentum=0.6, centered=True),
    Kernel.ADAM: rules.AdamW(lr=0.3, betas=(0.6, 0.8), eps=0.01, weight_decay=0.2),
    Kernel.AMSGRAD: rules.Adam(lr=0.3, betas=(0.6, 0.8), amsgrad=True, weight_decay=0.1),
}
_SPARSE_EXAMPLES: dict[Kernel, Rule] = {
    Kernel.SGD: rules.SGD(lr=0.3),
    Kernel.MOMENTUM: _EXAMPLES[Kernel.MOMENTUM],
    Kernel.ADAGRAD: _EXAMPLES[Kernel.ADAGRAD],
    Kernel.ADAM: rules.SparseAdam(lr=0.3, betas=(0.6, 0.8), eps=0.01),
}


def example_rule(kernel: Kernel, sparse: bool = False) -> Rule:
    return (_SPARSE_EXAMPLES if sparse else _EXAMPLES)[kernel]


def _accepts(rule: Rule, state_dtype: str) -> bool:
    try:
        formats.check_state_dtype(rule, state_dtype)
    except ValueError:
        return False
    return bool(rule.slots) or state_dtype == "float32"


def all_variants() -> Iterator[Variant]:
    for sparse, examples in ((False, _EXAMPLES), (True, _SPARSE_EXAMPLES)):
        for kernel, rule in examples.items():
            yield Variant(kernel, "float64", "float64", "float64", False, sparse)
            states = [
                s
                for s in ("float32", "bfloat16", "uint8")
                if _accepts(rule, formats.state_dtype_name(s) or s)
            ]
            for weight, grad, state in itertools.product(
                formats.FLOAT32_MATH, formats.FLOAT32_MATH, states
            ):
                for master in (False, True) if weight in formats.NARROW else (False,):
                    yield Variant(kernel, weight, grad, state, master, sparse)


def pairwise_cover() -> list[Variant]:
    """Few variants, among which every possible pair of field values occurs."""
    pairs = {v: set(itertools.combinations(enumerate(v), 2)) for v in all_variants()}
    uncovered = set().union(*pairs.values())
    cover = []
    while uncovered:
        cover.append(max(pairs, key=lambda v: len(pairs[v] & uncovered)))
        uncovered -= pairs[cover[-1]]
    return sorted(cover)
