"""Drop-in replacements for the classes of torch.optim. See docs/torch.md."""

from gpuopt.optim import classes
from gpuopt.optim.base import FusedOptimizer
from gpuopt.optim.classes import *  # noqa: F403
from gpuopt.optim.muon import Muon, muon_groups

__all__ = ["FusedOptimizer", "Muon", "muon_groups"]
__all__ += classes.__all__
