"""Classes for the setting `custom_engine_cache`."""

from __future__ import annotations

import abc
import contextlib
import os
from pathlib import Path
from typing import Any

from .._common.atomic_file import replacing


class BaseEngineCache(abc.ABC):
    """Subclass it to keep build results in a store of your own, for `custom_engine_cache`.

    It keeps one blob for each engine. A blob holds kernels and tuning results, never weights.
    """

    @abc.abstractmethod
    def save(self, hash: str, blob: bytes, *args: Any, **kwargs: Any) -> None:
        """Stores `blob` under the key `hash`. An `OSError` is logged, and compiling goes on."""

    @abc.abstractmethod
    def load(self, hash: str, *args: Any, **kwargs: Any) -> bytes | None:
        """Returns the blob that is stored under `hash`, or None."""


class DiskEngineCache(BaseEngineCache):
    """Keeps each blob as `<hash>/blob.bin`, and removes the least recently used to make room.

    Args:
        engine_cache_dir: The folder.
        engine_cache_size: The most bytes to keep.
    """

    def __init__(self, engine_cache_dir: str | os.PathLike[str], engine_cache_size: int) -> None:
        self.engine_cache_dir, self.total_engine_cache_size = engine_cache_dir, engine_cache_size

    def save(self, hash: str, blob: bytes, *_: Any, **__: Any) -> None:
        path = Path(self.engine_cache_dir, hash, "blob.bin")
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(blob)
        entries, room = [], self.total_engine_cache_size
        for each in Path(self.engine_cache_dir).glob("*/blob.bin"):
            with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                entries.append((each.stat().st_mtime_ns, each.stat().st_size, each))
        for _used, size, each in sorted(entries, reverse=True):
            if (room := room - size) < 0:
                with contextlib.suppress(OSError):
                    each.unlink()
                    each.parent.rmdir()

    def load(self, hash: str, *_: Any, **__: Any) -> bytes | None:
        path = Path(self.engine_cache_dir, hash, "blob.bin")
        with contextlib.suppress(OSError):
            os.utime(path)
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None
