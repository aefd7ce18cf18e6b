"""The time that the two ways to save memory take."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpuopt.optim import AdamW
from perf import markdown
from perf.step.turns import in_turns

INSIDE_TARGET, HOST_TARGET = 1, 0.8


def _seconds(work: Callable[[], object], device: str) -> float:
    wait: Callable[[], None] = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class _Adapters(nn.Module):
    """LoRA's tensors, with or without the frozen layers that they adapt."""

    def __init__(self, count: int, *, alone: bool) -> None:
        super().__init__()
        self.frozen = nn.ModuleList(
            nn.Identity() if alone else nn.Linear(768, 768) for _ in range(count)
        ).requires_grad_(False)
        self.pairs = nn.ModuleList(
            nn.Sequential(nn.Linear(768, 16, bias=False), nn.Linear(16, 768, bias=False))
            for _ in range(count)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = tokens[..., None].expand(-1, -1, 768) / 64
        for frozen, pair in zip(self.frozen, self.pairs, strict=True):
            x = frozen(x) + pair(x) / 64
        return x


class _Gpt2(nn.Module):
    def __init__(self, quick: bool) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1) if quick else GPT2Config())

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens).logits


def _side(model: nn.Module, device: str, **keywords: Any) -> Callable[[], float]:
    optimizer = AdamW(
        [p for p in model.to(device).parameters() if p.requires_grad], lr=1e-5, **keywords
    )
    tokens = torch.arange(32, device=device)[None]

    def timed() -> float:
        loss = model(tokens).square().mean()

        def work() -> None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return _seconds(work, device)

    return timed


def _inside_backward(device: str, quick: bool) -> str:
    models: dict[str, Callable[[], nn.Module]] = {
        "GPT-2 124M": lambda: _Gpt2(quick),
        "LoRA, 500 tensors": lambda: _Adapters(2 if quick else 250, alone=False),
        "LoRA without its frozen layers": lambda: _Adapters(2 if quick else 250, alone=True),
    }
    rows = []
    for name, model in models.items():
        sides = [_side(model(), device, step_in_backward=flag) for flag in (False, True)]
        apart, inside = (t.median_ms for t in in_turns(sides, 1 if quick else 30, warm_up=2))
        rows.append(
            (
                name,
                f"{apart:.1f}",
                f"{inside:.1f}",
                f"{apart / inside:.2f}",
                INSIDE_TARGET,
            )
        )
    return markdown.table("Backward and step; Apart ms; Inside ms; Ratio; Target", rows)


def _state_on_the_host(quick: bool) -> str:
    """Beside copies of as many bytes, to the GPU and back on two streams at once."""
    rows, shape = [], (32, 32) if quick else (4096, 4096)
    params = [torch.ones(shape, device="cuda", dtype=torch.bfloat16) for _ in range(8)]
    for param in params:
        param.grad = torch.randn_like(param)
    for state_dtype in ("float32", "bfloat16", "8bit"):
        optimizer = AdamW(params, state_dtype=state_dtype, state_device="cpu")
        optimizer.step()
        size = sum(
            x.nbytes for entry in optimizer.state.values() for x in entry.values() if x.is_cpu
        )
        sides: list[Callable[[], object]] = [optimizer.step, _copies(size)]
        timed = [functools.partial(_seconds, side, "cuda") for side in sides]
        ours, copies = (t.median_ms for t in in_turns(timed, 1 if quick else 5, warm_up=2))
        rates = (f"{size / ms / 1e6:.1f}" for ms in (ours, copies))
        rows.append((state_dtype, *rates, f"{copies / ours:.2f}", HOST_TARGET))
    return markdown.table("State on the host; GB/s each way; Pinned copies; Ratio; Target", rows)


def _copies(size: int) -> Callable[[], None]:
    host = torch.empty(2, size, dtype=torch.uint8, pin_memory=True)
    gpu, streams = host.cuda(), [torch.cuda.Stream() for _ in range(2)]

    def copy() -> None:
        for stream, (into, source) in zip(
            streams, [(gpu[0], host[0]), (host[1], gpu[1])], strict=True
        ):
            with torch.cuda.stream(stream):
                into.copy_(source, non_blocking=True)

    return copy


def reports(device: str, quick: bool) -> Iterator[str]:
    on_the_host = f"{_state_on_the_host(quick)}\n\n" if device == "cuda" else ""
    yield on_the_host
    yield on_the_host + _inside_backward(device, quick)
