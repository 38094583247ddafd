"""Writes a file so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from typing import IO, Any

from .._core import create_replacement

File = str | os.PathLike[str] | IO[bytes]


class _Draft(io.BufferedRandom):
    """Remembers an error in writing, which PyTorch's archive writer would report as another."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return len(content) if self.failure else super().write(content)
        except OSError as error:
            self.failure = error
            raise


@contextlib.contextmanager
def replacing(file: File) -> Iterator[IO[bytes]]:
    """Yields a temporary file, which takes the place of `file` if all goes well.

    A file object, or a special file such as a pipe, is written directly.
    """
    if not isinstance(file, str | os.PathLike):
        yield file
        return
    if os.path.exists(file) and not os.path.isfile(file):
        with open(file, "wb") as special:
            yield special
        return
    path = os.path.realpath(file)
    draft = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        if code := create_replacement(os.fsencode(draft), os.fsencode(path)):
            raise OSError(code, os.strerror(code))
        with _Draft(io.FileIO(draft, "r+")) as opened:
            try:
                yield opened
            finally:
                if opened.failure:
                    raise opened.failure
            opened.flush()
            os.fsync(opened.fileno())
        os.replace(draft, path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, draft):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(file)) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
