"""Peak bytes a parameter over whole training steps, weights included."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from examples.peak import peak_bytes
from gpuopt.optim import Adafactor, AdamW
from perf import markdown

LAYERS, WIDTH = 48, 2048  # 201M parameters.


class SetUp(NamedTuple):
    name: str
    optimizer: Callable[..., torch.optim.Optimizer]
    keywords: dict[str, Any] = {}  # noqa: RUF012
    target: float | str = ""
    dtype: torch.dtype = torch.bfloat16


_INSIDE, _8BIT, _HOST = {"step_in_backward": True}, {"state_dtype": "8bit"}, {"state_device": "cpu"}
SET_UPS = [
    SetUp("torch's fused AdamW, fp32", torch.optim.AdamW, {"fused": True}, dtype=torch.float32),
    SetUp("AdamW", AdamW),
    SetUp("8-bit AdamW", AdamW, _8BIT),
    SetUp("8-bit AdamW in backward", AdamW, _8BIT | _INSIDE, 4.5),
    SetUp("Adafactor", Adafactor),
    SetUp("Adafactor in backward", Adafactor, _INSIDE, 2.4),
    SetUp("AdamW, state on the host", AdamW, _HOST),
    SetUp("AdamW in backward, state on the host", AdamW, _HOST | _INSIDE, 2.4),
]


def _train(set_up: SetUp, device: str, width: int) -> None:
    """Two steps, a reload of the optimizer's own state, and a third step."""
    layers = [
        torch.nn.Linear(width, width, device=device, dtype=set_up.dtype) for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*layers)
    optimizer = set_up.optimizer(model.parameters(), **set_up.keywords)
    for step in range(3):
        model(torch.ones(2, width, device=device, dtype=set_up.dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            optimizer.load_state_dict(optimizer.state_dict())


def reports(device: str, quick: bool, only: str) -> Iterator[str]:
    width, rows = 32 if quick else WIDTH, []
    for set_up in SET_UPS:
        if re.search(only, set_up.name) and (device != "cpu" or "host" not in set_up.name):
            peak = peak_bytes(functools.partial(_train, set_up, device, width), device)
            rows.append(
                (set_up.name, f"{peak / (LAYERS * width * (width + 1)):.2f}", set_up.target)
            )
            yield markdown.table(f"Set-up; Peak bytes a parameter on {device}; Target", rows)
