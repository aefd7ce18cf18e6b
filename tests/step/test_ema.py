"""EMA on all backends: against diffusers' EMAModel, and through the calls of its scripts."""

import copy
import gc
import inspect
import math
import pickle
import sys

import pytest
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.training_utils import EMAModel

from gpuopt.optim import EMA
from tests.backends.test_launches import recording
from tests.frontends.test_checkpoints import through_a_file
from tests.support.runs import assert_close, python, randn, raw
from tests.support.targets import CPU

SHAPES = [(40, 130), (3, 32), (7,), (), (0,)]
SCHEDULES = [
    {},
    {"decay": 0.3},
    {"decay": 0.1, "min_decay": 0.35, "update_after_step": 2},
    {"use_ema_warmup": True},
    {"use_ema_warmup": True, "inv_gamma": 3, "power": 0.75, "update_after_step": 3, "decay": 0.4},
]


def model(target, dtype=torch.float32, shapes=SHAPES):
    return [target.param(randn(*shape), dtype) for shape in shapes]


def make(target, params, **arguments):
    return target.optimizer("EMA", params, **arguments)


def train(params, step):
    """New weights that depend only on the step and the shapes, and are exact in every dtype."""
    for k, p in enumerate(params):
        values = (randn(*p.shape, seed=1000 * step + k + 1) * 32).round().clamp(-127, 127)
        p.detach().copy_(values / 32 if p.is_floating_point() else values)


def run(ema, params, steps, first=0):
    for step in range(first, first + steps):
        train(params, step)
        ema.step(iter(params))
    return ema


def snapshot(ema):
    saved = ema.state_dict()
    return saved | {"shadow_params": [(s.dtype, raw(s)) for s in saved["shadow_params"]]}


def assert_shadows_close(ours, theirs):
    for actual, expected in zip(ours.shadow_params, theirs.shadow_params, strict=True):
        assert_close(actual, expected)


def test_it_takes_diffusers_arguments():
    ours, theirs = (
        [(p.name, p.default) for p in arguments if p.kind is p.POSITIONAL_OR_KEYWORD]
        for arguments in (inspect.signature(kind).parameters.values() for kind in (EMA, EMAModel))
    )
    assert ours == theirs


def test_it_needs_no_diffusers():
    script = "import sys, torch, gpuopt.optim; p = [torch.ones(1, requires_grad=True)]"
    script += "; gpuopt.optim.EMA(p).step(p); print('diffusers' in sys.modules)"
    assert python("-c", script).stdout.strip() == "False"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("arguments", SCHEDULES, ids=str)
def test_it_equals_diffusers(target, dtype, arguments):
    params, twins = model(target, dtype), model(CPU, torch.float64)
    ours, theirs = make(target, params, **arguments), EMAModel(twins, **arguments)
    assert (ours.cur_decay_value, ours.optimization_step) == (None, 0)
    for step in range(8):
        run(ours, params, 1, step), run(theirs, twins, 1, step)
        assert_shadows_close(ours, theirs)
        assert (ours.cur_decay_value, ours.optimization_step) == (theirs.cur_decay_value, step + 1)
    assert ours.get_decay(10**6) == theirs.get_decay(10**6)
    assert {shadow.dtype for shadow in ours.shadow_params} == {dtype}
    assert all(torch.equal(p.cpu(), q) for p, q in zip(params, twins, strict=True))
    assert ours.backend == target.backend


def test_a_decay_of_zero_gives_diffusers_bits(target):
    params = model(target)
    ours, theirs = make(target, params), EMAModel(params)
    assert snapshot(run(ours, params, 1)) == snapshot(run(theirs, params, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_weights_have_a_float32_average(target, dtype):
    params = model(target, dtype)
    twins = [p.detach().cpu().double().requires_grad_() for p in params]
    ours, theirs = make(target, params, min_decay=0.999), EMAModel(twins, min_decay=0.999)
    assert_shadows_close(run(ours, params, 5), run(theirs, twins, 5))
    ours.copy_to(params)
    for p, shadow in zip(params, ours.shadow_params, strict=True):
        assert shadow.dtype == torch.float32
        assert raw(p) == raw(shadow.to(dtype))


def test_a_slow_average_of_constant_weights_stays_on_them(target):
    params = model(target)
    ema = make(target, params, min_decay=0.9999)
    for _ in range(20):
        ema.step(params)
    assert [*map(raw, ema.shadow_params)] == [*map(raw, params)]


def test_a_bfloat16_average_moves_as_the_exact_one_does_on_average(target):
    def moved(seed):
        params = [target.param(torch.ones(8192))]
        ema = make(target, params, decay=0.999, min_decay=0.999, seed=seed)
        ema.to(dtype=torch.bfloat16)
        ema.optimization_step = 1
        params[0].detach().fill_(2)
        for _ in range(20):
            ema.step(params)
        return ema.shadow_params[0]

    shadow = moved(0)
    assert shadow.dtype == torch.bfloat16
    # Each of the 20 roundings is off by under half a spacing, 2**-8, in the root of its square.
    error = 2**-8 * math.sqrt(20 / 8192)
    assert shadow.double().mean().item() == pytest.approx(2 - 0.999**20, abs=4 * error)
    assert raw(shadow) == raw(moved(0)) != raw(moved(1))


def test_frozen_tensors_are_copied_exactly(target):
    odd = [-math.inf, math.inf, math.nan, -0.0, 1e-42, 1e30, 1e-3]
    values = [
        torch.tensor(odd),
        torch.tensor(odd, dtype=torch.float64),
        torch.tensor(odd, dtype=torch.bfloat16),
        torch.tensor([2**62 + 1, -3]),
        torch.tensor([True, False]),
    ]
    frozen = [target.tensor(own.flip(0)) for own in values]
    params = [*frozen, target.param(randn(5))]
    ema = make(target, params, min_decay=0.9)
    for flips in ([], [0], []):
        for tensor, own in zip(frozen, values, strict=True):
            tensor.copy_(own.flip(flips))
        ema.step(params)
        expected = [t.float() if t.dtype == torch.bfloat16 else t for t in params]
        assert [*map(raw, ema.shadow_params)] == [*map(raw, expected)]


def test_tensors_may_freeze_and_thaw(target):
    params, twins = model(target), model(CPU, torch.float64)
    ours, theirs = make(target, params), EMAModel(twins)
    for step, frozen in enumerate([(), (), (0,), (0,), (1, 2), range(5), (), ()]):
        for k, pair in enumerate(zip(params, twins, strict=True)):
            for p in pair:
                p.requires_grad_(k not in frozen)
        assert_shadows_close(run(ours, params, 1, step), run(theirs, twins, 1, step))
    assert ours.optimization_step == 8


def test_any_layout_and_a_tensor_listed_twice(target):
    image = target.param(randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    strided, turned = target.tensor(randn(6, 8))[:, ::2].requires_grad_(), target.param(randn(4, 4))
    params = [image, strided, turned, image]
    ours, theirs = make(target, params), EMAModel(params)
    turned.data = turned.data.T
    assert_shadows_close(run(ours, params, 4), run(theirs, params, 4))


def test_what_a_script_assigns_is_followed(target):
    params = model(target)
    both = make(target, params), EMAModel(params)
    for ema in both:
        run(ema, params, 2)
        ema.decay, ema.optimization_step = 0.7, 100
        ema.shadow_params[1] = torch.zeros_like(ema.shadow_params[1])
        run(ema, params, 2, 2)
        ema.get_decay = lambda step: step / 200
        run(ema, params, 2, 4)
    assert_shadows_close(*both)
    assert both[0].cur_decay_value == 104 / 200


def test_launches_do_not_grow_with_tensors(gpu_target):
    params = model(gpu_target, shapes=[(k + 1,) for k in range(40)])
    for p in params[::2]:
        p.requires_grad_(False)
    ema = run(make(gpu_target, params), params, 1)
    with recording() as (launches, uploads), torch.profiler.profile() as profile:
        ema.step(params)
    assert (len(launches), uploads) == (2, [])
    assert [event.name for event in profile.events()].count("aten::_foreach_copy_") == 1


def test_a_steady_step_calls_no_python_for_each_tensor():
    def calls(count):
        params = model(CPU, shapes=[(3,)] * count) + [torch.ones(3) for _ in range(count)]
        ema, events = run(make(CPU, params), params, 3), []
        gc.collect()  # Or it may come amid the step, and call JAX's callback.
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            ema.step(params)
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert calls(50) == calls(2)


def test_a_step_works_compiled_and_after_inference_mode(target):
    params = model(target)
    with torch.inference_mode():
        ours = make(target, params)
        ours.load_state_dict(ours.state_dict())
        ours.step(params)
    theirs = EMAModel(params)
    theirs.step(params)
    compiled = torch.compile(lambda: ours.step(params), backend="eager")
    for step in range(3):
        run(theirs, params, 1, step)
        compiled()
    assert_shadows_close(ours, theirs)


def test_store_and_restore_bracket_a_validation(target):
    params = [*model(target, torch.bfloat16), target.tensor([1, 2])]
    ema = run(make(target, params), params, 3)
    before, loss = [*map(raw, params)], params[0].square().sum()
    ema.store(iter(params))
    assert all(stored.is_cpu for stored in ema.temp_stored_params)
    ema.copy_to(iter(params))
    assert raw(params[0]) != before[0]
    with pytest.raises(ValueError, match="has 5 tensors"):
        ema.restore(params[:-1])
    ema.restore(iter(params))
    assert [*map(raw, params)] == before
    assert ema.temp_stored_params is None
    loss.backward()
    assert torch.equal(params[0].grad, 2 * params[0])
    with pytest.raises(RuntimeError, match=r"needs a store\(\)"):
        ema.restore(params)


def test_to_casts_only_floats(target):
    params = [target.param(randn(9)), target.tensor([1, 2])]
    ours, theirs = run(make(target, params), params, 2), EMAModel(params)
    theirs.load_state_dict(ours.state_dict())
    for ema in (ours, theirs):
        ema.to(target.device, torch.float64)
        run(ema, params, 2, 2)
    assert [shadow.dtype for shadow in ours.shadow_params] == [torch.float64, torch.int64]
    assert_shadows_close(ours, theirs)


def test_checkpoints_move_both_ways(target):
    params, arguments = model(target), SCHEDULES[-1] | {"min_decay": 0}
    whole = run(EMAModel(params, **arguments), params, 9)
    first = run(make(target, params, **arguments), params, 5)
    assert first.state_dict().keys() == whole.state_dict().keys()
    (second := EMAModel(params)).load_state_dict(through_a_file(first.state_dict()))
    second.to(target.device)
    (third := make(target, params)).load_state_dict(run(second, params, 2, 5).state_dict())
    loaded = snapshot(second)
    assert_shadows_close(run(third, params, 2, 7), whole)
    assert snapshot(second) == loaded


def test_a_narrow_checkpoint_is_widened(target):
    params = model(target, torch.bfloat16)
    ours, theirs = make(target, params), run(EMAModel(params), params, 3)
    ours.load_state_dict(theirs.state_dict())
    theirs.to(dtype=torch.float32)
    assert snapshot(ours) == snapshot(theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_load_a_copy_and_a_pickle_resume_to_the_bit(target, dtype):
    params = model(target)
    original, loader = (make(target, params, seed=7) for _ in range(2))
    for ema in (original, loader):
        ema.to(dtype=dtype)
    params[0].requires_grad_(False)
    run(original, params, 3)
    params[0].requires_grad_()
    run(loader, params, 1).load_state_dict(through_a_file(original.state_dict()))
    others = loader, copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    expected = snapshot(run(original, params, 2, 3))
    assert [snapshot(run(ema, params, 2, 3)) for ema in others] == [expected] * 3


class Network(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, width=3):
        super().__init__()
        self.layer = torch.nn.Linear(width, 2)


@pytest.mark.filterwarnings("ignore:It is deprecated to pass a pretrained")  # By diffusers itself.
@pytest.mark.parametrize("saves_ours", [True, False])
def test_pretrained_folders_move_both_ways(target, tmp_path, saves_ours):
    network = Network(width=5).to(target.device)
    params = list(network.parameters())
    arguments = SCHEDULES[-1] | {"model_cls": Network, "model_config": network.config}
    saver = make(target, params, **arguments) if saves_ours else EMAModel(params, **arguments)
    run(saver, params, 6).save_pretrained(tmp_path)
    loader = EMA.from_pretrained(tmp_path, Network, foreach=True, backend=target.backend)
    assert snapshot(loader) == snapshot(EMAModel.from_pretrained(tmp_path, Network))
    assert snapshot(loader) == snapshot(saver)
    loader.to(target.device)
    assert_shadows_close(run(loader, params, 2, 6), run(saver, params, 2, 6))
    loader.save_pretrained(tmp_path / "again")
    assert snapshot(EMAModel.from_pretrained(tmp_path / "again", Network)) == snapshot(loader)


def with_last(change):
    return lambda p: [*p[:-1], change(p[-1].detach()).requires_grad_(p[-1].requires_grad)]


BAD_LISTS = {
    "has 1 tensors, but the EMA has 2": lambda p: p[:1],
    "has 4 tensors, but the EMA has 2": lambda p: p + p,
    r"\[1\] has shape \(1, 4\), but the EMA's has \(3, 4\)": with_last(lambda t: t[:1]),
    r"\[1\] is complex": with_last(lambda t: t.cfloat()),
    r"\[1\] has layout torch.sparse_coo": with_last(lambda t: t.cpu().to_sparse()),
    r"\[1\] is on meta": with_last(lambda t: t.to("meta")),
    r"\[1\] is torch.int64": lambda p: [p[0], p[1].long()],
    r"\[1\] is a NoneType": lambda p: [p[0], None],
}


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("message", BAD_LISTS)
def test_a_list_that_does_not_fit_is_refused_and_changes_nothing(target, message, is_frozen):
    params = [target.param(randn(5)), target.tensor(randn(3, 4)).requires_grad_(not is_frozen)]
    ema = run(make(target, params), params, 3)
    train(params, 3)
    before, bad = (snapshot(ema), ema.cur_decay_value, raw(params[0])), BAD_LISTS[message](params)
    saved = {"decay": 0.5, "optimization_step": 9, "shadow_params": bad}
    for call, argument in (ema.step, bad), (ema.copy_to, bad), (ema.load_state_dict, saved):
        with pytest.raises((TypeError, ValueError), match=message):
            call(argument)
        assert (snapshot(ema), ema.cur_decay_value, raw(params[0])) == before


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_parameter_that_shrinks_in_place_is_refused(target, is_frozen):
    params = [target.tensor(randn(3, 4)).requires_grad_(not is_frozen)]
    ema = run(make(target, params), params, 2)
    params[0].data = params[0].data[:1]
    with pytest.raises(ValueError, match=r"parameters\[0\] has shape \(1, 4\)"):
        ema.step(params)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("decay", 1.5),
        ("decay", math.nan),
        ("decay", torch.tensor(0.5)),
        ("min_decay", -0.1),
        ("update_after_step", 1.5),
        ("use_ema_warmup", "yes"),
        ("inv_gamma", 0),
        ("power", -1),
        ("optimization_step", -1),
        ("optimization_step", 2.5),
    ],
)
def test_a_bad_number_is_refused_wherever_it_is_given(name, value):
    params = model(CPU)
    ema, other = run(EMA(params), params, 2), EMA(params)
    before = snapshot(ema)
    for give in (
        lambda: EMA(params, **{name: value}),
        lambda: setattr(ema, name, value),
        lambda: ema.load_state_dict(other.state_dict() | {name: value}),
    ):
        with pytest.raises((TypeError, ValueError), match=name):
            give()
    assert snapshot(ema) == before


def test_what_it_cannot_honour_is_refused_by_name(tmp_path):
    params, partitioned = model(CPU, shapes=[(3,)]), CPU.param([])
    partitioned.ds_id = 0
    ema = EMA(params)
    before = snapshot(ema)
    for message, call in {
        r"model.parameters\(\), not a Linear": lambda: EMA(torch.nn.Linear(1, 1)),
        "not a Parameter": lambda: ema.step(params[0]),
        "max_value": lambda: EMA(params, max_value=0.9),
        "unknown backend": lambda: EMA(params, backend="fast"),
        "is complex": lambda: EMA([torch.ones(1, dtype=torch.complex64)]),
        "ZeRO-3": lambda: ema.step([partitioned]),
        "is broadcast": lambda: ema.copy_to([torch.ones(1).expand(3)]),
        "not torch.float16": lambda: ema.to(dtype=torch.float16),
        "not meta": lambda: ema.to("meta"),
        "must be a list": lambda: ema.load_state_dict({"shadow_params": torch.ones(1, 3)}),
        "model_cls": lambda: ema.save_pretrained(tmp_path),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert snapshot(ema) == before
