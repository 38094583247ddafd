"""Keeps a refit from overlapping the calls of a module that has several segments."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch

from .._core import InputError

# Each refit holds it, and so does a fork: no child begins with half of the new weights.
refitting = threading.RLock()

_gates: weakref.WeakSet[Gate] = weakref.WeakSet()
_FIRST_PROCESS = os.getpid()


class Gate:
    """A call runs inside `with gate`. Any number may do so at once, unless the gate is closed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._callers: list[int] = []
        self._is_closed = False
        _gates.add(self)

    def __enter__(self) -> None:
        caller = threading.get_ident()
        with self._changed:
            while self._is_closed and caller not in self._callers:
                self._changed.wait()
            self._callers.append(caller)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._callers.remove(threading.get_ident())
            if self._is_closed:
                self._changed.notify_all()

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Waits for the calls under way, and holds back new ones. The caller holds `refitting`."""
        if threading.get_ident() in self._callers:
            raise InputError("a module cannot be refitted from inside one of its own calls")
        try:
            with self._changed:
                self._is_closed = True
                self._changed.wait_for(lambda: not self._callers)
            yield
        finally:
            with self._changed:
                self._is_closed = False
                self._changed.notify_all()

    def forget_other_threads(self) -> None:
        self._changed = threading.Condition()
        self._callers = [each for each in self._callers if each == threading.get_ident()]


@contextlib.contextmanager
def one_thread_if_forked() -> Iterator[None]:
    """A forked child lacks PyTorch's OpenMP threads, and a large op would wait for them forever."""
    with contextlib.ExitStack() as stack:
        if os.getpid() != _FIRST_PROCESS:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


def _in_child() -> None:
    refitting.release()
    for gate in _gates:
        gate.forget_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=refitting.acquire, after_in_parent=refitting.release, after_in_child=_in_child
    )
