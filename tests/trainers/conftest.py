"""`make test-trainers` runs each file here in an environment of its own."""

import os

import pytest

os.environ |= {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_WAIT_POLICY": "passive",
}


@pytest.fixture
def check_on_two_ranks(tmp_path):
    from tests.support import ranks
    from tests.trainers import tiny

    def check(module):
        tiny.save(tmp_path)
        outcomes = ranks.launch(f"tests.trainers.{module}", 2, tmp_path)
        failures = [f"{name}: {trace}" for name, trace in outcomes.items() if trace]
        assert outcomes and not failures, "\n".join(failures)

    return check
