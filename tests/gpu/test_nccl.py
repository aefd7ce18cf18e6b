"""Several ranks over NCCL, or one where there is only one GPU."""

import pytest
import torch

from tests.scripts import collectives, distributed, sharded_muon
from tests.support import ranks
from tests.support.targets import HAS_GPU

SCRIPTS = {collectives: collectives.CHECKS}
if HAS_GPU:  # Other tests run these over gloo.
    SCRIPTS |= {distributed: distributed.GPU_CHECKS, sharded_muon: sharded_muon.ON_A_LINE}


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.__name__)
def test_on_ranks(tmp_path, script):
    world, device = (min(2, torch.cuda.device_count()), "cuda") if HAS_GPU else (2, "cpu")
    outcomes = ranks.launch(script.__name__, world, tmp_path, device)
    assert outcomes == {check.__name__: None for check in SCRIPTS[script]}
