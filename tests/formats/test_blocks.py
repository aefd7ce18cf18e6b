"""8-bit state of tensors that are dense, but not in C order."""

import numpy as np
import pytest
import torch

import gpuopt
from tests.support.runs import params_of, randn, run, set_grads, snapshot
from tests.support.targets import CPU

SHAPE, TO_CHANNELS_LAST = (5, 64, 3, 3), (0, 2, 3, 1)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def adam(target, values, **options):
    return target.optimizer("Adam", [target.param(values)], lr=0.1, state_dtype="8bit", **options)


def assert_same_state(actual, expected):
    exported = (optimizer.export_state_dict()["state"] for optimizer in (actual, expected))
    torch.testing.assert_close(*exported, rtol=0, atol=1e-5)  # Another block, other subnormals.


@pytest.mark.parametrize("master", [False, True])
def test_channels_last_gets_the_bits_of_its_own_memory_order(target, master):
    values = channels_last(randn(*SHAPE).bfloat16())
    ours = adam(target, values, master_weights=master)
    plain = adam(target, values.permute(TO_CHANNELS_LAST), master_weights=master)
    (p,), (q,) = params_of(ours), params_of(plain)
    for step in range(3):
        set_grads(ours, step)
        q.grad = p.grad.permute(TO_CHANNELS_LAST).contiguous()
        ours.step()
        plain.step()
    assert torch.equal(p.permute(TO_CHANNELS_LAST), q)
    for key in ("exp_avg_codes", "exp_avg_sq_scales"):
        assert torch.equal(ours.state[p][key].permute(TO_CHANNELS_LAST), plain.state[q][key])


def test_a_steady_step_stages_nothing(monkeypatch):
    optimizer = run(adam(CPU, channels_last(randn(*SHAPE))), 1)
    (p,) = params_of(optimizer)
    p.grad = channels_last(p.grad)
    monkeypatch.setattr("gpuopt.dispatch.planning.Admitted", None)
    optimizer.step()
    assert optimizer.state[p]["step"] == 2


def test_a_file_that_keeps_no_memory_order_resumes_to_the_bit(target):
    first = run(adam(target, channels_last(randn(*SHAPE))), 2)
    saved, second = first.state_dict(), adam(target, params_of(first)[0])
    saved["state"] = {0: {key: x.contiguous() for key, x in saved["state"][0].items()}}
    second.load_state_dict(saved)
    assert snapshot(run(second, 1, first=2)) == snapshot(run(first, 1, first=2))


@pytest.mark.parametrize("layouts", [(channels_last, torch.clone), (torch.clone, channels_last)])
def test_a_checkpoint_moves_between_layouts(target, layouts):
    first, second = (adam(target, layout(randn(*SHAPE))) for layout in layouts)
    second.load_state_dict(run(first, 2).state_dict())
    assert_same_state(second, first)


@pytest.mark.parametrize(
    "layouts", [(channels_last, torch.Tensor.contiguous), (torch.clone, channels_last)]
)
def test_a_model_and_its_state_may_change_layout_between_steps(target, layouts):
    before, after = layouts
    moved, loaded = run(adam(target, before(randn(*SHAPE))), 2), adam(target, after(randn(*SHAPE)))
    (p,), (q,) = params_of(moved), params_of(loaded)
    loaded.load_state_dict(moved.state_dict())
    p.data = after(p.data)
    q.data.copy_(p)
    moved.state[p] = {key: after(x) if x.ndim == 4 else x for key, x in moved.state[p].items()}
    for optimizer in (moved, loaded):
        (own,) = params_of(optimizer)
        own.grad = after(target.tensor(randn(*SHAPE, seed=9)))
        optimizer.step()
    assert snapshot(moved) == snapshot(loaded)


def test_a_fortran_array_goes_through_a_file(tmp_path):
    def optimizer():
        w = np.zeros((64, 5), np.float32, order="F")
        return gpuopt.Optimizer(
            gpuopt.rules.Adagrad(initial_accumulator_value=2), w, state_dtype="8bit"
        )

    first, second = optimizer(), optimizer()
    first.step(randn(64, 5).numpy() * np.logspace(-3, 3, 5, dtype=np.float32))
    first.save(tmp_path / "state")
    second.load(tmp_path / "state")
    assert first.state_dtypes() == "8bit"
    np.testing.assert_equal(second.state.entries, first.state.entries)


def test_muon_steps_a_channels_last_filter_in_8_bits(target):
    def stepped(state_dtype):
        p = target.param(channels_last(torch.zeros(SHAPE)))
        run(target.optimizer("Muon", [p], matrices="flattened", state_dtype=state_dtype), 3)
        return p.detach()

    narrow, wide = stepped("8bit"), stepped("float32")
    assert 0 < (narrow - wide).norm() < 0.03 * wide.norm()


def test_a_sparse_gradient_needs_a_contiguous_table():
    p = CPU.param(torch.zeros(32, 64).T)
    p.grad = torch.ones(64, 32).to_sparse(1)
    with pytest.raises(ValueError, match=r"gradient of parameter 0.*must be contiguous"):
        CPU.optimizer("Adagrad", [p], state_dtype="8bit").step()
