"""DDP, ZeRO, FSDP, tensor parallelism and resharded checkpoints, in real processes over gloo."""

import functools

import pytest

from tests.scripts import (
    collectives,
    distributed,
    frameworks,
    sharded_ema,
    sharded_lamb,
    sharded_memory,
    sharded_muon,
    sharded_sums,
    shardings,
    shared_norm,
)
from tests.support import ranks

CASES = [
    pytest.param(
        script.__name__,
        world,
        check.__name__,
        id=f"{script.__name__.rpartition('.')[2]}-{world}-{check.__name__}",
        marks=pytest.mark.xdist_group(script.__name__),
    )
    for script in (
        collectives,
        distributed,
        frameworks,
        sharded_ema,
        sharded_lamb,
        sharded_memory,
        sharded_muon,
        sharded_sums,
        shardings,
        shared_norm,
    )
    for world, checks in script.CHECKS.items()
    for check in checks
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = functools.cache(tmp_path_factory.mktemp)
    return functools.cache(lambda script, world: ranks.launch(script, world, folder(script)))


@pytest.mark.parametrize(("script", "world", "check"), CASES)
def test_on_ranks(outcomes, script, world, check):
    if check == "load_checkpoints":
        assert outcomes(script, 2)["save_checkpoints"] is None
    if check == "checkpoints_reshard":
        assert outcomes(script, 2)[check] is None
    failure = outcomes(script, world).get(check, "not reached")
    assert failure is None, failure
