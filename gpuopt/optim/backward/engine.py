"""What a hook can learn of the backward pass that is calling it."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward


def running_roots() -> list[list[Any]]:
    """The first nodes of each pass under way, on any thread: a GPU's hooks have their own."""
    found = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code is _engine_run_backward.__code__:
                outputs = frame.f_locals["t_outputs"]
                found.append([x.grad_fn if torch.is_tensor(x) else x.node for x in outputs])
            frame = frame.f_back
    return found


def nodes_from(roots: list[list[Any]], descends: Callable[[Any], bool]) -> Iterator[Any]:
    pending = [node for nodes in roots for node in nodes]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            if descends(node):
                pending += [following for following, _ in node.next_functions]


def may_give_parts(roots: list[list[Any]]) -> bool:
    """Hooks fire again for each reentrant checkpoint, and each use of an FSDP2 layer."""
    custom = [n for n in nodes_from(roots, lambda _: True) if isinstance(n, BackwardCFunction)]
    layers = [id(node.param_group) for node in custom if hasattr(node, "param_group")]
    is_reentrant = any("checkpoint" in type(node).__name__.lower() for node in custom)
    return is_reentrant or len(set(layers)) < len(layers)


def when_backward_ends(call: Callable[[], None]) -> None:
    """The outermost pass, though the one that is running may be a checkpoint's."""

    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        if not following:
            return call()

        def resume(_: object) -> None:
            for handle in handles:
                handle.remove()
            when_backward_ends(call)

        handles = [node.register_prehook(resume) for node in following]

    Variable._execution_engine.queue_callback(at_the_end)
