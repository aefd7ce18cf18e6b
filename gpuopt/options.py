"""The keywords that every front end adds to a rule."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypedDict

from gpuopt.spec.formats import state_dtype_name

BACKEND_NAMES = ("triton", "cupy", "cpu", "numpy")
FORMAT_KEYS = ("state_dtype", "master_weights")


class KeywordsButClipping(TypedDict, total=False):
    backend: str
    clip_group: Any
    master_weights: bool | None
    state_dtype: Any
    seed: int


class Keywords(KeywordsButClipping, total=False):
    max_grad_norm: float | None


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    max_grad_norm: float | None = None
    clip_group: Any = None
    master_weights: bool = False
    state_dtype: Any = None
    seed: int = 0

    def __post_init__(self) -> None:
        _check_backend("backend", self.backend)
        if (limit := self.max_grad_norm) is not None:
            if (
                isinstance(limit, bool)
                or not isinstance(limit, Real)
                or not 0 < float(limit) <= math.inf
            ):
                raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}")
            object.__setattr__(self, "max_grad_norm", float(limit))
        if self.master_weights is None:
            object.__setattr__(self, "master_weights", False)
        if self.master_weights not in (False, True):
            raise TypeError(f"master_weights must be True or False, not {self.master_weights!r}")
        seed: object = self.seed
        if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
            raise ValueError(f"seed must be an integer in [0, 2**64), not {seed!r}")
        object.__setattr__(self, "seed", int(seed))
        object.__setattr__(self, "state_dtype", state_dtype_name(self.state_dtype))

    def requested_backend(self) -> str:
        """`backend`, or GPUOPT_BACKEND in place of "auto"."""
        if self.backend != "auto":
            return self.backend
        return _check_backend("GPUOPT_BACKEND", os.environ.get("GPUOPT_BACKEND") or "auto")


def options_from(caller: str, keywords: Mapping[str, Any]) -> Options:
    """The options among a call's `**keywords`. An error names `caller`, as Python's own would."""
    known = Keywords.__annotations__
    if unknown := [key for key in keywords if key not in known]:
        raise TypeError(
            f"{caller}() got an unexpected keyword argument {unknown[0]!r} "
            f"(gpuopt's keywords are {', '.join(known)})"
        )
    return Options(**keywords)


def _check_backend(source: str, name: str) -> str:
    if name != "auto" and name not in BACKEND_NAMES:
        raise ValueError(f"unknown {source} {name!r}: choose from auto, {', '.join(BACKEND_NAMES)}")
    return name
