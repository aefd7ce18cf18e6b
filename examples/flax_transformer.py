"""Trains a small flax transformer with gpuopt and with optax, then resumes from a checkpoint.

python -m examples.flax_transformer
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp  # type: ignore[import-untyped]
from flax import linen as nn
from flax.training.train_state import TrainState

import gpuopt.jax
from gpuopt.rules import AdamW

VOCABULARY, LENGTH, WIDTH, BATCH = 16, 16, 32, 16
WEIGHT_DECAY, MAX_GRAD_NORM = 0.1, 1.0


class Transformer(nn.Module):
    layers: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + nn.Embed(LENGTH, WIDTH)(jnp.arange(LENGTH))
        causal = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(num_heads=2, use_bias=False)
            x += attention(nn.LayerNorm()(x), mask=causal)
            hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x)))
            x += nn.Dense(WIDTH)(hidden)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def batch_at(step: int) -> jax.Array:
    """Sequences that count up by 1, 2 or 3. They depend on the step alone, so a run can resume."""
    random = np.random.default_rng(step)
    start, stride = random.integers(VOCABULARY, size=(BATCH, 1)), random.integers(1, 4, (BATCH, 1))
    return jnp.asarray((start + stride * np.arange(LENGTH + 1)) % VOCABULARY)


def with_gpuopt(params: Any, schedule: Any) -> Any:
    """Matrices decay, and biases and norms do not. All are clipped by one norm."""
    decayed, spared = AdamW(schedule, weight_decay=WEIGHT_DECAY), AdamW(schedule, weight_decay=0)
    rules = jax.tree.map(lambda p: decayed if p.ndim > 1 else spared, params)
    return gpuopt.jax.as_optax(rules, max_grad_norm=MAX_GRAD_NORM)


def with_optax(params: Any, schedule: Any) -> Any:
    mask = jax.tree.map(lambda p: p.ndim > 1, params)
    return optax.chain(
        optax.clip_by_global_norm(MAX_GRAD_NORM),
        optax.adamw(schedule, weight_decay=WEIGHT_DECAY, mask=mask),
    )


@jax.jit
def train_step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        logits = state.apply_fn(params, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(state: Any, until: int) -> tuple[Any, float]:
    """The state after step `until`, and the last loss."""
    for step in range(int(state.step), until):
        state, loss = train_step(state, batch_at(step))
    return state, float(loss)


def through_a_checkpoint(state: Any, fresh: Any) -> Any:
    """A new process would restore in the same way, with a fresh state as the template."""
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(folder) / "checkpoint", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(Path(folder) / "checkpoint", fresh)


def largest_difference(first: Any, second: Any) -> float:
    gaps = jax.tree.map(lambda a, b: float(np.abs(a - b).max()), first.params, second.params)
    return float(np.max(jax.tree.leaves(gaps)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be 2 or more, to stop halfway")

    model = Transformer()
    params = jax.jit(model.init)(jax.random.key(0), batch_at(0)[:, :-1])
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, max(1, steps // 10), steps)
    create = functools.partial(TrainState.create, apply_fn=model.apply, params=params)
    fresh = create(tx=with_gpuopt(params, schedule))

    ours, our_loss = train(fresh, steps)
    theirs, their_loss = train(create(tx=with_optax(params, schedule)), steps)
    print(f"Last loss: {our_loss:.5f} with gpuopt, {their_loss:.5f} with optax")
    print(f"Largest difference from optax's weights: {largest_difference(ours, theirs):.1e}")

    halfway, _ = train(fresh, steps // 2)
    resumed, _ = train(through_a_checkpoint(halfway, fresh), steps)
    print(f"Largest difference after resuming: {largest_difference(ours, resumed):.1e}")


if __name__ == "__main__":
    main()
