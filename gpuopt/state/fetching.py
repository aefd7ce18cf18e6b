"""Brings to the host what fitting entries must read there, with one wait for many tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from gpuopt import arrays
from gpuopt.spec import formats
from gpuopt.state.entry import needs_coding
from gpuopt.state.parameter import Parameter

# The scratch on both sides. A larger array travels alone, and its copy far outlasts its wait.
_BUCKET_BYTES = 1 << 24

Wanted: TypeAlias = tuple[Any, list[str]]  # An entry, and the keys to fetch.


def _cast_bytes(param: Parameter, entry: Mapping[str, Any]) -> Iterator[str]:
    """torch's loader has made floats of them."""
    for array in param.state_arrays:
        if array.dtype == "uint8" != formats.dtype_name_of(entry.get(array.key)):
            yield array.key


def to_check(param: Parameter, entry: Mapping[str, Any]) -> Iterator[str]:
    yield from (array.key for array in param.state_arrays if array.is_number)
    yield from _cast_bytes(param, entry)


def to_convert(param: Parameter, entry: Mapping[str, Any]) -> Iterator[str]:
    if any(needs_coding(param, entry, slot) for slot in param.rule.slots):
        yield from (key for s in param.rule.slots for key in (s.key, s.codes_key, s.scales_key))
    yield from _cast_bytes(param, entry)


def to_admit(param: Parameter, entry: Mapping[str, Any]) -> Iterator[str]:
    yield from to_convert(param, entry)
    for slot in param.rule.slots:
        if formats.dtype_name_of(entry.get(slot.key)) == "float16":
            yield slot.key  # It may have underflowed.


def _is_worth_fetching(param: Parameter, value: Any) -> bool:
    library = arrays.library_for(value.__class__)
    if library is None or not library.can_fetch(value, param.array):
        return False
    return bool(library.local(value).nbytes < _BUCKET_BYTES)


def fetched(bucket: list[Wanted]) -> Iterator[Any]:
    """The entries, with host copies under those keys, after one wait for each GPU and dtype."""
    entries = [dict(entry) if keys else entry for entry, keys in bucket]
    alike = defaultdict(list)
    for entry, (_, keys) in zip(entries, bucket, strict=True):
        for key in keys:
            library = arrays.library_of(entry[key])
            alike[library, library.local(entry[key]).device, entry[key].dtype].append((entry, key))
    for (library, _, _), places in alike.items():
        copies = library.fetch([library.local(entry[key]) for entry, key in places])
        for (entry, key), copy in zip(places, copies, strict=True):
            entry[key] = library.spread_like(copy, entry[key], tuple(entry[key].shape))
    return iter(entries)


def with_host_copies(
    pairs: Iterable[tuple[Parameter, Any]], keys_of: Callable[[Parameter, Any], Iterable[str]]
) -> Iterator[Any]:
    """Each parameter's entry, or a copy of it in which some arrays have moved to the host."""
    bucket: list[Wanted] = []
    size = 0
    for param, entry in pairs:
        keys = keys_of(param, entry) if entry and isinstance(entry, Mapping) else ()
        wanted = [key for key in dict.fromkeys(keys) if _is_worth_fetching(param, entry.get(key))]
        bucket.append((entry, wanted))
        size += sum(arrays.library_of(entry[key]).local(entry[key]).nbytes for key in wanted)
        if size >= _BUCKET_BYTES:
            yield from fetched(bucket)
            bucket, size = [], 0
    yield from fetched(bucket)
