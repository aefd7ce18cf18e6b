"""The `gpuopt` command, with a fault mended that Triton 3.6's interpreter has under NumPy 2.4."""

import sys

from triton.runtime import interpreter

from gpuopt import cli

patch_tensor = interpreter._patch_lang_tensor


def patch_with_an_index(tensor, scope):
    """It takes `int` of an array of one element for each bound of a `range`."""
    patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = patch_with_an_index
sys.exit(cli.main())
