"""Lists the variants that kernels are compiled for, with a rule that exercises each."""

import itertools
from collections.abc import Iterator

from gpuopt import rules
from gpuopt.spec import formats
from gpuopt.spec.rule import Formula, Rule, Traversal
from gpuopt.spec.table import Variant


def example_rule(formula: Formula, sparse: bool = False) -> Rule:
    kinds: tuple[type[Rule], ...] = (*rules.RULES, rules.MuonMomentum)
    examples = (kind(**arguments) for kind in kinds for arguments in kind.examples)
    return next(
        rule
        for rule in examples
        if rule.formula is formula and (not sparse or (rule.accepts_sparse and not rule.decays))
    )


def all_variants() -> Iterator[Variant]:
    for sparse, formula in itertools.product((False, True), rules.FORMULAS.values()):
        if sparse and formula.sparse is Traversal.DENSE:
            continue
        yield Variant(formula, "float64", "float64", "float64", False, sparse)
        states = map(formats.storage_of, formats.accepted_states(formula.slots))
        floats = formats.FLOAT32_MATH
        weights = ("float32",) if formula.overwrites else floats
        for weight, grad, state in itertools.product(weights, floats, states):
            for master in (False, True) if weight in formats.HALF_WIDTH else (False,):
                yield Variant(formula, weight, grad, state, master, sparse)


def pairwise_cover() -> list[Variant]:
    """Few variants, among which every possible pair of field values occurs."""
    pairs = {v: set(itertools.combinations(enumerate(v), 2)) for v in all_variants()}
    uncovered = set().union(*pairs.values())
    cover = set()
    while uncovered:
        cover.add(best := max(pairs, key=lambda v: len(pairs[v] & uncovered)))
        uncovered -= pairs[best]
    return [variant for variant in pairs if variant in cover]
