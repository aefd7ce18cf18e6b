"""A rule for each leaf of a pytree, from one rule or from a tree of them."""

from typing import Any

import jax
from jax.tree_util import GetAttrKey, keystr

from gpuopt.spec.rule import Rule
from gpuopt.trees import Tree


def _bare(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """Keys without their containers' types, so that a dict fits a FrozenDict or a module."""
    return tuple(getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path)


def _is_leaf_or_empty(node: Tree) -> bool:
    return node is None or (isinstance(node, dict | list | tuple) and not node)


def rule_of_each(rules: Tree, params: Tree) -> list[Rule]:
    """In the order of the parameters' leaves. `rules` is a prefix of their tree."""
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    if isinstance(rules, Rule):
        return [rules] * len(paths)
    ends = [_bare(path) for path, _ in jax.tree.leaves_with_path(params, _is_leaf_or_empty)]
    nodes = {end[:depth] for end in ends for depth in range(len(end) + 1)}
    by_path = {}
    for path, rule in jax.tree.leaves_with_path(rules):
        if not isinstance(rule, Rule):
            raise TypeError(
                f"rules{keystr(path)} must be an instance from gpuopt.rules, such as Adam(), "
                f"not {rule!r}"
            )
        # flax boxes a parameter for `init`, and passes it bare to `update`.
        boxed = path[-1:] == (GetAttrKey("value"),) and _bare(path) not in nodes
        place = _bare(path[:-1] if boxed else path)
        if place not in nodes:
            raise ValueError(f"rules{keystr(path)} matches no parameter")
        by_path[place] = rule
    found = []
    for path in paths:
        keys = _bare(path)
        above = [keys[:depth] for depth in range(len(keys) + 1) if keys[:depth] in by_path]
        if not above:
            raise ValueError(f"params{keystr(path)} has no rule")
        found.append(by_path[above[-1]])
    return found
