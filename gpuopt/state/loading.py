"""A checkpoint's entries, loaded without a second copy of the state."""

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from gpuopt import arrays
from gpuopt.arrays import Array
from gpuopt.rules import SGD
from gpuopt.spec.formats import dtype_name_of
from gpuopt.spec.state import COUNT
from gpuopt.state.entry import Entry, Fitting
from gpuopt.state.fetching import to_check, to_convert, with_host_copies
from gpuopt.state.parameter import Parameter, reserve_pinned
from gpuopt.state.reading import missing_keys


class Loaded(NamedTuple):
    param: Parameter
    saved: Any
    live: Mapping[str, Any]  # The entry that the load replaces,
    spare: Mapping[str, Array]  # and those of its arrays that it may overwrite.


def is_held_once(container: Any, key: Any) -> bool:
    """Whether nothing else refers to `container[key]`, as an earlier state dict would."""
    return sys.getrefcount(container[key]) == 2


def is_unseen(live: Mapping[str, Any], key: str) -> bool:
    """Whether the array can only be reached through this entry."""
    return is_held_once(live, key) and arrays.library_of(live[key]).owns_memory_alone(live[key])


def spare_arrays(
    param: Parameter, live: Mapping[str, Any], is_free: Callable[[Mapping[str, Any], str], bool]
) -> dict[str, Array]:
    """Those of `live` that are just what the load would allocate."""
    keys = [
        a.key
        for a in param.state_arrays
        if not a.is_number and param.lies_as_new(a, live.get(a.key))
    ]
    return {key: live[key] for key in keys if is_free(live, key)}


class Load:
    """Making one checks everything and allocates what is missing. `write` then fills `entries`.

    `copy_foreign` copies what others, such as a wrapper, keep in an entry.
    """

    def __init__(
        self,
        loaded: Sequence[Loaded],
        copy_foreign: Callable[[Parameter, Any], Any] = lambda _, value: deepcopy(value),
    ) -> None:
        self._loaded = loaded
        _pinned = reserve_pinned((one.param, _kept_by(one)) for one in loaded)
        checked = with_host_copies((one[:2] for one in loaded), to_check)
        self._fittings = [
            _fitting(one._replace(saved=saved), copy_foreign)
            for one, saved in zip(loaded, checked, strict=True)
        ]
        self.entries: list[Entry] = [fitting.entry for fitting in self._fittings]

    def write(self) -> None:
        saved = with_host_copies((one[:2] for one in self._loaded), to_convert)
        for fitting, entry in zip(self._fittings, saved, strict=True):
            fitting.fill(entry)

    def wait(self) -> None:
        """As after torch's load from the host, a step on any stream then finds the state."""
        for library, device in {(p.library, p.view.device) for p, *_ in self._loaded}:
            if device != arrays.CPU:
                library.wait(device)


def _kept_by(loaded: Loaded) -> dict[str, Array]:
    saved = loaded.saved if isinstance(loaded.saved, Mapping) else {}
    return {key: x for key, x in loaded.live.items() if x is saved.get(key)} | {**loaded.spare}


def _fitting(loaded: Loaded, copy_foreign: Callable[[Parameter, Any], Any]) -> Fitting:
    param, saved, live, spare = loaded
    if not isinstance(saved, Mapping):
        raise TypeError(f"the saved state of {param.name} is a {type(saved).__name__}, not a dict")
    missing, _ = missing_keys(param, saved)
    optional = [slot.key for slot in param.rule.optional_slots]
    if COUNT.key in saved and (needed := [key for key in missing if key not in optional]):
        raise ValueError(
            f"the saved state of {param.name} has no {needed[0]!r}, only {list(saved)}"
        )
    if missing and len(missing) == len(param.rule.slots) and set(missing) <= set(optional):
        # Momentum has yet to start, and only the step that starts it may create its buffer.
        param = param.with_rule(SGD())
    declared = (a for a in param.state_arrays if dtype_name_of(live.get(a.key)) == a.dtype)
    fitting = Fitting(param, saved, {array.key: live[array.key] for array in declared}, spare)
    for key in fitting.entry.keys() - param.state_keys():
        value = fitting.entry[key]
        fitting.entry[key] = deepcopy(value) if key in optional else copy_foreign(param, value)
    return fitting
