"""One tensor for the NumPy backend: flat views of its arrays, updated piece by piece."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays, rules
from gpuopt.backends.numpy.factors import Factors
from gpuopt.backends.protocol import Staged
from gpuopt.rules.adafactor import Factored
from gpuopt.spec import encodings, formats
from gpuopt.spec.encodings import Words
from gpuopt.spec.rule import Measured, Rule, Slot, StateValues, Traversal
from gpuopt.spec.state import COUNT
from gpuopt.spec.table import MAX_SUMS, STATISTICS

Indices = NDArray[np.int64]

# Bounds the temporaries. A multiple of the 8-bit block.
_PIECE = 1 << 16


def _as_reals(flat: NDArray[Any]) -> NDArray[Any]:
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _penalised(rule: Rule, w: NDArray[Any], g: NDArray[Any]) -> NDArray[Any]:
    """`g` is already unscaled and clipped."""
    g = -g if rule.maximize else g
    return g + rule.weight_decay * w if rule.weight_decay and not rule.decoupled_weight_decay else g


def _apply(
    rule: Rule, w: NDArray[Any], g: NDArray[Any], state: StateValues, t: int, sparse: bool
) -> Any:
    """The new weight, or the direction that an emit stores for it."""
    if rule.formula.measures:  # Its change includes any decoupled decay.
        state["weight"] = w
    change = (rule.change_of_rows if sparse else rule.change)(_penalised(rule, w, g), state, t)
    if rule.formula.emits:
        return change
    if rule.decoupled_weight_decay and not rule.formula.measures:
        w = rule.decayed(w, state[rule.slots[0].key] if len(rule.slots) > 1 else change)
    return w - change


class FlatTensor:
    def __init__(self, tensor: Staged) -> None:
        param = tensor.param
        self.group, self._seed, self.norm_weight = tensor.group, tensor.seed, tensor.norm_weight
        self.position = tensor.position
        self._format, self._slots = param.format, param.rule.slots
        self._param, self._order, self._cut = param, tensor.order, tensor.cut
        self._statistics = [statistic.key for statistic in param.rule.statistics(len(param.shape))]
        self._factors: Factors | None = None

        def flat(array: arrays.Array) -> NDArray[Any]:
            host = arrays.to_numpy(array)
            return _as_reals(host.transpose(param.order_of(host.shape, tensor.order)).reshape(-1))

        self._weight = flat(tensor.written["weight"])
        self._stored = {key: flat(array) for key, array in tensor.written.items()}
        self._math = np.float64 if self._weight.dtype == np.float64 else np.float32
        self._rows: Indices | None = None
        if tensor.keys is None:
            self._grad = flat(tensor.grad)
        else:
            self._sum_repeats(_as_reals(arrays.to_numpy(tensor.grad)), arrays.to_numpy(tensor.keys))
            if param.rule.formula.sparse is Traversal.EVERY_ROW:
                self._densify()

    def _sum_repeats(self, values: NDArray[Any], keys: Indices) -> None:
        self._rows, owners = np.unique(keys >> 32, return_inverse=True)
        self._width = values.shape[1]
        sums = np.zeros((len(self._rows), self._width), self._math)
        np.add.at(sums, owners, values[keys & 0xFFFFFFFF].astype(self._math))
        self._grad = sums.reshape(-1)

    def _densify(self) -> None:
        dense = np.zeros(self._weight.size, self._math)
        for indices, g in self._pieces():
            dense[indices] = g
        self._grad, self._rows = dense, None

    def _pieces(self) -> Iterator[tuple[Indices, NDArray[Any]]]:
        for first in range(0, self._grad.size, _PIECE):
            g = self._grad[first : first + _PIECE].astype(self._math)
            indices = np.arange(first, first + g.size)
            if self._rows is not None:
                indices = self._rows[indices // self._width] * self._width + indices % self._width
            yield indices, g

    def sum_of_squares(self) -> float:
        return sum(float(np.square(g, dtype=np.float64).sum()) for _, g in self._pieces())

    @property
    def _next_step(self) -> int:
        return int(self._stored[COUNT.key][0]) + 1

    def advance_factors(self, rule: Rule, grad_factor: float) -> None:
        if isinstance(rule, Factored):
            g: NDArray[Any] = self._grad.astype(self._math).reshape(self._as_stack())
            statistics = [self._stored[key] for key in self._statistics]
            factoring = rule.factoring(self._next_step, g.dtype)
            self._factors = Factors(g * grad_factor, statistics, factoring, self._cut)

    def _as_stack(self) -> tuple[int, ...]:
        sizes = [self._param.view.shape[dim] for dim in self._order]
        if len(sizes) < 2:
            return self._weight.size, 1, 1, 1
        k = self._order.index(len(sizes) - 2)
        return math.prod(sizes[:k]), *sizes[k : k + 2], math.prod(sizes[k + 2 :])

    def _load_state(self, indices: Indices) -> StateValues:
        state = {slot.key: self._load_slot(slot, indices) for slot in self._slots}
        return state | {"factor": self._factors.at(indices)} if self._factors else state

    def measure(self, rule: Rule, grad_factor: float) -> list[float]:
        """Its `table.Totals`."""
        sums, step, stride = np.zeros(MAX_SUMS), self._next_step, self._param.stride
        sampled = self._statistics if rule.formula.measured is Measured.SAMPLES else []
        if self._factors:
            self._factors.keep()
        for indices, g in self._pieces():
            g, indices = g[indices % stride == 0], indices[indices % stride == 0]
            w, samples = self._load_weight(indices), indices // stride
            state = {key: self._stored[key][samples].astype(self._math) for key in sampled}
            state = state or self._load_state(indices)
            for k, term in enumerate(
                rule.terms(_penalised(rule, w, g * grad_factor), w, state, step)
            ):
                sums[k] += term.sum(dtype=np.float64)
            for k, key in enumerate(sampled, 1 + STATISTICS):
                noise = encodings.noise(encodings.draw(self._seed, step, samples, g), k)
                self._store_rounded(self._stored[key], samples, state[key], noise)
        return [*sums, self._weight.size]

    def update(self, rule: Rule, grad_factor: float, totals: list[float] | None) -> None:
        step = self._next_step
        of_tensor: StateValues = {"totals": totals} if rule.formula.measures else {}
        self._stored[COUNT.key] += rule.counts(of_tensor)
        if isinstance(rule, rules.Muon):
            self._update_matrices(rule, grad_factor, step)
            return
        if key := rule.formula.memo:
            self._stored[key][:] = rule.next_memo(of_tensor | {key: self._stored[key][0]}, step)
            of_tensor[key] = float(self._stored[key][0])
        for indices, g in self._pieces():
            state = self._load_state(indices) | of_tensor
            w, sparse = self._load_weight(indices), self._rows is not None
            w = _apply(rule, w, g * grad_factor, state, step, sparse)
            drawn = self._draw_for_weight(step, indices, g)
            self._store_weight(indices, w, encodings.noise(drawn, 0))
            if self._format.state == formats.EIGHT_BIT and rule.formula.has_moments:
                mean, square = (slot.key for slot in self._slots)
                state[mean] = encodings.mean_to_encode(state[mean], state[square])
            for k, slot in enumerate(self._slots):
                self._store_slot(slot, indices, state[slot.key], encodings.noise(drawn, 1 + k))

    def _update_matrices(self, rule: rules.Muon, grad_factor: float, step: int) -> None:
        indices = np.arange(self._grad.size)
        g: NDArray[Any] = self._grad.astype(self._math)
        (slot,) = self._slots
        state = {slot.key: self._load_slot(slot, indices)}
        direction = rule.change(g * (-grad_factor if rule.maximize else grad_factor), state, step)
        drawn = encodings.draw(self._seed, step, indices, g)
        self._store_slot(slot, indices, state[slot.key], encodings.noise(drawn, 1))
        x = self._orthogonalized(rule, direction) if all(self._param.shape) else direction
        w = rule.decayed(self._load_weight(indices), x) - rule.lr * x
        drawn = self._draw_for_weight(step, indices, x)
        self._store_weight(indices, w, encodings.noise(drawn, 0))

    def _draw_for_weight(self, step: int, indices: Indices, g: NDArray[Any]) -> Words:
        rounds = self._weight.itemsize == 2 and not self._format.master
        return encodings.draw(
            self._seed, step, indices, g, self._weight[indices] if rounds else None
        )

    def _orthogonalized(self, rule: rules.Muon, flat: NDArray[Any]) -> NDArray[Any]:
        """From memory order to the parameter's shape, across all ranks, and back."""
        param, order = self._param, self._order
        local = flat.reshape([param.view.shape[dim] for dim in order]).transpose(np.argsort(order))
        whole = arrays.to_numpy(param.gathered(param.copy_of(local, flat.dtype.name)))
        result = param.local_part(rule.orthogonalized(whole).astype(self._math))
        return arrays.to_numpy(result).transpose(order).reshape(-1)

    def _store_rounded(
        self, into: NDArray[Any], indices: Indices, x: NDArray[Any], noise: Words
    ) -> None:
        if into.dtype.itemsize == 2:
            rounded = encodings.round_fp16 if into.dtype == np.float16 else encodings.round_bf16
            x = rounded(x, noise)
        into[indices] = x

    def _load_weight(self, indices: Indices) -> NDArray[Any]:
        weight, key = self._weight[indices], self._format.master_key
        if key == formats.LOW_BITS_KEY:
            return encodings.join_master(weight, self._stored[key].view(np.uint16)[indices])
        if key == formats.MASTER_COPY_KEY:
            return encodings.choose_master(weight, self._stored[key][indices])
        return weight.astype(self._math)

    def _store_weight(self, indices: Indices, w: NDArray[Any], noise: Words) -> None:
        key = self._format.master_key
        if key == formats.LOW_BITS_KEY:
            low_bits = self._stored[key].view(np.uint16)
            self._weight[indices], low_bits[indices] = encodings.split_master(w)
        elif key == formats.MASTER_COPY_KEY:
            self._weight[indices] = self._stored[key][indices] = w
        else:
            self._store_rounded(self._weight, indices, w, noise)

    def _8bit(self, slot: Slot, indices: Indices) -> tuple[NDArray[Any], NDArray[Any], Indices]:
        blocks = indices[:: formats.SCALE_BLOCK] // formats.SCALE_BLOCK
        return self._stored[slot.codes_key], self._stored[slot.scales_key], blocks

    def _load_slot(self, slot: Slot, indices: Indices) -> NDArray[Any]:
        if self._format.state != formats.EIGHT_BIT:
            return self._stored[slot.key][indices].astype(self._math)
        codes, scales, blocks = self._8bit(slot, indices)
        return encodings.decode_8bit(codes[indices], scales[blocks], slot.coding)

    def _store_slot(self, slot: Slot, indices: Indices, x: NDArray[Any], noise: Words) -> None:
        if self._format.state != formats.EIGHT_BIT:
            self._store_rounded(self._stored[slot.key], indices, x, noise)
            return
        codes, scales, blocks = self._8bit(slot, indices)
        codes[indices], scales[blocks] = encodings.encode_8bit(x, slot.coding, noise)
