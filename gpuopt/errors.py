"""Errors about an array whose name the code that finds them does not know."""

from types import TracebackType

_ANONYMOUS = "an array"


class ArrayTypeError(TypeError):
    """Its message begins with "an array", which `Naming` replaces."""


class ArrayValueError(ValueError):
    """Its message begins with "an array", which `Naming` replaces."""


class Naming:
    """Within it, those two errors come out as plain ones that say `name`. Others pass unchanged."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, ArrayTypeError | ArrayValueError):
            plain = TypeError if isinstance(error, TypeError) else ValueError
            message = self._name + str(error).removeprefix(_ANONYMOUS)
            raise plain(message).with_traceback(trace) from None
