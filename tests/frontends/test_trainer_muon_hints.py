"""`use_gpuopt` passes the arguments of `muon_groups` on."""

import pytest

from gpuopt.integrations.transformers import use_gpuopt
from gpuopt.optim import Muon
from tests.support.trainers import trainer


def splits(folder, **hints):
    groups = use_gpuopt(trainer(folder), Muon, **hints).create_optimizer().param_groups
    return [group["split"] for group in groups if "split" in group]


def test_the_hints_change_the_groups(tmp_path):
    assert splits(tmp_path)
    assert not splits(tmp_path, version="0.3")
    assert not splits(tmp_path, overrides={"*.c_attn.weight": {"transposed": True}})


@pytest.mark.parametrize("hint", [{"version": "0.3"}, {"overrides": {}}, {"head": ()}])
def test_a_hint_without_muon_is_refused(tmp_path, hint):
    with pytest.raises(ValueError, match=f"{next(iter(hint))} is for muon_groups"):
        use_gpuopt(trainer(tmp_path), **hint)
