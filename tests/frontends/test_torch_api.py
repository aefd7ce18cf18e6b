"""gpuopt.optim as a drop-in for torch.optim."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler

import gpuopt.optim
from tests.support.runs import (
    assert_params_close,
    params_of,
    python,
    randn,
    run,
    set_grads,
    snapshot,
    yardstick,
)
from tests.support.targets import CPU

NAMES = [rule.__name__ for rule in gpuopt.rules.RULES if hasattr(torch.optim, rule.__name__)]


@pytest.mark.parametrize("name", NAMES)
def test_signatures_and_defaults_are_torchs(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters
        for module in (gpuopt.optim, torch.optim)
    )
    assert [(p.name, p.default, p.kind) for p in ours.values()][: len(theirs)] == [
        (p.name, p.default, p.kind) for p in theirs.values()
    ]
    rule = vars(getattr(gpuopt.rules, name)())
    assert all(rule[key] == p.default for key, p in theirs.items() if key in rule)
    ours, theirs = (getattr(m, name)([CPU.param([1.0])]) for m in (gpuopt.optim, torch.optim))
    assert ours.defaults == theirs.defaults
    (saved,), (expected,) = (optimizer.state_dict()["param_groups"] for optimizer in (ours, theirs))
    assert saved == {"capturable": {}} | expected


def test_torchs_own_inputs_and_error_inputs():
    valid, invalid = map(int, python("-m", "tests.scripts.optim_db").stdout.split()[-2:])
    assert valid > 150
    assert invalid > 50


def test_groups_schedulers_and_added_groups(target):
    def train(optimizer, extra):
        optimizer.add_param_group(
            {"params": [extra], "weight_decay": 0.5, "amsgrad": True, "maximize": True}
        )
        scheduler = lr_scheduler.OneCycleLR(optimizer, max_lr=[0.1, 0.3], total_steps=8)
        for step in range(5):
            run(optimizer, 1, first=step)
            scheduler.step()
        return optimizer

    ours = train(target.optimizer("AdamW", [target.param(randn(9))]), target.param(randn(4)))
    theirs = train(yardstick("AdamW", [randn(9)]), torch.nn.Parameter(randn(4).double()))
    assert_params_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_tensor_hyperparameters_are_read_at_each_step(target, dtype):
    lr, betas = target.tensor([0.5], dtype), (target.tensor(0.5, dtype), target.tensor(0.75, dtype))
    ours = target.optimizer("Adam", [target.param(randn(9))], lr=lr, betas=betas)
    theirs = yardstick("Adam", [randn(9)])
    for step in range(3):
        theirs.param_groups[0].update(lr=lr.item(), betas=(betas[0].item(), betas[1].item()))
        run(ours, 1, first=step)
        run(theirs, 1, first=step)
        lr.mul_(0.5)
        betas[1].sub_(0.125)
    assert_params_close(ours, theirs)


def test_closures_and_hooks(target):
    p, calls = target.param([2.0]), []
    optimizer = target.optimizer("SGD", [p], lr=0.25)
    optimizer.register_step_pre_hook(lambda *_: calls.append(p.item()))
    optimizer.register_step_post_hook(lambda *_: calls.append(p.item()))

    def closure():
        loss = (p * p).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == 4
    assert calls == [2, 1]


def test_hooks_run_once_for_a_subclass_made_after_its_base():
    CPU.optimizer("Adam", [CPU.param([1.0])])
    optimizer, calls = CPU.optimizer("AdamW", [CPU.param([1.0])]), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    optimizer.step()
    assert calls == [1]


def test_formats_are_set_per_group_and_may_change(target):
    params = [target.param(randn(2, 32), torch.bfloat16) for _ in range(2)]
    optimizer = target.optimizer(
        "Adam",
        [
            {"params": params[:1]},
            {"params": params[1:], "state_dtype": "8bit", "master_weights": True},
        ],
    )
    run(optimizer, 1)
    assert list(optimizer.state_dtypes().values()) == ["bfloat16", "8bit"]
    assert ["master_low_bits" in optimizer.state[p] for p in params] == [False, True]
    before = optimizer.export_state_dict()["state"][1]["exp_avg"]
    optimizer.param_groups[1].update(state_dtype="float32", master_weights=False, betas=(0.5, 0.5))
    run(optimizer, 1)
    assert optimizer.state[params[1]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert torch.equal(optimizer.state[params[1]]["exp_avg"], (before + params[1].grad) / 2)


def test_adagrad_shares_its_sums():
    p = CPU.param([1.0])
    optimizer = CPU.optimizer("Adagrad", [p], initial_accumulator_value=3)
    optimizer.share_memory()
    shared, p.grad = optimizer.state[p]["sum"], torch.ones(1)
    optimizer.step()
    assert shared.is_shared()
    assert shared.item() == 4


@pytest.mark.parametrize("tensor_rate", [False, True])
def test_a_compiled_training_step_is_exact_and_compiles_once(target, tensor_rate):
    def train(compile):
        p = target.param(randn(6))
        optimizer = target.optimizer(
            "AdamW", [p], lr=target.tensor(0.1) if tensor_rate else 0.1, max_grad_norm=1.0
        )
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 10)

        def train_step(x):
            (p * x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        torch.compiler.reset()
        train_step = torch.compile(train_step, backend="aot_eager") if compile else train_step
        for step in range(4):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                train_step(target.tensor(randn(6, seed=step)))
            scheduler.step()
        return snapshot(optimizer)

    assert train(compile=True) == train(compile=False)


def test_a_steady_step_calls_no_torch_operation():
    optimizer = run(
        CPU.optimizer(
            "AdamW",
            [CPU.param(randn(64, 32), torch.bfloat16)],
            max_grad_norm=1.0,
            state_dtype="8bit",
        ),
        1,
    )
    set_grads(optimizer, 1)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()] == ["Optimizer.step#AdamW.step"]
    assert optimizer.state[params_of(optimizer)[0]]["step"] == 2


def test_schedulers_that_end_just_below_zero(target):
    optimizer = target.optimizer("Adam", [target.param(randn(3))])
    optimizer.param_groups[0]["lr"] = -4.7e-20  # LinearLR(end_factor=0, total_iters=100)
    run(optimizer, 1)
    assert torch.equal(optimizer.get_master_weights()[0].cpu(), randn(3))
    optimizer.param_groups[0]["lr"] = -1.4e-4  # OneCycleLR, after its last step
    optimizer.load_state_dict(optimizer.export_state_dict())


def test_plain_state_written_over_8bit_state_is_used(target):
    p = target.param(randn(2, 32))
    optimizer = run(target.optimizer("Adam", [p], state_dtype="8bit"), 2)
    optimizer.state[p].update(exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p))
    before, p.grad = p.detach().clone(), torch.zeros_like(p)
    optimizer.step()
    assert torch.equal(p, before)


def test_frozen_integer_parameters_and_user_state_are_carried_along():
    params = [CPU.param([1.0]), torch.nn.Parameter(torch.ones(2, dtype=torch.int8), False)]
    optimizer = CPU.optimizer("Adagrad", params)
    optimizer.state[params[0]]["average"] = torch.ones(1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[params[0]]["average"] == 1
    optimizer.load_state_dict(torch.optim.Adagrad(params).state_dict())
    optimizer.set_master_weights(optimizer.get_master_weights())
    assert list(optimizer.state_dtypes().values()) == ["float32"]


def test_master_weights_may_be_each_others_parameters():
    a, b = CPU.param([1.0]), CPU.param([2.0])
    CPU.optimizer("SGD", [a, b]).set_master_weights([b, a])
    assert (a.item(), b.item()) == (2, 1)


def test_keywords_written_into_every_group_take_effect():
    groups = [{"params": [CPU.param([0.0])], "max_grad_norm": 1.0} for _ in range(2)]
    optimizer = run(CPU.optimizer("SGD", groups, max_grad_norm=1.0), 1)
    optimizer.max_grad_norm, groups[0]["momentum"] = 2.0, 0.5
    assert run(optimizer, 1).max_grad_norm == 2
    for group in groups:
        group.update(max_grad_norm=3.0, seed=4)
    assert (run(optimizer, 1).max_grad_norm, optimizer.options.seed) == (3, 4)


def test_state_made_under_inference_mode_can_be_written_later():
    with torch.inference_mode():
        optimizer = run(CPU.optimizer("Adam", [p := CPU.param([1.0])]), 1)
    assert not optimizer.state[p]["exp_avg"].is_inference()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Lion", "Lamb", "Prodigy", "Adafactor", "Muon"])
def test_every_group_says_that_it_is_capturable_but_no_checkpoint_does(name):
    params = [torch.nn.Parameter(torch.ones(2, 2)) for _ in range(2)]
    second = {"params": params[1:]} | ({"algorithm": "adamw"} if name == "Muon" else {})
    optimizer = getattr(gpuopt.optim, name)([{"params": params[:1]}, second])
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert [group["capturable"] for group in optimizer.param_groups] == [True, True]
    assert [group["capturable"] for group in saved["param_groups"]] == [{}, {}]


def test_8bit_moments_can_be_zeroed_under_torchs_keys_but_not_read():
    param = torch.nn.Parameter(torch.ones(2, 32))
    param.grad = torch.ones(2, 32)
    (optimizer := gpuopt.optim.AdamW([param], state_dtype="8bit")).step()
    entry = optimizer.state[param]
    entry["exp_avg"].zero_()
    exported = optimizer.export_state_dict()["state"][0]
    assert not exported["exp_avg"].any() and exported["exp_avg_sq"].all()
    assert "exp_avg" not in entry and type(optimizer.state_dict()["state"][0]) is dict
    with pytest.raises(AttributeError, match="8 bits"):
        entry["exp_avg_sq"].mean()
