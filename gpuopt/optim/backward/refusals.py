"""Finds what a step inside backward would get wrong.

Neither DDP nor a loss scaler tells an optimizer of itself until backward has ended, which is too
late. So these checks look for them among the process's objects.
"""

import functools
import gc
import linecache
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gpuopt.optim.backward import engine
from gpuopt.optim.backward.buckets import Member
from gpuopt.optim.scaling import scaler_in_backward
from gpuopt.state.parameter import is_under_fsdp1


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _family(subclass)


class _Census:
    """A class's instances. Each refers to its class, whose count says when to search again."""

    def __init__(self, kind: type) -> None:
        self._kind, self._other_references = kind, -1
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()

    def _references(self) -> int:
        return sum(map(sys.getrefcount, _family(self._kind))) - len(self._found)

    def instances(self) -> list[Any]:
        if self._references() != self._other_references:
            referrers = gc.get_referrers(*_family(self._kind))
            self._found.update(x for x in referrers if issubclass(type(x), self._kind))
            del referrers
            self._other_references = self._references()
        return list(self._found)


_SCALERS, _WRAPPERS = _Census(torch.amp.GradScaler), _Census(DistributedDataParallel)


def holds_without_garbage(condition: Callable[[], bool]) -> bool:
    """An object that was dropped may live on in a cycle."""
    return condition() and (gc.collect() >= 0) and condition()


def _is_scalar(node: Any) -> bool:
    return all(not given.shape for given in node._input_metadata)


def check_not_scaled(roots: list[list[Any]]) -> None:
    def is_in_use() -> bool:
        return any(getattr(scaler, "_scale", None) is not None for scaler in _SCALERS.instances())

    if is_in_use():  # Perhaps for another loss: this one would end in a product.
        last = engine.nodes_from(roots, _is_scalar)
        is_product = not roots or any(node.name() == "MulBackward0" for node in last)
        if is_product and holds_without_garbage(is_in_use):
            raise scaler_in_backward()


def plain_gradients_are_final(members: Mapping[int, Member], clip_group: Any) -> bool:
    """False if other ranks may yet add to those that are no DTensors. Raises if all are such."""
    if not (dist.is_available() and dist.is_initialized()):
        return True

    def is_under_ddp() -> bool:
        wrapped = (getattr(ddp, "_module_parameters", ()) for ddp in _WRAPPERS.instances())
        return any(id(param) in members for params in wrapped for param in params)

    if holds_without_garbage(is_under_ddp):
        raise RuntimeError(
            "step_in_backward cannot be combined with DDP (DistributedDataParallel), which "
            "averages the gradients after they would have been used: use FSDP2"
        )
    if any(is_under_fsdp1(member.param) for member in members.values()):
        raise RuntimeError(
            "step_in_backward cannot be combined with FSDP1, which reduces the gradients after "
            "they would have been used: use FSDP2"
        )
    is_final = dist.get_world_size() == 1 or clip_group == "local"
    if not (is_final or any(member.is_sharded for member in members.values())):
        raise RuntimeError(
            "step_in_backward cannot tell whether the ranks average their gradients after "
            "backward, as DeepSpeed does: use FSDP2, or pass clip_group='local' if they do not"
        )
    return is_final


_watched: set[int] = set()


def _is_clipping(reader: FrameType) -> bool:
    """torch's own functions, or a list of the gradients to hand to them."""
    if reader.f_code.co_name.startswith("<") and reader.f_code.co_name != "<module>":
        reader = reader.f_back or reader
    line = linecache.getline(reader.f_code.co_filename, reader.f_lineno)
    return reader.f_globals.get("__name__") == "torch.nn.utils.clip_grad" or "clip_grad_" in line


@functools.cache
def _watching_type(kind: Any) -> type:
    plain: Any = torch.Tensor.grad

    def grad(param: torch.Tensor) -> Any:
        if id(param) in _watched and _is_clipping(sys._getframe(1)):
            raise RuntimeError(
                "Gradients cannot be clipped with step_in_backward: backward has already used "
                "them, unclipped, and freed them. Take out the clip, or step_in_backward"
            )
        return plain.__get__(param)

    def deepcopy(param: torch.Tensor, memo: Any) -> Any:
        copy = kind.__deepcopy__(param, memo)
        copy.__class__ = kind
        return copy

    members = {"__slots__": (), "grad": property(grad, plain.__set__, plain.__delete__)}
    return type(kind.__name__, (kind,), members | {"__deepcopy__": deepcopy})


class ClipWatch:
    """torch's clipping passes over parameters without a gradient, and would silently do nothing.

    It only reads `.grad`. So until the step ends, these have a class that sees who does.
    """

    def __init__(self, params: Iterable[Any]) -> None:
        # A plain tensor would pass its class on to the results of operators.
        self._kinds = [(p, type(p)) for p in params if isinstance(p, torch.nn.Parameter)]
        for param, kind in self._kinds:
            _watched.add(id(param))
            param.__class__ = _watching_type(kind)

    def end(self) -> None:
        for param, kind in self._kinds:
            _watched.discard(id(param))
            param.__class__ = kind
