"""`step_in_backward`: the bits of an ordinary step, gradients freed early, and what it refuses."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpuopt
import gpuopt.optim
from gpuopt.optim import AdamW, Lamb, Prodigy, SparseAdam
from gpuopt.optim.backward import buckets
from tests.support.cases import FORMATS, ONE_PER_FORMULA, each_format, each_rule
from tests.support.runs import params_of, randn, raw, snapshot
from tests.support.targets import CPU

WITH_SUMS = [
    ("Lamb", {"max_grad_norm": None}),
    ("Adafactor", {}),
    ("TransformersAdafactor", {"beta1": 0.9}),
    ("Muon", {}),
]


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 4096)


class Network(nn.Module):
    """With tied weights, a layer that runs twice, and one that runs on odd steps alone."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(32, 32), nn.Linear(32, 32, bias=False)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.head.weight, self.reentrant = self.table.weight, reentrant

    def forward(self, step):
        x = self.table(torch.arange(step, step + 8, device=self.head.weight.device))
        for k in (0, 1, 2, 0, 3) if step % 2 else (0, 1, 2, 0):
            block = nn.Sequential(self.layers[k], nn.Tanh())
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x).float().square().mean()


def make(target=CPU, name="AdamW", dtype=torch.float32, reentrant=None, **arguments):
    model = Network(reentrant).to(target.device, dtype)
    by_rank = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1)]
    vectors = {"weight_decay": 0.0} | ({"algorithm": "adamw"} if name == "Muon" else {})
    groups = [{"params": by_rank[0]}, {"params": by_rank[1], **vectors}]
    return model, target.optimizer(name, groups, **arguments)


def train(model, optimizer, steps=range(3), micro_batches=1):
    for step in steps:
        for k in range(1, micro_batches):
            with optimizer.accumulating():
                model(step + k).backward()
        model(step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return snapshot(optimizer)


def assert_as_ordinary(*positional, micro_batches=1, **arguments):
    ours, ordinary = (
        train(*make(*positional, step_in_backward=flag, **arguments), micro_batches=micro_batches)
        for flag in (True, False)
    )
    assert ours == ordinary


@each_rule([*ONE_PER_FORMULA, *WITH_SUMS])
def test_every_rule_gets_the_bits_of_an_ordinary_step(name, arguments):
    assert_as_ordinary(CPU, name, torch.bfloat16, **arguments)


@each_format("fp32", "bf16-8bit", "bf16-master")
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_every_backend_does_too(target, dtype, options, micro_batches):
    assert_as_ordinary(target, "AdamW", dtype, micro_batches=micro_batches, **options)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_under_activation_checkpoints(reentrant, micro_batches):
    assert_as_ordinary(reentrant=reentrant, micro_batches=micro_batches)


def test_a_weight_used_both_after_and_inside_a_reentrant_checkpoint_waits():
    def trained(flag):
        layer = make()[0].layers[0]
        optimizer = AdamW(layer.parameters(), step_in_backward=flag)
        for _ in range(2):
            x = randn(4, 32).requires_grad_()
            layer(checkpoint(layer, x, use_reentrant=True)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert trained(True) == trained(False)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_are_freed_while_backward_runs(reentrant):
    model, optimizer = make(reentrant=reentrant, step_in_backward=True)
    train(model, optimizer, range(2))
    before, seen = [raw(p) for p in params_of(optimizer)], []
    early = model.layers[2].weight
    model.table.weight.register_hook(lambda _: seen.append((early.grad, raw(early))))
    model(1).backward()
    assert seen == [(None, raw(early))]
    assert all(p.grad is None and raw(p) not in before for p in params_of(optimizer))
    assert optimizer.backend == "cpu"


def test_tables_are_kept_from_step_to_step(monkeypatch):
    model, optimizer = make(step_in_backward=True)
    train(model, optimizer, [0])
    monkeypatch.setattr(buckets, "Bucket", None)
    train(model, optimizer, [2, 4])


def test_schedulers_hooks_and_closures_work():
    def trained(flag):
        model, optimizer = make(step_in_backward=flag)
        scheduler, calls = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9), []
        optimizer.register_step_post_hook(lambda *_: calls.append(None))
        for step in range(4):
            optimizer.zero_grad()
            optimizer.step(lambda step=step: model(step).backward())
            scheduler.step()
        return snapshot(optimizer), calls

    assert trained(True) == trained(False)


def test_a_later_hook_of_the_users_may_change_the_gradient():
    def trained(flag):
        model, optimizer = make(name="SGD", step_in_backward=flag)
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(
                lambda p: p.grad.clamp_(-1e-3, 1e-3) is None or None
            )
        return train(model, optimizer)

    assert trained(True) == trained(False)


def test_sparse_gradients():
    def trained(flag):
        torch.manual_seed(0)
        table = nn.Embedding(64, 32, sparse=True)
        optimizer = SparseAdam(table.parameters(), step_in_backward=flag)
        return train(lambda step: table(torch.tensor([step, 3, 3])).square().sum(), optimizer)

    assert trained(True) == trained(False)


@each_format("bf16-8bit")
def test_a_reload_and_a_copy_resume_to_the_bit(dtype, options):
    model, optimizer = make(dtype=dtype, step_in_backward=True, **options)
    train(model, optimizer)
    resumed, copied = make(dtype=dtype, step_in_backward=True), copy.deepcopy((model, optimizer))
    resumed[0].load_state_dict(model.state_dict())
    resumed[1].load_state_dict(optimizer.state_dict())
    expected = train(model, optimizer, [3, 4])
    for other in (resumed, copied):
        other[0](3).backward()
        assert other[0].head.weight.grad is None
        other[1].step()
        assert train(*other, [4]) == expected


def test_the_keywords_are_the_loaders_own():
    saver, loader = make(step_in_backward=True, state_device="cpu"), make()
    train(*saver)
    loader[1].load_state_dict(saver[1].state_dict())
    assert loader[1].options == make()[1].options
    rebuilt = AdamW(make()[0].parameters(), **{"state_device": saver[1].defaults["state_device"]})
    assert rebuilt.options.state_device == "cpu"


def test_parameters_that_thaw_join_or_are_swapped_in_are_followed():
    model, other = Network(), Network()
    model.layers[1].requires_grad_(False)
    optimizer = AdamW(model.layers.parameters(), step_in_backward=True)
    model.layers[1].requires_grad_(True)
    optimizer.add_param_group({"params": model.table.parameters()})
    model(1).backward()
    assert all(p.grad is None for p in model.parameters())
    optimizer.step()
    optimizer.param_groups[0]["params"] = list(other.layers.parameters())
    optimizer.zero_grad()
    (model(1) + other(1)).backward()
    assert other.layers[0].weight.grad is None and model.layers[0].weight.grad is not None


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_under_torch_compile(compiled_autograd):
    def trained(flag):
        torch.compiler.reset()
        model, optimizer = make(step_in_backward=flag)

        def step():
            model(1).backward()
            assert (model.head.weight.grad is None) == flag
            optimizer.step()
            optimizer.zero_grad()

        with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
            compiled = torch.compile(step, backend="aot_eager")
            for _ in range(3):
                compiled()
        return snapshot(optimizer)

    assert trained(True) == trained(False)


def test_dropping_the_optimizer_removes_its_hooks():
    model, optimizer = make(step_in_backward=True)
    train(model, optimizer)
    model(0).backward()
    gc.disable()
    try:
        del optimizer
        assert all(type(p) is nn.Parameter for p in model.parameters())
        assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
        weight = weakref.ref(model.head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_optimizer_may_replace_another():
    model, optimizer = make(step_in_backward=True)
    optimizer.cycle = optimizer
    optimizer = AdamW(model.parameters(), step_in_backward=True)
    assert train(model, optimizer)[0]["step"]


def assert_refused(optimizer, work, cause):
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=cause):
        work()
    assert snapshot(optimizer) == before


def test_a_second_optimizer_is_refused():
    model, optimizer = make(step_in_backward=True)
    _second = AdamW(model.table.parameters(), step_in_backward=True)
    assert_refused(optimizer, model(0).backward, "second optimizer")


@pytest.mark.parametrize("kind", [torch.optim.SGD, AdamW])
@pytest.mark.parametrize("comes_first", [False, True])
def test_an_ordinary_optimizer_that_would_get_no_gradient_is_refused(kind, comes_first):
    model, optimizer = make(step_in_backward=True)
    second = kind(model.table.parameters())
    model(0).backward()
    if not comes_first:
        optimizer.step()
    assert_refused(optimizer, second.step, f"{kind.__name__}.*no gradient.*step_in_backward")


class Container(torch.optim.Optimizer):
    """As torchtitan's, it lists the parameters of the optimizer that it steps."""

    def __init__(self, inner):
        super().__init__([p for group in inner.param_groups for p in group["params"]], {})
        self.inner = inner

    def step(self, closure=None):
        self.inner.step(closure)


def test_other_optimizers_that_miss_nothing_are_not_refused():
    model, optimizer = make(step_in_backward=True)
    container, beside = Container(optimizer), torch.optim.SGD([torch.ones(1)])
    for step in range(3):
        if step % 2:
            container.step(lambda step=step: model(step).backward())
        else:
            model(step).backward()
            beside.step()
            container.step()
        beside.step()
        container.step()  # Without gradients.
    assert snapshot(optimizer) == train(*make())
    second = torch.optim.SGD(model.parameters())
    train(model, optimizer, [1])
    with optimizer.accumulating():
        model(2).backward()  # It leaves out a layer that the last step updated.
    second.step()
    assert model.table.weight.grad is not None
    train(model, optimizer, [3])
    model.requires_grad_(False)
    second.step()


def test_another_optimizer_still_compiles():
    train(*make(step_in_backward=True), [0])
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.ones(2)
    other = torch.optim.SGD([weight], lr=0.5)
    torch.compile(lambda: other.step(), backend="eager")()
    assert weight.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_second_backward_is_refused_and_the_run_can_go_on(accumulates):
    model, optimizer = make(step_in_backward=True)
    model(0).backward()
    with optimizer.accumulating(accumulates):
        assert_refused(optimizer, model(1).backward, "second backward.*accumulating")
    optimizer.step()
    assert train(model, optimizer, [1, 2]) == train(*make())


def test_a_loss_scaler_is_refused_whenever_it_appears():
    model, optimizer = make(step_in_backward=True)
    train(model, optimizer, [0])
    scaler = torch.amp.GradScaler("cpu")
    for loss in (scaler.scale(model(1)), scaler.scale(model(1)) / 4):
        assert_refused(optimizer, loss.backward, "loss scaler")
    assert_refused(optimizer, lambda: scaler.step(optimizer), "loss scaler")
    optimizer.zero_grad()
    torch.amp.GradScaler("cpu", enabled=False).scale(model(1)).backward()
    optimizer.step()
    assert snapshot(optimizer) == train(*make(), [0, 1])


def test_create_graph_is_refused():
    model, optimizer = make(step_in_backward=True)
    with pytest.warns(UserWarning):
        assert_refused(optimizer, lambda: model(0).backward(create_graph=True), "create_graph")


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_by_hand_raises_where_it_would_do_nothing(clip):
    model, optimizer = make(step_in_backward=True)
    model(0).backward()
    assert_refused(optimizer, lambda: clip(model.parameters(), 1.0), "cannot be clipped")
    assert_refused(optimizer, lambda: clip(model.layers[1].bias, 1.0), "cannot be clipped")
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        nn.utils.clip_grad_norm_([p for p in model.parameters() if p.grad is not None], 1.0)
    assert all(type(p) is nn.Parameter for p in copy.deepcopy(model).parameters())
    optimizer.step()
    assert all(type(p) is nn.Parameter for p in model.parameters())


def test_a_rate_or_a_gradient_that_comes_too_late_raises():
    model, optimizer = make(step_in_backward=True)
    model(1).backward()
    optimizer.param_groups[1]["lr"] = 0.5
    assert_refused(optimizer, optimizer.step, "lr changed between backward and step")
    model(1).backward()
    model.head.weight.grad = torch.ones(32, 32)
    assert_refused(optimizer, optimizer.step, "parameter 0 of group 0 was given a gradient")


def test_a_weight_that_is_restored_after_backward_raises():
    model, optimizer = make(step_in_backward=True)
    kept = copy.deepcopy(model.state_dict())
    model(1).backward()
    model.load_state_dict(kept)
    assert_refused(optimizer, optimizer.step, "written between backward and step")


def test_hooks_come_back_after_a_swap():
    model, optimizer = make(step_in_backward=True)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    train(model, optimizer, [0])
    model(1).backward()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("ending", ["step", "zero_grad"])
def test_training_goes_on_after_a_backward_pass_that_raised(ending):
    model, optimizer = make(step_in_backward=True)
    failing = model.table.weight.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(0).backward()
    failing.remove()
    with (
        pytest.warns(match="already updated") if ending == "zero_grad" else contextlib.nullcontext()
    ):
        getattr(optimizer, ending)()
    assert train(model, optimizer, [1])


def test_what_needs_every_gradient_first_is_refused_at_once():
    params = list(Network().parameters())
    for build, cause in [
        (lambda: AdamW(params, step_in_backward=True, max_grad_norm=1.0), "max_grad_norm"),
        (
            lambda: setattr(AdamW(params, step_in_backward=True), "max_grad_norm", 1),
            "max_grad_norm",
        ),
        (lambda: Lamb(params, step_in_backward=True), "max_grad_norm=None"),
        (lambda: Prodigy(params, step_in_backward=True), "Prodigy"),
        (
            lambda: AdamW([{"params": params[:1], "step_in_backward": True}, {"params": []}]),
            "whole",
        ),
        (lambda: AdamW(params, state_device="cuda"), "state_device"),
    ]:
        with pytest.raises(ValueError, match=cause):
            build()
    for keyword in ({"step_in_backward": True}, {"state_device": "cpu"}):
        with pytest.raises(TypeError, match=r"only gpuopt\.optim"):
            gpuopt.Optimizer(gpuopt.rules.SGD(), [randn(2).numpy()], **keyword)


def test_state_device_changes_nothing_for_weights_on_the_cpu():
    dtype, options = FORMATS["bf16-8bit"]
    plain, asked = (
        make(dtype=dtype, **options, state_device=d) for d in (None, torch.device("cpu"))
    )
    assert train(*plain) == train(*asked)
