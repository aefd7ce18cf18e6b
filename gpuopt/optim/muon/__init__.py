"""Muon, with groups that take AdamW. See docs/muon.md."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import rules
from gpuopt.dispatch.request import Request
from gpuopt.errors import Naming
from gpuopt.optim import groups
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.groups import MATRIX_KEYS
from gpuopt.optim.muon.grouping import former, muon_groups
from gpuopt.optim.muon.stepping import MatrixStepper, Workspaces
from gpuopt.options import FORMAT_KEYS, Options, TorchKeywords
from gpuopt.state.parameter import Group

__all__ = ["Muon", "muon_groups"]

_ADAMW_DEFAULTS = {
    key: getattr(rules.AdamW, key)
    for key in ("betas", "eps", "amsgrad", "maximize", "decoupled_weight_decay")
}
_ONLY_MUON = {*groups.field_names(rules.Muon)} - {*groups.field_names(rules.AdamW)}


def _is_cycled(group: dict[str, Any]) -> bool:
    """OneCycleLR and CyclicLR go by `defaults`, and so write `momentum` into AdamW groups too."""
    return "max_momentum" in group and "momentum" in group


class Muon(FusedOptimizer, torch.optim.Muon):
    """torch.optim.Muon. A group with `"algorithm": "adamw"` takes AdamW, under the same clip.

    `matrices` says whether tensors of three or more dimensions are "flattened" or "stacked".
    `split` lists the parts of a fused weight, and `transposed` says that its inputs come first.
    `fused=True` has GradScaler leave unscaling and skipping to the kernels, as for AdamW.
    """

    rule_type = rules.Muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: rules.Triple | Sequence[rules.Triple] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        matrices: Literal["flattened", "stacked"] | None = None,
        split: Sequence[int] | None = None,
        transposed: bool | None = None,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        **options: Unpack[TorchKeywords],
    ) -> None:
        defaults = groups.named_arguments(locals())
        for key in (*MATRIX_KEYS, "fused"):
            # Loaders look for every key of a group, and torch has none of these.
            if defaults[key] is None:
                del defaults[key]
        super().__init__(params, defaults, **options)

    def _start_afresh(self, options: Options) -> None:
        super()._start_afresh(options)
        self._workspaces = Workspaces()
        self._cycled: dict[int, float] = {}  # By AdamW group, the last momentum that it took.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._cycled.clear()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """A checkpoint with the groups of an earlier `muon_groups` brings those with it."""
        own = self.param_groups
        try:
            with self.register_load_state_dict_pre_hook(lambda _, saved: self._regroup_for(saved)):
                super().load_state_dict(state_dict)
        except BaseException:
            self.param_groups = own
            raise

    def _regroup_for(self, state_dict: StateDict) -> None:
        own = self._reconciled_groups()
        if regrouped := former.groups_to_load(own, state_dict["param_groups"]):
            formats = {
                p: {k: g[k] for k in FORMAT_KEYS if k in g} for g in own for p in g["params"]
            }
            self.param_groups = []
            for group in regrouped:
                self.add_param_group(formats[group["params"][0]] | group)

    def _complete(self, request: Request, kept: dict[str, Any]) -> None:
        request.waves_of = kept.setdefault("matrices", MatrixStepper(self._workspaces)).waves_of

    def _read_groups(self) -> list[Group]:
        for index, group in enumerate(self.param_groups):
            if (
                "betas" in group
                and _is_cycled(group)
                and group["momentum"] != self._cycled.get(index)
            ):
                self._cycled[index] = group["momentum"]
                group["betas"] = group["momentum"], group["betas"][1]
        return super()._read_groups()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            super().add_param_group(param_group)  # torch names the mistake.
        elif groups.rule_type_of(rules.Muon, param_group) is rules.AdamW:
            self._add_adamw_group(param_group)
        else:
            self._add_muon_group(param_group)

    def _add_adamw_group(self, group: dict[str, Any]) -> None:
        foreign = _ONLY_MUON - {"momentum"} if _is_cycled(group) else _ONLY_MUON
        for key in foreign & group.keys():
            if group[key] != self.defaults.get(key):  # ZeRO copies the defaults into each group.
                raise ValueError(f"a group with algorithm='adamw' has no option {key}")
        group |= _ADAMW_DEFAULTS | group
        super().add_param_group(group)
        for key in foreign:
            group.pop(key, None)

    def _add_muon_group(self, group: dict[str, Any]) -> None:
        lacking = sorted(group.keys() & {"betas", "amsgrad"})
        if not group.get("use_muon", True):  # The key of other libraries.
            lacking.append("use_muon")
        if lacking:
            raise ValueError(f"Muon has no option {lacking[0]}: give its group algorithm='adamw'")
        super().add_param_group(group)
        rule = groups.rule_of(rules.Muon, group)
        assert isinstance(rule, rules.Muon)
        try:
            for k, param in enumerate(group["params"]):
                if not torch.nn.parameter.is_lazy(param):
                    with Naming(groups.name_in(group, len(self.param_groups) - 1, k)):
                        rule.as_matrices(tuple(param.shape))
        except ValueError:
            self.param_groups.pop()
            raise
