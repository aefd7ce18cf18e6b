"""Lists the variants that kernels are compiled for, with a rule that exercises each."""

import copy
import itertools
from collections.abc import Iterator

from gpuopt import rules
from gpuopt.spec import formats
from gpuopt.spec.rule import Formula, Measured, Rule, Traversal
from gpuopt.spec.table import Variant


def example_rule(formula: Formula, sparse: bool = False) -> Rule:
    examples = (kind(**arguments) for kind in rules.ALL_RULES for arguments in kind.examples)
    return next(
        rule
        for rule in examples
        if rule.formula is formula and (not sparse or (rule.accepts_sparse and not rule.decays))
    )


def _with(rule: Rule, **changes: object) -> Rule:
    """Past the rule's own checks: a kernel has code for options that its rule never sets."""
    changed = copy.copy(rule)
    vars(changed).update(changes)
    return changed


def rules_for_every_loop(variant: Variant) -> tuple[Rule, Rule, Rule]:
    """With the usual options, for which some kernels have a loop, with the others, and the rare."""
    rule = example_rule(variant.formula, variant.sparse)
    flags = [name for name in rule.unusual_flags if name in vars(rule)]
    usual = _with(rule, decoupled_weight_decay=True, **dict.fromkeys(flags, False))
    if variant.sparse:  # One loop serves both, and no decay is allowed.
        return usual, rule, usual
    penalty = {"weight_decay": 0.1, "decoupled_weight_decay": not variant.formula.takes_l2}
    in_place = {"amsgrad": "inplace"} if getattr(rule, "amsgrad", None) is False else {}
    rare = _with(usual, weight_decay=0.3, cautious_weight_decay=variant.formula.may_be_cautious)
    if variant.formula.measured is Measured.SAMPLES:
        vars(rare)["slice_p"] = 3
    return usual, _with(rule, **penalty, **in_place, **dict.fromkeys(flags, True)), rare


def all_variants() -> Iterator[Variant]:
    for sparse, formula in itertools.product((False, True), rules.FORMULAS.values()):
        if sparse and formula.sparse is Traversal.DENSE:
            continue
        yield Variant(formula, "float64", "float64", "float64", False, sparse)
        states = map(formats.storage_of, formats.accepted_states(formula.slots))
        floats = formats.FLOAT32_MATH
        weights = ("float32",) if formula.emits else floats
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
