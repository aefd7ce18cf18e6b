"""gpuopt.jax beside jitted optax, all with donated buffers, interleaved."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpuopt.jax
from gpuopt.rules import AdamW
from perf import markdown
from perf.step import shapes
from perf.step.turns import Timing, calls_in_turns


class _Side(NamedTuple):
    init: Callable[[Any], Any]
    step: Callable[[Any, Any, Any], tuple[Any, Any]]


def _direct(rules: Any, **options: Any) -> _Side:
    init = functools.partial(gpuopt.jax.init, rules, **options)
    return _Side(init, functools.partial(gpuopt.jax.step, rules))


def _through_optax(optimizer: Any) -> _Side:
    def step(params: Any, grads: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return _Side(optimizer.init, step)


def _optax_adamw(clip: float | None = None) -> _Side:
    peer = optax.adamw(1e-3, weight_decay=1e-2)
    return _through_optax(optax.chain(optax.clip_by_global_norm(clip), peer) if clip else peer)


def _identity(packed: bool) -> _Side:
    """What JAX charges for passing the arrays, with no work on them."""
    return _Side(_direct(AdamW(), packed=packed).init, lambda params, grads, state: (params, state))


def _compare(sides: list[_Side], work: shapes.Shapes, dtype: str, rounds: int) -> list[Timing]:
    noise = 0.02 * jax.random.normal(jax.random.key(0), (1 << 16,), dtype)

    def tree() -> Any:
        return jax.block_until_ready([jnp.resize(noise, shape) for shape in work])

    grads = tree()

    def started(side: _Side) -> Callable[[], None]:
        jitted = jax.jit(side.step, donate_argnums=(0, 2), keep_unused=True)
        params = tree()
        state = jax.block_until_ready(side.init(params))

        def step() -> None:
            nonlocal params, state
            params, state = jax.block_until_ready(jitted(params, grads, state))

        return step

    return calls_in_turns([*map(started, sides)], rounds)


def _cells(*numbers: float) -> list[str]:
    return [f"{x:.2f}" for x in numbers]


def _beside_optax(quick: bool, rounds: int) -> str:
    models = {"GPT-2": shapes.gpt2(), "ResNet-50": shapes.resnet50(), "LoRA": shapes.lora()}
    rules = {"AdamW fp32": ("float32", None, 1), "Clip + AdamW fp32": ("float32", 1.0, 1.4)}
    rules["AdamW bf16"] = "bfloat16", None, 2
    cases: dict[str, Any] = {
        f"{name}, {model}": (work, False, *rule)
        for model, work in models.items()
        for name, rule in rules.items()
    }
    cases["AdamW fp32, 1,000 tensors of 1,024"] = shapes.many(1000), False, "float32", None, ""
    cases["The same, `packed=True`"] = shapes.many(1000), True, "float32", None, ""
    rows = []
    for name, (work, packed, dtype, clip, target) in cases.items():
        tx = gpuopt.jax.as_optax(AdamW(), max_grad_norm=clip, packed=packed)
        direct = _direct(AdamW(), max_grad_norm=clip, packed=packed)
        sides = [_optax_adamw(clip), _through_optax(tx), direct]
        times = _compare(sides, shapes.many(3) if quick else work, dtype, rounds)
        (theirs, their_first), (wrapped, our_first), (in_place, _) = times
        ratios = _cells(theirs / wrapped, theirs / in_place)
        rows.append(
            (name, *_cells(theirs), ratios[0], target, ratios[1], *_cells(our_first, their_first))
        )
    columns = "Work; optax ms; `as_optax` ratio; Target; `step` ratio; First call s; optax's"
    return markdown.table(columns, rows)


def _array_step(rules: list[AdamW], work: shapes.Shapes) -> Callable[[], None]:
    params, grads = ([np.full(shape, 0.02, np.float32) for shape in work] for _ in range(2))
    return functools.partial(gpuopt.Optimizer(rules, params).step, grads)


def _many_leaves(work: shapes.Shapes, rounds: int) -> str:
    pair, count = (AdamW(), AdamW(weight_decay=0)), len(work)
    orders = {
        "Two rules, in halves": [pair[2 * k // count] for k in range(count)],
        "Two rules, alternating": [pair[k % 2] for k in range(count)],
    }
    columns = [
        _compare(
            [*(_direct(rules, packed=packed) for rules in orders.values()), _identity(packed)],
            work,
            "float32",
            rounds,
        )
        for packed in (False, True)
    ]
    columns.append(calls_in_turns([_array_step(rules, work) for rules in orders.values()], rounds))
    rows = [
        (name, *(f"{column[k][0]:.2f}" if k < len(column) else "" for column in columns))
        for k, name in enumerate([*orders, "A jitted identity on the same arrays"])
    ]
    return markdown.table("1,000 tensors of 1,024; JAX ms; JAX, packed ms; NumPy arrays ms", rows)


def report(quick: bool) -> str:
    many = shapes.many(60 if quick else 1000)
    rounds = 1 if quick else 15
    versions = f"JAX {jax.__version__} and optax {optax.__version__}"
    heading = f"{versions} on {jax.devices()[0].device_kind}"
    return "\n\n".join([heading, _beside_optax(quick, rounds), _many_leaves(many, rounds)])
