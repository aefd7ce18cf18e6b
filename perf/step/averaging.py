"""A weight average in the guise of an optimizer, which is what the benchmark times."""

from typing import Any

import torch


class Averaging(torch.optim.Optimizer):
    def __init__(self, params: list[torch.Tensor], kind: Any, **arguments: Any) -> None:
        super().__init__(params, {"lr": 0.0})
        self._params, self._average = params, kind(params, **arguments)

    def step(self, closure: Any = None) -> Any:
        self._average.step(self._params)
