"""Sparse gradients, as nn.Embedding(sparse=True) makes them."""

import pytest
import torch

from tests.support.cases import each_format, each_rule
from tests.support.runs import (
    assert_close,
    assert_params_close,
    params_of,
    randn,
    raw,
    yardstick,
)
from tests.support.targets import CPU

DAMPED_MOMENTUM = "SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "maximize": True}
ADAGRAD = "Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2}
SPARSE_RULES = [
    ("SGD", {"lr": 0.1}),
    DAMPED_MOMENTUM,
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ADAGRAD,
    ("SparseAdam", {"lr": 0.1, "eps": 0.01}),
]
LOOKUPS = [[3, 0, 3, 8, 3], [], [8, 1, 1]]


def look_up(table, rows, step):
    table.grad = None
    found = torch.nn.functional.embedding(
        torch.tensor(rows, dtype=torch.long, device=table.device), table, sparse=True
    )
    found.backward((randn(*found.shape, seed=step) * 16).round().div(16).to(found))


@each_rule(SPARSE_RULES)
@pytest.mark.parametrize("width", [1, 150, 600])
def test_torchs_results_with_repeated_rows_beside_a_dense_parameter(target, name, arguments, width):
    params = [target.param(randn(9, width)), target.param(randn(7))]
    ours = target.optimizer(name, params, **arguments)
    sparse = yardstick(name, params[:1], **arguments)
    dense = yardstick("Adam" if name == "SparseAdam" else name, params[1:], **arguments)
    (table,), (bias,) = params_of(sparse), params_of(dense)
    for step, rows in enumerate(LOOKUPS):
        for p in (params[0], table):
            look_up(p, rows, step)
        for p in (params[1], bias):
            p.grad = randn(7, seed=step).to(p)
        before = raw(params[0].grad._values())
        for optimizer in (ours, sparse, dense):
            optimizer.step()
        assert raw(params[0].grad._values()) == before
    assert_close(params[0], table)
    assert_close(params[1], bias)


@each_format()
@each_rule([DAMPED_MOMENTUM, ADAGRAD])
def test_sparse_equals_dense_to_the_bit_in_every_format(target, dtype, options, name, arguments):
    def train(densify):
        p = target.param(randn(9, 64), dtype)
        optimizer = target.optimizer(name, [p], max_grad_norm=1.0, **arguments, **options)
        for step, rows in enumerate(LOOKUPS):
            look_up(p, rows, step)
            p.grad = p.grad.to_dense() if densify else p.grad
            optimizer.step()
        values = [
            *optimizer.get_master_weights(),
            *optimizer.export_state_dict()["state"][0].values(),
        ]
        return [raw(x) for x in values], optimizer.grad_norm.item()

    assert train(densify=False) == train(densify=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_other_sparse_forms_and_a_change_to_dense(target, dtype):
    p = target.param(randn(3, 4, 5, dtype=dtype).transpose(0, 1))
    ours, theirs = target.optimizer("Adagrad", [p], lr=0.1), yardstick("Adagrad", [p], lr=0.1)
    for step, sparse_dims in enumerate([1, 3, 0, 2]):
        grad = randn(4, 3, 5, seed=step, dtype=dtype) * (randn(4, 3, 1, seed=step) > 0)
        p.grad = target.tensor(grad).to_sparse(sparse_dims) if sparse_dims else target.tensor(grad)
        params_of(theirs)[0].grad = grad.to(params_of(theirs)[0].dtype)
        ours.step()
        theirs.step()
    assert_params_close(ours, theirs)


@each_rule(SPARSE_RULES)
def test_checkpoints_move_both_ways_with_torch(name, arguments):
    def train(optimizer, steps):
        for step in steps:
            look_up(params_of(optimizer)[0], [step, 4, 4], step)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer

    whole = train(yardstick(name, [randn(9, 3)], **arguments), range(3))
    first = train(yardstick(name, [randn(9, 3)], **arguments), [0])
    ours = CPU.optimizer(name, params_of(first), **arguments)
    ours.load_state_dict(first.state_dict())
    first.load_state_dict(train(ours, [1]).export_state_dict())
    assert_params_close(train(first, [2]), whole)


def test_a_non_finite_sparse_gradient_skips_the_step(target):
    p = target.param(torch.ones(9, 3))
    look_up(p, [2, 2], 0)
    p.grad._values()[1, 1] = float("inf")
    optimizer = target.optimizer("SparseAdam", [p], max_grad_norm=1.0)
    optimizer.step()
    assert (p == 1).all()
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("AdamW", {}, "use SparseAdam"),
        ("RMSprop", {}, "use SparseAdam"),
        ("Adadelta", {}, "use SparseAdam"),
        ("SGD", {"weight_decay": 0.1}, "weight_decay"),
    ],
)
def test_other_rules_refuse_and_name_the_alternative(name, arguments, message):
    p = CPU.param(torch.ones(9, 3))
    look_up(p, [1], 0)
    with pytest.raises(RuntimeError, match=message):
        CPU.optimizer(name, [p], **arguments).step()


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_outside_the_table_is_refused(index):
    p = CPU.param(torch.ones(9, 3))
    p.grad = torch.sparse_coo_tensor([[index]], torch.ones(1, 3), (9, 3), check_invariants=False)
    with pytest.raises(ValueError, match="outside its 9 rows"):
        CPU.optimizer("SGD", [p]).step()


def test_decay_switched_on_later_is_refused_too():
    p = CPU.param(torch.ones(9, 3))
    look_up(p, [1], 0)
    optimizer = CPU.optimizer("SGD", [p])
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(RuntimeError, match="weight_decay"):
        optimizer.step()
