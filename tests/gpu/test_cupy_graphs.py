"""CUDA graphs around a step on CuPy arrays, whose allocator knows nothing of graphs."""

import cupy
import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import rules
from tests.frontends.test_arrays import Foreign
from tests.gpu.hardware import captured_by_cupy
from tests.support.runs import randn, run
from tests.support.targets import CUPY


@pytest.fixture(autouse=True)
def side_stream():
    with cupy.cuda.Stream(non_blocking=True):
        yield


def replay_among_bystanders(replay):
    """They take whatever memory has been freed."""
    bystanders = [cupy.full(100, 7, "f") for _ in range(50)]
    replay()
    assert all((x.get() == 7).all() for x in bystanders)


def with_momentum(w, **arguments):
    rule = rules.SGD(lr=cupy.array(0.0), momentum=0.5, **arguments)
    return gpuopt.Optimizer(rule, w)


def test_a_replay_after_a_load_resumes():
    w, grad = cupy.zeros(100, "f"), cupy.ones(100, "f")
    optimizer = with_momentum(w, weight_decay=(decay := cupy.array(0.0)))
    optimizer.step(grad)
    optimizer.lr.fill(1)
    saved = optimizer.state_dict()
    optimizer.lr.fill(0)
    decay.fill(3)
    optimizer.step(8 * grad)
    replay = captured_by_cupy(lambda: optimizer.step(grad))
    optimizer.load_state_dict(saved)
    replay_among_bystanders(replay)
    assert (w.get() == -1.5).all() and optimizer.rule.weight_decay is decay and decay == 0
    assert optimizer.state_dict()["state"][""]["step"] == 2


STAGED = {
    "strided gradient": lambda: (cupy.zeros(100, "f"), cupy.ones(200, "f")[::2]),
    "float64 gradient": lambda: (cupy.zeros(100, "f"), cupy.ones(100, "d")),
    "strided weights": lambda: (cupy.zeros(200, "f")[::2], cupy.ones(100, "f")),
}


@pytest.mark.parametrize("case", STAGED)
def test_staged_copies_stay_alive(case):
    w, grad = STAGED[case]()
    optimizer = with_momentum(w)
    optimizer.step(grad)
    optimizer.lr.fill(1)
    replay = captured_by_cupy(lambda: optimizer.step(grad))
    grad.fill(2)
    replay_among_bystanders(replay)
    assert (w.get() == -2.5).all()


def test_a_graph_keeps_its_tables_through_later_steps():
    w, grad = cupy.zeros(100, "f"), cupy.ones(100, "f")
    optimizer = gpuopt.Optimizer(rules.SGD(cupy.array(1.0)), w)
    optimizer.step(grad)
    replay = captured_by_cupy(lambda: optimizer.step(grad))
    for size in (2, 4):  # Each uploads another table.
        optimizer.step(cupy.full(100, size, "f"))
    for _ in range(20):
        np.frombuffer(cupy.cuda.alloc_pinned_memory(200), np.uint8)[:] = 0
    replay_among_bystanders(replay)
    assert (w.get() == -8).all()


def test_a_gradient_that_the_graph_computes_stays_alive():
    w = cupy.ones(1600, "f")
    optimizer = gpuopt.Optimizer(rules.SGD(cupy.array(0.25, "e")), w, max_grad_norm=1e9)
    optimizer.step(2 * w)
    seen = []

    def step():
        optimizer.step(2 * w)
        seen.extend([optimizer.grad_norm, optimizer.skipped_steps])

    replay_among_bystanders(captured_by_cupy(step))
    assert (w.get() == 0.25).all() and seen == [40, 0]


def test_the_state_of_a_replaced_rule_stays_alive():
    w, grad = cupy.zeros(100, "f"), cupy.ones(100, "f")
    optimizer = with_momentum(w)
    optimizer.step(grad)
    replay = captured_by_cupy(lambda: optimizer.step(grad))
    optimizer.rule = rules.Lion()
    optimizer.step(grad)
    replay_among_bystanders(replay)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: np.zeros(1), "step of a parameter on cpu"),
        (lambda: torch.zeros(1, device="cuda"), "current streams differ"),
        (lambda: Foreign(torch.zeros(1, device="cuda")), r"params\[1\] is of another library"),
    ],
    ids=["numpy", "torch", "foreign"],
)
def test_what_a_graph_would_miss_is_refused(other, message):
    params, grads = ([cupy.zeros(1, "f"), other()] for _ in range(2))
    optimizer = gpuopt.Optimizer(rules.SGD(cupy.array(1.0)), params)
    optimizer.step(grads)
    with pytest.raises((RuntimeError, TypeError), match=message):
        captured_by_cupy(lambda: optimizer.step(grads))
    assert [entry["step"].item() for entry in optimizer.state.entries] == [1, 1]


def test_a_hyperparameter_on_the_host_is_refused():
    w = cupy.zeros(1)
    optimizer = with_momentum(w, weight_decay=np.array(0.1))
    optimizer.step(grad := cupy.ones(1))
    with pytest.raises(RuntimeError, match="needs weight_decay as a tensor of cupy on cuda:0"):
        captured_by_cupy(lambda: optimizer.step(grad))


@pytest.mark.parametrize("capturer", ["cupy", "torch"])
def test_copies_that_are_staged_in_another_librarys_capture_stay_alive(capturer):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), cupy.cuda.Stream.from_external(stream):
        params = [torch.zeros(100, device="cuda"), cupy.zeros(100, "f")]
        grads = [torch.ones(200, device="cuda")[::2], cupy.ones(200, "f")[::2]]
        optimizer = gpuopt.Optimizer(rules.SGD(torch.tensor(1.0, device="cuda")), params)
        optimizer.step(grads)
        if capturer == "cupy":
            replay = captured_by_cupy(lambda: optimizer.step(grads))
        else:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                optimizer.step(grads)
            replay = graph.replay
        tensors = [torch.full((100,), 7.0, device="cuda") for _ in range(200)]
        replay_among_bystanders(replay)
        assert (torch.stack(tensors) == 7).all() and [p[0].item() for p in params] == [-2, -2]


def test_a_load_that_would_miss_the_graphs_format_is_refused():
    rule, w = rules.SGD(cupy.array(1.0), momentum=0.5), cupy.zeros(100, "f")
    state, grad = gpuopt.init(rule, w), cupy.ones(100, "f")
    gpuopt.step(rule, w, grad, state, state_dtype="bfloat16")
    captured_by_cupy(lambda: gpuopt.step(rule, w, grad, state, state_dtype="bfloat16"))
    with pytest.raises(ValueError, match="holds the state of params in another format"):
        state.load_state_dict(rule, w, state.state_dict(rule))


@pytest.mark.skipif(
    not hasattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph"),
    reason="this torch cannot tell whose capture it is",
)
@pytest.mark.parametrize("name", ["Muon", "Lamb", "Prodigy"])
def test_a_step_with_torchs_temporaries_is_refused_in_cupys_capture(name):
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        optimizer = run(CUPY.optimizer(name, [CUPY.param(randn(4, 8))], lr=CUPY.tensor(0.1)), 2)
        with pytest.raises(RuntimeError, match=f"Only torch.cuda.graph can capture {name}"):
            captured_by_cupy(optimizer.step)
