"""The optimizers: torch's signatures, then the textbook variants, then gpuopt's keywords."""

from typing import ClassVar, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import rules
from gpuopt.backends.settings import host_value
from gpuopt.optim import groups
from gpuopt.optim.base import FusedOptimizer
from gpuopt.options import TorchKeywords
from gpuopt.state.entry import fit_entry
from gpuopt.state.parameter import Group

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "SparseAdam",
]


def _is_zero(lr: float | Tensor) -> bool:
    is_on_the_host = not isinstance(lr, Tensor) or (type(lr) is Tensor and lr.is_cpu)
    return is_on_the_host and host_value("lr", lr) == 0


class SGD(FusedOptimizer, torch.optim.SGD):  # type: ignore[override]
    """torch.optim.SGD. `lr_in_momentum` multiplies by the rate before the momentum."""

    rule_type = rules.SGD
    # The one step so far had a rate of 0: that is how a distributed checkpoint makes state.
    _is_only_primed = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        lr_in_momentum: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)

    def _read_groups(self) -> list[Group]:
        read = super()._read_groups()
        self._is_only_primed = not self._state and all(_is_zero(group.lr) for group in read)
        return read

    def _finish_state_dict(self, state_dict: StateDict) -> None:
        """Without momentum torch keeps no state, and its flattened loader then wants none here."""
        super()._finish_state_dict(state_dict)
        if self._is_only_primed:
            ids = (index for group in state_dict["param_groups"] for index in group["params"])
            for param, index in zip(self._all_params(), ids, strict=True):
                if state_dict["state"].get(index) == {}:
                    self.state[param].clear()


class Adagrad(FusedOptimizer, torch.optim.Adagrad):  # type: ignore[override]
    """torch.optim.Adagrad."""

    rule_type = rules.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_inside_sqrt: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)

    def share_memory(self) -> None:
        """Creates the sums now and moves them to shared memory, for Hogwild training."""
        for param in groups.parameters(self.rule_type, self._reconciled_groups()).values():
            entry = self.state[param.array] = fit_entry(param, self.state.get(param.array, {}))
            for array in param.state_arrays:
                if not array.is_number:
                    entry[array.key].share_memory_()


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """torch.optim.Adadelta."""

    rule_type = rules.Adadelta

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """torch.optim.RMSprop."""

    rule_type = rules.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        eps_inside_sqrt: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class Adam(FusedOptimizer, torch.optim.Adam):  # type: ignore[override]
    """torch.optim.Adam. `amsgrad="inplace"` keeps the maximum without a third buffer."""

    rule_type: ClassVar[type[rules.Rule]] = rules.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool | Literal["inplace"] = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        eps_inside_sqrt: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        betas = rules.Adam(betas=betas).betas
        super().__init__(params, groups.named_arguments(locals()), **options)


class AdamW(Adam, torch.optim.AdamW):  # type: ignore[override]
    """torch.optim.AdamW."""

    rule_type = rules.AdamW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool | Literal["inplace"] = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        eps_inside_sqrt: bool = False,
        cautious_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        betas = rules.Adam(betas=betas).betas
        FusedOptimizer.__init__(self, params, groups.named_arguments(locals()), **options)


class SparseAdam(FusedOptimizer, torch.optim.SparseAdam):
    """torch.optim.SparseAdam. Parameters with dense gradients may join, and get Adam's update."""

    rule_type = rules.SparseAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)
        for param in self._all_params():
            if param.layout != torch.strided:
                raise ValueError("SparseAdam requires dense parameter tensors")
            if param.is_complex():
                raise ValueError("SparseAdam does not support complex parameters")


class Lion(FusedOptimizer):
    """The sign of a blend of gradient and momentum, with decoupled decay. torch has none."""

    rule_type = rules.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        maximize: bool = False,
        *,
        cautious_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class Adamax(FusedOptimizer, torch.optim.Adamax):
    """torch.optim.Adamax."""

    rule_type = rules.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class RAdam(FusedOptimizer, torch.optim.RAdam):
    """torch.optim.RAdam."""

    rule_type = rules.RAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)


class NAdam(FusedOptimizer, torch.optim.NAdam):
    """torch.optim.NAdam."""

    rule_type = rules.NAdam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)
