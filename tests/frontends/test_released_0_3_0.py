"""What release 0.3.0 saved opens whole: Lamb, and 8-bit blocks of channels_last weights."""

import pickle

import pytest
import torch

from tests.support.runs import ROOT, params_of, raw, run
from tests.support.targets import CPU

SAVED = torch.load(ROOT / "tests/data/0.3.0/optimizers.pt", weights_only=True)


@pytest.mark.parametrize("name", SAVED)
def test_a_state_dict_and_a_pickle_resume_to_the_bit(name):
    saved = SAVED[name]
    loaded = CPU.optimizer(name.partition("-")[0], [*map(CPU.param, saved["weights"])])
    loaded.load_state_dict(saved["state_dict"])
    for optimizer in (loaded, pickle.loads(saved["pickled"])):
        assert [*map(raw, params_of(run(optimizer, 1, 2)))] == [*map(raw, saved["next"])]
