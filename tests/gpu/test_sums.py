"""The rules with sums on a GPU: graphs, the host's waits, and tensors on several devices."""

import pytest
import torch

from tests.gpu.hardware import LAST_GPU, captured, waiting_is_an_error
from tests.gpu.test_graphs import assert_replays_follow
from tests.step import test_prodigy
from tests.support.cases import each_format
from tests.support.runs import params_of, randn, run
from tests.support.targets import CPU

each_rule = pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Adafactor", {"lr": 0.1}),
        ("TransformersAdafactor", {"beta1": 0.5}),  # It has no rate to give as a tensor.
        ("Prodigy", {"lr": 1.0, "d0": 0.01, "use_bias_correction": True, "growth_rate": 2.0}),
        ("AdamW", {"lr": 0.1, "weight_decay": 0.5, "cautious_weight_decay": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)


def make(target, name, arguments, dtype=torch.float32, **options):
    shapes = [(70, 96)], [(5,), (4, 2, 3, 3)]
    groups = [{"params": [target.param(randn(*s), dtype) for s in own]} for own in shapes]
    rate = {"lr": target.tensor(arguments["lr"])} if "lr" in arguments else {}
    return target.optimizer(name, groups, **arguments | rate, max_grad_norm=1.0, **options)


@each_rule
@each_format("fp32", "bf16-8bit")
def test_replays_follow_eager_steps_and_a_load(gpu_target, name, arguments, dtype, options):
    eager, graphed = (run(make(gpu_target, name, arguments, dtype, **options), 2) for _ in range(2))
    replay = captured(graphed.step)
    assert_replays_follow(eager, graphed, replay)
    graphed.load_state_dict(run(eager, 2, 20).state_dict())
    for p, q in zip(params_of(graphed), params_of(eager), strict=True):
        p.detach().copy_(q.detach())
    assert_replays_follow(eager, graphed, replay)
    if name == "Prodigy":
        assert test_prodigy.estimate(graphed) == test_prodigy.estimate(eager)
        assert graphed.param_groups[1]["k"] == 10


@each_rule
def test_no_step_waits_once_its_kernels_are_checked(gpu_target, name, arguments):
    first, second = (make(gpu_target, name, arguments) for _ in range(2))
    run(first, 1)
    for p, q in zip(params_of(second), params_of(first), strict=True):
        p.grad = q.grad
    with waiting_is_an_error():
        for _ in range(3):
            second.step()
    assert second.state[params_of(second)[0]]["step"] == 3


def test_prodigy_has_one_estimate_for_all_devices():
    devices = ["cuda:0", "cpu", f"cuda:{LAST_GPU}", "cuda:0"]
    shapes = test_prodigy.SHAPES[: len(devices)]
    params = [randn(*shape).to(device) for shape, device in zip(shapes, devices, strict=True)]
    spread = test_prodigy.Prodigy(params, d0=0.01)
    together = test_prodigy.make(CPU, shapes=shapes)
    test_prodigy.assert_follows(test_prodigy.run(spread, 3), test_prodigy.run(together, 3))
