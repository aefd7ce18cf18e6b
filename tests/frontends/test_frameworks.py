"""The real Trainer, accelerate and Lightning, on a GPU if there is one."""

import math

import lightning
import prodigyopt
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainerCallback
from transformers.training_args import OptimizerNames

import gpuopt.optim
from gpuopt.integrations.trainer_optim import SERVED
from gpuopt.integrations.transformers import use_gpuopt
from tests.support.cases import each_format
from tests.support.runs import assert_params_close, randn, raw, snapshot
from tests.support.targets import HAS_GPU
from tests.support.trainers import logged, trainer, two_rates


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    "arguments",
    [{"max_grad_norm": 0.2, "gradient_accumulation_steps": 2}, {"max_grad_norm": 0}],
    ids=str,
)
def test_trainer_follows_its_arguments_and_clips_once_in_the_kernel(
    tmp_path, arguments, monkeypatch
):
    theirs = trainer(tmp_path, **arguments)
    theirs.train()
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", None)
    ours = use_gpuopt(trainer(tmp_path, **arguments))
    ours.train()
    assert isinstance(ours.optimizer.optimizer, gpuopt.optim.AdamW)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert min(logged(ours, "grad_norm")) > 0.2
    assert_params_close(ours.optimizer, theirs.optimizer, 1e-5)


@each_format("bf16", "bf16-8bit", "bf16-master")
def test_trainer_resumes_to_the_bit(tmp_path, dtype, options):
    whole = use_gpuopt(trainer(tmp_path, dtype), **options)
    whole.train()
    resumed = use_gpuopt(trainer(tmp_path / "again", dtype), **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert [raw(p) for p in resumed.model.parameters()] == [
        raw(p) for p in whole.model.parameters()
    ]


class LeftGradients(TrainerCallback):
    def __init__(self):
        self.counts = []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.counts.append(sum(p.grad is not None for p in model.parameters()))


@pytest.mark.parametrize("optim", ["paged_adamw_8bit", "adafactor"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_steps_inside_the_last_backward_of_each_group(tmp_path, optim, reentrant):
    # An epoch has 8 batches, so its last group has two.
    arguments = {
        "max_grad_norm": 0,
        "gradient_accumulation_steps": 3,
        "max_steps": 5,
        "optim": optim,
    }
    arguments |= {"gradient_checkpointing": True}
    arguments |= {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}

    def trained(folder, checkpoint=None, **options):
        made = use_gpuopt(trainer(tmp_path / folder, torch.bfloat16, **arguments), **options)
        made.add_callback(left := LeftGradients())
        made.train(resume_from_checkpoint=checkpoint)
        assert any(left.counts) != bool(options)
        assert made.optimizer.optimizer.options.state_device == (
            "cpu" if "paged" in optim else None
        )
        return [raw(p) for p in made.model.parameters()]

    whole = trained("whole", step_in_backward=True)
    resumed = trained("resumed", str(tmp_path / "whole/checkpoint-2"), step_in_backward=True)
    assert whole == resumed == trained("ordinary")


def test_a_model_goes_on_with_another_trainer_and_back(tmp_path):
    def trained(**options):
        first = use_gpuopt(trainer(tmp_path, max_grad_norm=0), **options)
        second = use_gpuopt(
            Trainer(first.model, first.args, train_dataset=first.train_dataset), **options
        )
        for made in (first, second, first):
            made.train()
        return [raw(p) for p in first.model.parameters()]

    assert trained(step_in_backward=True) == trained()


def test_trainer_halves_a_batch_that_ran_out_of_memory_inside_backward(tmp_path):
    def trained(**options):
        made = use_gpuopt(trainer(tmp_path, max_grad_norm=0, auto_find_batch_size=True), **options)

        def fail_once(grad):
            handle.remove()
            raise torch.OutOfMemoryError("CUDA out of memory.")

        handle = made.model.transformer.wpe.weight.register_hook(fail_once)
        made.train()
        return [raw(p) for p in made.model.parameters()]

    assert trained(step_in_backward=True) == trained()


def test_trainer_reads_state_for_the_host_into_the_host(tmp_path, monkeypatch):
    whole = use_gpuopt(trainer(tmp_path), state_device="cpu")
    whole.train()
    resumed = use_gpuopt(trainer(tmp_path / "again"), state_device="cpu")
    resumed.create_optimizer_and_scheduler(4)
    monkeypatch.setattr(type(resumed.args), "world_size", 2)
    monkeypatch.setattr(type(resumed.args), "device", torch.device("meta"))
    resumed._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-4"))
    ours, saved = (snapshot(made.optimizer)[-1]["exp_avg"] for made in (resumed, whole))
    assert ours == saved
    assert resumed.lr_scheduler.last_epoch == 4


def test_trainer_is_told_to_stop_clipping_for_a_step_inside_backward(tmp_path):
    with pytest.raises(ValueError, match=r"max_grad_norm=1\.0: set it to 0"):
        use_gpuopt(trainer(tmp_path), step_in_backward=True)
    made = trainer(tmp_path)
    finished = gpuopt.optim.AdamW(made.model.parameters(), step_in_backward=True)
    with pytest.raises(ValueError, match="set it to 0"):
        use_gpuopt(made, finished).train()


def test_a_trainer_with_its_own_optimizer_is_refused(tmp_path):
    configured = trainer(tmp_path)
    configured.create_optimizer()
    with pytest.raises(ValueError, match="already has an optimizer"):
        use_gpuopt(configured)


def assert_trains_alike(ours, theirs):
    ours.train()
    theirs.train()
    assert isinstance(ours.optimizer.optimizer, gpuopt.optim.FusedOptimizer)
    assert logged(ours, "learning_rate") == logged(theirs, "learning_rate")
    assert_params_close(ours.optimizer, theirs.optimizer, 1e-5)


@pytest.mark.parametrize(
    ("optim", "optim_args"),
    [
        ("adamw_torch_fused", None),
        ("sgd", None),
        ("sgd", "momentum=0.9, nesterov=True, weight_decay=0.5"),
        ("sgd", "momentum=0.9,dampening=0.5,nesterov=false"),
        ("adagrad", "lr_decay=0.1,eps=1e-3"),
        ("rmsprop", "momentum=0.5,alpha=0.9,eps=1e-3,centered=yes"),
    ],
)
def test_trainers_optim_steps_as_it_does_without_gpuopt(tmp_path, optim, optim_args):
    ours, theirs = (trainer(tmp_path, optim=optim, optim_args=optim_args) for _ in range(2))
    assert_trains_alike(use_gpuopt(ours), theirs)


@pytest.mark.parametrize("optim", [name.value for name in OptimizerNames])
def test_each_optim_gets_its_rule_and_bits_or_is_refused_by_name(tmp_path, optim):
    configured = trainer(tmp_path, torch.bfloat16, optim=optim)
    if optim not in SERVED:
        with pytest.raises(ValueError, match=f"optim='{optim}'"):
            use_gpuopt(configured)
        return
    optimizer = use_gpuopt(configured).create_optimizer()
    assert type(optimizer).__name__.lower().removeprefix("transformers") in optim.split("_")
    wide = "32bit" in optim or optim in ("rmsprop_bnb", "sgd", "adafactor")
    expected = "8bit" if "8bit" in optim else "float32" if wide else "bfloat16"
    assert optimizer.state_dtypes()[configured.model.lm_head.weight] == expected


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"optim": "sgd", "optim_args": "momentun=0.9"}, {}, "has 'momentun'"),
        ({"optim": "sgd", "optim_args": "momentum"}, {}, "must be a number"),
        ({"optim": "sgd", "optim_args": "nesterov=on"}, {}, "must be true or false"),
        ({"optim": "adamw_torch_8bit", "optim_args": "block_size=64"}, {}, "has 'block_size'"),
        ({"optim": "adamw_8bit"}, {"optimizer": gpuopt.optim.SGD}, "contradicts"),
    ],
)
def test_arguments_that_would_be_ignored_are_refused(tmp_path, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        use_gpuopt(trainer(tmp_path, **arguments), **options)


def test_prodigy_under_trainer_steps_as_prodigyopt_does(tmp_path):
    ours, theirs = (trainer(tmp_path, max_grad_norm=0.2) for _ in range(2))
    settings = {"d0": 1e-3, "eps": 1e-4}
    theirs.optimizer = prodigyopt.Prodigy(theirs.model.parameters(), **settings)
    prodigy = gpuopt.optim.Prodigy(ours.model.parameters(), **settings)
    assert_trains_alike(use_gpuopt(ours, prodigy), theirs)


@pytest.mark.parametrize(
    ("optim", "chosen"), [("adafactor", None), ("adamw_torch", gpuopt.optim.TransformersAdafactor)]
)
def test_adafactor_steps_as_trainers_own(tmp_path, optim, chosen):
    ours, theirs = (trainer(tmp_path, torch.float64, optim=name) for name in (optim, "adafactor"))
    for each in (ours, theirs):
        # A key's bias has only rounding noise for a gradient, of which Adafactor makes whole steps.
        each.model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
    assert_trains_alike(use_gpuopt(ours, chosen), theirs)


def test_a_class_replaces_trainers_default(tmp_path):
    ours = trainer(tmp_path, optim="adamw_torch_fused")
    theirs = trainer(tmp_path, optim="sgd", optim_args="momentum=0.5")
    assert_trains_alike(use_gpuopt(ours, gpuopt.optim.SGD, momentum=0.5), theirs)


@pytest.mark.parametrize("way", ["list", "function", "argument", "attribute", "class"])
def test_trainer_takes_the_users_groups_or_optimizer(tmp_path, way):
    settings = {"lr": 0.01, "betas": (0.7, 0.8), "eps": 1e-4, "weight_decay": 0.3}
    ours, theirs = (trainer(tmp_path, max_grad_norm=0.2) for _ in range(2))
    theirs.optimizer = torch.optim.AdamW(two_rates(theirs.model), **settings)
    finished = gpuopt.optim.AdamW(two_rates(ours.model), **settings)
    if way == "attribute":
        ours.optimizer = finished
    elif way == "class":
        ours.optimizer_cls_and_kwargs = type(finished), settings | {"params": two_rates(ours.model)}
    options = {
        "list": {"groups": two_rates(ours.model)},
        "function": {"groups": two_rates},
        "argument": {"optimizer": finished},
    }
    assert_trains_alike(use_gpuopt(ours, **options.get(way, {})), theirs)


@pytest.mark.parametrize(("trainers", "expected"), [(0.1, 0.1), (0, 1.0)])
def test_a_finished_lamb_clips_at_the_lower_limit(tmp_path, trainers, expected):
    ours = trainer(tmp_path, max_grad_norm=trainers)
    use_gpuopt(ours, lamb := gpuopt.optim.Lamb(ours.model.parameters())).train()
    assert lamb.max_grad_norm == expected


def test_keywords_for_a_finished_optimizer_are_refused(tmp_path):
    ours = trainer(tmp_path)
    with pytest.raises(ValueError, match="already configured"):
        use_gpuopt(ours, gpuopt.optim.SGD(ours.model.parameters()), state_dtype="8bit")


def test_groups_of_a_model_that_was_replaced_are_refused(tmp_path):
    ours = use_gpuopt(trainer(tmp_path), groups=two_rates(trainer(tmp_path).model))
    with pytest.raises(ValueError, match="none of the model's parameters"):
        ours.train()


class Overflow(TrainerCallback):
    """Makes the gradient of the second step infinite."""

    def on_step_begin(self, args, state, control, model, **kwargs):
        factor = math.inf if state.global_step == 1 else 1
        self.hook = model.lm_head.weight.register_hook(lambda grad: grad * factor)

    def on_step_end(self, *args, **kwargs):
        self.hook.remove()


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_trainers_log_counts_the_skips_between_its_lines(tmp_path):
    ours = use_gpuopt(trainer(tmp_path, logging_steps=4))
    ours.add_callback(Overflow)
    ours.train()
    assert logged(ours, "skipped_steps") == [1]


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_trainer_under_a_loss_scaler_skips_and_schedules_as_with_torch(tmp_path, optim):
    ours, theirs = (trainer(tmp_path, optim=optim, max_grad_norm=0.2) for _ in range(2))
    for each in (ours, theirs):
        each.accelerator.scaler = torch.amp.GradScaler(each.accelerator.device.type)
        each.add_callback(Overflow)
    # accelerate unscales only where it made the scaler, which it does only for accelerators.
    theirs.accelerator.unscale_gradients = lambda: theirs.accelerator.scaler.unscale_(
        theirs.optimizer.optimizer
    )
    assert_trains_alike(use_gpuopt(ours), theirs)
    assert logged(ours, "skipped_steps") == [0, 1, 1, 1]
    our_norms, their_norms = logged(ours, "grad_norm"), logged(theirs, "grad_norm")
    assert not math.isfinite(our_norms.pop(1)) and not math.isfinite(their_norms.pop(1))
    assert our_norms == pytest.approx(their_norms, rel=1e-4)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


@pytest.mark.parametrize(
    ("precision", "limit"), [("no", None), ("bf16", None), ("fp16", None), ("fp16", 0.1)]
)
def test_accelerate_with_mixed_precision_and_either_clip(precision, limit):
    def train(module):
        accelerator, model = Accelerator(cpu=not HAS_GPU, mixed_precision=precision), network()
        if precision == "fp16" and not HAS_GPU:  # accelerate makes a scaler only for accelerators.
            accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
            accelerator.state._mixed_precision = "fp16"
        clip = {"max_grad_norm": limit} if limit and module is gpuopt.optim else {}
        optimizer = module.AdamW(model.parameters(), lr=0.01, eps=1e-3, **clip)
        model, optimizer = accelerator.prepare(model, optimizer)
        skipped = []
        for step in range(4):
            loss = model(randn(4, 8, seed=step).to(accelerator.device)).square().mean()
            accelerator.backward(loss * (1e30 if step == 1 and precision == "fp16" else 1))
            if not clip:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            skipped.append(optimizer.step_was_skipped)
        return optimizer, skipped

    (ours, our_skips), (theirs, their_skips) = train(gpuopt.optim), train(torch.optim)
    assert our_skips == their_skips
    assert our_skips[1] == (precision == "fp16")
    assert_params_close(ours, theirs)


class Regression(lightning.LightningModule):
    def __init__(self, module, options):
        super().__init__()
        self.network, self.module, self.options = network(), module, options

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        optimizer = self.module.AdamW(self.parameters(), lr=0.01, **self.options)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize(
    ("precision", "limit"),
    [("32-true", None), ("bf16-mixed", None), ("16-mixed", None), ("16-mixed", 1.0)],
)
def test_lightning_with_mixed_precision_its_own_clip_and_a_checkpoint(tmp_path, precision, limit):
    def fit(module, epochs, checkpoint=None):
        options = {"max_grad_norm": limit} if module is gpuopt.optim else {}
        device = "cuda" if HAS_GPU else "cpu"
        scaled = lightning.pytorch.plugins.MixedPrecision(
            "16-mixed", device, torch.amp.GradScaler(device)
        )
        runner = lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=epochs,
            gradient_clip_val=0.1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **({"plugins": [scaled]} if precision == "16-mixed" else {"precision": precision}),
        )
        runner.fit(
            Regression(module, options),
            torch.utils.data.DataLoader(randn(8, 8), 4),
            ckpt_path=checkpoint,
        )
        return runner

    fit(gpuopt.optim, 1).save_checkpoint(tmp_path / "first.ckpt")
    assert_params_close(
        fit(gpuopt.optim, 2, tmp_path / "first.ckpt").optimizers[0],
        fit(torch.optim, 2).optimizers[0],
    )


def test_the_clip_can_be_set_through_lightnings_wrapper():
    optimizer = gpuopt.optim.AdamW(network().parameters())
    lightning.pytorch.core.optimizer.LightningOptimizer(optimizer).max_grad_norm = 0.1
    assert optimizer.max_grad_norm == 0.1


def test_an_optimizer_swapped_in_after_use_gpuopt_is_refused(tmp_path):
    swapped = use_gpuopt(trainer(tmp_path))
    swapped.optimizer = torch.optim.AdamW(swapped.model.parameters())
    with pytest.raises(RuntimeError, match="nothing clips"):
        swapped.train()


class OneMatrix(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("AdamW", torch.optim.AdamW),
        ("SGD", torch.optim.SGD),
        ("Muon", torch.optim.Muon),
        ("gpuopt.optim.AdamW", gpuopt.optim.AdamW),
        ("Lion", gpuopt.optim.Lion),
    ],
)
def test_lightnings_command_line_finds_the_class_that_is_meant(name, expected, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.setattr("sys.argv", ["train"])
    arguments = [f"--optimizer={name}", "--optimizer.lr=0.25", "--trainer.logger=false"]
    cli = LightningCLI(OneMatrix, args=arguments, run=False, seed_everything_default=False)
    optimizer = cli.model.configure_optimizers()
    assert (type(optimizer), optimizer.defaults["lr"]) == (expected, 0.25)
    assert expected.__name__ == name.rpartition(".")[2]
