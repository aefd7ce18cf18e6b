"""Fine-tunes distilgpt2 in the least memory, beside torch, and resumes a run to the same bits.

Run: python -m examples.finetune
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from examples.gpt import read_text
from examples.peak import peak_bytes
from gpuopt.integrations.transformers import use_gpuopt

MODEL, CONTEXT = "distilbert/distilgpt2", 32


class StopAt(TrainerCallback):
    """Stands in for an interruption."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def make_trainer(folder: Path, steps: int, *, smallest: bool = True) -> Trainer:
    """Or else torch's usual recipe: fused AdamW in float32."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(read_text(), verbose=False).input_ids
    windows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    on_gpu = torch.cuda.is_available()
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=1,
        # With state on the host, AdamW takes no more of a GPU than Adafactor does.
        optim="adamw_torch_fused"
        if not smallest
        else "paged_adamw_8bit"
        if on_gpu
        else "adafactor",
        learning_rate=2e-5,
        weight_decay=0.01,
        max_grad_norm=0,
        logging_steps=max(1, steps // 4),
        save_strategy="no",
        use_cpu=not on_gpu,
        full_determinism=on_gpu,
    )
    dtype = torch.bfloat16 if smallest else torch.float32
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in windows]
    )
    return use_gpuopt(trainer, step_in_backward=True) if smallest else trainer


def train_and_measure(trainer: Any, name: str) -> None:
    weights = list(trainer.model.parameters())
    peak = sum(w.nbytes for w in weights) + peak_bytes(trainer.train, weights[0].device.type)
    each = peak / sum(w.numel() for w in weights)
    print(f"Peak of {name}: {peak / 1e6:.0f} MB, or {each:.1f} bytes a parameter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = max(2, parser.parse_args().steps)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Each is made just before it trains, since making a Trainer is what seeds dropout.
        train_and_measure(make_trainer(folder, steps, smallest=False), "torch")
        train_and_measure(whole := make_trainer(folder, steps), "gpuopt")
        interrupted = make_trainer(folder, steps)
        interrupted.add_callback(StopAt(steps // 2))
        interrupted.train()
        resumed = make_trainer(folder, steps)
        resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{steps // 2}"))
    assert whole.model is not None and resumed.model is not None
    if not all(map(torch.equal, whole.model.parameters(), resumed.model.parameters())):
        sys.exit("The resumed run differs from the uninterrupted one.")
    print("The resumed run equals the uninterrupted one, bit for bit.")


if __name__ == "__main__":
    main()
