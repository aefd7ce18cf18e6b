"""Fine-tunes distilgpt2 in Trainer with 8-bit state, stops halfway, and resumes to the same bits.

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
from gpuopt.integrations.transformers import use_gpuopt

MODEL, CONTEXT = "distilbert/distilgpt2", 32


class StopAt(TrainerCallback):
    """Stands in for an interruption."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def make_trainer(folder: Path, steps: int) -> Trainer:
    tokens = AutoTokenizer.from_pretrained(MODEL)(read_text(), verbose=False).input_ids
    windows = torch.tensor(tokens[: len(tokens) // CONTEXT * CONTEXT]).view(-1, CONTEXT)
    on_gpu = torch.cuda.is_available()
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        per_device_train_batch_size=2,
        optim="adamw_8bit",
        learning_rate=2e-5,
        weight_decay=0.01,
        max_grad_norm=1.0,
        logging_steps=max(1, steps // 4),
        save_strategy="no",
        use_cpu=not on_gpu,
        full_determinism=on_gpu,
    )
    # Most CPUs are slow at bf16 products.
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16 if on_gpu else torch.float32
    )
    trainer = Trainer(
        model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in windows]
    )
    return use_gpuopt(trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = max(2, parser.parse_args().steps)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Each is made just before it trains, since making a Trainer is what seeds dropout.
        whole = make_trainer(folder, steps)
        whole.train()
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
