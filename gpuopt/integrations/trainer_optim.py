"""What the `optim` and `optim_args` of Hugging Face's TrainingArguments mean in gpuopt."""

from typing import Any, NamedTuple

from gpuopt.optim import SGD, Adagrad, AdamW, FusedOptimizer, Lion, RMSprop, TransformersAdafactor
from gpuopt.optim.groups import field_names


class _Served(NamedTuple):
    optimizer: type[FusedOptimizer]
    keywords: dict[str, Any]
    optim_args: tuple[str, ...] = ()  # The keys that Trainer itself reads for this name.


_8BIT, _32BIT = {"state_dtype": "8bit"}, {"state_dtype": "float32"}
_PAGED = {"state_device": "cpu"}
SERVED = {
    "adamw_torch": _Served(AdamW, {}),
    "adamw_torch_fused": _Served(AdamW, {"fused": True}),
    "adamw_torch_8bit": _Served(AdamW, _8BIT),
    "adamw_8bit": _Served(AdamW, _8BIT),
    "adamw_bnb_8bit": _Served(AdamW, _8BIT),
    "paged_adamw_8bit": _Served(AdamW, _8BIT | _PAGED),
    "paged_adamw_32bit": _Served(AdamW, _32BIT | _PAGED),
    "lion_32bit": _Served(Lion, _32BIT),
    "paged_lion_32bit": _Served(Lion, _32BIT | _PAGED),
    "lion_8bit": _Served(Lion, _8BIT),
    "paged_lion_8bit": _Served(Lion, _8BIT | _PAGED),
    "adafactor": _Served(TransformersAdafactor, {"scale_parameter": False, "relative_step": False}),
    "sgd": _Served(SGD, {}, ("momentum", "dampening", "nesterov", "weight_decay")),
    "adagrad": _Served(Adagrad, {}, ("lr_decay", "eps", "weight_decay")),
    "rmsprop": _Served(RMSprop, {}, ("momentum", "alpha", "eps", "centered", "weight_decay")),
    "rmsprop_bnb": _Served(RMSprop, _32BIT),
    "rmsprop_bnb_32bit": _Served(RMSprop, _32BIT),
    "rmsprop_bnb_8bit": _Served(RMSprop, _8BIT),
}
# Trainer's default is one of these, so they may not be the user's choice.
_DEFAULTS = ("adamw_torch", "adamw_torch_fused")
_FLAGS = ("nesterov", "centered")
_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _served(name: str, chosen: type[FusedOptimizer] | None) -> _Served:
    if name not in SERVED:
        raise ValueError(
            f"gpuopt has nothing that steps as optim={name!r} does: choose one of "
            f"{', '.join(SERVED)}"
        )
    if chosen is None or chosen.rule_type is SERVED[name].optimizer.rule_type:
        return SERVED[name]._replace(optimizer=chosen or SERVED[name].optimizer)
    if name not in _DEFAULTS:
        raise ValueError(f"optim={name!r} contradicts optimizer={chosen.__name__}: give only one")
    takes_the_rate = issubclass(chosen, TransformersAdafactor)  # By default it would refuse one.
    return _Served(chosen, SERVED["adafactor"].keywords if takes_the_rate else {})


def _parsed(optim_args: str | None, name: str, keys: tuple[str, ...]) -> dict[str, Any]:
    parsed = {}
    for pair in filter(None, (optim_args or "").replace(" ", "").split(",")):
        key, _, text = pair.partition("=")
        if key not in keys:
            raise ValueError(
                f"optim_args has {key!r}, but optim={name!r} takes {', '.join(keys) or 'none'} "
                "here: pass the optimizer's other keywords to use_gpuopt"
            )
        try:
            parsed[key] = _TRUTH[text.lower()] if key in _FLAGS else float(text)
        except (KeyError, ValueError):
            kind = "true or false" if key in _FLAGS else "a number"
            raise ValueError(f"optim_args has {pair!r}, but {key} must be {kind}") from None
    return parsed


def class_and_keywords(
    args: Any, chosen: type[FusedOptimizer] | None
) -> tuple[type[FusedOptimizer], dict[str, Any]]:
    """The optimizer that `args` ask for. The class `chosen` replaces Trainer's default."""
    name = getattr(args.optim, "value", args.optim)
    served = _served(name, chosen)
    keywords = {"lr": args.learning_rate, **served.keywords}
    if "betas" in (fields := field_names(served.optimizer.rule_type)):
        keywords["betas"] = args.adam_beta1, args.adam_beta2
        keywords |= {"eps": args.adam_epsilon} if "eps" in fields else {}
    return served.optimizer, keywords | _parsed(args.optim_args, name, served.optim_args)


def take_muon_hints(options: dict[str, Any]) -> dict[str, Any]:
    """Moves the arguments of `muon_groups` out of `options`, but for one that Muon has too."""
    hints = {key: options.pop(key, None) for key in ("head", "overrides", "version")}
    return hints | {"matrices": options.get("matrices")}
