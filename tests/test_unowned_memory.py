"""Native code writes memory that other code owns, and may free, fake or reinterpret."""

import weakref

import pytest
import torch

from gpuopt.arrays import torch_fields
from tests.support.runs import assert_params_close, randn, run, set_grads, yardstick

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
    ((_, engine),) = optimizer._dispatcher._engines.values()
    update = engine.update

    def update_after_another_thread_ran():
        optimizer.state[p]["exp_avg"] = torch.zeros_like(p)
        alive.append(old() is not None)
        update()

    monkeypatch.setattr(engine, "update", update_after_another_thread_ran)
    optimizer.step()
    assert alive == [True]
    assert old() is None
