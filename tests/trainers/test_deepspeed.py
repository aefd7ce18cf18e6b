import os
import sys
from pathlib import Path

from tests.support.runs import ROOT


def test_each_stage_of_zero(check_on_two_ranks, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    # DeepSpeed compiles its collectives for the CPU, with the ninja of .venv.
    monkeypatch.setenv("PATH", str(ROOT / ".venv/bin"), prepend=os.pathsep)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(Path(sys.prefix) / "extensions"))
    check_on_two_ranks("deepspeed_ranks")
