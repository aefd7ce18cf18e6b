"""Runs torch's own valid and invalid optimizer inputs. Importing them changes global state."""

import copy
import re
import warnings

import torch
from torch.testing._internal.common_optimizers import OptimizerErrorEnum, optim_db

import gpuopt.optim
from tests.support import targets
from tests.support.runs import assert_params_close, randn, set_grads, torch_class


def check_valid(target, info, case):
    name, sparse = info.optim_cls.__name__, info.only_supports_sparse_grads
    values = [randn(3, 2, dtype=torch.float64), randn(4, dtype=torch.float64)]
    if name == "Muon":
        values = [randn(8, 32, dtype=torch.float64)]
    ours = target.optimizer(name, [target.param(v) for v in values], **copy.deepcopy(case.kwargs))
    # torch's own CPU code refuses the hint, and rounds float32 tensors' arithmetic.
    plain = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.item, case.kwargs)
    plain.pop("capturable", None)
    theirs = torch_class(name)([torch.nn.Parameter(v) for v in values], **plain)
    for step in range(2):
        for optimizer in (ours, theirs):
            set_grads(optimizer, step)
            for p in optimizer.param_groups[0]["params"] if sparse else ():
                p.grad = p.grad.to_sparse()
            optimizer.step()
    # torch's Muon iterates in bfloat16. These steps are 1e-2 at most.
    assert_params_close(ours, theirs, 2e-4 if name == "Muon" else None)


def check_error(info, error):
    case = error.optimizer_error_input
    message = None
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", FutureWarning)
        try:
            optimizer = getattr(gpuopt.optim, info.optim_cls.__name__)(case.params, **case.kwargs)
            if error.error_on == OptimizerErrorEnum.STEP_ERROR:
                optimizer.step()
        except error.error_type as raised:
            message = str(raised)
    assert message and re.search(error.error_regex, message), (case.desc, message)


valid = invalid = 0
for info in optim_db:
    if info.optim_cls.__name__ in gpuopt.optim.__all__:
        for target in targets.ALL:
            for case in info.optim_inputs_func(device="cuda" if target is targets.CPU else "cpu"):
                check_valid(target, info, case)
                valid += 1
        for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32):
            check_error(info, error)
            invalid += 1
print(valid, invalid)
