"""gpuopt.Optimizer, gpuopt.init and gpuopt.step."""

import copy
import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import gpuopt
from gpuopt import arrays, rules
from gpuopt.spec.formats import numpy_dtype
from tests.support.cases import each_format
from tests.support.runs import ROOT, randn, raw, run, snapshot
from tests.support.targets import CPU

host_backend = pytest.mark.parametrize("backend", ["cpu", "numpy"])


class Foreign:
    """An array of some other library: it speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def as_numpy(tensor):
    return arrays.to_numpy(tensor.detach().clone())


@each_format()
@pytest.mark.parametrize(
    "wrap", [as_numpy, lambda tensor: Foreign(tensor.detach().clone())], ids=["numpy", "dlpack"]
)
def test_arrays_get_the_bits_that_gpuopt_optim_gives(dtype, options, wrap):
    tensors = [CPU.param(randn(3, 32), dtype), CPU.param(randn(5), dtype)]
    params = {"a": {"w": wrap(tensors[0])}, "b": [wrap(tensors[1])]}
    ours = gpuopt.Optimizer(rules.AdamW(), params, max_grad_norm=1.0, **options)
    theirs = CPU.optimizer("AdamW", tensors, max_grad_norm=1.0, **options)
    for step, lr in enumerate([0.1, 0.03]):
        ours.lr = theirs.param_groups[0]["lr"] = lr
        run(theirs, 1, first=step)
        ours.step({"b": (wrap(tensors[1].grad),), "a": {"w": wrap(tensors[0].grad)}})
    masters = ours.get_master_weights()
    assert [masters["a"]["w"].tobytes(), masters["b"][0].tobytes()] == [
        raw(w) for w in theirs.get_master_weights()
    ]
    for entry, expected in zip(ours.state.entries, snapshot(theirs), strict=True):
        assert all(value.tobytes() == expected[key] for key, value in entry.items())
    assert ours.grad_norm == theirs.grad_norm.item()


@host_backend
def test_the_functional_form_takes_new_rules_arrays_and_keywords(backend):
    rule, w = rules.SGD(lr=0.5, momentum=0.5), np.ones(3, np.float32)
    state = gpuopt.init(rule, w, backend=backend)
    gpuopt.step(rule, w, np.ones(3), state)  # float64 gradients, as NumPy code often makes.
    moved = w.copy()
    gpuopt.step(dataclasses.replace(rule, lr=np.array(1.0)), moved, np.ones(3), state)
    gpuopt.step(rule, moved, np.full(3, np.nan), state, max_grad_norm=1.0)
    assert (w.tolist(), moved.tolist()) == ([0.5] * 3, [-1.0] * 3)
    assert (state.backend, state.skipped_steps) == (backend, 1)


@host_backend
def test_scalars_missing_gradients_and_odd_memory(backend):
    base = np.arange(6.0)
    unaligned = np.zeros(17, np.uint8)[1:].view(np.float64)
    params = {
        "bias": np.array(2.0),
        "frozen": [np.ones(2)],
        "reversed": base[::-2],
        "unaligned": unaligned,
    }
    optimizer = gpuopt.Optimizer(rules.SGD(lr=0.25, momentum=0.5), params, backend=backend)
    grads = {
        "bias": 2 * params["bias"],
        "frozen": None,
        "reversed": np.broadcast_to(4.0, 3),
        "unaligned": np.ones(2),
    }
    optimizer.step(grads)
    assert (params["bias"], base.tolist(), unaligned.tolist()) == (
        1,
        [0, 0, 2, 2, 4, 4],
        [-0.25] * 2,
    )
    assert (params["frozen"][0] == 1).all()


def test_immutable_arrays_are_refused_with_a_pointer_to_jax():
    import jax.numpy as jnp

    frozen = np.ones(3)
    frozen.flags.writeable = False
    for array in (jnp.ones(3), Foreign(frozen)):
        with pytest.raises((TypeError, ValueError), match=r"params\[0\] is .*gpuopt\.jax"):
            gpuopt.Optimizer(rules.SGD(), [array])
    w = np.ones(3)
    gpuopt.Optimizer(rules.SGD(lr=0.5), [w]).step([Foreign(frozen)])
    assert (w == 0.5).all()


def trained(dtype, options, steps=2):
    dtype = numpy_dtype(str(dtype).removeprefix("torch."))
    params = {"w": np.linspace(-1, 1, 96).reshape(3, 32).astype(dtype), "b": np.ones((), dtype)}
    return advance(gpuopt.Optimizer(rules.AdamW(lr=0.01), params, seed=5, **options), steps)


def advance(optimizer, steps=1):
    for _ in range(steps):
        optimizer.step({key: w * w - w.dtype.type(0.25) for key, w in optimizer.params.items()})
    return optimizer


def bits(optimizer):
    entries = [
        {key: value.tobytes() for key, value in entry.items()} for entry in optimizer.state.entries
    ]
    return entries, {key: w.tobytes() for key, w in optimizer.params.items()}


@each_format()
def test_a_saved_run_resumes_to_the_bit_without_pickle(tmp_path, dtype, options):
    first = trained(dtype, options)
    first.save(tmp_path / "state")
    assert all(
        array.dtype != object for array in np.load(tmp_path / "state", allow_pickle=False).values()
    )
    second = gpuopt.Optimizer(
        rules.AdamW(), copy.deepcopy(dict(reversed(first.params.items()))), **options
    )
    second.load(tmp_path / "state")
    third = copy.deepcopy(first)
    assert bits(advance(second, 2)) == bits(advance(first, 2)) == bits(advance(third, 2))


def test_files_of_format_1_still_open():
    """The files in tests/data must never be regenerated."""
    path, options = (
        ROOT / "tests/data/format-1.npz",
        {"state_dtype": "8bit", "master_weights": True},
    )
    loaded = gpuopt.Optimizer(rules.AdamW(), trained(torch.bfloat16, options).params, **options)
    loaded.load(path)
    assert (loaded.rule, loaded.state.options.seed) == (rules.AdamW(lr=0.01), 5)
    assert {
        f"{position}.{key}": value.tobytes()
        for position, entry in enumerate(loaded.state.entries)
        for key, value in entry.items()
    } == {name: x.tobytes() for name, x in np.load(path).items() if name != "header"}


def test_a_pickle_of_the_first_release_still_opens():
    saved = pickle.loads((ROOT / "tests/data/format-1-arrays.pickle").read_bytes())
    optimizer = saved["optimizer"]
    np.testing.assert_equal(optimizer.state_dict(), saved["state"])
    optimizer.step({"w": np.ones((2, 32), np.float32)})
    np.testing.assert_equal(optimizer.get_master_weights(), saved["next_weights"])


def test_bad_checkpoints_are_named_and_nothing_is_loaded(tmp_path):
    optimizer = trained(torch.float32, {})
    before, path = bits(optimizer), tmp_path / "state.npz"
    others = {
        "is of SGD": gpuopt.Optimizer(rules.SGD(), optimizer.params),
        "amsgrad=True": gpuopt.Optimizer(rules.AdamW(amsgrad=True), optimizer.params),
        r"params\['b'\] is only in the optimizer": gpuopt.Optimizer(
            rules.AdamW(), {"w": np.ones(2)}
        ),
        r"params\['w'\] has shape \(2,\)": gpuopt.Optimizer(
            rules.AdamW(), {"w": np.ones(2), "b": np.ones(())}
        ),
    }
    for message, other in others.items():
        other.save(path)
        with pytest.raises(ValueError, match=message):
            optimizer.load(path)
    for contents in (path.read_bytes()[:-40], b"", b"text"):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=r"state\.npz is not a whole gpuopt checkpoint"):
            optimizer.load(path)
    assert bits(optimizer) == before


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    optimizer, path = trained(torch.float32, {}), tmp_path / "state.npz"
    optimizer.save(path)
    old = path.read_bytes()
    monkeypatch.setattr(np, "savez", None)
    with pytest.raises(TypeError):
        advance(optimizer).save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (old, [path])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_mode(tmp_path, mode):
    (path := tmp_path / "state.npz").touch()
    path.chmod(mode)
    trained(torch.float32, {}).save(path)
    assert path.stat().st_mode & 0o777 == mode


def test_master_weights_are_set_and_formats_shown():
    w, exact = (
        np.zeros((2, 32), ml_dtypes.bfloat16),
        np.linspace(0, 1, 64, dtype=np.float32).reshape(2, 32),
    )
    optimizer = gpuopt.Optimizer(rules.Adam(), {"w": w}, master_weights=True, state_dtype="8bit")
    optimizer.set_master_weights({"w": exact})
    assert np.array_equal(optimizer.get_master_weights()["w"], exact)
    assert np.array_equal(w, exact.astype(w.dtype))
    assert optimizer.state_dtypes() == {"w": "8bit"}


def test_a_new_rule_starts_its_own_count():
    w = np.zeros(1)
    optimizer = gpuopt.Optimizer(rules.SGD(0), w)
    for _ in range(50):
        optimizer.step(np.ones(1))
    optimizer.rule = rules.Adam(1.0)
    optimizer.step(np.ones(1))
    assert w == pytest.approx(-1)


@pytest.mark.parametrize("between", [rules.SGD(0), rules.Adagrad(0), rules.RMSprop(0)], ids=repr)
def test_going_back_to_a_rule_does_not_inherit_the_others_count(between):
    w = np.zeros(1, ml_dtypes.bfloat16)
    optimizer = gpuopt.Optimizer(rules.Adam(0.1), w, master_weights=True, state_dtype="float32")
    for rule, steps in ((rules.Adam(0.1), 3), (between, 1000), (rules.Adam(0.1), 1)):
        optimizer.rule = rule
        for _ in range(steps):
            optimizer.step(np.ones(1))
    assert optimizer.get_master_weights() == pytest.approx(-0.4)


def test_a_step_that_raises_under_a_new_rule_keeps_the_old_state():
    optimizer = gpuopt.Optimizer(rules.Adam(), np.zeros(1))
    optimizer.step(np.ones(1))
    optimizer.rule = rules.SGD()
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step(np.ones(2))
    assert optimizer.state.entries[0]["exp_avg"] == pytest.approx(0.1)


def test_a_load_keeps_an_array_rate():
    optimizer = gpuopt.Optimizer(rules.SGD(rate := np.array(0.5)), np.zeros(1))
    saved, rate[...] = optimizer.state_dict(), 9
    optimizer.load_state_dict(saved)
    assert optimizer.lr is rate
    assert rate == 0.5


def test_a_load_into_a_read_only_rate_changes_nothing():
    optimizer = gpuopt.Optimizer(rules.Adam(np.broadcast_to(0.5, ())), np.zeros(1))
    saved = optimizer.state_dict()
    optimizer.step(np.ones(1))
    with pytest.raises(ValueError, match="lr is a read-only array"):
        optimizer.load_state_dict(saved)
    assert optimizer.state.entries[0]["step"] == 1


def test_an_unknown_keyword_is_blamed_on_what_was_called():
    rule, w = rules.SGD(), np.ones(1)
    with pytest.raises(TypeError, match=r"^Optimizer\b.*'max_norm'"):
        gpuopt.Optimizer(rule, w, max_norm=1)
    with pytest.raises(TypeError, match=r"^gpuopt\.step\b.*'max_norm'"):
        gpuopt.step(rule, w, w, gpuopt.init(rule, w), max_norm=1)


def test_a_load_does_not_truncate_a_rate_into_integers():
    saved = gpuopt.Optimizer(gpuopt.rules.SGD(lr=0.1), np.ones(3)).state_dict()
    optimizer = gpuopt.Optimizer(gpuopt.rules.SGD(lr=np.array(1)), np.ones(3))
    with pytest.raises(ValueError, match="lr is an array of integers"):
        optimizer.load_state_dict(saved)
    assert optimizer.lr == 1
