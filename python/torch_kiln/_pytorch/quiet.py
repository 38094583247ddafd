"""Keeps PyTorch from printing the errors that Kiln handles, and the graphs that go with them."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import os
import warnings
from collections.abc import Iterator
from unittest import mock

from torch.export import _trace

_is_muted = contextvars.ContextVar("is_muted", default=False)


@functools.cache
def _filter_handlers() -> None:
    if os.environ.get("TORCH_LOGS"):
        return
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] == "torch" and isinstance(logger, logging.Logger):
            for handler in logger.handlers:
                handler.addFilter(lambda _: not _is_muted.get())


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """Drops what PyTorch logs in this thread, unless the user has set `TORCH_LOGS`."""
    _filter_handlers()
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Also drops the tracers' warnings, and the partial graph that a failed export prints."""
    with (
        without_logs(),
        warnings.catch_warnings(),
        mock.patch.object(_trace, "print", lambda *_, **__: None, create=True),
    ):
        warnings.filterwarnings("ignore", module=r"torch\.(_dynamo|jit)\.|copyreg")
        yield
