"""GradScaler: who unscales, directly, behind wrappers and across ranks."""

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from tests.support import ranks
from tests.support.runs import randn, run, snapshot
from tests.support.targets import CPU


class Forwarding:
    """Reads reach the optimizer, but what the scaler writes stays on the wrapper."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


class ForwardingWrites(Forwarding):
    def __init__(self, optimizer):
        vars(self)["optimizer"] = optimizer

    def __setattr__(self, name, value):
        setattr(self.optimizer, name, value)

    def __delattr__(self, name):
        delattr(self.optimizer, name)


class Chain(Forwarding):
    def __init__(self, *optimizers):
        self.optimizer, self.optimizers = optimizers[0], optimizers
        self.param_groups = [group for each in optimizers for group in each.param_groups]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def scaled_step(scaler, optimizer, p, gradient, unscale=False):
    optimizer.zero_grad()
    scaler.scale((p.float() * gradient).sum()).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("fused", [True, None])
@pytest.mark.parametrize("unscale", [False, True])
def test_after_a_skipped_first_step_the_next_is_the_first(target, fused, unscale):
    p = target.param([1.0])
    optimizer = target.optimizer("SGD", [p], lr=0.5, momentum=0.9, dampening=0.5, fused=fused)
    scaler = torch.amp.GradScaler(target.device)
    scaled_step(scaler, optimizer, p, float("inf"), unscale)
    assert p.item() == 1
    scaled_step(scaler, optimizer, p, 1.0, unscale)
    assert p.item() == 0.5
    assert optimizer.skipped_steps == (1 if fused else 0)


@pytest.mark.parametrize("scale", [None, 4.0])
def test_any_nonzero_found_inf_skips(target, scale):
    optimizer = run(target.optimizer("Adam", [target.param(randn(3))], fused=True), 1)
    before = snapshot(optimizer)
    optimizer.found_inf, optimizer.grad_scale = target.tensor(2.0), scale and target.tensor(scale)
    optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("fused", [True, None])
def test_the_clip_sees_unscaled_gradients(target, fused):
    p = target.param(torch.zeros(4))
    optimizer = target.optimizer("SGD", [p], lr=1.0, max_grad_norm=2.0, fused=fused)
    scaled_step(torch.amp.GradScaler(target.device), optimizer, p, 3.0)
    assert optimizer.grad_norm.item() == 6
    assert p.tolist() == pytest.approx([-1] * 4)
    assert (p.grad == (3 * 65536 if fused else 3)).all()


def test_fp16_parameters_train_with_master_weights(target):
    p = target.param(torch.ones(8), torch.float16)
    optimizer = target.optimizer("Adam", [p], lr=1e-4, eps=1e-12, master_weights=True)
    scaler = torch.amp.GradScaler(target.device, init_scale=2.0**38)
    for _ in range(8):
        scaled_step(scaler, optimizer, p, 1e-6)
    taken = 8 - optimizer.skipped_steps.item()
    assert 0 < taken < 8
    assert optimizer.get_master_weights()[0].tolist() == pytest.approx(
        [1 - 1e-4 * taken] * 8, abs=1e-6
    )


def test_frameworks_hear_of_a_handover_only_for_fused_or_fp16_gradients():
    def hands_over(dtype=torch.float32, steps=1, **options):
        optimizer = CPU.optimizer("Adam", [CPU.param([1.0], dtype)], **options)
        return run(optimizer, steps)._step_supports_amp_scaling

    assert hands_over(torch.float16)
    assert hands_over(fused=True)
    assert not hands_over(torch.float16, steps=0)
    assert not hands_over(torch.bfloat16)
    assert not hands_over(max_grad_norm=1.0)


@pytest.mark.parametrize(
    "wrap",
    [Forwarding, ForwardingWrites, lambda optimizer: Forwarding(Forwarding(optimizer))],
    ids=["reads", "writes", "nested"],
)
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 10.0}, {"fused": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_wrapper_steps_by_the_unscaled_gradient(wrap, options, dtype):
    p, frozen = CPU.param([0.0], dtype), torch.ones(1, dtype=torch.float16)
    optimizer = CPU.optimizer("SGD", [p, frozen], lr=0.125, **options)
    wrapper, scaler = wrap(optimizer), torch.amp.GradScaler("cpu", init_scale=1024.0)
    for gradient in (1.0, float("inf"), 1.0):
        scaled_step(scaler, wrapper, p, gradient)
    assert (p.item(), scaler.get_scale()) == (-0.25, 512)
    p.grad = torch.ones_like(p)
    optimizer.step()
    assert p.item() == -0.375


def test_a_wrapper_of_several_optimizers_is_right_or_refused():
    def step(dtype):
        first, second = CPU.param([0.0], dtype), CPU.param([0.0])
        chain = Chain(
            CPU.optimizer("SGD", [first], lr=0.5, fused=True), torch.optim.SGD([second], lr=0.5)
        )
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale((first + second).sum()).backward()
        scaler.step(chain)
        return first.item(), second.item()

    assert step(torch.float32) == (-0.5, -0.5)
    with pytest.raises(ValueError, match="unscale FP16 gradients"):
        step(torch.float16)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 10.0}], ids=str)
def test_a_clipping_hook_sees_unscaled_gradients(options):
    p, frozen = CPU.param([0.0]), torch.ones(1, dtype=torch.float16)
    optimizer = CPU.optimizer("SGD", [p, frozen], lr=0.1, **options)

    def clip(*_):
        torch.nn.utils.clip_grad_norm_([p], 2.0)

    optimizer.register_step_pre_hook(clip)
    scaled_step(torch.amp.GradScaler("cpu"), optimizer, p, 1.0)
    assert p.item() == pytest.approx(-0.1)


def test_a_hook_that_would_clip_scaled_fp16_gradients_is_refused():
    p = CPU.param([0.0], torch.float16)
    optimizer = CPU.optimizer("SGD", [p], lr=0.5)
    optimizer.register_step_pre_hook(lambda *_: print(p.grad.norm()))
    scaled_step(torch.amp.GradScaler("cpu", init_scale=64), optimizer, p, 1.0)
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_value_([p], 2.0))
    with pytest.raises(RuntimeError, match="still scaled"):
        scaled_step(torch.amp.GradScaler("cpu", init_scale=64), optimizer, p, 1.0)
    assert p.item() == -0.5


def test_a_compiled_step_through_a_wrapper():
    p = CPU.param([0.0], torch.float16)
    wrapper = Forwarding(CPU.optimizer("SGD", [p], lr=0.125))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    torch.compiler.reset()
    for _ in range(2):
        torch.compile(scaled_step, backend="eager")(scaler, wrapper, p, 1.0)
    assert p.item() == -0.25


def test_accelerate_sees_a_skipped_step_under_max_grad_norm(request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator, p = Accelerator(cpu=True), CPU.param([0.0])
    accelerator.scaler = torch.amp.GradScaler("cpu")  # It makes one only for accelerators.
    optimizer = accelerator.prepare(CPU.optimizer("SGD", [p], lr=0.5, max_grad_norm=10.0))
    skipped = []
    for gradient in (1.0, float("inf"), 1.0):
        accelerator.backward((p * gradient).sum())
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    assert (skipped, p.item()) == ([False, True, False], -1)


class Slope(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = CPU.param([0.0])

    def training_step(self, batch):
        return (self.weight * batch).sum()

    def configure_optimizers(self):
        return CPU.optimizer("SGD", self.parameters(), lr=1.0, max_grad_norm=10.0)


def test_lightning_clips_beside_max_grad_norm():
    scaler, model = torch.amp.GradScaler("cpu"), Slope()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        gradient_clip_val=0.25,
        plugins=[lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)],
        barebones=True,
    ).fit(model, torch.utils.data.DataLoader([3.0]))
    assert model.weight.item() == pytest.approx(-0.25)


def test_a_sharded_scaler_keeps_one_scale_on_all_ranks(tmp_path):
    assert ranks.launch("tests.scripts.sharded_scaler", 2, tmp_path) == {"one_rank_overflows": None}
