"""Nested lists, tuples and dicts of arrays, and of the rules that go with them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Tree: TypeAlias = Any
# A tree's nesting alone: dicts and lists, with None for each leaf.
Outline: TypeAlias = Any


def is_branch(tree: Tree) -> bool:
    return isinstance(tree, dict | list | tuple | Mapping)


class Structure:
    """The nesting of the parameters. Dicts pair by key, whatever their order."""

    def __init__(self, tree: Tree) -> None:
        self.paths: list[str] = []
        self._outline = self._trace(tree, "")

    def _trace(self, tree: Tree, path: str) -> Outline:
        if isinstance(tree, Mapping):
            # Sorted, so that the norm adds up in the same order after a load.
            return {
                key: self._trace(tree[key], f"{path}[{key!r}]") for key in sorted(tree, key=repr)
            }
        if isinstance(tree, list | tuple):
            return [self._trace(child, f"{path}[{k}]") for k, child in enumerate(tree)]
        self.paths.append(path)
        return None

    def leaves(self, tree: Tree, name: str) -> list[Any]:
        """None in place of a branch stands for None at each of its leaves."""
        return self.spread(tree, name, lambda node: node is None)

    def spread(self, prefix: Tree, name: str, covers: Callable[[Any], bool]) -> list[Any]:
        """For each parameter, its leaf in `prefix`, or the node above it that `covers` a branch."""
        found: list[Any] = []
        if covers(prefix):
            return [prefix] * len(self.paths)
        _collect(self._outline, prefix, (name,), covers, found)
        return found

    def rebuild(self, leaves: list[Any]) -> Tree:
        return self.rebuild_like(self._outline, leaves)

    def rebuild_like(self, prefix: Tree, leaves: list[Any]) -> Tree:
        """A tree of `leaves`. Where `prefix` has one node for a branch, so has it if they agree."""
        return _fill_like(self._outline, prefix, iter(leaves))


def _path(keys: tuple[Any, ...]) -> str:
    return str(keys[0]) + "".join(f"[{key!r}]" for key in keys[1:])


def _children(outline: Outline, tree: Tree, keys: tuple[Any, ...]) -> Sequence[Any]:
    """Those of `tree`, in the outline's order."""
    if isinstance(outline, dict):
        if not isinstance(tree, dict | Mapping):
            raise ValueError(
                f"{_path(keys)} has type {type(tree).__name__}, but the parameters have keys "
                f"{list(outline)}"
            )
        if tree.keys() != outline.keys():
            odd = min(tree.keys() ^ outline.keys(), key=repr)
            raise ValueError(
                f"{_path(keys)} has keys {list(tree)}, but the parameters have keys "
                f"{list(outline)}: {_path((*keys, odd))} is {'extra' if odd in tree else 'missing'}"
            )
        return list(map(tree.__getitem__, outline))
    if not isinstance(tree, list | tuple):
        raise TypeError(
            f"{_path(keys)} has type {type(tree).__name__}, but must be a list of {len(outline)}"
        )
    if len(tree) != len(outline):
        raise ValueError(
            f"{_path(keys)} has {len(tree)} items, but the parameters have {len(outline)}"
        )
    return tree


def _parts(outline: Outline) -> list[Outline]:
    return list(outline.values() if isinstance(outline, dict) else outline)


def _size(outline: Outline) -> int:
    if outline is None:
        return 1
    parts = _parts(outline)
    return len(parts) if parts.count(None) == len(parts) else sum(map(_size, parts))


def _collect(
    outline: Outline,
    tree: Tree,
    keys: tuple[Any, ...],
    covers: Callable[[Any], bool],
    found: list[Any],
) -> None:
    if outline is None:
        found.append(tree)
    elif covers(tree):
        found += [tree] * _size(outline)
    else:
        children, parts = _children(outline, tree, keys), _parts(outline)
        if parts.count(None) == len(parts):  # Most leaves have only leaves beside them.
            found += children
            return
        names = outline if isinstance(outline, dict) else range(len(outline))
        for key, part, child in zip(names, parts, children, strict=True):
            _collect(part, child, (*keys, key), covers, found)


def _fill_like(outline: Outline, prefix: Tree, leaves: Iterator[Any]) -> Tree:
    if outline is None:
        return next(leaves)
    if not is_branch(prefix):
        own = [next(leaves) for _ in range(_size(outline))]
        if all(leaf is own[0] for leaf in own):
            return own[0] if own else prefix
        return _fill_like(outline, outline, iter(own))
    if isinstance(outline, dict):
        return {key: _fill_like(child, prefix[key], leaves) for key, child in outline.items()}
    return [_fill_like(child, prefix[k], leaves) for k, child in enumerate(outline)]
