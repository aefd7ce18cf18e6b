"""timm's LAMB. See docs/rules.md."""

import functools
import math
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import arrays, rules
from gpuopt.dispatch.request import Request
from gpuopt.optim import groups
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.tensor_sums import TensorSums
from gpuopt.options import KeywordsButClipping, Options
from gpuopt.state.parameter import Group


def _count_on(device: torch.device | str, count: float | Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.as_tensor(count).detach().to(device, torch.float64, copy=True).reshape(())


class Lamb(FusedOptimizer):
    """timm.optim.Lamb. As there, a group counts its steps in `group["step"]`."""

    rule_type = rules.Lamb

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        **options: Unpack[KeywordsButClipping],
    ) -> None:
        defaults = groups.named_arguments(locals()) | {"max_lr_snapshot": float(lr)}
        super().__init__(params, defaults, max_grad_norm=defaults.pop("max_grad_norm"), **options)

    def _start_afresh(self, options: Options) -> None:
        super()._start_afresh(options)
        self._sums = TensorSums("Lamb")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        param_group["step"] = _count_on("cpu", param_group.get("step", 0))
        self._sums.note(param_group["params"])

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self.register_load_state_dict_pre_hook(_with_counts):
            super().load_state_dict(state_dict)

    def _read_groups(self) -> list[Group]:
        """Moves the counts to the parameters' device, where a graph can advance them."""
        first = next((group["params"][0] for group in self.param_groups if group["params"]), None)
        device = torch.device("cpu") if first is None or first.is_meta else first.device
        for group in self.param_groups:
            count = group.get("step", 0)
            if not isinstance(count, Tensor) or count.device != device or count.itemsize != 8:
                group["step"] = _count_on(device, count)
        return super()._read_groups()

    def _complete(self, request: Request) -> None:
        request.shared_sums = self._sums.shared(self.param_groups, request.params, request.name_of)
        request.after_write = functools.partial(self._count_step, request.found_inf)

    def _count_step(self, found_inf: float | Tensor, norm: Tensor | None) -> None:
        counts = [group["step"] for group in self.param_groups]
        taken: Any = True if norm is None else (norm < math.inf).to(counts[0].device)
        if isinstance(found_inf, Tensor):
            overflows = arrays.library_of(found_inf).local(found_inf).reshape(())
            taken = (overflows == 0).to(counts[0].device) & taken
        for count in counts:
            count.add_(taken)


def _with_counts(_: torch.optim.Optimizer, state_dict: StateDict) -> StateDict:
    """timm's groups have none before their first step."""
    for group in state_dict["param_groups"]:
        is_fresh = "bias_correction" in group and not any(
            map(state_dict["state"].get, group["params"])
        )
        if "step" not in group and not is_fresh:
            raise ValueError("the checkpoint is not of Lamb: a group has no 'step'")
    counted = [{"step": 0, **group} for group in state_dict["param_groups"]]
    return {**state_dict, "param_groups": counted}
