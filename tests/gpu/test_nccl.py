"""Several ranks over NCCL, or one where there is only one GPU."""

import pytest
import torch

from tests.scripts import (
    collectives,
    distributed,
    sharded_ema,
    sharded_lamb,
    sharded_memory,
    sharded_muon,
    sharded_sums,
)
from tests.support import ranks

SCRIPTS = {
    collectives: collectives.CHECKS[2],
    distributed: distributed.GPU_CHECKS,
    sharded_ema: sharded_ema.CHECKS[2][:2],
    sharded_lamb: sharded_lamb.CHECKS[2][:1],
    sharded_memory: sharded_memory.CHECKS[2][:2],
    sharded_muon: sharded_muon.ON_A_LINE,
    sharded_sums: sharded_sums.CHECKS[2][:1],
}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_on_ranks(tmp_path, script):
    outcomes = ranks.launch(script.__name__, min(2, torch.cuda.device_count()), tmp_path, "cuda")
    assert outcomes == {check.__name__: None for check in SCRIPTS[script]}
