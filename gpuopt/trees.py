"""Nested lists, tuples and dicts of arrays."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Tree: TypeAlias = Any


class Structure:
    """The nesting of the parameters. Dicts pair by key, whatever their order."""

    def __init__(self, tree: Tree) -> None:
        self.paths: list[str] = []
        self._outline = self._trace(tree, "")
        self._is_flat = isinstance(self._outline, list) and not any(self._outline)
        self._is_flat &= len(self.paths) == len(self._outline or ())

    def _trace(self, tree: Tree, path: str) -> Any:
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
        if self._is_flat and isinstance(tree, list | tuple) and len(tree) == len(self.paths):
            return list(tree)
        return list(_walk(self._outline, tree, name))

    def rebuild(self, leaves: list[Any]) -> Tree:
        return _fill(self._outline, iter(leaves))


def _walk(outline: Any, tree: Tree, path: str) -> Iterator[Any]:
    if outline is None:
        yield tree
    elif isinstance(outline, dict):
        if tree is not None and (not isinstance(tree, Mapping) or tree.keys() != outline.keys()):
            found = (
                f"keys {list(tree)}" if isinstance(tree, Mapping) else f"type {type(tree).__name__}"
            )
            raise ValueError(f"{path} has {found}, but the parameters have keys {list(outline)}")
        for key, child in outline.items():
            yield from _walk(child, None if tree is None else tree[key], f"{path}[{key!r}]")
    else:
        if tree is not None and not isinstance(tree, list | tuple):
            raise TypeError(
                f"{path} has type {type(tree).__name__}, but must be a list of {len(outline)}"
            )
        if tree is not None and len(tree) != len(outline):
            raise ValueError(
                f"{path} has {len(tree)} items, but the parameters have {len(outline)}"
            )
        for k, child in enumerate(outline):
            yield from _walk(child, None if tree is None else tree[k], f"{path}[{k}]")


def _fill(outline: Any, leaves: Iterator[Any]) -> Tree:
    if isinstance(outline, dict):
        return {key: _fill(child, leaves) for key, child in outline.items()}
    return next(leaves) if outline is None else [_fill(child, leaves) for child in outline]
