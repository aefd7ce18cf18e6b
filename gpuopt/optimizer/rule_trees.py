"""A rule for each parameter, from one rule or from a tree of them."""

import dataclasses
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from gpuopt.spec.rule import Rule, check_number, check_one_pass, distinct_rules
from gpuopt.trees import Structure, Tree, is_branch


def _is_leaf(node: Tree) -> bool:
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
            check_one_pass(rule)
            check_number("lr", rule.lr)
            check_number("weight_decay", rule.weight_decay)
        self.rules, self.group_of = distinct_rules(each)
        self.families = list(map([*map(family, self.rules)].__getitem__, self.group_of))

    @classmethod
    def of(
        cls, structure: Structure, rules: Tree, last: "Assignment | None" = None
    ) -> "Assignment":
        """`last` serves again if the same rules stand in the same places."""
        each = structure.spread(rules, "rules", _is_leaf)
        if last and all(map(operator.is_, each, last.each)):
            return last
        return cls(structure, each)


def _map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    structure = Structure(tree)
    return structure.rebuild([*map(function, structure.leaves(tree, "rules"))])


def rates_of(rules: Tree) -> Tree:
    """The one rate that all rules have, or else a tree of their rates."""
    first, *others = (rule.lr for rule in Structure(rules).leaves(rules, "rules"))
    if all(
        lr is first or (isinstance(lr, Real) and isinstance(first, Real) and lr == first)
        for lr in others
    ):
        return first
    return _map_leaves(operator.attrgetter("lr"), rules)


def with_rates(rules: Tree, rates: Tree) -> Tree:
    if isinstance(rules, Rule):
        return dataclasses.replace(rules, lr=rates)
    if not is_branch(rates) and is_branch(rates_of(rules)):
        raise ValueError(
            "the rules have different rates, which one number would erase: set lr to a tree of "
            "rates, nested like the rules"
        )
    structure, made = Structure(rules), dict[tuple[int, int], Rule]()
    pairs = list(
        zip(structure.leaves(rules, "rules"), structure.spread(rates, "lr", _is_leaf), strict=True)
    )
    for rule, lr in pairs:
        if (id(rule), id(lr)) not in made:
            made[id(rule), id(lr)] = dataclasses.replace(rule, lr=lr)
    return structure.rebuild([made[id(rule), id(lr)] for rule, lr in pairs])
