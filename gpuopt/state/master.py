"""Reads and sets the fp32 master weights of 16-bit parameters."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.arrays.overlap import may_be_overwritten
from gpuopt.spec import encodings, formats
from gpuopt.spec.formats import LOW_BITS_KEY
from gpuopt.spec.table import Field
from gpuopt.state import tiles
from gpuopt.state.entry import Entry, fit_entry, replace_entry, saved_part
from gpuopt.state.parameter import Parameter
from gpuopt.state.reading import checked_part


def only_master(entry: Entry) -> Entry:
    """What outlasts a change of rule."""
    return {key: entry[key] for key in formats.MASTER_KEYS if key in entry}


def read_master(param: Parameter, entry: Mapping[str, Any]) -> Array:
    """A copy of the weights that the next step starts from, in float32 or wider."""
    if param.view.dtype not in formats.HALF_WIDTH:
        return param.spread(param.copy_of(param.local, param.view.dtype), param.shape)
    kept = [a for a in param.state_arrays if a.field == Field.MASTER and a.key in entry]
    if not kept:
        return param.spread(param.copy_of(param.local, "float32"), param.shape)
    values, source = (
        param.library.empty(param.view.shape, "float32", param.view.device, param.order),
        saved_part(param, kept[0], entry),
    )
    for tile in tiles.tiles(param.view.shape, param.order):
        parts = tiles.read(param.local, tile), {kept[0].key: tiles.read(source, tile)}
        tiles.write(values, tile, np.asarray(encodings.master_values(*parts)))
    return param.spread(values, param.shape)


def _write_master(param: Parameter, entry: Entry, values: Array) -> None:
    """Sets the weights and what `entry`, which must fit them, keeps of their lower bits."""
    key = param.format.master_key
    if key is None:
        arrays.assign(param.local, values)
        return
    for tile in tiles.tiles(param.view.shape, param.order):
        shape = (given := tiles.read(values, tile)).shape
        exact = given.astype(np.float32).reshape(-1)
        if key == LOW_BITS_KEY:
            weights, low = encodings.split_master(exact)
            kept: NDArray[Any] = low.view(np.uint8).reshape(*shape, 2)
        else:
            weights, kept = exact.astype(np.float16), exact.reshape(shape)
        tiles.write(param.local, tile, weights.reshape(shape))
        tiles.write(param.local_part(entry[key]), tile, kept)


def write_masters(
    params: Sequence[Parameter],
    entries: Sequence[Entry | None],
    values: Sequence[Array],
    entry_of: Callable[[int], Entry],
) -> None:
    """Checks every value before it sets any. A value of None leaves its parameter alone."""
    ready = []
    for k, (param, value) in enumerate(zip(params, values, strict=True)):
        if value is None:
            continue
        if param.view.dtype in formats.HALF_WIDTH and not param.format.master:
            raise ValueError(f"{param.name} has no master weights: pass master_weights=True")
        local, view = checked_part(param, "master weights", value, param.shape, as_bytes=False)
        entry = fit_entry(param, entries[k] or {}) if param.format.master else {}
        ready.append((k, entry, local, view))
    aliased = may_be_overwritten([view for *_, view in ready], [param.view for param in params])
    sources = [
        params[k].copy_of(local, view.dtype) if is_aliased else local
        for (k, _, local, view), is_aliased in zip(ready, aliased, strict=True)
    ]
    for (k, entry, _, _), source in zip(ready, sources, strict=True):
        if entry:
            replace_entry(entry_of(k), entry)
        _write_master(params[k], entry, source)
