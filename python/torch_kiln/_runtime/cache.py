"""The settings of the build cache, and the blobs of a `custom_engine_cache`."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._common.settings import CompilationSettings, cache_dir
from .._version import __version__
from ..logging import _logger


@dataclasses.dataclass(frozen=True)
class Cache:
    folder: str | None
    max_bytes: int
    reads: bool
    writes: bool
    # Has `save(hash, blob)` and `load(hash)`. A blob is a .kiln file without weights.
    custom: Any

    @classmethod
    def of(cls, settings: CompilationSettings | None = None) -> Cache:
        settings = settings or CompilationSettings()
        return cls(
            cache_dir(settings) if settings.custom_engine_cache is None else None,
            settings.engine_cache_size,
            settings.reuse_cached_engines,
            settings.cache_built_engines,
            settings.custom_engine_cache,
        )

    def arguments(self) -> dict[str, Any]:
        """The keywords about caching that `_core.Engine` takes."""
        names = "cache_dir", "cache_bytes", "cache_reads", "cache_writes"
        return dict(zip(names, (self.folder, self.max_bytes, self.reads, self.writes), strict=True))

    def recall(self, key: str) -> _core.File | None:
        try:
            blob = self.custom.load(key) if self.reads else None
            return None if blob is None else _core.File.from_bytes(bytes(blob))
        except (OSError, _core.InputError) as error:
            _logger.warning("The engine is built anew, as the custom cache failed: %s", error)
            return None

    def keep(self, key: str, blob: bytes) -> None:
        try:
            self.custom.save(key, blob)
        except OSError as error:
            _logger.warning("The custom cache could not keep the engine: %s", error)


def engine_key(graph: _core.Graph, device: torch.device, options: Mapping[str, Any]) -> str:
    """A hash that is equal for engines that differ only in their weights."""
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else "host"
    parts = [__version__, machine, options, graph.text(origins=False)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def manifest_of(
    graph: _core.Graph, options: Mapping[str, Any], code: Sequence[_core.Code | None]
) -> _core.Manifest:
    """The manifest of a .kiln file. If `code` has an architecture twice, the later entry wins."""
    manifest = _core.Manifest(graph, options.get("precision"), options["optimization_level"])
    manifest.profiles = options.get("profiles", [])
    manifest.code = list({each.arch: each for each in code if each}.values())
    return manifest


def program_of(
    graph: _core.Graph, options: Mapping[str, Any], code: Sequence[_core.Code | None]
) -> bytes:
    """Returns the bytes of a .kiln file without weights."""
    file = io.BytesIO()
    manifest_of(graph, options, code).write(graph, {}, file.write)
    return file.getvalue()
