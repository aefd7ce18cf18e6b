"""Loading, converting and exporting state: the same values, in a fixed scratch."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.profiler import profile

import gpuopt
from gpuopt import extension, rules
from gpuopt.optim import AdamW, Lion
from gpuopt.spec import encodings
from gpuopt.spec.rule import Coding
from gpuopt.state import tiles
from gpuopt.state.blocks import Blocks
from tests.support.cases import FORMATS, each_format
from tests.support.runs import params_of, randn, raw, run, snapshot
from tests.support.targets import CPU


def stepped(shapes=((64, 96), (7,)), dtype=torch.float32, steps=1, kind=AdamW, **options):
    return run(kind([CPU.param(randn(*shape), dtype) for shape in shapes], **options), steps)


def addresses(optimizer):
    return [x.data_ptr() for entry in optimizer.state.values() for x in entry.values() if x.ndim]


def peak_bytes(work):
    """Of torch's allocator and NumPy's together."""
    tracemalloc.start()
    with profile(profile_memory=True) as profiler:
        work()
        in_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return in_numpy + max(np.cumsum([0, *changes]))


@pytest.mark.parametrize("saved_as", ["float32", "bfloat16", "8bit"])
@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16", "8bit"])
def test_a_load_and_an_export_need_a_fixed_scratch(saved_as, state_dtype):
    shape = 4096, 2560
    saved = stepped([shape], state_dtype=saved_as).state_dict()
    optimizer = stepped([shape], state_dtype=state_dtype)
    assert peak_bytes(lambda: optimizer.load_state_dict(saved)) < 4e6
    assert 0 <= peak_bytes(optimizer.export_state_dict) - 8 * np.prod(shape) < 4e6


@each_format("fp32", "bf16-8bit", "bf16-master")
def test_a_load_overwrites_state_that_nothing_else_holds(dtype, options):
    saver, loader = (stepped(dtype=dtype, steps=steps, **options) for steps in (3, 1))
    before = addresses(loader)
    loader.load_state_dict(saver.state_dict())
    assert addresses(loader) == before
    torch.testing.assert_close(*(list(o.state.values()) for o in (loader, saver)), rtol=0, atol=0)


def test_an_optimizer_keeps_the_arrays_of_its_own_state_dict():
    optimizer = stepped()
    before = addresses(optimizer), snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert (addresses(optimizer), snapshot(optimizer)) == before


HOLDERS = {
    "a state dict": (lambda o: o.state_dict(), lambda held: held["state"][0]["exp_avg"]),
    "the state": (lambda o: o.state, lambda held: next(iter(held.values()))["exp_avg"]),
    "a tensor": (lambda o: o.state[params_of(o)[0]]["exp_avg"], lambda held: held),
    "a view": (lambda o: o.state[params_of(o)[0]]["exp_avg"].detach(), lambda held: held),
    "a storage": (
        lambda o: o.state[params_of(o)[0]]["exp_avg"].untyped_storage(),
        lambda held: torch.empty(0).set_(held),
    ),
    "NumPy": (lambda o: np.from_dlpack(o.state[params_of(o)[0]]["exp_avg"]), torch.from_numpy),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_load_leaves_alone_what_the_user_still_holds(holder):
    hold, read = HOLDERS[holder]
    held = hold(loader := stepped())
    before = raw(read(held))
    loader.load_state_dict(stepped(steps=3).state_dict())
    assert raw(read(held)) == before != snapshot(loader)[0]["exp_avg"]


@pytest.mark.parametrize("bad", [torch.zeros(8), FakeTensorMode().from_tensor(torch.zeros(7))])
def test_a_fault_in_the_last_entry_leaves_the_first_as_it_was(bad):
    saved, loader = stepped(steps=3).state_dict(), stepped()
    saved["state"][1]["exp_avg_sq"], before = bad, snapshot(loader)
    with pytest.raises((TypeError, ValueError), match="exp_avg_sq"):
        loader.load_state_dict(saved)
    assert snapshot(loader) == before


def test_arrays_are_overwritten_unless_they_are_held():
    def optimizer(steps):
        made = gpuopt.Optimizer(rules.AdamW(), [np.ones((4, 32), "f"), np.ones(3, "f")])
        for _ in range(steps):
            made.step([np.ones((4, 32), "f"), np.ones(3, "f")])
        return made

    loader, saved = optimizer(1), optimizer(3).state_dict()
    address, held = loader.state.entries[0]["exp_avg"].ctypes.data, loader.state.entries[1]
    before = copy.deepcopy(held)
    loader.load_state_dict(saved)
    assert loader.state.entries[0]["exp_avg"].ctypes.data == address
    np.testing.assert_equal((held, loader.state_dict()), (before, saved))


def wild(shape, seed):
    """Of every size, and with what is out of range."""
    values = randn(*shape, seed=seed) * (40 * randn(*shape, seed=seed + 1)).clamp(-100, 80).exp()
    odd = torch.tensor([0.0, -0.0, 1e-42, 3e38, torch.inf, torch.nan])
    values.view(-1)[: 97 * len(odd) : 97] = odd
    return values


@pytest.mark.parametrize("isa", extension.native.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [AdamW, Lion])
def test_the_codes_are_those_of_the_reference(isa, dtype, kind, monkeypatch):
    monkeypatch.setenv("GPUOPT_CPU_ISA", isa)
    optimizer = stepped([(37, 64)], kind=kind, state_dtype="8bit")
    mean, square = wild((37, 64), 0).to(dtype), wild((37, 64), 2).abs().flip(0).to(dtype)
    entry = {"step": 1, "exp_avg": mean} | ({"exp_avg_sq": square} if kind is AdamW else {})
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: entry}})
    flat = {key: x.float().numpy().reshape(-1) for key, x in entry.items() if key != "step"}
    if kind is AdamW:
        flat["exp_avg"] = encodings.mean_to_encode(*flat.values())
    floats = kind(params_of(optimizer), state_dtype="float32")
    floats.load_state_dict(optimizer.state_dict())
    for slot in kind.rule_type().slots:
        codes, scales = encodings.encode_8bit(
            flat[slot.key], Coding(slot.coding), encodings.HALFWAY
        )
        found = snapshot(optimizer)[0]
        assert (found[slot.codes_key], found[slot.scales_key]) == (
            codes.tobytes(),
            scales.tobytes(),
        )
        decoded = floats.state_dict()["state"][0][slot.key].reshape(-1)
        np.testing.assert_equal(decoded.numpy(), encodings.decode_8bit(codes, scales, slot.coding))


LAYOUTS = {
    "a matrix": lambda: randn(9, 160),
    "transposed": lambda: randn(96, 64).T,
    "filters": lambda: randn(6, 32, 3, 3),
    "channels_last": lambda: randn(6, 64, 3, 3).to(memory_format=torch.channels_last),
    "experts": lambda: randn(2, 5, 96),
    "a ragged vector": lambda: randn(1_000_013),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("chain", [("bf16-master", "bf16-8bit"), ("bf16-8bit", "bf16")], ids=str)
def test_tiles_change_no_bit(target, layout, chain, monkeypatch):
    def converted():
        dtype, options = FORMATS[chain[0]]
        saver = run(AdamW([CPU.param(LAYOUTS[layout]().contiguous(), dtype)], **options), 1)
        found = []
        for options in (FORMATS[name][1] for name in chain):
            loader = AdamW([target.param(LAYOUTS[layout](), dtype)], **options)
            loader.load_state_dict(saver.state_dict())
            exported = loader.export_state_dict()["state"][0].values()
            found += [snapshot(loader), [*map(raw, (*exported, *loader.get_master_weights()))]]
        return found

    whole = converted()
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 99_000 if "vector" in layout else 70)
    assert converted() == whole


@pytest.mark.parametrize(("code_count", "scale_count"), [(64, 4), (128, 2)])
def test_encoding_writes_nothing_past_arrays_that_are_too_short(code_count, scale_count):
    codes, scales = np.zeros(128, np.uint8), np.zeros(4, np.uint8)
    blocks = Blocks(codes[:code_count], scales[:scale_count], Coding.SIGNED, None, 1)
    with pytest.raises(ValueError, match="could not broadcast"):
        blocks.write((slice(0, 128),), np.ones(128, np.float32))
    assert not codes[code_count:].any()
    assert not scales[scale_count:].any()
