"""The state of small parameters in a few flat arrays, since XLA charges for each array."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpuopt.trees import Tree

# Above this many elements, the update takes far longer than XLA's handling of an array.
LARGEST_PACKED = 1 << 16
_ALIGNMENT = 64  # Bytes, as XLA gives an array of its own.

Entry = dict[str, Any]


class Place(NamedTuple):
    """Where one array of a parameter's state lies."""

    key: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int  # In elements.

    @property
    def flat_name(self) -> str:
        return f"{self.key}_{self.dtype.name}"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def padded_size(self) -> int:
        return self.size + -self.size % (_ALIGNMENT // self.dtype.itemsize)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands for `State.entries` in packed state."""

    loose: Tree  # Nested like the parameters. A packed one has an empty dict.
    flat: dict[str, Any]  # One array for each key and dtype.
    places: tuple[tuple[Place, ...], ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})  # Of the parameters.

    def entries(self, structure: Any) -> list[Entry]:
        """For each parameter and key, an array or a Place."""
        return [
            {place.key: place for place in places} or entry
            for places, entry in zip(self.places, structure.flatten_up_to(self.loose), strict=True)
        ]

    def replaced(self, structure: Any, entries: Sequence[Entry], flat: Entry) -> "Packed":
        loose = [{} if places else e for places, e in zip(self.places, entries, strict=True)]
        return dataclasses.replace(self, loose=structure.unflatten(loose), flat=flat)

    def check(self) -> None:
        """The kernels trust the places, but a checkpoint may have brought other arrays."""
        needed = {
            place.flat_name: (place.dtype.name, (place.start + place.padded_size,))
            for places in self.places
            for place in places
        }
        found = {name: (array.dtype.name, array.shape) for name, array in self.flat.items()}
        if found != needed:
            raise ValueError(f"the packed state needs arrays {needed}, but has {found}")


def pack(structure: Any, entries: Sequence[Entry], chosen: Sequence[bool]) -> Packed:
    # Outside `jit`, JAX would compile a program for each shape and each run of pieces.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(entries))
    library: Any = jnp if is_traced else np
    pieces: dict[str, list[Any]] = {}
    firsts: dict[str, Any] = {}
    ends: dict[str, int] = {}

    def append(key: str, array: Any) -> Place:
        place = Place(key, array.dtype, array.shape, 0)
        name = place.flat_name
        start = ends.get(name, 0)
        ends[name] = start + place.padded_size
        firsts.setdefault(name, array)
        pieces.setdefault(name, []).append(library.asarray(array).ravel())
        if padding := place.padded_size - place.size:
            pieces[name].append(library.zeros(padding, array.dtype))
        return place._replace(start=start)

    pairs = list(zip(entries, chosen, strict=True))
    places = tuple(
        tuple(append(key, entry[key]) for key in sorted(entry)) if is_chosen else ()
        for entry, is_chosen in pairs
    )
    loose = structure.unflatten([{} if is_chosen else entry for entry, is_chosen in pairs])
    flat = {name: _beside(firsts[name], library.concatenate(pieces[name])) for name in pieces}
    return Packed(loose, flat, places, structure)


def _beside(other: Any, array: Any) -> Any:
    """On the devices of `other`, which is not sharded, if that was put there."""
    if isinstance(array, jax.core.Tracer) or not getattr(other, "committed", False):
        return jnp.asarray(array)
    place = other.sharding
    return jax.device_put(array, place.update(spec=jax.P()) if hasattr(place, "spec") else place)


def unpack(packed: Packed) -> Tree:
    packed.check()
    flat = {name: jnp.asarray(array) for name, array in packed.flat.items()}

    def read(place: Any) -> Any:
        if not isinstance(place, Place):
            return place
        # A static slice would compile once for each start.
        piece = jax.lax.dynamic_slice_in_dim(flat[place.flat_name], place.start, place.size)
        return piece.reshape(place.shape)

    entries = packed.entries(packed.structure)
    return packed.structure.unflatten([{k: read(x) for k, x in e.items()} for e in entries])
