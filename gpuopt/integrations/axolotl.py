"""gpuopt as a plugin of axolotl. See docs/recipes.md."""

import copy
import functools
import re
from typing import Any

import torch
from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, field_validator
from transformers import Trainer

from gpuopt import optim
from gpuopt.integrations.trainer_optim import class_and_keywords, take_muon_hints
from gpuopt.integrations.transformers import use_gpuopt
from gpuopt.spec.formats import EIGHT_BIT, state_dtype_name

_CLASSES = {
    name: kind
    for name in optim.__all__
    if hasattr(kind := getattr(optim, name), "rule_type")  # Not EMA, nor the base class.
}


def _with_numbers(value: Any) -> Any:
    """YAML reads 1e-8 as a string, and has no tuples."""
    if isinstance(value, list | tuple):
        return tuple(map(_with_numbers, value))
    if isinstance(value, dict):
        return {key: _with_numbers(inner) for key, inner in value.items()}
    is_number = isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d+", value)
    return float(value) if is_number else value


class GpuoptArgs(BaseModel):
    """The keys that the plugin adds to axolotl's YAML."""

    gpuopt_optimizer: str | None = None
    gpuopt_args: dict[str, Any] | None = None

    @field_validator("gpuopt_optimizer")
    @classmethod
    def check_gpuopt_has_it(cls, name: str | None) -> str | None:
        if name is not None and name not in _CLASSES:
            raise ValueError(f"gpuopt has no {name!r}: choose one of {', '.join(_CLASSES)}")
        return name


def _axolotls_groups(trainer: Any, model: torch.nn.Module) -> list[dict[str, Any]]:
    """It hands its groups only to a class, so a copy of the trainer builds torch's SGD."""
    other = copy.copy(trainer)
    other.get_optimizer_cls_and_kwargs = lambda args, _: (
        torch.optim.SGD,
        {"lr": args.learning_rate},
    )
    built = type(trainer).create_optimizer(other, model=model)
    return [{key: g[key] for key in ("params", "lr", "weight_decay")} for g in built.param_groups]


def _muon_groups(trainer: Any, model: torch.nn.Module, **hints: Any) -> list[dict[str, Any]]:
    """axolotl chooses each parameter's rate and decay, and `muon_groups` its rule."""
    kinds = [(kind, set(kind["params"])) for kind in optim.muon_groups(model, **hints)]
    return [
        group | kind | {"params": params}
        for group in _axolotls_groups(trainer, model)
        for kind, members in kinds
        if (params := [param for param in group["params"] if param in members])
    ]


def _check(cfg: Any, trainer: Any, chosen: Any, keywords: dict[str, Any]) -> None:
    if trainer.optimizer_cls_and_kwargs:
        name = getattr(cfg.optimizer, "value", cfg.optimizer)
        raise ValueError(
            f"optimizer: {name} is axolotl's own, which gpuopt does not replace: remove that "
            "line, and name a class of gpuopt.optim as gpuopt_optimizer"
        )
    if (cfg.expert_parallel_size or 1) > 1:
        raise ValueError("expert_parallel_size is refused: the clip would take experts for copies")
    kind, implied = class_and_keywords(trainer.args, chosen)
    is_coded = state_dtype_name((implied | keywords).get("state_dtype")) == EIGHT_BIT
    if cfg.relora and (is_coded or not issubclass(kind, optim.Adam | optim.AdamW)):
        raise ValueError("relora resets only floating-point moments of Adam and AdamW")


class GpuoptPlugin(BasePlugin):
    """Passes axolotl's trainer through `use_gpuopt`."""

    def get_input_args(self) -> str:
        return f"{__name__}.GpuoptArgs"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        chosen = _CLASSES[cfg.gpuopt_optimizer] if cfg.gpuopt_optimizer else None
        keywords = _with_numbers(cfg.gpuopt_args or {})
        _check(cfg, trainer, chosen, keywords)
        if chosen is optim.Muon:
            hints = take_muon_hints(keywords)
            keywords["groups"] = functools.partial(_muon_groups, trainer, **hints)
            keywords.setdefault("adjust_lr_fn", "match_rms_adamw")  # The rates are for AdamW.
            # For LoRA+, axolotl's own would make the groups a second time.
            trainer.create_optimizer = functools.partial(Trainer.create_optimizer, trainer)
        use_gpuopt(trainer, chosen, **keywords)
