"""Several ranks over NCCL, or one where there is only one GPU."""

import pytest
import torch

from tests.scripts import distributed, sharded_muon
from tests.support import ranks


@pytest.mark.parametrize(
    ("script", "checks"),
    [(distributed, distributed.GPU_CHECKS), (sharded_muon, sharded_muon.ON_A_LINE)],
    ids=["distributed", "sharded_muon"],
)
def test_on_ranks(tmp_path, script, checks):
    outcomes = ranks.launch(script.__name__, min(2, torch.cuda.device_count()), tmp_path, "cuda")
    assert outcomes == {check.__name__: None for check in checks}
