"""timm's LAMB. See docs/lamb.md."""

import functools
import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import arrays, rules
from gpuopt.dispatch.request import Request
from gpuopt.optim import groups
from gpuopt.optim.graphs import check_own_capture
from gpuopt.optim.recognition import check_same_rule
from gpuopt.optim.tensor_sums import WithTensorSums
from gpuopt.options import TorchKeywordsButClipping
from gpuopt.state.parameter import Group


class _Default(float):
    """Marks a limit that was not given, over which one that the groups carry wins."""


_DEFAULT_LIMIT = _Default(1.0)


def _count_on(device: torch.device | str, count: float | Tensor) -> Tensor:
    with torch.inference_mode(False):
        return (
            torch.as_tensor(count, dtype=torch.float64, device=device).detach().reshape(()).clone()
        )


class Lamb(WithTensorSums):
    """timm.optim.Lamb. As there, a group counts its steps in `group["step"]`."""

    rule_type = rules.Lamb
    default_max_grad_norm = float(_DEFAULT_LIMIT)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = _DEFAULT_LIMIT,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        max_lr_snapshot: float | None = None,
        **options: Unpack[TorchKeywordsButClipping],
    ) -> None:
        max_lr_snapshot = float(lr if max_lr_snapshot is None else max_lr_snapshot)
        defaults = groups.named_arguments(locals())
        limit: Any = {} if max_grad_norm is _DEFAULT_LIMIT else {"max_grad_norm": max_grad_norm}
        super().__init__(params, defaults, **limit, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group["step"] = _count_on("cpu", param_group.get("step", 0))

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self.register_load_state_dict_pre_hook(_with_counts):
            super().load_state_dict(state_dict)

    def _read_groups(self) -> list[Group]:
        """Moves the counts to the parameters' device, where a graph can advance them."""
        first = next((group["params"][0] for group in self.param_groups if group["params"]), None)
        device = torch.device("cpu") if first is None or first.is_meta else first.device
        for group in self.param_groups:
            count = group.get("step", 0)
            is_writable = isinstance(count, Tensor) and not count.is_inference()
            if not is_writable or (count.device, count.dtype) != (device, torch.float64):
                group["step"] = _count_on(device, count)
        return super()._read_groups()

    def _complete(self, request: Request, kept: dict[str, Any]) -> None:
        super()._complete(request, kept)
        if self.param_groups:
            check_own_capture(self.param_groups[0]["step"], "Lamb, whose count")
        if request.ends_step:
            request.after_write = functools.partial(self._count_step, request.found_inf)

    def _count_step(self, found_inf: float | Tensor, norm: Tensor | None) -> None:
        counts = [group["step"] for group in self.param_groups]
        taken: Any = True if norm is None else (norm < math.inf).to(counts[0].device)
        if isinstance(found_inf, Tensor):
            overflows = arrays.library_of(found_inf).local(found_inf).reshape(())
            taken = (overflows == 0).to(counts[0].device) & taken
        for count in counts:
            count.add_(taken)


def _with_counts(optimizer: torch.optim.Optimizer, state_dict: StateDict) -> StateDict:
    """timm's groups have none before their first step."""
    for own, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        entries = [*map(state_dict["state"].get, saved["params"])]
        if "step" not in saved and ("bias_correction" not in saved or any(entries)):
            check_same_rule(rules.Lamb, own, saved, entries)  # It may know whose this is.
            raise ValueError("the checkpoint is not of Lamb: a group has no 'step'")
    counted = [{"step": 0, **group} for group in state_dict["param_groups"]]
    return {**state_dict, "param_groups": counted}
