"""prodigyopt's Prodigy. See docs/prodigy.md."""

import functools
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from gpuopt import rules
from gpuopt.dispatch.request import Request, SharedNorm
from gpuopt.optim import groups
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.distributed import SharedNormCache
from gpuopt.optim.graphs import check_own_capture
from gpuopt.optim.recognition import check_same_rule
from gpuopt.options import Options, TorchKeywords
from gpuopt.state.parameter import Group, is_under_fsdp1

# The state of the whole optimizer, which every group shows.
_ESTIMATE = ("d", "k", "d_max", "d_numerator", "d_denom", "d_hat")
_FOR_ALL_GROUPS = (
    *("betas", "beta3", "decouple", "use_bias_correction"),
    *("d0", "d_coef", "growth_rate"),
)


def _estimate_in(group: Mapping[str, Any]) -> list[Any]:
    """prodigyopt has the last two only after a step."""
    found = {"d_denom": 0.0, "d_hat": group.get("d"), **group}
    for key in _ESTIMATE:
        value = found.get(key)
        if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise TypeError(f"Prodigy's {key} must be one number, not {value!r}")
    return [found[key] for key in _ESTIMATE]


def _number_on(device: torch.device, value: Any) -> Tensor:
    """A copy. A plain number goes by a kernel, where copying it to a GPU would wait."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float64, copy=True).reshape(())
    return torch.full((), float(value), dtype=torch.float64, device=device)


def _advanced(rule: rules.Prodigy, estimate: Tensor, sums: Tensor) -> Tensor:
    """The next estimate, from this step's part of its numerator and its whole denominator."""
    (d, k, d_max, numerator, *_), (added, denominator) = estimate.unbind(), sums.unbind()
    numerator = torch.add(added, numerator, alpha=rule.b3)
    d_hat = numerator / denominator * rule.d_coef
    d_max = new_d = torch.fmax(d_max, d_hat)
    if rule.growth_rate < math.inf:
        new_d = d_max.fmin(torch.where(d == rule.d0, d.fmax(d_hat), d) * rule.growth_rate)
    advanced = torch.stack([new_d, k + 1, d_max, numerator, denominator, d_hat])
    # A skipped step has measured nothing.
    return torch.where(denominator == 0, estimate, advanced)


def _check_groups_agree(read: Sequence[Group]) -> None:
    for name in _FOR_ALL_GROUPS if len(read) > 1 else ():
        if len(values := {getattr(group.rule, name) for group in read}) > 1:
            raise ValueError(f"Prodigy needs one {name} for all groups, but they have {values}")
    # Reading a rate on a GPU would wait for it.
    rates = {float(g.lr) for g in read if isinstance(g.lr, Real) or getattr(g.lr, "is_cpu", False)}
    if len(rates := {rate for rate in rates if rate > 0}) > 1:
        raise RuntimeError(
            f"Prodigy needs one lr for all groups, or else 0, but they have {sorted(rates)}"
        )


class Prodigy(FusedOptimizer):
    """prodigyopt.Prodigy. Each group shows the estimate, such as `d`, as tensors on the device."""

    rule_type = rules.Prodigy
    can_step_in_backward = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Unpack[TorchKeywords],
    ) -> None:
        super().__init__(params, groups.named_arguments(locals()), **options)

    def _start_afresh(self, options: Options) -> None:
        super()._start_afresh(options)
        self._ranks = SharedNormCache("Prodigy")
        # A row for each group, so that a script which edits every group's in place does so once.
        self._estimate: Tensor | None = None
        self._shown: list[dict[str, Tensor]] = []
        self._shares: tuple[SharedNorm | None, dict[torch.device, Tensor]] = None, {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        first, d0 = self.param_groups[0], param_group["d0"]
        start = dict.fromkeys(_ESTIMATE, 0.0) | {"d": d0, "d_max": d0, "d_hat": d0, "k": 0}
        param_group |= {key: first.get(key, value) for key, value in start.items()}

    def _show_estimate(self) -> None:
        """Takes over what a load or the user has put in the first group, and shows it in all."""
        if not self.param_groups:
            return
        params = next((group["params"] for group in self.param_groups if group["params"]), None)
        device = params[0].device if params and not params[0].is_meta else torch.device("cpu")
        first, shape = self.param_groups[0], (len(self.param_groups), len(_ESTIMATE))
        with torch.inference_mode(False), torch.no_grad():
            estimate = self._estimate
            if estimate is None or (estimate.device, estimate.shape) != (device, shape):
                estimate = self._estimate = torch.zeros(shape, dtype=torch.float64, device=device)
                self._shown = [dict(zip(_ESTIMATE, row, strict=True)) for row in estimate]
            if any(first.get(key) is not shown for key, shown in self._shown[0].items()):
                # All are read before any is written, since one may be another's tensor.
                estimate.copy_(torch.stack([_number_on(device, x) for x in _estimate_in(first)]))
            elif len(estimate) > 1:
                estimate[1:] = estimate[0]
        for group, shown in zip(self.param_groups, self._shown, strict=True):
            group |= shown

    def _read_groups(self) -> list[Group]:
        self._show_estimate()
        _check_groups_agree(read := super()._read_groups())
        return read

    def _complete(self, request: Request, kept: dict[str, Any]) -> None:
        if not request.groups or self._estimate is None:
            return
        self._whole_step.check(self.param_groups, "Prodigy")
        check_own_capture(self._estimate, "Prodigy, whose estimate")
        clip_group = self.options.clip_group
        is_fsdp1 = any(map(is_under_fsdp1, request.params[:1]))
        if clip_group is None and (self.param_groups[0]["fsdp_in_use"] or is_fsdp1):
            clip_group = "world"
        ranks = self._ranks.get(request.params, clip_group)
        request.after_measure = functools.partial(self._advance, request.groups[0].rule, ranks)

    def _advance(self, rule: Any, ranks: SharedNorm | None, all_totals: Sequence[Tensor]) -> None:
        """Between the sweeps: from each tensor's sums to the numbers of `rules.Prodigy`."""
        assert self._estimate is not None
        estimate = self._estimate[0]
        parts = [self._weighed(totals[:, :2], ranks).sum(0).to(estimate) for totals in all_totals]
        sums = functools.reduce(torch.add, parts) if parts else estimate.new_zeros(2)
        if ranks:
            sums = ranks.add_up(sums).to(estimate)
        advanced = _advanced(rule, estimate, sums)
        found = torch.cat([estimate[:2], advanced[:1], sums[1:]])
        for totals in all_totals:
            totals[:, : len(found)] = found.to(totals.device)
        self._estimate.copy_(advanced)

    def _weighed(self, sums: Tensor, ranks: SharedNorm | None) -> Tensor:
        """A replica counts once among all its copies."""
        if ranks is None:
            return sums
        if self._shares[0] is not ranks:
            self._shares = ranks, {}
        if (shares := self._shares[1].get(sums.device)) is None:
            shares = self._shares[1][sums.device] = sums.new_tensor(ranks.weights)[:, None]
        return sums * shares

    def _finish_state_dict(self, state_dict: StateDict) -> None:
        super()._finish_state_dict(state_dict)
        for group in state_dict["param_groups"]:  # Of one type and dtype, before a step too.
            for key, value in zip(_ESTIMATE, _estimate_in(self.param_groups[0]), strict=True):
                group[key] = _number_on(getattr(value, "device", torch.device("cpu")), value)

    def export_state_dict(self) -> StateDict:
        exported = super().export_state_dict()
        for group in exported["param_groups"]:
            group |= {key: float(group[key]) for key in _ESTIMATE} | {"k": int(group["k"])}
        return exported

    def load_state_dict(self, state_dict: StateDict) -> None:
        with self.register_load_state_dict_pre_hook(_check_estimate):
            super().load_state_dict(state_dict)
        self._show_estimate()  # Now, since a captured graph may be replayed next.


def _check_estimate(optimizer: torch.optim.Optimizer, state_dict: StateDict) -> None:
    for own, saved in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        check_same_rule(rules.Prodigy, own, saved, [*map(state_dict["state"].get, saved["params"])])
        _estimate_in(saved)
