"""The same AdamW through the other calls that users make: arrays, Trainer and checkpoints."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

import gpuopt.optim
from gpuopt import rules
from gpuopt.integrations.transformers import use_gpuopt
from perf import markdown
from perf.step import shapes
from perf.step.turns import calls_in_turns


def _stepped(make: Callable[..., Any], work: shapes.Shapes, **options: Any) -> Any:
    params = [torch.zeros(shape) for shape in work]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = make(params, **options)
    optimizer.step()
    return optimizer


def _arrays(work: shapes.Shapes, rounds: int) -> float:
    params, grads = ([np.full(shape, 0.02, np.float32) for shape in work] for _ in range(2))
    ours = functools.partial(gpuopt.Optimizer(rules.AdamW(), params).step, grads)
    calls = [_stepped(torch.optim.AdamW, work, fused=True).step, ours]
    peer, own = (timing.median_ms for timing in calls_in_turns(calls, rounds))
    return peer / own


class _Model(torch.nn.Module):
    def __init__(self, work: shapes.Shapes) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.zeros, work))

    def forward(self, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.stack([param.sum() for param in self.weights]).sum()}


class _AfterBackward(TrainerCallback):
    """Times what lies between backward and the end of the optimizer's step: the clip too."""

    def __init__(self, trainer: Any) -> None:
        self.times: list[float] = []
        training_step = trainer.training_step

        def noting_its_end(*args: Any, **kwargs: Any) -> Any:
            loss = training_step(*args, **kwargs)
            self._start = time.perf_counter()
            return loss

        trainer.training_step = noting_its_end

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter() - self._start)


def _trainer(work: shapes.Shapes, rounds: int) -> float:
    medians = []
    for uses_gpuopt in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            quiet: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
            arguments = TrainingArguments(
                folder, max_steps=rounds + 1, optim="adamw_torch_fused", **quiet
            )
            data: Any = [{"labels": 0}] * 64
            trainer = Trainer(_Model(work), arguments, train_dataset=data)
            if uses_gpuopt:
                use_gpuopt(trainer)
            trainer.add_callback(timer := _AfterBackward(trainer))
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        medians.append(statistics.median(timer.times[1:]))
    return medians[0] / medians[1]


def _checkpoints(work: shapes.Shapes, rounds: int) -> list[float]:
    saved = _stepped(gpuopt.optim.AdamW, work).state_dict()
    eight_bit = _stepped(gpuopt.optim.AdamW, work, state_dtype="8bit")
    moments = [x for entry in saved["state"].values() for x in entry.values() if x.ndim]
    load = functools.partial(eight_bit.load_state_dict, saved)
    calls: list[Any] = [lambda: [x.clone() for x in moments], load, eight_bit.export_state_dict]
    copy, *ours = (timing.median_ms for timing in calls_in_turns(calls, rounds))
    return [copy, *(copy / own for own in ours)]


def reports(quick: bool) -> Iterator[str]:
    models: dict[str, shapes.Shapes] = {
        "One of 4,096 x 2,560": [(4096, 2560)],
        "GPT-2": shapes.gpt2(),
        "ResNet-50": shapes.resnet50(),
        "LoRA, 500 tensors": shapes.small_lora(),
        "Ten times that": shapes.small_lora() * 10,
    }
    columns = "Tensors; Arrays; Trainer; A copy of the state, ms; Load into 8 bits; Export"
    rows, rounds = [], 1 if quick else 7
    for name, whole in models.items():
        work = shapes.many(3) if quick else whole
        figures = _arrays(work, rounds), _trainer(work, rounds), *_checkpoints(work, rounds)
        rows.append((name, *(f"{x:.2f}" for x in figures)))
        yield f"{markdown.table(columns, rows)}\n\nTargets: 1 for a load, and 0.8 for an export."
