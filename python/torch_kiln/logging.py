"""Controls how much Kiln says through the standard logger `torch_kiln`."""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
from collections.abc import Iterator
from typing import Any

__all__ = [
    "Level",
    "debug",
    "errors",
    "get_is_colored_output_on",
    "get_logging_prefix",
    "get_reportable_log_level",
    "graphs",
    "info",
    "internal_errors",
    "log",
    "set_is_colored_output_on",
    "set_level",
    "set_logging_prefix",
    "set_reportable_log_level",
    "warnings",
]

_logger = logging.getLogger("torch_kiln")
_GRAPHS = logging.DEBUG - 5


def set_level(level: int, logger: logging.Logger | None = None) -> None:
    """Logs messages of `level` and above from now on.

    Args:
        level: A level of Python's `logging`, such as `logging.INFO`. Below a warning, a handler for
            stderr is added if the logger has none.
        logger: The logger to set. The default is Kiln's.
    """
    logger = logger or _logger
    logger.setLevel(level)
    # Python's handler of last resort drops everything below a warning.
    if logging.NOTSET < level < logging.WARNING and not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


@contextlib.contextmanager
def _at_level(level: int) -> Iterator[None]:
    before, handlers = _logger.level, list(_logger.handlers)
    set_level(level)
    try:
        yield
    finally:
        _logger.setLevel(before)
        _logger.handlers = handlers


@functools.cache
def _warn_once(message: str) -> None:
    _logger.warning(message)


def internal_errors() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs only faults in Kiln itself."""
    return _at_level(logging.CRITICAL)


def errors() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs only errors."""
    return _at_level(logging.ERROR)


def warnings() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs warnings and errors, as it does by default."""
    return _at_level(logging.WARNING)


def info() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs its progress and decisions too."""
    return _at_level(logging.INFO)


def debug() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs details too, such as each captured graph."""
    return _at_level(logging.DEBUG)


def graphs() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Kiln logs everything."""
    return _at_level(_GRAPHS)


# The calls of Torch-TensorRT 1.x.
class Level(enum.IntEnum):
    """The log levels of Torch-TensorRT 1.x. Each equals a level of Python's `logging`."""

    InternalError = logging.CRITICAL
    Error = logging.ERROR
    Warning = logging.WARNING
    Info = logging.INFO
    Debug = logging.DEBUG
    Graph = _GRAPHS


def set_reportable_log_level(level: Level) -> None:
    """Logs messages of `level` and above from now on, as `set_level` does."""
    set_level(level)


def get_reportable_log_level() -> Level:
    """Returns the `Level` that is nearest to the logger's current one."""
    return min(Level, key=lambda level: abs(level - _logger.getEffectiveLevel()))


def log(level: Level, msg: str) -> None:
    """Sends `msg` to Kiln's logger at `level`."""
    _logger.log(level, msg)


_style: dict[str, Any] = {"prefix": "", "is_colored": False}


def set_logging_prefix(prefix: str) -> None:
    """Starts each later message of Kiln's logger with `prefix`."""
    _style["prefix"] = prefix
    _logger.addFilter(_add_prefix)


def _add_prefix(record: logging.LogRecord) -> bool:
    record.msg, record.args = _style["prefix"] + record.getMessage(), None
    return True


def get_logging_prefix() -> str:
    """Returns the prefix that was last set, which at first is empty."""
    return str(_style["prefix"])


def set_is_colored_output_on(colored_output_on: bool) -> None:
    """Sets what `get_is_colored_output_on` returns. Colours are up to your log handlers."""
    _style["is_colored"] = colored_output_on


def get_is_colored_output_on() -> bool:
    """Returns the value that was last set, which at first is False."""
    return bool(_style["is_colored"])
