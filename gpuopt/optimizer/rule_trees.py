"""A rule for each parameter, from one rule or from a tree of them."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from gpuopt.spec.rule import Rule, check_number, check_one_pass, distinct_rules
from gpuopt.trees import Structure, Tree, is_branch


def is_leaf(node: Tree) -> bool:
    return not is_branch(node)


def family(rule: Rule) -> type[Rule]:
    """Rules of one family, such as Adam and AdamW, can take over each other's state."""
    return next(kind for kind in type(rule).__mro__ if Rule in kind.__bases__)


class Assignment:
    """The distinct rules, and which of them each parameter takes. Their order costs nothing."""

    def __init__(self, structure: Structure, each: list[Any]) -> None:
        self.each = each
        for rule in {id(rule): rule for rule in each}.values():
            if not isinstance(rule, Rule):
                path = structure.paths[[id(other) for other in each].index(id(rule))]
                raise TypeError(
                    f"the rule for params{path} must be an instance from gpuopt.rules, such as "
                    f"Adam(), not {rule!r}"
                )
            if not rule.formula.is_factored:  # Its sums and its state are each tensor's own.
                check_one_pass(rule)
            check_number("lr", rule.lr if rule.uses_rate else 0)
            check_number("weight_decay", rule.weight_decay)
        self.rules, self.group_of = distinct_rules(each)
        self.families = list(map([*map(family, self.rules)].__getitem__, self.group_of))


def map_pairs(
    function: Callable[[Rule, Any], Rule], rules: Sequence[Rule], others: Sequence[Any]
) -> list[Rule]:
    """Calls it once for each pair of objects, so that parameters which share a rule still do."""
    pairs = list(zip(rules, others, strict=True))
    distinct = {(id(rule), id(other)): (rule, other) for rule, other in pairs}
    made = {key: function(*pair) for key, pair in distinct.items()}
    return [made[id(rule), id(other)] for rule, other in pairs]


def rates_of(rules: Tree) -> Tree:
    """The one rate that all rules have, or else a tree of their rates."""
    structure = Structure(rules)
    first, *others = rates = [rule.lr for rule in structure.leaves(rules, "rules")]
    if all(
        lr is first or (isinstance(lr, Real) and isinstance(first, Real) and lr == first)
        for lr in others
    ):
        return first
    return structure.rebuild(rates)


def _with_rate(rule: Rule, lr: Any) -> Rule:
    return dataclasses.replace(rule, lr=lr)


def with_rates(rules: Tree, rates: Tree) -> Tree:
    if isinstance(rules, Rule):
        return _with_rate(rules, rates)
    if not is_branch(rates) and is_branch(rates_of(rules)):
        raise ValueError(
            "the rules have different rates, which one number would erase: set lr to a tree of "
            "rates, nested like the rules"
        )
    structure = Structure(rules)
    each, rate_of_each = structure.leaves(rules, "rules"), structure.spread(rates, "lr", is_leaf)
    return structure.rebuild(map_pairs(_with_rate, each, rate_of_each))
