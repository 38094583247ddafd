"""The cache file of a calibrator: the ranges of one graph's activations, as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from .._replacing import replacing
from ..logging import _logger
from .ranges import Range

_VERSION = 1


def write_ranges(path: str | os.PathLike[str], graph: str, ranges: Mapping[str, Range]) -> None:
    """A file of another program's, such as TensorRT's cache, is left as it is."""
    if os.path.exists(path) and Path(path).stat().st_size and _content(path) is None:
        _logger.warning("%s is no calibration cache of Kiln's, so it is not replaced.", path)
        return
    listed = {name: dataclasses.asdict(each) for name, each in ranges.items()}
    content = {"kiln_calibration": _VERSION, "graph": graph, "ranges": listed}
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


def _content(path: str | os.PathLike[str]) -> tuple[str, dict[str, Range]] | None:
    try:
        content = json.loads(Path(path).read_bytes())
        ranges = {name: Range(**each) for name, each in content["ranges"].items()}
        is_sound = all(0 <= each.peak < math.inf for each in ranges.values())
        is_known = content["kiln_calibration"] == _VERSION
        return (content["graph"], ranges) if is_sound and is_known else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None


def read_ranges(
    path: str | os.PathLike[str], graph: str, needed: Collection[str]
) -> dict[str, Range] | None:
    """None, with a warning, if the file does not serve this graph."""
    if not os.path.exists(path):
        reason = "does not exist"
    elif (content := _content(path)) is None:
        reason = "is not Kiln's. TensorRT's cannot be used"
    elif content[0] != graph or not content[1].keys() >= set(needed):
        reason = "was made for another model or other settings"
    else:
        return content[1]
    _logger.warning("The calibration cache %s %s.", path, reason)
    return None
