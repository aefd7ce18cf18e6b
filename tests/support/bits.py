"""Digests of the bits that each rule gives in every format, so that a rewrite can be held to them.

`python -m tests.support.bits > tests/data/bits.json` records them anew.
"""

import hashlib
import itertools
import json

import torch

from tests.support import targets
from tests.support.cases import RULES, case_name
from tests.support.runs import raw, snapshot

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Weights, gradients, state, master weights.
EVERY_FORMAT = [
    (torch.float64, torch.float64, None, False),
    *itertools.product(FLOATS, FLOATS, ("float32", "bfloat16", "8bit"), (False, True)),
]
CASES = [*RULES, ("SparseAdam", {"lr": 0.1, "eps": 0.01})]


def _values(size, salt):
    """In [-2, 2), from whole numbers alone, so that no library's generator can change them."""
    k = torch.arange(size) + 7919 * salt
    return (k * k * 40503 % 65521 - 32768) / 16384


def _bits(target, name, arguments, format, sparse):
    weight, grad, state, master = format
    params = [
        target.param(_values(1056, 1).view(33, 32), weight),
        target.param(_values(7, 2), weight),
    ]
    options = {"state_dtype": state, "master_weights": master, "max_grad_norm": 9.0, "seed": 3}
    optimizer = target.optimizer(name, params, **arguments, **options)
    for step in range(7):
        for p in params:
            p.grad_dtype = grad
            p.grad = target.tensor(_values(p.numel(), 3 + step).view(p.shape) / (1 + step), grad)
        if sparse:
            params[0].grad[step::3] = 0
            params[0].grad = params[0].grad.to_sparse(1)
        optimizer.step()
    entries = [sorted((key, bytes(x)) for key, x in entry.items()) for entry in snapshot(optimizer)]
    return repr([entries, bytes(raw(optimizer.grad_norm))])


def digest(name, arguments, target=targets.CPU, formats=EVERY_FORMAT):
    """Over dense and sparse gradients. What is refused counts too."""
    found = hashlib.sha256()
    for format, sparse in itertools.product(formats, (False, True)):
        try:
            found.update(_bits(target, name, arguments, format, sparse).encode())
        except (ValueError, RuntimeError) as error:
            if not any(word in str(error) for word in ("sparse", "state_dtype")):
                raise
            found.update(b"refused")
    return found.hexdigest()[:16]


if __name__ == "__main__":
    print(json.dumps({case_name(*case): digest(*case) for case in CASES}, indent=1))
