"""Keeps signals and forks from landing in the middle of a step."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost.
import os
import threading
import weakref
from typing import Any

from gpuopt import extension

# Those whose handlers usually stop the program or save a checkpoint.
_NAMES = ("INT", "TERM", "HUP", "QUIT", "XCPU", "ALRM", "USR1", "USR2")
_SIGNALS = tuple(getattr(_signal, f"SIG{name}") for name in _NAMES)


class SignalsDeferred:
    """Within it, Python's signal handlers wait until the end."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._actions: dict[int, bytes] = {}
        self._arrived: list[tuple[int, Any]] = []
        if threading.current_thread() is not threading.main_thread():
            return  # Handlers only ever run there.
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    if not extension.missing:
                        # `signal` would drop what lies in front of Python's, such as faulthandler.
                        self._actions[number] = extension.native.signal_action(number)
                    self._handlers[number] = handler
                    _signal.signal(number, self._note)
        except BaseException:
            self.__exit__()
            raise

    def _note(self, number: int, frame: Any) -> None:
        self._arrived.append((number, frame))

    def __exit__(self, *exception: object) -> None:
        for number in reversed(self._handlers):  # SIGINT last, since it may raise at once.
            _signal.signal(number, self._handlers[number])
            if number in self._actions:
                extension.native.set_signal_action(number, self._actions[number])
        for number, frame in self._arrived:
            self._handlers[number](number, frame)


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
