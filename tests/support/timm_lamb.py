"""timm's Lamb, without the rest of timm, whose dependencies are not installed."""

import importlib
import sys
import types
from pathlib import Path

# Where `make setup` puts requirements/no-deps.txt.
_package = sys.modules["timm_optim"] = types.ModuleType("timm_optim")
_package.__path__ = [str(Path(sys.prefix) / "no-deps" / "timm" / "optim")]
Lamb = importlib.import_module("timm_optim.lamb").Lamb
