"""Validation loss in each number format: the demo's GPT from scratch, and a distilgpt2 fine-tune.

Weights, gradients and state are stored in the format under test. The forward and backward passes
compute in fp32, so that only the optimizer differs (and because CPUs are slow at bf16).
"""

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import gpuopt.optim
from examples import gpt

REFERENCE = "bf16, master, fp32 state"
TORCH_BF16 = "torch bf16"
FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    REFERENCE: (torch.bfloat16, {"master_weights": True, "state_dtype": "float32"}),
    "bf16": (torch.bfloat16, {}),
    "bf16, 8-bit state": (torch.bfloat16, {"state_dtype": "8bit"}),
    TORCH_BF16: (torch.bfloat16, {}),
    "fp32": (torch.float32, {}),
    "fp32, bf16 state": (torch.float32, {"state_dtype": "bfloat16"}),
}
# These must end within 0.5% of the reference.
HELD_TO_TARGET, TARGET = ("bf16", "bf16, 8-bit state"), 0.005
_PRETRAINED = "distilbert/distilgpt2"
_EVALUATIONS = 5


def _small_gpt() -> tuple[torch.nn.Module, torch.Tensor]:
    return gpt.GPT(), gpt.as_bytes(gpt.read_text())


def _distilgpt2() -> tuple[torch.nn.Module, torch.Tensor]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(_PRETRAINED)(gpt.read_text(), verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(_PRETRAINED).eval(), torch.tensor(tokens)


class Task(NamedTuple):
    load: Callable[[], tuple[torch.nn.Module, torch.Tensor]]
    lr: float
    decays: bool
    steps: int
    batch: int
    validation_batch: int
    seeds: int
    formats: tuple[str, ...]
    weight_decay: float = 0.01


TASKS = {
    "scratch": Task(_small_gpt, 2e-3, True, 600, 16, 256, 3, tuple(FORMATS)),
    "distilgpt2": Task(_distilgpt2, 2e-5, False, 150, 2, 32, 1, tuple(FORMATS)[:4]),
}


def train(task: Task, format: str, seed: int, device: str, muon: bool = False) -> dict[int, float]:
    """The validation loss, by step."""
    dtype, options = FORMATS[format]

    def make(model: torch.nn.Module, stored: list[torch.Tensor]) -> torch.optim.Optimizer:
        if format == TORCH_BF16:
            return torch.optim.AdamW(stored, lr=task.lr, foreach=False)
        if not muon:
            return gpuopt.optim.AdamW(
                stored, task.lr, weight_decay=task.weight_decay, seed=seed, **options
            )
        twins = dict(zip(model.parameters(), stored, strict=True))
        groups = gpuopt.optim.muon_groups(model)
        groups = [group | {"params": [twins[p] for p in group["params"]]} for group in groups]
        return gpuopt.optim.Muon(
            groups, task.lr, task.weight_decay, adjust_lr_fn="match_rms_adamw", seed=seed, **options
        )

    return train_with(make, task, dtype, seed, device)[0]


def train_with(
    make: Callable[[torch.nn.Module, list[torch.Tensor]], torch.optim.Optimizer],
    task: Task,
    dtype: torch.dtype,
    seed: int,
    device: str,
) -> tuple[dict[int, float], Callable[[], float]]:
    """Also returns what validates the stored weights once more."""
    torch.manual_seed(seed)
    model, tokens = task.load()
    training, held_out = gpt.split(tokens)
    working = list(model.to(device).parameters())
    stored = [p.detach().to(dtype, copy=True).requires_grad_() for p in working]
    optimizer = make(model, stored)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, task.steps, 0 if task.decays else task.lr
    )
    batches = torch.Generator().manual_seed(seed)
    validation = gpt.sample(held_out, task.validation_batch, torch.Generator().manual_seed(0))

    def loss_on(batch: torch.Tensor) -> torch.Tensor:
        for copy, weights in zip(working, stored, strict=True):
            copy.data.copy_(weights.detach())
        output = model(batch[:, :-1].to(device))
        return gpt.next_token_loss(getattr(output, "logits", output), batch.to(device))

    @torch.no_grad()
    def validate() -> float:
        return loss_on(validation).item()

    losses = {}
    for step in range(1, task.steps + 1):
        grads = torch.autograd.grad(loss_on(gpt.sample(training, task.batch, batches)), working)
        for weights, grad in zip(stored, grads, strict=True):
            weights.grad = grad.to(dtype)
        optimizer.step()
        scheduler.step()
        if step % (task.steps // _EVALUATIONS) == 0:
            losses[step] = validate()
    return losses, validate


def measure(name: str, device: str, out: Path) -> None:
    task, curves = TASKS[name], {}
    for format in task.formats:
        curves[format] = [train(task, format, seed, device) for seed in range(task.seeds)]
        print(name, format, [round(curve[task.steps], 4) for curve in curves[format]], flush=True)
    (out / f"convergence-{name}.json").write_text(json.dumps(curves, indent=1))


def report(out: Path) -> bool:
    """Prints and plots every task measured in `out`. Returns whether all met the target."""
    import matplotlib.pyplot as plt

    files = {name: path for name in TASKS if (path := out / f"convergence-{name}.json").exists()}
    figure, axes = plt.subplots(
        1, len(files), figsize=(5.5 * len(files), 3.8), squeeze=False, layout="constrained"
    )
    met = True
    for axis, (name, path) in zip(axes[0], files.items(), strict=True):
        means = {
            format: {
                int(step): statistics.mean(curve[step] for curve in curves) for step in curves[0]
            }
            for format, curves in json.loads(path.read_text()).items()
        }
        for format, curve in means.items():
            final = curve[max(curve)]
            gap = final / means[REFERENCE][max(curve)] - 1
            met &= format not in HELD_TO_TARGET or abs(gap) <= TARGET
            print(f"| {name} | {format} | {final:.4f} | {gap:+.2%} |")
            axis.plot(
                list(curve),
                list(curve.values()),
                "--" if format == TORCH_BF16 else ".-",
                label=format,
                linewidth=1,
            )
        axis.set(title=name, xlabel="step", ylabel="validation loss")
        axis.legend()
    figure.savefig(out / "convergence.png", dpi=110)
    return met
