"""`split` and `transposed`: each part moves as the plain matrix that it stands for would."""

import pytest

from gpuopt.optim import Muon
from gpuopt.optim.muon import iteration, stepping
from tests.support.cases import each_format
from tests.support.runs import assert_close, params_of, randn, run, set_grads, snapshot
from tests.support.targets import CPU

WEIGHTS = {
    "equal parts": ((48, 32), {"split": (16, 16, 16)}),
    "grouped queries": ((48, 32), {"split": [32, 8, 8]}),
    "Conv1D": ((16, 64), {"transposed": True}),
    "a narrowing Conv1D": ((64, 32), {"transposed": True}),
    "a fused Conv1D": ((16, 96), {"split": (32, 32, 32), "transposed": True}),
    "experts": ((5, 12, 8), {"split": (6, 6), "matrices": "stacked"}),
    "transposed experts": (
        (5, 8, 12),
        {"split": (5, 7), "matrices": "stacked", "transposed": True},
    ),
    "a fused convolution": ((12, 8, 2, 2), {"split": (8, 4), "matrices": "flattened"}),
    "a transposed convolution": ((3, 32, 2, 2), {"matrices": "flattened", "transposed": True}),
}


@pytest.fixture(autouse=True)
def exact_and_in_small_waves(monkeypatch):
    monkeypatch.setattr(iteration, "dtype_for", lambda device, arithmetic: arithmetic)
    monkeypatch.setattr(stepping, "CPU_WAVE", 256)
    monkeypatch.setattr(stepping, "GPU_WAVE", 256)


def matrices_in(tensor, split=None, transposed=False, matrices=None):
    weights = tensor.detach().cpu().double()
    weights = weights.unbind() if matrices == "stacked" else [weights]
    weights = [(w.transpose(0, 1) if transposed else w).flatten(1) for w in weights]
    return [part.clone() for w in weights for part in w.split(split or len(w))]


def moved_beside_plain_matrices(optimizer, keywords):
    """Each matrix before and after, and as it should be."""
    (param,) = params_of(optimizer)
    starts = matrices_in(param, **keywords)
    plain = Muon([x.clone() for x in starts], lr=0.5, backend="numpy")
    for step in range(3):
        set_grads(optimizer, step)
        for q, grad in zip(params_of(plain), matrices_in(param.grad, **keywords), strict=True):
            q.grad = grad
        optimizer.step()
        plain.step()
    found = matrices_in(optimizer.get_master_weights()[0], **keywords)
    return zip(starts, found, params_of(plain), strict=True)


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("permuted", [False, True])
def test_each_part_moves_as_a_plain_matrix(target, weight, permuted):
    shape, keywords = WEIGHTS[weight]
    values = randn(*shape).movedim(1, -1).contiguous().movedim(-1, 1) if permuted else randn(*shape)
    values = values.T.contiguous().T if permuted and len(shape) == 2 else values
    optimizer = target.optimizer("Muon", [{"params": [target.param(values)], **keywords}], lr=0.5)
    for _, found, expected in moved_beside_plain_matrices(optimizer, keywords):
        assert_close(found, expected, 5e-5)


@pytest.mark.parametrize("weight", WEIGHTS)
@each_format("fp32-8bit", "bf16", "bf16-8bit", "bf16-master", "fp16")
def test_in_every_format(weight, dtype, options):
    shape, keywords = WEIGHTS[weight]
    optimizer = Muon([CPU.param(randn(*shape) / 4, dtype)], lr=0.5, **keywords, **options)
    for start, found, expected in moved_beside_plain_matrices(optimizer, keywords):
        assert (found - expected).norm() < 0.04 * (expected - start).norm()


def test_they_are_saved_but_not_exported():
    shape, keywords = WEIGHTS["a fused Conv1D"]
    saver = run(Muon([CPU.param(randn(*shape))], **keywords), 1)
    loader = Muon([CPU.param(params_of(saver)[0])])
    loader.load_state_dict(saver.state_dict())
    assert snapshot(run(loader, 1, 1)) == snapshot(run(saver, 1, 1))
    with pytest.raises(ValueError, match=r"split=.* or transposed=True"):
        saver.export_state_dict()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"split": (3, 3)}, r"parameter 0 of group 0 .* 4 outputs, but split=\(3, 3\) has 6"),
        ({"split": (2, 2), "transposed": True}, "6 outputs"),
        ({"split": 2}, "list the sizes"),
        ({"split": (4, 0)}, "list the sizes"),
        ({"split": (2.0, 2.0)}, "list the sizes"),
        ({"split": (2, 2), "algorithm": "adamw"}, "no option split"),
    ],
)
def test_a_bad_split_is_named(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        Muon([{"params": [CPU.param(randn(4, 6))], **keywords}])
