"""The packages that `make setup` installs without their dependencies."""

import sys
from pathlib import Path
from unittest import mock

import pytest

NO_DEPS = Path(sys.prefix) / "no-deps"


@pytest.fixture
def timm_models(monkeypatch):
    """Lets one test import timm."""
    import torch._dynamo  # noqa: F401  # Before the stand-in, which it would inspect.

    monkeypatch.syspath_prepend(NO_DEPS)
    # PyPI's torchvision does not import beside a CPU build of torch.
    for name in ["ops", "ops.misc", "datasets", "transforms", "transforms.functional"]:
        stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (), {}))
        monkeypatch.setitem(sys.modules, f"torchvision.{name}", stand_in)
    monkeypatch.setitem(sys.modules, "torchvision", mock.MagicMock())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]
