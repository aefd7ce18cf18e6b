"""A small model learns as well through each backend as under torch."""

import functools

import pytest
import torch
from torch import nn

from tests.support.cases import each_format
from tests.support.runs import randn

STEPS = 150


def final_loss(make_optimizer, device, dtype, clip_outside=False):
    """Of a classifier on noisy labels, over samples that it has not seen."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 8))
    optimizer = make_optimizer(model.to(device, dtype).parameters(), lr=0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def loss_on(size, seed):
        x = randn(size, 32, seed=seed)
        labels = (x @ randn(32, 8) + 2 * randn(size, 8, seed=-seed)).argmax(1)
        return nn.functional.cross_entropy(model(x.to(device, dtype)).float(), labels.to(device))

    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_on(64, step).backward()
        if clip_outside:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return loss_on(4096, STEPS + 1).item()


@each_format("fp32", "bf16", "bf16-8bit", "bf16-master", "fp32-8bit")
def test_a_model_trains_to_torchs_loss(target, dtype, options):
    expected = final_loss(torch.optim.AdamW, target.device, torch.float32, clip_outside=True)
    ours = functools.partial(target.optimizer, "AdamW", max_grad_norm=0.5, **options)
    assert expected < 0.4 * torch.tensor(8.0).log()
    exact = dtype == torch.float32 and not options
    assert final_loss(ours, target.device, dtype) == pytest.approx(
        expected, 1e-5 if exact else 0.005
    )
