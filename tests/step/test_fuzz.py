"""Seeded random programs, each run on gpuopt and on torch.optim, which must agree throughout.

Weights are float64, so that a difference in meaning stands far above rounding.
"""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from tests.support.cases import TORCH_RULES, each_rule
from tests.support.runs import params_of, randn, torch_class
from tests.support.targets import CPU, NUMPY

SHAPES = [(), (1,), (7,), (3, 5), (2, 32), (2, 3, 4)]
NEW_VALUES = {
    "lr": [0.0, 0.01, 0.2],
    "weight_decay": [0, 0.05],
    "eps": [1e-6, 0.1],
    "maximize": [False, True],
    "betas": [(0.5, 0.6), (0.0, 0.99)],
    "momentum_decay": [0, 0.7],
    "lr_decay": [0, 0.3],
    "rho": [0.5, 0.95],
    "alpha": [0.6, 0.9],
}


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def module_of(optimizer):
    return torch.nn.ParameterList(params_of(optimizer))


class Program:
    """Each public method is one operation that a training script might perform."""

    def __init__(self, target, name, arguments, seed, folder):
        self.random, self.folder = random.Random(f"{name} {arguments} {seed}"), folder
        self.target, self.name, self.arguments = target, name, arguments
        self.limit = self.random.choice([None, 2.0])
        values = [self._values() for _ in range(3)]
        self.ours = self._make_ours([target.param(v) for v in values])
        self.theirs = self._make_theirs([CPU.param(v) for v in values])

    def _values(self, shape=None):
        shape = self.random.choice(SHAPES) if shape is None else shape
        return randn(*shape, seed=self.random.getrandbits(32), dtype=torch.float64)

    def _make_ours(self, params):
        return self.target.optimizer(self.name, params, max_grad_norm=self.limit, **self.arguments)

    def _make_theirs(self, params):
        return torch_class(self.name)(params, **self.arguments)

    def _bare_groups(self):
        return [{"params": group["params"]} for group in self.ours.param_groups]

    def _pairs(self):
        return list(zip(params_of(self.ours), params_of(self.theirs), strict=True))

    def step(self, missing=0.0):
        for p, q in self._pairs():
            grad = None if self.random.random() < missing else self._values(p.shape)
            p.grad, q.grad = None if grad is None else self.target.tensor(grad), grad
        if self.limit:
            torch.nn.utils.clip_grad_norm_(params_of(self.theirs), self.limit)
        for optimizer in (self.ours, self.theirs):
            optimizer.step()
            optimizer.zero_grad()

    def step_with_missing_gradients(self):
        self.step(missing=0.5)

    def change_a_hyperparameter(self):
        index = self.random.randrange(len(self.ours.param_groups))
        group = self.theirs.param_groups[index]
        key = self.random.choice([key for key in NEW_VALUES if key in group])
        group[key] = self.ours.param_groups[index][key] = self.random.choice(NEW_VALUES[key])

    def change_the_momentum(self):
        if self.name == "SGD":  # torch's other rules cannot start theirs late.
            momentum = self.random.choice([0, 0.5])
            for group in (*self.ours.param_groups, *self.theirs.param_groups):
                group["momentum"] = momentum

    def change_the_limit(self):
        self.limit = self.ours.max_grad_norm = self.random.choice([None, 0.5, 2.0])

    def add_a_group(self):
        values, lr = self._values(), self.random.choice(NEW_VALUES["lr"])
        self.ours.add_param_group({"params": [self.target.param(values)], "lr": lr})
        self.theirs.add_param_group({"params": [q := CPU.param(values)], "lr": lr})
        self.theirs.state.update(self._make_theirs([q]).state)  # Adagrad's, made when it is built.

    def replace_data(self):
        p, q = self.random.choice(self._pairs())
        values = self._values(p.shape[::-1]).permute(list(reversed(range(p.dim()))))
        p.data, q.data = self.target.tensor(values), values

    def replace_state(self):
        p, q = self.random.choice(self._pairs())
        if keys := sorted(self.ours.state.get(p, {}).keys() & self.theirs.state.get(q, {}).keys()):
            key = self.random.choice(keys)
            value = self.theirs.state[q][key]
            # Growing an unsigned moment, or shrinking a mean, keeps a variance positive.
            value = self.theirs.state[q][key] = value * (0.5 if key == "grad_avg" else 2)
            self.ours.state[p][key] = value.clone()

    def reset_state(self):
        p, q = self.random.choice(self._pairs())
        self.ours.state.pop(p, None)
        self.theirs.state.pop(q, None)
        self.theirs.state.update(self._make_theirs([q]).state)

    def duplicate(self):
        self.ours = self.random.choice([copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])(
            self.ours
        )

    def rebuild_from_the_groups(self):
        old, self.ours = self.ours, type(self.ours)(self.ours.param_groups, **self.ours.defaults)
        self.ours.state.update(old.state)

    def resume(self):
        saved = self.random.choice(
            [self.ours.state_dict, self.ours.export_state_dict, self.theirs.state_dict]
        )()
        self.ours = self._make_ours(self._bare_groups())
        self.ours.load_state_dict(through_a_file(saved))

    def resume_in_torch(self):
        saved = through_a_file(self.ours.export_state_dict())
        self.theirs.load_state_dict(saved)
        for q in params_of(self.theirs):
            if not self.theirs.state.get(q):
                self.theirs.state.update(self._make_theirs([q]).state)

    def resume_distributed(self):
        """The loader knows only the state that the new optimizer makes in a first step."""
        self.step()
        momenta = [group.get("momentum") for group in self.ours.param_groups]
        if any(bool(momentum) != bool(self.arguments.get("momentum")) for momentum in momenta):
            return
        if not self.arguments.get("momentum") and any(
            "momentum_buffer" in entry for entry in self.theirs.state.values()
        ):
            return
        layout = StateDictOptions(flatten_optimizer_state_dict=self.random.random() < 0.5)
        source = self.random.choice([self.ours, self.theirs])
        folder = self.folder / str(self.random.getrandbits(64))
        saved = get_optimizer_state_dict(module_of(source), source, options=layout)
        dcp.save(saved, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        self.ours = self._make_ours(self._bare_groups())
        model = module_of(self.ours)
        weights = copy.deepcopy(model.state_dict())
        loaded = get_optimizer_state_dict(model, self.ours, options=layout)
        dcp.load(loaded, checkpoint_id=folder)
        set_optimizer_state_dict(model, self.ours, loaded, options=layout)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


OPERATIONS = [name for name in vars(Program) if not name.startswith("_")]
STEPS = ["step", "step_with_missing_gradients"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@each_rule(TORCH_RULES)
@pytest.mark.parametrize("seed", range(8))
def test_random_programs_agree_with_torch(name, arguments, seed, tmp_path):
    program = Program(CPU if seed % 4 else NUMPY, name, arguments, seed, tmp_path)
    history = program.random.choices(OPERATIONS + 3 * STEPS, k=60)
    for done, operation in enumerate(history, 1):
        getattr(program, operation)()
        for ours, theirs in zip(params_of(program.ours), params_of(program.theirs), strict=True):
            assert torch.allclose(ours, theirs, rtol=1e-9, atol=1e-9), history[:done]
