"""Trains a small GPT twice from the same start: with gpuopt's AdamW, and with a reference."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

import gpuopt.optim
from examples import gpt

_BATCH, _RATE, _WARM_UP_STEPS = 16, 2e-3, 2
_LOSS_TOLERANCE = 0.01


class Run(NamedTuple):
    backend: str  # One of gpuopt's, or "torch".
    device: str
    graph: bool = False


def _now(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _optimizer(model: gpt.GPT, run: Run, arguments: argparse.Namespace) -> torch.optim.Optimizer:
    if run.backend == "torch":
        return torch.optim.AdamW(model.parameters(), lr=_RATE, fused=True)
    return gpuopt.optim.AdamW(
        model.parameters(),
        # A graph follows only a rate that is on the GPU.
        lr=torch.tensor(_RATE, device=run.device) if run.graph else _RATE,
        backend=run.backend,
        max_grad_norm=arguments.clip,
        state_dtype=arguments.state_dtype,
    )


def _captured(work: Callable[[], Any]) -> Callable[[], Any]:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


def train(run: Run, texts: tuple[Tensor, Tensor], arguments: argparse.Namespace) -> float:
    """Prints the result, and returns the validation loss."""
    torch.manual_seed(0)
    # torch rounds to nearest and would lose small updates, so its run stays in float32.
    dtype = torch.bfloat16 if arguments.bf16 and run.backend != "torch" else torch.float32
    model = gpt.GPT(arguments.width, arguments.layers).to(run.device, dtype)
    optimizer, batches = _optimizer(model, run, arguments), torch.Generator().manual_seed(0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)

    def loss_on(batch: Tensor) -> Tensor:
        return gpt.next_token_loss(model(batch[:, :-1]).float(), batch)

    def update() -> None:
        if arguments.clip and run.backend == "torch":
            torch.nn.utils.clip_grad_norm_(model.parameters(), arguments.clip)
        optimizer.step()

    step_times, take_step = [], update
    for step in (progress := tqdm(range(arguments.steps), desc=f"{run.backend:6}", leave=False)):
        loss = loss_on(gpt.sample(texts[0], _BATCH, batches).to(run.device))
        loss.backward()
        if run.graph and step == _WARM_UP_STEPS:
            take_step = _captured(update)
        start = _now(run.device)
        take_step()
        step_times.append(_now(run.device) - start)
        optimizer.zero_grad(set_to_none=not run.graph)  # A graph reads them where they were.
        scheduler.step()
        progress.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
    with torch.no_grad():
        validation = loss_on(gpt.sample(texts[1], 256, batches).to(run.device)).item()
    label = "torch AdamW (fused)"
    if isinstance(optimizer, gpuopt.optim.AdamW):
        label = f"gpuopt AdamW (backend {optimizer.backend}{', graph' * (take_step is not update)})"
    step_ms = statistics.median(step_times) * 1e3
    print(f"{label:36} validation loss {validation:.4f}   step {step_ms:.3f} ms")
    return validation


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--width", type=int, default=128, help="of the model: a multiple of 4")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--backend", default="auto", choices=("auto", "triton", "cupy", "cpu"))
    parser.add_argument("--clip", type=float, metavar="NORM", help="the largest gradient norm")
    parser.add_argument("--bf16", action="store_true", help="weights and gradients in bfloat16")
    parser.add_argument("--state-dtype", choices=("float32", "bfloat16", "8bit"))
    parser.add_argument("--graph", action="store_true", help="replay the step from a CUDA graph")
    parser.add_argument(
        "--reference",
        default="torch",
        choices=("torch", "cpu"),
        help="torch's fused AdamW in float32, or gpuopt's CPU backend in the same format",
    )
    return parser


def main() -> None:
    parser = _parser()
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() and arguments.backend != "cpu" else "cpu"
    if min(arguments.steps, arguments.layers, arguments.width) < 1 or arguments.width % 4:
        parser.error(
            "--steps, --layers and --width must be at least 1, and --width a multiple of 4"
        )
    if arguments.clip is not None and not arguments.clip > 0:
        parser.error("--clip must be positive")
    if device == "cpu" and (arguments.graph or arguments.backend in ("triton", "cupy")):
        parser.error("--graph, --backend triton and --backend cupy need a GPU")
    try:
        texts = gpt.split(gpt.as_bytes(gpt.read_text(arguments.text)))
    except UnicodeDecodeError as error:
        parser.error(f"{arguments.text} is not UTF-8 text ({error}): save it as UTF-8")
    except (OSError, ValueError) as error:
        parser.error(f"cannot train on {arguments.text}: {error}")
    print(f"Training on {device}: {len(texts[0]):,} bytes of text, {arguments.steps} steps")
    reference = Run("torch", device) if arguments.reference == "torch" else Run("cpu", "cpu")
    runs = Run(arguments.backend, device, arguments.graph), reference
    ours, theirs = (train(run, texts, arguments) for run in runs)
    if not abs(ours - theirs) <= _LOSS_TOLERANCE * max(theirs, 1):
        sys.exit("The two losses disagree: run `gpuopt verify`.")


if __name__ == "__main__":
    main()
