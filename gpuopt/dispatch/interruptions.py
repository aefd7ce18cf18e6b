"""Keeps signals and forks from landing in the middle of a step."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost.
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from gpuopt import extension

# Those whose handlers usually stop the program or save a checkpoint.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "XCPU", "ALRM", "USR1", "USR2")
_SIGNALS = tuple(getattr(_signal, f"SIG{name}") for name in _NAMES)


class _Deferral:
    """Stands in for Python's handlers. Once it has ended, a leftover one only passes signals on."""

    def __init__(self) -> None:
        self.has_ended = False
        self._replaced: dict[int, tuple[Any, bytes | None]] = {}
        self._arrived: dict[int, Callable[[], object]] = {}  # As in the OS, repeats count once.

    def begin(self) -> None:
        for number in _SIGNALS:
            if callable(handler := _signal.getsignal(number)):
                # `signal` would drop what lies in front of Python's, such as faulthandler.
                action = None if extension.missing else extension.native.signal_action(number)
                self._replaced[number] = handler, action
                _signal.signal(number, functools.partial(self._handle, handler))

    def _handle(self, handler: Any, number: int, frame: Any) -> None:
        if self.has_ended:
            handler(number, frame)
        else:
            self._arrived[number] = functools.partial(handler, number, frame)

    def restore(self) -> None:
        """A handler that is back may raise in the midst of this. Calling it again goes on."""
        for number, (handler, action) in list(self._replaced.items()):
            _signal.signal(number, handler)
            if action:
                extension.native.set_signal_action(number, action)
            del self._replaced[number]

    def deliver(self) -> None:
        """Each handler runs, though an earlier one raises."""
        if self._arrived:
            try:
                self._arrived.pop(next(iter(self._arrived)))()
            finally:
                self.deliver()


def with_signals_deferred(work: Callable[[], None]) -> None:
    """Not a context manager, since a handler can raise between its methods and the block."""
    if threading.current_thread() is not threading.main_thread():
        work()  # Handlers only ever run there.
        return
    deferral = _Deferral()
    try:
        try:
            deferral.begin()
            work()
        finally:
            deferral.restore()
    finally:
        deferral.has_ended = True  # CPython runs no handler before a plain assignment.
        try:
            deferral.restore()
        finally:
            deferral.deliver()


class StepLock:
    """Held during a step. A fork waits for it, so that the child finds whole state, unlocked."""

    def __init__(self) -> None:
        # Re-entrant, since a step itself may fork, to run a compiler.
        self.lock = threading.RLock()
        _locks[id(self)] = self


_locks: "weakref.WeakValueDictionary[int, StepLock]" = weakref.WeakValueDictionary()
_forking = threading.local()


def _all_locks() -> list[StepLock]:
    return [found for reference in _locks.valuerefs() if (found := reference())]


def _wait_for_steps() -> None:
    _forking.held = []
    for step in _all_locks():
        step.lock.acquire()
        _forking.held.append(step.lock)


def _resume_steps() -> None:
    while _forking.held:
        _forking.held.pop().release()


def _unlock_in_child() -> None:
    for step in _all_locks():
        step.lock = threading.RLock()


os.register_at_fork(
    before=_wait_for_steps, after_in_parent=_resume_steps, after_in_child=_unlock_in_child
)
