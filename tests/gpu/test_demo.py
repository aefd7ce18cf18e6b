"""The demo trains on real text through each GPU backend."""

import re

import pytest

from tests.support.runs import python

SMALL = ["-m", "examples.demo", "--width=32", "--layers=1", "--steps=60", "--clip=0.5"]


def losses(*arguments):
    """By the run's label."""
    printed = python(*SMALL, *arguments).stdout
    return {label: float(x) for label, x in re.findall(r"\((.*)\) +validation loss (\S+)", printed)}


def test_it_reaches_torchs_loss():
    found = losses()
    assert found["backend triton"] == pytest.approx(found["fused"], abs=1e-3)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "8bit"])
def test_it_reaches_the_cpu_backends_loss_in_bf16(gpu_target, state_dtype, graph):
    narrow = ["--bf16", f"--state-dtype={state_dtype}", "--reference=cpu"]
    found = losses(f"--backend={gpu_target.backend}", *narrow, *["--graph"] * graph)
    ours = found[f"backend {gpu_target.backend}{', graph' * graph}"]
    assert ours == pytest.approx(found["backend cpu"], abs=0.01)
    assert ours < 3.6  # From 5.6.
