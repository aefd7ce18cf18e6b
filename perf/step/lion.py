"""Lion in torch's foreach operations: the fastest eager form, since torch.optim has none."""

from typing import Any

import torch


class ForeachLion(torch.optim.Optimizer):
    def __init__(self, params: list[torch.Tensor]) -> None:
        super().__init__(params, {"lr": 1e-4})
        self._moments = [torch.zeros_like(p) for p in params]

    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        grads = [p.grad for p in group["params"]]
        with torch.no_grad():
            blends = torch._foreach_lerp(self._moments, grads, 0.1)
            torch._foreach_sign_(blends)
            torch._foreach_add_(group["params"], blends, alpha=-group["lr"])
            torch._foreach_lerp_(self._moments, grads, 0.01)
