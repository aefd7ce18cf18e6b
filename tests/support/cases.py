"""The rules, variants and formats that the shared tests run over."""

import pytest
import torch

from gpuopt import rules

# Every option that torch has too.
TORCH_RULES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr": 0.1}),
    (
        "Adagrad",
        {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.5, "weight_decay": 0.1},
    ),
    ("Adadelta", {}),
    ("Adadelta", {"lr": 0.5, "rho": 0.8, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.7, "weight_decay": 0.1, "eps": 1e-2}),
    ("RMSprop", {"centered": True, "alpha": 0.9, "maximize": True}),
    ("RMSprop", {"centered": True, "momentum": 0.7}),
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "betas": (0.4, 0.7), "weight_decay": 0.1, "eps": 1e-2, "maximize": True}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.1}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.5), "amsgrad": True, "weight_decay": 0.3}),
]
_DECOUPLED = {"weight_decay": 0.2, "decoupled_weight_decay": True}
TEXTBOOK_RULES = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "lr_in_momentum": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "lr_in_momentum": True, **_DECOUPLED}),
    ("Adagrad", {"lr": 0.1, "eps": 0.1, "eps_inside_sqrt": True, **_DECOUPLED}),
    ("Adadelta", _DECOUPLED),
    ("RMSprop", {"eps": 0.1, "eps_inside_sqrt": True, **_DECOUPLED}),
    ("Adam", {"lr": 0.1, "eps": 0.1, "eps_inside_sqrt": True}),
    ("Adam", {"lr": 0.1, "betas": (0.9, 0.5), "amsgrad": "inplace"}),
]
# A rule that the lists above leave out joins with its own examples.
_LISTED = {"SparseAdam", *(name for name, _ in TORCH_RULES)}
for _rule in rules.RULES:
    if _rule.__name__ not in _LISTED:
        _list = TORCH_RULES if hasattr(torch.optim, _rule.__name__) else TEXTBOOK_RULES
        _list += [(_rule.__name__, arguments) for arguments in _rule.examples]
RULES = TORCH_RULES + TEXTBOOK_RULES
ONE_PER_FORMULA = list(
    {getattr(rules, name)(**a).formula: (name, a) for name, a in reversed(RULES)}.values()
)
assert len(ONE_PER_FORMULA) == len({f for rule in rules.RULES for f in rule.formulas})

FORMATS = {
    "fp64": (torch.float64, {}),
    "fp32": (torch.float32, {}),
    "fp32-bf16": (torch.float32, {"state_dtype": "bfloat16"}),
    "fp32-8bit": (torch.float32, {"state_dtype": "8bit"}),
    "bf16": (torch.bfloat16, {}),
    "bf16-8bit": (torch.bfloat16, {"state_dtype": "8bit"}),
    "bf16-master": (torch.bfloat16, {"master_weights": True, "state_dtype": "float32"}),
    "fp16": (torch.float16, {}),
    "fp16-master": (torch.float16, {"master_weights": True}),
}


def case_name(name, arguments):
    words = (value if isinstance(value, str) else key for key, value in arguments.items())
    return "-".join([name, *(word for word in words if word != "lr")])


def each_rule(chosen=RULES):
    ids = [case_name(*case) for case in chosen]
    return pytest.mark.parametrize(("name", "arguments"), chosen, ids=ids)


def each_format(*names):
    chosen = names or tuple(FORMATS)
    return pytest.mark.parametrize(("dtype", "options"), [FORMATS[n] for n in chosen], ids=chosen)
