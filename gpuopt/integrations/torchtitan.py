"""gpuopt in torchtitan's configs. See docs/recipes.md."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim.optimizer import StateDict
from torchtitan.components.optim.optimizer import BaseOptimizer, OptimizersContainer

from gpuopt.optim import FusedOptimizer, Muon, muon_groups
from gpuopt.optim.groups import parameters
from gpuopt.state.entry import fit_entry

_REFUSED = {
    "max_grad_norm": "torchtitan clips across all its optimizers and stages: set optim.max_norm",
    "step_in_backward": "torchtitan needs every gradient for its clip before the first update",
}


def _muon_groups(part: torch.nn.Module) -> list[dict[str, Any]]:
    """torchtitan stacks fused projections, and leaves None for the head in earlier stages."""
    is_headless = getattr(part, "lm_head", ...) is None
    return muon_groups(part, head=() if is_headless else None, matrices="stacked")


def _narrowed(groups: Iterable[dict[str, Any]], matched: dict[str, Any]) -> list[dict[str, Any]]:
    """`groups` with only the parameters that a pattern has matched, under torchtitan's names."""
    names = dict(zip(matched["params"], matched["param_names"], strict=True))
    narrowed, left = [], set(names)
    for group in groups:
        if params := [param for param in group["params"] if param in names]:
            narrowed.append(group | {"params": params, "param_names": [names[p] for p in params]})
            left.difference_update(params)
    if left:
        raise ValueError(f"`groups` leaves out {min(names[param] for param in left)}")
    return narrowed


def _create_state(optimizer: FusedOptimizer) -> None:
    """torchtitan would do so by a step at rate 0, which advances counts and may decay weights."""
    missing = parameters(
        optimizer.rule_type,
        optimizer.param_groups,
        lambda _, tensor: tensor.requires_grad and not optimizer.state.get(tensor),
    )
    for param in missing.values():
        optimizer.state[param.array] = fit_entry(param, {})


def _keep_every_key(optimizer: torch.optim.Optimizer, state_dict: StateDict) -> None:
    """SGD and Muon save other keys after 0, 1 and 2 steps, but a load reads only those it has."""
    for live, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for param, index in zip(live["params"], saved["params"], strict=True):
            if index in state_dict["state"]:
                state_dict["state"][index] = dict(optimizer.state[param])


@dataclass(kw_only=True, slots=True)
class GpuoptConfig(BaseOptimizer.Config):
    """One of a container's `optimizers`: a class of gpuopt.optim, for what `pattern` matches."""

    optimizer: type[FusedOptimizer]
    keywords: dict[str, Any] = field(default_factory=dict)
    groups: Callable[[torch.nn.Module], Iterable[dict[str, Any]]] | None = None
    """A function of the model, or of a pipeline stage. Muon's default is `muon_groups`."""

    def __post_init__(self) -> None:
        if not (isinstance(self.optimizer, type) and issubclass(self.optimizer, FusedOptimizer)):
            raise TypeError(f"optimizer must be a class of gpuopt.optim, not {self.optimizer!r}")
        for key, reason in _REFUSED.items():
            if self.keywords.get(key):
                raise ValueError(f"{key} is refused, since {reason}")

    def build(self, *, params: list[dict[str, Any]], **unused: Any) -> FusedOptimizer:
        self.__post_init__()  # Recipes assign to fields.
        (matched,) = params
        model = matched.pop("model", None)
        if grouping := self.groups or (_muon_groups if issubclass(self.optimizer, Muon) else None):
            if model is None:
                raise ValueError("Muon and `groups` need the model: use GpuoptContainer.Config")
            params = _narrowed(grouping(model), matched)
        keywords: Any = self.keywords | {"max_grad_norm": None}  # Or Lamb would clip again.
        optimizer = self.optimizer(params, **keywords)
        for group in optimizer.param_groups:
            if group["lr"] is None:  # A rule that makes its own rate. The scheduler needs a number.
                group["lr"] = 0.0
        optimizer.register_state_dict_post_hook(_keep_every_key)
        if model is None:  # Another container, which gives no sign before it saves or loads.
            _create_state(optimizer)
        return optimizer


class GpuoptContainer(OptimizersContainer):
    """torchtitan's container, which also shows the model to each `GpuoptConfig`."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        pass

    @staticmethod
    def _build_param_group(model: torch.nn.Module, config: Any, claimed: set[str]) -> Any:
        group = OptimizersContainer._build_param_group(model, config, claimed)
        return group | {"model": model} if isinstance(config, GpuoptConfig) else group

    def _create_missing_state(self) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, FusedOptimizer):
                _create_state(optimizer)

    def state_dict(self) -> Any:
        self._create_missing_state()
        return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._create_missing_state()
        super().load_state_dict(state_dict)
