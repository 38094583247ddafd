"""Turns a bad index in a call into an exception, instead of a device-side assert."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import _core


@contextlib.contextmanager
def checked_calls() -> Iterator[None]:
    """Returns a context in which this thread's calls wait for the GPU and check for bad indices.

    An index out of range then raises `InputError` from the call that met it, and the GPU stays
    usable. Outside the context it is a device-side assert, as in eager. Calls on the CPU are always
    checked.
    """
    before = _core.check_calls(True)
    try:
        yield
    finally:
        _core.check_calls(before)
