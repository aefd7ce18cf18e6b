"""`state_device="cpu"`, alone and inside backward."""

import copy
import io
import pickle

import pytest
import torch

from gpuopt.arrays import pinned
from gpuopt.optim.backward import buckets
from tests.gpu.hardware import BUSY_CYCLES, captured, waiting_is_an_error, warm_up
from tests.step.test_in_backward import make, train
from tests.support.cases import FORMATS, each_format, each_rule
from tests.support.cudamock import IS_ACTIVE
from tests.support.runs import params_of, randn, raw, run, set_grads, snapshot

SHAPES = [(40, 64), (3, 32), (7,), (0,)]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)


def build(target, name="AdamW", dtype=torch.float32, shapes=SHAPES, **arguments):
    params = [target.param(randn(*shape), dtype) for shape in shapes]
    return target.optimizer(name, params, **{"state_device": "cpu"} | arguments)


def pair(*positional, **arguments):
    """With state on the host, and on the GPU."""
    return [build(*positional, **arguments, state_device=place) for place in ("cpu", None)]


def in_flight(optimizer, step):
    set_grads(optimizer, step)
    if not IS_ACTIVE:
        torch.cuda._sleep(BUSY_CYCLES)
    optimizer.step()
    return optimizer


def places(optimizer):
    entry = optimizer.state[params_of(optimizer)[0]]
    return {key: "pinned" if x.is_pinned() else x.device.type for key, x in entry.items()}


@each_format()
def test_every_format_gets_the_bits_of_state_on_the_gpu(gpu_target, dtype, options):
    ours, theirs = pair(gpu_target, "AdamW", dtype, max_grad_norm=1.0, **options)
    assert snapshot(run(ours, 2)) == snapshot(run(theirs, 2))
    assert places(ours) == dict.fromkeys(places(theirs), "pinned") | {"step": "cuda"}


@each_rule(
    [
        ("NAdam", {}),
        ("Adagrad", {"initial_accumulator_value": 0.5, "state_dtype": "8bit"}),
        ("Lamb", {}),
        ("Prodigy", {}),
        ("TransformersAdafactor", {"beta1": 0.9}),
        ("Muon", {}),
    ]
)
def test_the_other_rules_do_too(gpu_target, name, arguments):
    ours, theirs = pair(gpu_target, name, torch.bfloat16, SHAPES[:2], **arguments)
    assert snapshot(run(ours, 2)) == snapshot(run(theirs, 2))
    small = {"step", "mu_product", "exp_avg_sq_row", "exp_avg_sq_col", "RMS"}
    assert places(ours) == {key: "cuda" if key in small else "pinned" for key in places(theirs)}


def test_a_skipped_step_changes_nothing_and_a_steady_one_does_not_wait(gpu_target):
    optimizer = run(build(gpu_target, max_grad_norm=1.0), 1)
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad.fill_(torch.nan)
    with waiting_is_an_error():
        optimizer.step()
    assert snapshot(optimizer) == before and optimizer.skipped_steps == 1


def test_strided_weights_and_state_are_staged(gpu_target):
    def trained(place):
        params = [gpu_target.param(randn(8, 64))[:, ::2].detach(), gpu_target.param(randn(8, 4))]
        optimizer = run(gpu_target.optimizer("AdamW", params, state_device=place), 1)
        params[1].data = params[1].data.T.contiguous().T
        return snapshot(run(optimizer, 2, 1))

    assert trained("cpu") == trained(None)


def saved_and_read(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 30_000  # Not the slabs.
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"][0]


READERS = {
    "state": lambda o: o.state[params_of(o)[0]],
    "a file": saved_and_read,
    "an export": lambda o: o.export_state_dict()["state"][0],
    "master weights": lambda o: {"weight": o.get_master_weights()[0]},
    "a copy": lambda o: copy.deepcopy(o).state_dict()["state"][0],
    "a pickle": lambda o: pickle.loads(pickle.dumps(o)).state_dict()["state"][0],
}


@pytest.mark.parametrize("reader", READERS)
def test_reading_the_state_waits_for_the_kernels(gpu_target, reader):
    def read(optimizer):
        found = READERS[reader](in_flight(run(optimizer, 1), 1))
        return {key: raw(found[key]) for key in sorted(found)}

    ours, theirs = pair(gpu_target, "AdamW", torch.bfloat16, master_weights=True)
    assert read(ours) == read(theirs)


@pytest.mark.parametrize("state_dtype", ["float32", "8bit"])
def test_a_load_waits_and_takes_no_new_memory(gpu_target, state_dtype):
    ours, theirs = pair(gpu_target, state_dtype=state_dtype)
    saved = run(build(gpu_target, state_device=None), 3).state_dict()
    addresses = [x.data_ptr() for x in run(ours, 1).state[params_of(ours)[0]].values() if x.ndim]
    run(theirs, 1)
    for optimizer in (ours, theirs):
        in_flight(optimizer, 1).load_state_dict(saved)
    assert snapshot(run(ours, 1)) == snapshot(run(theirs, 1))
    assert [x.data_ptr() for x in ours.state[params_of(ours)[0]].values() if x.ndim] == addresses


def test_state_moves_when_the_keyword_changes_or_it_is_replaced(gpu_target):
    ours, theirs = (run(optimizer, 1) for optimizer in pair(gpu_target))
    entry = ours.state[params_of(ours)[0]]
    entry["exp_avg"] = entry["exp_avg"].clone()  # Pageable, which a kernel must not see.
    for step, place in enumerate(["cpu", None, "cpu"], 1):
        for group in ours.param_groups:
            group["state_device"] = place
        in_flight(ours, step)
    assert snapshot(ours) == snapshot(run(theirs, 3, 1)) and places(ours)["exp_avg"] == "pinned"


def test_dropped_state_is_not_reused_under_a_kernel(gpu_target):
    ours, theirs = (run(optimizer, 1) for optimizer in pair(gpu_target))
    params = params_of(in_flight(ours, 1))
    del ours
    scribbled = [torch.ones(1 << 16, dtype=torch.uint8, pin_memory=True) for _ in range(8)]
    assert [*map(raw, params)] == [*map(raw, params_of(run(theirs, 1, 1)))]
    assert all(x.eq(1).all() for x in scribbled)


def test_the_arena_wastes_little_and_gives_all_back(gpu_target):
    def held():
        return sum(end - start for start, end in pinned._ranges.items())

    before, shapes = held(), [(33, 1024)] * 20  # torch would pin nearly twice as much.
    optimizer = run(build(gpu_target, "SGD", shapes=shapes, momentum=0.9), 1)
    assert held() - before < 1.2 * 20 * 33 * 4096
    del optimizer
    assert held() <= before


@pytest.mark.parametrize("in_backward", [False, True])
def test_too_little_pinned_memory_loses_nothing(gpu_target, monkeypatch, in_backward):
    model, optimizer = make(gpu_target, state_device="cpu", step_in_backward=in_backward)
    before, empty = snapshot(optimizer), torch.empty

    def refusing(*positional, pin_memory=False, **keywords):
        if pin_memory:
            raise torch.AcceleratorError("CUDA error: out of memory")
        return empty(*positional, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", refusing)
        patch.setattr(pinned, "_slabs", type(pinned._slabs)())
        with pytest.raises(torch.OutOfMemoryError, match="pinned host memory"):
            train(model, optimizer)
    assert snapshot(optimizer) == before
    optimizer.zero_grad()
    assert train(model, optimizer) == train(*make(gpu_target))


def test_a_graph_replays_it_also_after_a_load(gpu_target):
    ours, theirs = (
        run(optimizer, 1) for optimizer in pair(gpu_target, lr=torch.tensor(0.1, device="cuda"))
    )
    saved = copy.deepcopy(theirs.state_dict())
    for optimizer in (ours, theirs):
        replay = captured(optimizer.step)
        replay()
        optimizer.load_state_dict(saved)
        replay()
    assert snapshot(ours) == snapshot(theirs)


@pytest.mark.parametrize("reentrant", [None, True])
def test_it_combines_with_a_step_inside_backward(gpu_target, reentrant):
    dtype, options = FORMATS["bf16-8bit"]
    both = {"state_device": "cpu", "step_in_backward": True}
    ours, theirs = (
        train(*make(gpu_target, "AdamW", dtype, reentrant, **options, **keywords))
        for keywords in (both, {})
    )
    assert ours == theirs


def test_a_step_inside_backward_follows_each_gradients_stream(gpu_target):
    def trained(flag):
        params = [gpu_target.param(randn(8, 32, seed=k)) for k in range(3)]
        optimizer = gpu_target.optimizer("AdamW", params, step_in_backward=flag)
        streams, main = [torch.cuda.Stream() for _ in params], torch.cuda.current_stream()
        for _ in range(2):
            losses = []
            for param, stream in zip(params, streams, strict=True):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    losses.append(param.sin().sum())
                main.wait_stream(stream)
            sum(losses).backward()
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert trained(True) == trained(False)


def test_a_graph_captures_the_step_inside_backward(gpu_target):
    def trained(flag):
        rate = torch.tensor(0.1, device="cuda")
        model, optimizer = make(gpu_target, lr=rate, step_in_backward=flag, state_device="cpu")

        def step():
            model.layers[1](model.layers[0](model.table.weight)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        warm_up(step)
        replay = captured(step)
        replay()
        replay()
        return snapshot(optimizer)

    assert trained(True) == trained(False)


def test_a_loss_scaler_is_found_from_the_gpus_thread(gpu_target):
    model, _optimizer = make(gpu_target, step_in_backward=True)
    scaler = torch.amp.GradScaler()
    with pytest.raises(RuntimeError, match="loss scaler"):
        scaler.scale(model(0)).backward()
