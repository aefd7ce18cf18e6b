"""Python imports this at its start, so that the mock reaches child processes too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[4]))

from tests.support.cudamock import hooks

hooks.install()
