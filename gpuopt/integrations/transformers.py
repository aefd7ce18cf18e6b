"""gpuopt in Hugging Face's Trainer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from gpuopt.integrations.trainer_optim import class_and_keywords, take_muon_hints
from gpuopt.optim import FusedOptimizer, Muon, muon_groups

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)
Groups: TypeAlias = Iterable[dict[str, Any]]


def _clip_keywords(trainer: Any, *, in_backward: bool) -> dict[str, Any]:
    limit = trainer.args.max_grad_norm
    if in_backward and limit > 0:
        raise ValueError(
            f"step_in_backward cannot clip, but the TrainingArguments have max_grad_norm={limit}: "
            "set it to 0"
        )
    fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    return {
        # Trainer logs a norm even with clipping off, so that one is measured where it can be.
        "max_grad_norm": limit if limit > 0 else None if in_backward else math.inf,
        # Plain tensors are replicas under DDP and FSDP2, but shards under FSDP1.
        "clip_group": None if fsdp1 else "local",
    }


def _fused_optimizer(trainer: Any) -> FusedOptimizer:
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper hides our attributes.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, FusedOptimizer):
        raise RuntimeError(
            "the Trainer's optimizer was replaced after use_gpuopt, so nothing clips"
        )
    return optimizer


def _hand_over_clipping(trainer: Any) -> None:
    """An optimizer that the user built keeps its own settings, and gets Trainer's for the rest."""
    optimizer = _fused_optimizer(trainer)
    keywords = _clip_keywords(trainer, in_backward=optimizer.options.step_in_backward)
    default = optimizer.default_max_grad_norm
    unset = {key: x for key, x in keywords.items() if getattr(optimizer.options, key) is None}
    if default and optimizer.max_grad_norm == default:  # Lamb's clip would have followed Trainer's.
        unset["max_grad_norm"] = min(default, keywords["max_grad_norm"])
    optimizer.options = dataclasses.replace(optimizer.options, **unset)


def _check_trains_the_model(trainer: Any) -> None:
    own = set(trainer.model.parameters())
    groups = _fused_optimizer(trainer).param_groups
    if not any(param in own for group in groups for param in group["params"]):
        raise ValueError(
            "the optimizer has none of the model's parameters, which model_init and FSDP1 replace: "
            "pass `groups` as a function of the model"
        )


def _copied(groups: Groups) -> list[dict[str, Any]]:
    """Optimizers and accelerate write into the groups that they are given."""
    copies = [dict(group) for group in groups]
    for group in copies:
        params = group["params"]
        group["params"] = [params] if isinstance(params, torch.Tensor) else list(params)
    return copies


def _muon_groups_by_decay(
    trainer: Any, model: torch.nn.Module, **hints: Any
) -> list[dict[str, Any]]:
    """As in Trainer's own groups, biases and norms do not decay."""
    names = set(trainer.get_decay_parameter_names(model))
    decaying = {param for name, param in model.named_parameters() if name in names}
    groups = muon_groups(model, **hints)
    halves = [
        group | extra | {"params": [p for p in group["params"] if (p in decaying) == decays]}
        for group in groups
        for decays, extra in ((True, {}), (False, {"weight_decay": 0.0}))
    ]
    return [group for group in halves if group["params"]]


class _StepReport(TrainerCallback):
    """The norm and the skips for Trainer's log. GradScaler may skip without calling `step`."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._skipped_by_scaler = self._skipped_before = 0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._skipped_by_scaler = 0
        self._skipped_before = int(_fused_optimizer(self._trainer).skipped_steps)

    def on_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._skipped_by_scaler += self._trainer.accelerator.optimizer_step_was_skipped

    def logs(self) -> dict[str, float]:
        optimizer = _fused_optimizer(self._trainer)
        skipped = int(optimizer.skipped_steps) - self._skipped_before + self._skipped_by_scaler
        logs: dict[str, float] = {"skipped_steps": skipped}
        if self._trainer.accelerator.optimizer_step_was_skipped:
            logs["grad_norm"] = math.inf  # The optimizer's is that of an earlier step.
        elif (norm := optimizer.grad_norm) is not None:
            logs["grad_norm"] = norm.item()
        return logs


def _check_trainer(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise ValueError("DeepSpeed clips and steps by itself, so use_gpuopt cannot serve it")
    if not all(hasattr(trainer, hook) for hook in ("_clip_grad_norm", "_get_grad_norm")):
        raise RuntimeError(
            "use_gpuopt cannot turn off this Trainer's own clipping: install transformers 5.27"
        )


def _is_fused(optimizer: object) -> bool:
    return issubclass(optimizer if isinstance(optimizer, type) else type(optimizer), FusedOptimizer)


def _trainers_own(trainer: Any) -> Any:
    """The optimizer, or its class, that the Trainer was created with."""
    return trainer.optimizer or (trainer.optimizer_cls_and_kwargs or [None])[0]


def use_gpuopt(
    trainer: AnyTrainer,
    optimizer: type[FusedOptimizer] | FusedOptimizer | None = None,
    *,
    groups: Groups | Callable[[torch.nn.Module], Groups] | None = None,
    **options: Any,
) -> AnyTrainer:
    """Makes `trainer` step with gpuopt, and returns it. See docs/frameworks.md.

    The rule and its settings come from the TrainingArguments, unless `optimizer` is a class or a
    finished optimizer. `groups` replace Trainer's two, and `options` go to the optimizer. The clip
    happens once, in the kernel, whose norm is logged.
    """
    patched: Any = trainer
    _check_trainer(trainer)
    if optimizer is not None and not _is_fused(optimizer):
        raise TypeError(f"optimizer must be from gpuopt.optim, not {optimizer}")
    own = _trainers_own(trainer)
    if own is not None and (optimizer is not None or not _is_fused(own)):
        raise ValueError(
            "this Trainer already has an optimizer: create it without one, or with only one from "
            "gpuopt.optim"
        )
    if patched.model_init and isinstance(own or optimizer, FusedOptimizer):
        raise ValueError("model_init drops a finished optimizer: pass `groups` as a function")
    if own is None and not isinstance(optimizer, FusedOptimizer):
        _build_from_arguments(trainer, optimizer, groups, options)
    elif groups is not None or options:
        raise ValueError("the optimizer is already configured, so give it its groups and keywords")
    elif own is None:
        patched.optimizer = optimizer
    _clip_in_the_kernel(trainer)
    _follow_accumulation(trainer)
    _resume_on_the_host(trainer)
    return trainer


def _build_from_arguments(
    trainer: Any,
    chosen: type[FusedOptimizer] | None,
    groups: Groups | Callable[[torch.nn.Module], Groups] | None,
    options: dict[str, Any],
) -> None:
    if "weight_decay" in options:
        raise ValueError(
            "set weight_decay in the TrainingArguments, from which Trainer makes its groups"
        )
    in_backward = options.get("step_in_backward", False)
    clip_keywords = functools.partial(_clip_keywords, trainer, in_backward=in_backward)
    class_and_keywords(trainer.args, chosen)  # These refuse before anything has changed.
    clip_keywords()
    hints = take_muon_hints(options)
    given = [key for key, hint in hints.items() if hint is not None and key not in options]
    if given and (groups is not None or not issubclass(chosen or object, Muon)):
        raise ValueError(
            f"{given[0]} is for muon_groups: pass it with optimizer=Muon, and without groups"
        )
    if groups is not None and not callable(groups):
        groups = _copied(groups)

    # Called late, since a hyperparameter search changes the arguments between runs.
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, dict[str, Any]]:
        optimizer, keywords = class_and_keywords(args, chosen)
        is_muon = issubclass(optimizer, Muon)
        if groups is not None:
            keywords["params"] = _copied(groups(model) if callable(groups) else groups)
        elif is_muon:
            keywords["params"] = _muon_groups_by_decay(trainer, model, **hints)
        for group in keywords.get("params", ()):
            group.setdefault("weight_decay", args.weight_decay)
            if is_muon and group.get("algorithm") == "adamw":
                group.setdefault("betas", (args.adam_beta1, args.adam_beta2))
                group.setdefault("eps", args.adam_epsilon)
            elif is_muon and not {"lr", "adjust_lr_fn"} & {*group, *options}:
                group["adjust_lr_fn"] = "match_rms_adamw"  # Trainer's rate is meant for AdamW.
        return optimizer, keywords | clip_keywords() | {"seed": args.seed} | options

    trainer.get_optimizer_cls_and_kwargs = get_optimizer_cls_and_kwargs


def _clip_in_the_kernel(trainer: Any) -> None:
    create_optimizer, log, report = trainer.create_optimizer, trainer.log, _StepReport(trainer)

    def create_clipping_optimizer(*args: Any, **kwargs: Any) -> Any:
        created = create_optimizer(*args, **kwargs)
        _check_trains_the_model(trainer)
        _hand_over_clipping(trainer)
        return created

    def log_with_report(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= report.logs()
        log(logs, *args, **kwargs)

    def leave_to_the_kernel(*args: Any, **kwargs: Any) -> None:
        _fused_optimizer(trainer)

    trainer.create_optimizer, trainer.log = create_clipping_optimizer, log_with_report
    trainer._clip_grad_norm = trainer._get_grad_norm = leave_to_the_kernel
    trainer.add_callback(report)


def _follow_accumulation(trainer: Any) -> None:
    training_step = trainer.training_step

    @functools.wraps(training_step)
    def step_if_last(*args: Any, **kwargs: Any) -> Any:
        # Trainer sets this for the batch after which it steps, an epoch's last one included.
        with _fused_optimizer(trainer).accumulating(not trainer.accelerator.sync_gradients):
            return training_step(*args, **kwargs)

    trainer.training_step = step_if_last
    trainer.add_callback(_HooksWhileTraining(trainer))


class _HooksWhileTraining(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # `auto_find_batch_size` begins again after a backward pass that has raised.
        optimizer = _fused_optimizer(self._trainer)
        optimizer.zero_grad()
        optimizer._in_backward.abandon_step()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        _fused_optimizer(self._trainer)._in_backward.release()  # For the model's next Trainer.


def _resume_on_the_host(trainer: Any) -> None:
    """With several processes, Trainer would read the whole state into each one's GPU."""
    load = trainer._load_optimizer_and_scheduler

    def load_on_the_host(checkpoint: str | None) -> None:
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        is_plain = checkpoint and not trainer.is_fsdp_enabled and all(map(Path.is_file, files))
        if not (is_plain and _fused_optimizer(trainer).options.state_device):
            return load(checkpoint)  # type: ignore[no-any-return]
        state, schedule = files
        trainer.optimizer.load_state_dict(torch.load(state, "cpu", weights_only=True))
        trainer.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))

    trainer._load_optimizer_and_scheduler = load_on_the_host
