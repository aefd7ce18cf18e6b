"""timm's Lamb, without the rest of timm, whose dependencies are not installed."""

import importlib
import sys
import types
from pathlib import Path
from typing import Any


def timm_lamb(params: Any, **arguments: Any) -> Any:
    package = sys.modules.setdefault("timm_optim", types.ModuleType("timm_optim"))
    # Where `make setup` puts requirements/no-deps.txt.
    package.__path__ = [str(Path(sys.prefix) / "no-deps" / "timm" / "optim")]
    return importlib.import_module("timm_optim.lamb").Lamb(params, **arguments)
