"""What is timed beside what, and the targets: the peer's time over ours."""

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

import gpuopt.optim
from perf.step import shapes
from perf.step.averaging import Averaging
from perf.step.contenders import Factory, Work
from perf.step.lion import ForeachLion
from perf.step.timm_lamb import timm_lamb

CLIP = 1.0
BYTE_MOVER = "same bytes moved"


class Target(NamedTuple):
    cpu: float | None = None
    cuda: float | None = None


class Peer(NamedTuple):
    name: str
    factory: Factory | None  # None for the byte mover.
    target: Target = Target()
    call: Callable[[Any], Callable[[], object]] | None = None
    work: Work | None = None  # Where it differs from ours.
    time_scale: float = 1  # For a peer that is given less work.


@dataclass(frozen=True)
class Case:
    name: str
    work: Work
    rule: str
    peers: list[Peer]
    arguments: dict[str, Any] = field(default_factory=dict)
    host_target_us: float | None = None  # Per tensor.
    slow: bool = False  # Its peers compile for minutes, so it runs only when asked for.
    headline: bool = False  # It has a bar in the chart.
    factory: Callable[..., Any] | None = None  # In place of the class that `rule` names.
    threads: int | None = None  # On a CPU, for all contenders.


def _from(module: str, name: str, **arguments: Any) -> Factory:
    return lambda params: getattr(importlib.import_module(module), name)(params, **arguments)


def _clipping_first(optimizer: Any) -> Callable[[], object]:
    params = optimizer.param_groups[0]["params"]
    return lambda: (torch.nn.utils.clip_grad_norm_(params, CLIP, foreach=True), optimizer.step())


def _clipping_as_grad_scale(optimizer: Any) -> Callable[[], object]:
    def run() -> None:
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in optimizer.param_groups[0]["params"]], foreach=True
        )
        optimizer.grad_scale = ((norm + 1e-6) / CLIP).clamp(min=1).float()
        optimizer.step()

    return run


def _compiled(optimizer: Any) -> Callable[[], object]:
    return torch.compile(optimizer.step)


def _eager_forms(rule: str, device: str, target: Target, **arguments: Any) -> list[Peer]:
    """torch's fused form where there is one. Otherwise all that might be the fastest."""
    if rule in ("SGD", "Adam", "AdamW") or (rule == "Adagrad" and device == "cpu"):
        return [Peer("torch fused", _from("torch.optim", rule, fused=True, **arguments), target)]
    if rule == "Lion":
        return [Peer("torch foreach", ForeachLion, target)]
    forms = {"torch foreach": True, **({"torch loop": False} if device == "cpu" else {})}
    return [
        Peer(name, _from("torch.optim", rule, foreach=form, **arguments), target)
        for name, form in forms.items()
    ]


def _fused(
    cpu: float | None = 1.0, cuda: float | None = 1.0, name: str = "torch fused", **rest: Any
) -> Peer:
    return Peer(name, _from("torch.optim", "AdamW", fused=True), Target(cpu, cuda), **rest)


def _rule_cases(gpt2: Work, device: str) -> Iterator[Case]:
    limit, level = Peer(BYTE_MOVER, None, Target(0.95, 0.92)), Target(1.0, 1.0)
    rules: list[tuple[str, str, dict[str, Any], Target]] = [
        ("AdamW", "AdamW", {}, Target(1.0, 1.1)),
        ("SGD", "SGD", {}, level),
        ("Momentum", "SGD", {"momentum": 0.9}, level),
        ("Nesterov", "SGD", {"momentum": 0.9, "nesterov": True}, level),
        ("Adagrad", "Adagrad", {}, level),
        ("Adadelta", "Adadelta", {}, Target(3.5, 2.5)),
        ("RMSprop", "RMSprop", {}, Target(3.5, 2.5)),
        ("Adam", "Adam", {}, level),
        ("AMSGrad", "Adam", {"amsgrad": True}, level),
        *((name, name, {}, Target(2, 2)) for name in ("Lion", "NAdam", "RAdam", "Adamax")),
    ]
    left_off_the_chart = ("SGD", "Nesterov", "Adagrad", "Adam", "AMSGrad")
    for name, rule, arguments, target in rules:
        yield Case(
            f"{name} fp32, GPT-2",
            gpt2,
            rule,
            [limit, *_eager_forms(rule, device, target, **arguments)],
            arguments,
            headline=name not in left_off_the_chart,
        )


def _cliff_cases(gpt2: Work, count: int) -> Iterator[Case]:
    ours, within_15_percent = gpuopt.optim.AdamW, Target(1 / 1.15, 1 / 1.15)
    for name, aligned in (("fp32", gpt2), ("bf16", replace(gpt2, dtype=torch.bfloat16))):
        peers = [Peer("gpuopt, aligned", ours, within_15_percent, work=aligned), _fused()]
        yield Case(
            f"AdamW {name}, GPT-2, misaligned views",
            replace(aligned, misaligned=True),
            "AdamW",
            peers,
        )
    normal = Peer("gpuopt, normal moments", ours, Target(0.95, 0.95), work=gpt2)
    yield Case(
        "AdamW fp32, GPT-2, denormal moments",
        replace(gpt2, denormal=True),
        "AdamW",
        [normal, _fused()],
    )
    # Tiny tensors, since 1,000 tensors of 1,024 fit a CPU's cache and 10,000 do not.
    tiny = Work(shapes.many(count, 32))
    tenth = Peer(f"10 x gpuopt on {count:,}", ours, Target(0.8, 0.8), work=tiny, time_scale=10)
    yield Case(
        f"AdamW, {10 * count:,} tensors of 32",
        Work(shapes.many(10 * count, 32)),
        "AdamW",
        [tenth, _fused()],
    )
    plain = Peer("gpuopt, plain tensors", ours, Target(0.5, 0.5), work=tiny)
    yield Case(f"AdamW, {count:,} DTensors of 32", replace(tiny, sharded=True), "AdamW", [plain])


def _library_cases(gpt2: Work, bf16: Work, device: str) -> Iterator[Case]:
    ahead = Target(2, 1.2)
    compiled = Peer(
        "torch.compile",
        _from("torch.optim", "AdamW", lr=torch.tensor(1e-3, device=device)),
        Target(1, 1),
        _compiled,
    )
    yield Case("AdamW fp32, GPT-2, compiled peer", gpt2, "AdamW", [compiled], slow=True)
    narrow = [
        Peer(
            "torchao, stochastic rounding",
            _from("torchao.optim", "_AdamW", bf16_stochastic_round=True),
            ahead,
        ),
        Peer("optimi, Kahan", _from("optimi", "AdamW", lr=1e-3), ahead),
    ]
    yield Case("AdamW bf16, GPT-2, libraries", bf16, "AdamW", narrow, slow=True)
    eight_bit = [
        Peer("bitsandbytes", _from("bitsandbytes.optim", "AdamW8bit"), ahead),
        Peer("torchao", _from("torchao.optim", "AdamW8bit", bf16_stochastic_round=True), ahead),
        Peer("FlashOptim", _from("flashoptim", "FlashAdamW"), ahead),
    ]
    yield Case(
        "AdamW bf16 8-bit, GPT-2, libraries",
        bf16,
        "AdamW",
        eight_bit,
        {"state_dtype": "8bit"},
        slow=True,
    )


def _diffusers_average(params: list[torch.Tensor], foreach: bool) -> Averaging:
    kind = importlib.import_module("diffusers.training_utils").EMAModel
    return Averaging(params, kind, foreach=foreach)


def _fine_tuning_cases(models: dict[str, Work]) -> Iterator[Case]:
    """On one CPU thread. Each target there is about three quarters of what memory allows."""

    def forms(name: str, make: Callable[..., Any]) -> dict[str, Factory]:
        choices = {"loop": False, "foreach": True}
        return {f"{name} {form}": functools.partial(make, foreach=x) for form, x in choices.items()}

    of_trainer = {"lr": 1e-3, "scale_parameter": False, "relative_step": False}
    rules: dict[str, tuple[dict[str, Factory], tuple[float, float]]] = {
        "Adafactor": (forms("torch", torch.optim.Adafactor), (8, 15)),
        "TransformersAdafactor": (
            {"transformers": _from("transformers", "Adafactor", **of_trainer)},
            (4, 14),
        ),
        "Prodigy": ({"prodigyopt": _from("prodigyopt", "Prodigy")}, (2.3, 4.2)),
        "Lamb": (forms("timm", timm_lamb), (2.8, 5.4)),
        "EMA": (forms("diffusers", _diffusers_average), (3, 2.8)),
    }
    for rule, (references, ratios) in rules.items():
        for (model, work), ratio in zip(models.items(), (*ratios, 2), strict=True):
            yield Case(
                f"{rule}, {model}",
                work,
                rule,
                [Peer(name, make, Target(ratio, 2)) for name, make in references.items()],
                of_trainer if rule == "TransformersAdafactor" else {},
                factory=functools.partial(Averaging, kind=gpuopt.optim.EMA)
                if rule == "EMA"
                else None,
                threads=1,
            )


def all_cases(device: str, quick: bool) -> list[Case]:
    """`quick` shrinks the work, to rehearse the benchmark. Its figures mean nothing."""

    def work(full: shapes.Shapes, **kind: Any) -> Work:
        return Work(
            [(min(shape[0], 32), *shape[1:]) for shape in full[:8]] if quick else full, **kind
        )

    gpt2, bf16, count = (
        work(shapes.gpt2()),
        work(shapes.gpt2(), dtype=torch.bfloat16),
        10 if quick else 1000,
    )
    clip = {"max_grad_norm": CLIP}
    clip_first = functools.partial(
        _fused, name="clip_grad_norm_ + torch fused fp32", call=_clipping_first, work=gpt2
    )
    as_scale = _fused(
        name="norm + torch fused with grad_scale", call=_clipping_as_grad_scale, work=gpt2
    )
    # Two bf16 copies of the whole Llama, with gradients and state, would not fit one H100.
    shards = 4 if device == "cuda" else 32
    cases = [
        *_rule_cases(gpt2, device),
        Case(
            "Clip + AdamW fp32, GPT-2",
            gpt2,
            "AdamW",
            [clip_first(1.25, 1.35), as_scale],
            clip,
            headline=True,
        ),
        Case(
            "AdamW bf16, GPT-2",
            bf16,
            "AdamW",
            # On a CPU, 2 beside torch would do too, but the byte loop seldom reaches it.
            [_fused(1, 1.25), Peer(BYTE_MOVER, None, Target(0.95))],
            headline=True,
        ),
        Case(
            "Clip + AdamW bf16 8-bit, GPT-2",
            bf16,
            "AdamW",
            [clip_first(2, 3), as_scale],
            clip | {"state_dtype": "8bit"},
            headline=True,
        ),
        Case(
            "AdamW bf16 8-bit, GPT-2, beside wider formats",
            bf16,
            "AdamW",
            [
                Peer(f"gpuopt {name}", gpuopt.optim.AdamW, Target(1, 1), work=wider)
                for name, wider in (("bf16", bf16), ("fp32", gpt2))
            ],
            {"state_dtype": "8bit"},
        ),
        Case(
            "AdamW bf16 master, GPT-2",
            bf16,
            "AdamW",
            [_fused(name="torch fused fp32", work=gpt2)],
            {"master_weights": True, "state_dtype": "float32"},
        ),
        Case(
            f"AdamW, {count:,} tensors of 1,024",
            Work(shapes.many(count)),
            "AdamW",
            [_fused(5, 4)],
            host_target_us=1,
            headline=True,
        ),
        Case("AdamW fp32, ResNet-50", work(shapes.resnet50()), "AdamW", [_fused()]),
        Case("AdamW fp32, LoRA", work(shapes.lora()), "AdamW", [_fused()]),
        Case(
            f"AdamW bf16, 1/{shards} of Llama 8B",
            work(shapes.llama_8b(shards), dtype=torch.bfloat16),
            "AdamW",
            [_fused()],
        ),
        *_cliff_cases(gpt2, count),
    ]
    small: shapes.Shapes = [(32, 64)] * 200
    varied: shapes.Shapes = [(16 + 5 * (k // 20), 24 + 7 * (k % 20)) for k in range(500)]
    for name, matrices, ratio in (
        ("GPT-2's matrices", shapes.gpt2_matrices(), 1.25),
        ("200 matrices of 32 x 64", small, 10),
        ("500 small shapes", varied, 1.25),
    ):
        peer = Peer("torch Muon", _from("torch.optim", "Muon"), Target(ratio, ratio))
        cases.append(Case(f"Muon, {name}", work(matrices), "Muon", [peer], headline=True))
    models = {
        "GPT-2": gpt2,
        "LoRA": work(shapes.small_lora()),
        "ResNet-50": work(shapes.resnet50()),
    }
    cases += _fine_tuning_cases(models)
    for rule in ("SGD", "Adagrad", "SparseAdam"):
        peer = Peer("torch", _from("torch.optim", rule), Target(1.2 if rule == "SGD" else 2, 2))
        cases.append(
            Case(
                f"Sparse {rule}, 4,096 rows of 1M x 128",
                work([(1_000_000, 128)], sparse=True),
                rule,
                [peer],
            )
        )
    return [*cases, *_library_cases(gpt2, bf16, device)]
