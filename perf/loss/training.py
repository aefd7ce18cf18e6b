"""A short run of the small GPT with bf16 forward and backward, in each format, beside torch."""

import functools
import itertools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

import gpuopt.optim
from examples import gpt
from perf import markdown

_CLIP = 1.0
_SETTINGS: dict[str, Any] = {"lr": 2e-3, "weight_decay": 0.1}
_MUON: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw"}  # So that one rate suits both rules.
# Of the loss that torch's run sheds. A step that does nothing misses by all of it.
_TOLERANCE = 0.02
# fp32 weights compute under autocast, as torch's do.
_FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "bf16": (torch.bfloat16, {}),
    "bf16, 8-bit state": (torch.bfloat16, {"state_dtype": "8bit"}),
    "bf16, master": (torch.bfloat16, {"master_weights": True, "state_dtype": "float32"}),
    "bf16, master, 8-bit state": (torch.bfloat16, {"master_weights": True, "state_dtype": "8bit"}),
    "fp32": (torch.float32, {}),
    "fp32, bf16 state": (torch.float32, {"state_dtype": "bfloat16"}),
    "fp32, 8-bit state": (torch.float32, {"state_dtype": "8bit"}),
}
_RUNS = {"AdamW": list(_FORMATS), "Muon": ["bf16", "bf16, 8-bit state", "fp32"]}


class Length(NamedTuple):
    steps: int
    batch: int


def _whole_matrices(model: gpt.GPT) -> tuple[list[Any], list[Any]]:
    """Muon's parameters and the rest. torch's Muon cannot split a fused weight."""
    both: tuple[list[Any], list[Any]] = [], []
    for group in gpuopt.optim.muon_groups(model):
        both[group.get("algorithm") == "adamw"].extend(group["params"])
    return both


def _ours(rule: str, options: dict[str, Any], model: gpt.GPT) -> list[Optimizer]:
    arguments = {**_SETTINGS, **options, "max_grad_norm": _CLIP}
    if rule == "Muon":
        matrices, rest = _whole_matrices(model)
        groups: Any = [{"params": matrices}, {"params": rest, "algorithm": "adamw"}]
        return [gpuopt.optim.Muon(groups, **_MUON, **arguments)]
    return [gpuopt.optim.AdamW(model.parameters(), **arguments)]


def _torchs(rule: str, model: gpt.GPT) -> list[Optimizer]:
    if rule == "Muon":
        matrices, rest = _whole_matrices(model)
        muon = torch.optim.Muon(matrices, **_MUON, **_SETTINGS)
        return [muon, torch.optim.AdamW(rest, fused=True, **_SETTINGS)]
    return [torch.optim.AdamW(model.parameters(), fused=True, **_SETTINGS)]


def _validation_loss(
    make: Callable[[gpt.GPT], list[Optimizer]], dtype: torch.dtype, device: str, length: Length
) -> float:
    torch.manual_seed(0)
    model, batches = gpt.GPT().to(device, dtype), torch.Generator().manual_seed(0)
    training, validation = gpt.split(gpt.as_bytes(gpt.read_text()))
    held_out = gpt.sample(validation, 8 * length.batch, batches)
    optimizers = make(model)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(o, length.steps) for o in optimizers]

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        batch = batch.to(device)
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            logits = model(batch[:, :-1])
        return gpt.next_token_loss(logits.float(), batch)

    for _ in range(length.steps):
        loss_on(gpt.sample(training, length.batch, batches)).backward()
        if "max_grad_norm" not in optimizers[0].defaults:
            torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        model.zero_grad()
    with torch.no_grad():
        return loss_on(held_out).item()


def check(device: str, backends: list[str], quick: bool, out: Path) -> bool:
    """Writes training.md after each run. True if all of them end at torch's loss."""
    length = Length(2, 1) if quick else Length(150, 16)
    untrained = _validation_loss(lambda _: [], torch.float32, device, length._replace(steps=0))
    rows = []
    for rule, names in _RUNS.items():
        theirs = _validation_loss(functools.partial(_torchs, rule), torch.float32, device, length)
        for name, backend in itertools.product(names, backends):
            dtype, options = _FORMATS[name]
            make = functools.partial(_ours, rule, options | {"backend": backend})
            try:
                ours = _validation_loss(make, dtype, device, length)
            except Exception:  # One format should not hide the rest.
                traceback.print_exc()
                ours = float("nan")
            agrees = abs(ours - theirs) < _TOLERANCE * (untrained - theirs)
            verdict = "agrees" if agrees else "**FAILED**"
            rows.append((rule, name, backend, f"{ours:.4f}", f"{theirs:.4f}", verdict))
            print(markdown.row(rows[-1]), flush=True)
            table = markdown.table("Rule; Format; Backend; Loss; torch's; Result", rows)
            heading = f"Validation loss after {length.steps} steps, from {untrained:.4f}"
            (out / "training.md").write_text(f"{heading}\n\n{table}\n")
    return all(row[-1] == "agrees" for row in rows)
