"""The demo's GPT in bf16 with each rule for fine-tuning, beside that rule's reference in fp32."""

import functools
import importlib
import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import gpuopt.optim
from perf import markdown
from perf.loss import convergence

# The mean of eight seeds moves by about 0.1%, beside a target of 0.5%.
_TASK = convergence.TASKS["scratch"]._replace(seeds=8)
_CAUTIOUS = "Cautious AdamW"  # Its runs also keep the average.


def _cautious_adamw(params: list[torch.Tensor], lr: float, weight_decay: float) -> Any:
    """torch's AdamW without decay, and then the decay of the weights that it moved toward zero."""
    optimizer, old = torch.optim.AdamW(params, lr, weight_decay=0), list[torch.Tensor]()

    def keep(*_: Any) -> None:
        old[:] = (p.detach().clone() for p in params)

    def decay(*_: Any) -> None:
        lost = optimizer.param_groups[0]["lr"] * weight_decay
        for p, w in zip(params, old, strict=True):
            p.data -= lost * w * (optimizer.state[p]["exp_avg"].sign() * w.sign() >= 0)

    optimizer.register_step_pre_hook(keep)
    optimizer.register_step_post_hook(decay)
    return optimizer


def _named(module: str, name: str) -> Callable[..., Any]:
    return lambda *given, **named: getattr(importlib.import_module(module), name)(*given, **named)


# Ours, the reference, and the arguments of both.
_RULES: dict[str, tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = {
    "Adafactor": (gpuopt.optim.Adafactor, torch.optim.Adafactor, {}),
    "TransformersAdafactor": (
        gpuopt.optim.TransformersAdafactor,
        _named("transformers", "Adafactor"),
        {"lr": 2e-3, "scale_parameter": False, "relative_step": False},
    ),
    "Prodigy": (gpuopt.optim.Prodigy, _named("prodigyopt", "Prodigy"), {}),
    "Prodigy, corrected": (  # As diffusers' scripts set it.
        gpuopt.optim.Prodigy,
        _named("prodigyopt", "Prodigy"),
        {"use_bias_correction": True, "safeguard_warmup": True},
    ),
    _CAUTIOUS: (
        functools.partial(gpuopt.optim.AdamW, cautious_weight_decay=True),
        _cautious_adamw,
        {"lr": 2e-3, "weight_decay": 0.1},
    ),
}
_AVERAGES = gpuopt.optim.EMA, _named("diffusers.training_utils", "EMAModel")


def _final_losses(name: str, is_ours: bool, seed: int, device: str) -> dict[str, float]:
    *kinds, arguments = _RULES[name]
    averages = []

    def make(model: torch.nn.Module, stored: list[torch.Tensor]) -> Any:
        optimizer = kinds[not is_ours](stored, **arguments, **({"seed": seed} if is_ours else {}))
        if name == _CAUTIOUS:
            averages.append((average := _AVERAGES[not is_ours](stored), stored))
            optimizer.register_step_post_hook(lambda *_: average.step(stored))
        return optimizer

    dtype = torch.bfloat16 if is_ours else torch.float32
    curve, validate = convergence.train_with(make, _TASK, dtype, seed, device)
    losses = {name: curve[_TASK.steps]}
    for average, stored in averages:
        average.copy_to(stored)
        losses["EMA"] = validate()
    return losses


def measure(only: str, device: str, out: Path) -> None:
    for name in (name for name in _RULES if re.search(only, name)):
        pairs: dict[str, list[tuple[float, float]]] = {}
        for seed in range(_TASK.seeds):
            ours, theirs = (_final_losses(name, side, seed, device) for side in (True, False))
            for key in ours:
                pairs.setdefault(key, []).append((ours[key], theirs[key]))
                print(key, seed, f"{ours[key]:.4f} {theirs[key]:.4f}", flush=True)
        for key, losses in pairs.items():
            (out / f"rule-{key}.json").write_text(json.dumps(losses))


def report(out: Path) -> bool:
    """Prints what was measured in `out`. Returns whether every rule met the target."""
    rows, met = [], True
    for path in sorted(out.glob("rule-*.json")):
        pairs = json.loads(path.read_text())
        ours, theirs = map(statistics.mean, zip(*pairs, strict=True))
        error = statistics.stdev(a - b for a, b in pairs) / len(pairs) ** 0.5 / theirs
        met &= abs(gap := ours / theirs - 1) <= convergence.TARGET
        name = path.stem.removeprefix("rule-")
        rows.append((name, f"{ours:.4f}", f"{theirs:.4f}", f"{gap:+.2%}", f"{error:.2%}"))
    print(markdown.table("Rule; Ours in bf16; Reference in fp32; Gap; Its standard error", rows))
    return met
