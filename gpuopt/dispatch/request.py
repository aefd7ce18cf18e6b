"""What a front end asks of one step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuopt.arrays import Array, Device, Library
from gpuopt.backends.protocol import Cut
from gpuopt.spec.rule import Number
from gpuopt.state.entry import Entry
from gpuopt.state.parameter import Group, Parameter


class SharedNorm(NamedTuple):
    """How ranks that each hold part of the gradients reach the global norm."""

    weights: Sequence[float]  # Each parameter's share of the squared norm: below 1 for a replica.
    # Turns this rank's norm into the global one, in place. It also takes `found_inf`.
    combine: Callable[[Array, Number], None]
    # Where a rank without gradients keeps its norm: the host would wait for a GPU's sum.
    library: Library
    device: Device
    add_up: Callable[[Array], Array]  # Over the same ranks.


class SharedSums(NamedTuple):
    """How ranks that each hold a shard of some tensors reach the sums over the whole tensors."""

    combine: Callable[[Array], None]  # In place, on the totals of all positions.
    library: Library
    device: Device  # Of the shards.
    cuts: Mapping[int, Cut]  # By position, for factored statistics.
    factors: Sequence[Array]  # What those point into.
    combine_factors: Callable[[], None]


class Wave(NamedTuple):
    """Pieces of tensors whose directions are emitted, transformed and absorbed together."""

    device: Device
    pieces: bytes  # Each as `table.PIECE`: a position, a first element, a size and an offset,
    emitted: Array  # which is into this workspace
    absorbed: Array | None  # and into this one.
    transform: Callable[[], None]  # Must not fail, since earlier sweeps have written.


@dataclass(slots=True)
class Request:
    """`grads` and `states` hold None where a parameter has none."""

    groups: Sequence[Group]
    group_of: Sequence[int]  # For each parameter.
    params: list[Array]
    grads: list[Array | None]
    states: list[Any]
    name_of: Callable[[int], str]
    entry_of: Callable[[int], Entry]  # The dict to keep a parameter's state in, made if need be.
    grad_scale: Number = 1.0
    found_inf: Number = 0.0
    shared_norm: SharedNorm | None = None
    shared_sums: SharedSums | None = None
    # For a rule with sums over all tensors. It takes each device's totals, and rewrites them.
    after_measure: Callable[[Sequence[Array]], None] | None = None
    # For state of the whole optimizer. It takes the norm, and runs even if the step is skipped.
    after_write: Callable[[Array | None], None] | None = None
    # For the tensors whose formula emits. It does all that can fail, and writes nothing of theirs.
    waves_of: Callable[["Request"], Sequence[Wave]] | None = None
    replaces_state: bool = False  # `states` stands in for other state, which the step ends.
    # For a part of an optimizer's step: whether it is the last, and all the optimizer's groups.
    ends_step: bool = True
    all_groups: Sequence[Group] = ()

    @property
    def is_scaled(self) -> bool:
        """Whether a loss scaler has handed over its overflow flag."""
        return hasattr(self.found_inf, "shape")

    def norm_share(self, position: int) -> float:
        return self.shared_norm.weights[position] if self.shared_norm else 1.0

    def cut_of(self, position: int) -> Cut | None:
        return self.shared_sums.cuts.get(position) if self.shared_sums else None

    def parameters(self, positions: Iterable[int]) -> Iterator[tuple[int, int, Parameter]]:
        """Each position with the index of its group, and a close look at its parameter."""
        for i in positions:
            group = self.group_of[i]
            yield i, group, Parameter(self.name_of(i), self.params[i], self.groups[group])
