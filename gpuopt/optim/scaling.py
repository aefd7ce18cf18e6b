"""Decides when GradScaler hands its scale to the kernel, and finds where it has put it."""

import inspect
import weakref
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler


def _scaler_call() -> tuple[GradScaler, Any] | None:
    """The scaler and the optimizer of the `scaler.step(optimizer)` that is running, if any.

    The scaler's question names neither, and a wrapper's `__getattr__` passes it on unchanged.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    return (frame.f_locals["self"], frame.f_locals["optimizer"]) if frame else None


def scaler_in_backward() -> RuntimeError:
    return RuntimeError(
        "step_in_backward cannot be combined with a loss scaler, since GradScaler needs every "
        "gradient to decide whether to skip: train in bfloat16, without the scaler"
    )


def _params(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _versions(params: list[torch.Tensor]) -> list[tuple[int, int]]:
    return [(id(p.grad), p.grad._version) for p in params if p.grad is not None]


class Handover:
    """Without a handover, the scaler unscales the gradients and skips steps by itself."""

    def __init__(self) -> None:
        self._wrapper: weakref.ref[Any] | None = None
        self._before_hooks: list[tuple[int, int]] | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def accepts(self, optimizer: torch.optim.Optimizer) -> bool:
        """Only where torch's optimizers do, or for fp16 gradients, which the scaler refuses."""
        self._wrapper = self._before_hooks = None
        if optimizer.defaults.get("step_in_backward") and _scaler_call():
            raise scaler_in_backward()
        params = _params(optimizer)
        has_fp16 = any(p.grad is not None and p.grad.dtype == torch.float16 for p in params)
        if not has_fp16 and not optimizer.defaults.get("fused"):
            return False
        if (call := _scaler_call()) is None:  # A framework asks, to learn who will unscale.
            return True
        scaler, stepped = call
        if type(scaler).unscale_ is not GradScaler.unscale_:
            return False  # ShardedGradScaler tells the other ranks of an overflow only in there.
        if optimizer._optimizer_step_pre_hooks and not optimizer.defaults.get("fused"):
            self._before_hooks = _versions(params)
        if stepped is optimizer:
            return True
        # A wrapper may step other optimizers too, which would never learn of the scale.
        if not has_fp16 or not set(_params(stepped)) <= set(params):
            return False
        self._wrapper = weakref.ref(stepped)
        return True

    def scale_and_overflow(self, optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:
        """The scaler leaves both on the object that it steps, for the length of that step."""
        holder = self._wrapper() if self._wrapper else None
        if holder is None or not hasattr(holder, "found_inf"):
            holder = optimizer
        scale, found_inf = getattr(holder, "grad_scale", None), getattr(holder, "found_inf", None)
        before_hooks, self._before_hooks = self._before_hooks, None
        if scale is not None and before_hooks and before_hooks != _versions(_params(optimizer)):
            raise RuntimeError(
                "a step pre-hook changed gradients that are still scaled, since GradScaler cannot "
                "unscale fp16 ones: clip with max_grad_norm, or change them before scaler.step"
            )
        return 1.0 if scale is None else scale, 0.0 if found_inf is None else found_inf
