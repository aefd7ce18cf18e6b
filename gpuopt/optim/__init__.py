"""Drop-in replacements for the classes of torch.optim. See docs/torch.md."""

import sys

import torch

from gpuopt.optim import classes
from gpuopt.optim.adafactor import Adafactor, TransformersAdafactor
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.classes import *  # noqa: F403
from gpuopt.optim.ema import EMA
from gpuopt.optim.lamb import Lamb
from gpuopt.optim.muon import Muon, muon_groups
from gpuopt.optim.prodigy import Prodigy

__all__ = [
    "EMA",
    "Adafactor",
    "FusedOptimizer",
    "Lamb",
    "Muon",
    "Prodigy",
    "TransformersAdafactor",
    "muon_groups",
]
__all__ += classes.__all__


def _leave_the_bare_name_to_torch(kind: type) -> None:
    """LightningCLI looks a name up among all subclasses of Optimizer, but for the private ones."""
    kind.__qualname__ = f"_{kind.__name__}"
    setattr(sys.modules[kind.__module__], kind.__qualname__, kind)  # Where pickle will look.


for _name in set(__all__).intersection(torch.optim.__all__):
    _leave_the_bare_name_to_torch(globals()[_name])
