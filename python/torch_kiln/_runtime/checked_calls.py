"""Turns a bad index in a call into an exception, instead of a device-side assert."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import _core


@contextlib.contextmanager
def checked_calls() -> Iterator[None]:
    """Has each of this thread's calls of an engine wait for its own end.

    An index out of range then raises `InputError` from the call that met it, and the GPU stays
    usable. Otherwise it is a device-side assert, as in eager.
    """
    before = _core.check_calls(True)
    try:
        yield
    finally:
        _core.check_calls(before)
