"""The keywords that every front end adds to a rule."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypedDict

from gpuopt.spec.formats import state_dtype_name

BACKEND_NAMES = ("triton", "cupy", "cpu", "numpy")
FORMAT_KEYS = ("state_dtype", "master_weights")


class _SharedKeywords(TypedDict, total=False):
    backend: str
    clip_group: Any
    master_weights: bool | None
    state_dtype: Any
    seed: int


class Keywords(_SharedKeywords, total=False):
    max_grad_norm: float | None


class TorchKeywordsButClipping(_SharedKeywords, total=False):
    state_device: Any
    step_in_backward: bool


class TorchKeywords(TorchKeywordsButClipping, Keywords):
    pass


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    max_grad_norm: float | None = None
    clip_group: Any = None
    master_weights: bool = False
    state_dtype: Any = None
    seed: int = 0
    state_device: Any = None
    step_in_backward: bool = False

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
        if self.state_device is not None:
            if str(self.state_device) != "cpu":
                raise ValueError(f"state_device must be 'cpu' or None, not {self.state_device!r}")
            object.__setattr__(self, "state_device", "cpu")
        if self.step_in_backward not in (False, True):
            raise TypeError(
                f"step_in_backward must be True or False, not {self.step_in_backward!r}"
            )
        if self.step_in_backward and limit is not None:
            raise ValueError(
                "step_in_backward cannot be combined with max_grad_norm, which needs every "
                "gradient before the first update: pass max_grad_norm=None"
            )

    def requested_backend(self) -> str:
        """`backend`, or GPUOPT_BACKEND in place of "auto"."""
        if self.backend != "auto":
            return self.backend
        return _check_backend("GPUOPT_BACKEND", os.environ.get("GPUOPT_BACKEND") or "auto")


def options_from(
    caller: str, keywords: Mapping[str, Any], base: Options | None = None, *, torch: bool = False
) -> Options:
    """`base` with a call's `**keywords`. An error names `caller`, as Python's own would."""
    known = (TorchKeywords if torch else Keywords).__annotations__
    if unknown := [key for key in keywords if key not in known]:
        only_torch = unknown[0] in TorchKeywords.__annotations__
        hint = (
            "only gpuopt.optim has it"
            if only_torch
            else f"gpuopt's keywords are {', '.join(known)}"
        )
        raise TypeError(f"{caller}() got an unexpected keyword argument {unknown[0]!r} ({hint})")
    return replace(base, **keywords) if base else Options(**keywords)


def _check_backend(source: str, name: str) -> str:
    if name != "auto" and name not in BACKEND_NAMES:
        raise ValueError(f"unknown {source} {name!r}: choose from auto, {', '.join(BACKEND_NAMES)}")
    return name
