"""Steps across two GPUs."""

import pytest
import torch

from tests.gpu.hardware import captured
from tests.support.runs import run


def test_a_capture_on_another_gpu_is_refused(gpu_target):
    p = torch.zeros(5, device="cuda:1")
    optimizer = run(gpu_target.optimizer("SGD", [p], lr=torch.tensor(1.0, device="cuda:1")), 1)
    with pytest.raises(RuntimeError, match="would miss the step on cuda:1"):
        captured(optimizer.step)
