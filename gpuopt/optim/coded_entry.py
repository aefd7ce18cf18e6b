"""Lets code that was written for torch's Adam zero moments that are kept in 8 bits."""

from typing import Any

from torch import Tensor


class _CodedMoment:
    """Codes are not numbers, so this is no tensor: any other use would be silently wrong."""

    def __init__(self, key: str, codes: Tensor) -> None:
        self._key, self._codes = key, codes

    def zero_(self) -> "_CodedMoment":
        self._codes.zero_()
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{vars(self).get('_key')!r} is kept in 8 bits, and can only be zeroed: "
            "export_state_dict() has its values"
        )


class CodedEntry(dict[str, Any]):
    """torchtitan creates state by a step, and then calls `state["exp_avg"].zero_()`."""

    def __missing__(self, key: str) -> _CodedMoment:
        if f"{key}_codes" not in self:
            raise KeyError(key)
        return _CodedMoment(key, self[f"{key}_codes"])

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
