"""The cache file of a calibrator: the ranges of one graph's activations, as JSON."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from .._common.atomic_file import replacing
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._runtime.engine import content_of
from ..logging import _logger
from .ranges import Range

_VERSION = 1
_ELEMENTS_AT_ONCE = 1 << 24
# What the ranges depend on, by the file's key for each, and what to call a difference in it.
_DIFFERENCES = {
    "graph": "another model or scheme",
    "weights": "other weights",
    "method": "another calibration method or smoothing",
}


def weights_digest(capture: Capture) -> str:
    """A hash of the weights that the graph reads, without the state that calls change."""
    digest, is_written = hashlib.sha256(), Aliasing(capture.gm.graph).is_written
    for node in capture.gm.graph.find_nodes(op="placeholder"):
        if node.name in capture.owned and node.users and not is_written(node):
            for part in capture.owned[node.name].to_dense().flatten().split(_ELEMENTS_AT_ONCE):
                digest.update(content_of(part))
    return digest.hexdigest()


def write_ranges(
    path: str | os.PathLike[str], made_for: Mapping[str, str], ranges: Mapping[str, Range]
) -> None:
    """Writes the cache, unless the file is another program's, such as TensorRT's cache."""
    if os.path.exists(path) and Path(path).stat().st_size and _content(path) is None:
        _logger.warning("%s is no calibration cache of Kiln's, so it is not replaced.", path)
        return
    listed = {name: dataclasses.asdict(each) for name, each in ranges.items()}
    content = {"kiln_calibration": _VERSION, **made_for, "ranges": listed}
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


def _content(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Range]] | None:
    try:
        content = json.loads(Path(path).read_bytes())
        ranges = {name: Range(**each) for name, each in content["ranges"].items()}
        is_sound = all(0 <= each.peak < math.inf for each in ranges.values())
        is_known = content["kiln_calibration"] == _VERSION
        return (content, ranges) if is_sound and is_known else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def read_ranges(
    path: str | os.PathLike[str],
    made_for: Mapping[str, str],
    needed: Collection[str],
    is_only_source: bool,
) -> dict[str, Range] | None:
    """Reads the cache. Warns and returns None if it was not made for this model.

    If there is no calibration data (`is_only_source`), any method is accepted, and so is a file of
    Kiln 0.1.0, which has no digest of the weights.
    """
    if not os.path.exists(path):
        reason = "does not exist"
    elif (content := _content(path)) is None:
        reason = "is not Kiln's. TensorRT's cannot be used"
    else:
        found, ranges = content
        if is_only_source:
            found = {"weights": made_for["weights"]} | found | {"method": made_for["method"]}
        differing = [key for key in _DIFFERENCES if found.get(key) != made_for[key]]
        if not differing and ranges.keys() >= set(needed):
            return ranges
        reason = f"was made for {_DIFFERENCES[differing[0]] if differing else 'other layers'}"
    _logger.warning("The calibration cache %s %s.", path, reason)
    return None
