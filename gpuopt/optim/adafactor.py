"""torch's Adafactor and transformers'. See docs/adafactor.md."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gpuopt import rules
from gpuopt.optim import groups
from gpuopt.optim.tensor_sums import WithTensorSums
from gpuopt.options import TorchKeywords


class Adafactor(WithTensorSums, torch.optim.Adafactor):
    """torch.optim.Adafactor."""

    rule_type = rules.Adafactor

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class TransformersAdafactor(WithTensorSums):
    """transformers.Adafactor."""

    rule_type = rules.TransformersAdafactor

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)

    @staticmethod
    def _get_lr(param_group: Mapping[str, Any], param_state: Mapping[str, Any]) -> float:
        """A tensor's last rate, as transformers' AdafactorSchedule asks for it. This waits."""
        rule = groups.rule_of(rules.TransformersAdafactor, param_group)
        assert isinstance(rule, rules.TransformersAdafactor)
        t, rms = max(1, int(param_state.get("step", 1))), float(param_state.get("RMS", 0))
        return rule.rate_at(param_group["lr"], t, rms)
