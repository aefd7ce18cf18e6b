"""Native code writes memory that other code owns, and may free, fake or reinterpret."""

import weakref

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from gpuopt.arrays import torch_fields
from tests.support.cases import each_format
from tests.support.runs import assert_params_close, randn, run, set_grads, snapshot, yardstick
from tests.support.targets import CPU, NUMPY

PLACES = ["weight", "grad", "exp_avg", "step"]


def tensor_at(optimizer, p, place):
    return {"weight": p, "grad": p.grad, **optimizer.state[p]}[place]


@pytest.fixture(params=["located", "described"])
def either_reader(request, monkeypatch):
    """A torch whose fields cannot be located is read through Python."""
    assert torch_fields.locate() is not None
    if request.param == "described":
        monkeypatch.setattr(torch_fields, "locate", lambda: None)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("offset", "kept"), [(0, 0), (4096, 0), (4096, 64)])
def test_freed_or_shrunk_storage_is_named(target, either_reader, place, offset, kept):
    p = target.param(randn(100))
    optimizer = run(target.optimizer("Adam", [p]), 1)
    tensor = tensor_at(optimizer, p, place)
    base = torch.cat([tensor.new_zeros(offset), tensor.detach().reshape(-1)])
    tensor.data = base[offset:].view(tensor.shape)
    optimizer.step()
    base.untyped_storage().resize_(kept)
    try:
        with pytest.raises(TypeError, match=r"parameter 0 .* has had its storage freed or shrunk"):
            optimizer.step()
    finally:
        base.untyped_storage().resize_(base.nbytes)  # Or a failure's report would crash on it.


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_lazily_negated_or_conjugated_view_keeps_its_sign(target, either_reader, place, dtype):
    p = target.param(randn(100, dtype=dtype))
    optimizer, reference = target.optimizer("Adam", [p], lr=0.1), yardstick("Adam", [p], lr=0.1)
    run(optimizer, 1)
    set_grads(optimizer, 1)
    tensor = tensor_at(optimizer, p, place)
    flip = torch.conj if tensor.is_complex() else torch._neg_view
    tensor.data.copy_(flip(tensor.data.clone()))
    tensor.data = flip(tensor.data)  # The same object, address and values as before.
    assert tensor.is_conj() or tensor.is_neg()
    optimizer.step()
    run(optimizer, 1, first=2)
    assert_params_close(optimizer, run(reference, 3))


def test_state_that_is_replaced_during_a_step_outlives_it(target, monkeypatch):
    p = target.param(randn(100))
    optimizer = run(target.optimizer("Adam", [p]), 1)
    old, alive = weakref.ref(optimizer.state[p]["exp_avg"]), []
    (engine,) = optimizer._dispatcher.engines.values()
    update = engine.run

    def update_after_another_thread_ran(stage):
        optimizer.state[p]["exp_avg"] = torch.zeros_like(p)
        alive.append(old() is not None)
        update(stage)

    monkeypatch.setattr(engine, "run", update_after_another_thread_ran)
    optimizer.step()
    assert alive == [True]
    assert old() is None


@each_format("fp32", "bf16-8bit", "bf16-master")
def test_fake_parameters_get_fake_state_of_the_real_size(dtype, options):
    def state_layout():
        model = torch.nn.Linear(64, 8, dtype=dtype)
        optimizer = CPU.optimizer("AdamW", model.parameters(), max_grad_norm=1.0, **options)
        for _ in range(2):
            model(torch.ones(2, 64, dtype=dtype)).sum().backward()
            optimizer.step()
        return [{k: (v.dtype, v.shape) for k, v in e.items()} for e in optimizer.state.values()]

    real = state_layout()
    with FakeTensorMode():
        assert state_layout() == real


def under_fake_mode(step):
    with FakeTensorMode(allow_non_fake_inputs=True):
        step(None)


TRACERS = {
    "make_fx": lambda step: make_fx(step)(torch.ones(1)),
    "pre-dispatch": lambda step: make_fx(step, pre_dispatch=True)(torch.ones(1)),
    "functionalize": lambda step: torch.func.functionalize(step)(torch.ones(1)),
    "fake": under_fake_mode,
}
if hasattr(torch.jit, "trace"):  # torch 2.16 has none.
    TRACERS["jit.trace"] = lambda step: torch.jit.trace(step, torch.ones(1))


@pytest.mark.filterwarnings("ignore:.*jit.trace")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_tracer_that_would_miss_the_step_is_refused(target, tracer, steps_before):
    optimizer = run(target.optimizer("Adam", [target.param(randn(9))]), steps_before)
    set_grads(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="A gpuopt step cannot run under"):
        TRACERS[tracer](lambda x: optimizer.step() or x)
    assert snapshot(optimizer) == before


def test_a_mode_that_only_watches_does_not_stop_the_step(target):
    p = target.param(randn(9))
    optimizer, reference = target.optimizer("Adam", [p], lr=0.1), yardstick("Adam", [p], lr=0.1)
    with FlopCounterMode(display=False):
        run(optimizer, 2)
    assert_params_close(optimizer, run(reference, 2))


@pytest.mark.parametrize("host", [CPU, NUMPY], ids=["cpu", "numpy"])
def test_a_graph_capture_refuses_parameters_on_the_host(host, monkeypatch):
    optimizer = run(host.optimizer("Adam", [host.param(randn(9))], lr=torch.tensor(0.1)), 1)
    before = snapshot(optimizer)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="cannot capture"):
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        optimizer._update()
    assert snapshot(optimizer) == before


def test_a_rate_whose_storage_was_freed_is_refused():
    optimizer = CPU.optimizer("SGD", [CPU.param(randn(3))], lr=(lr := torch.tensor(0.1)))
    lr.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage freed"):
        run(optimizer, 1)


def test_fake_state_can_be_saved():
    with FakeTensorMode():
        p = torch.ones(3, requires_grad=True)
        optimizer = CPU.optimizer("SGD", [p], momentum=0.9)
        p.grad = torch.ones(3)
        optimizer.step()
        assert optimizer.state_dict()["state"][0]["momentum_buffer"].shape == (3,)
