"""Torch-TensorRT's INT8 calibrators, for the setting `calibrator`.

Use one with `torch.int8` in `enabled_precisions`. Unless you need a cache file, `quantize="int8",
calibration=batches` is simpler.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

__all__ = ["CacheCalibrator", "CalibrationAlgo", "DataLoaderCalibrator"]


class CalibrationAlgo(enum.Enum):
    """How the range of an activation is chosen.

    `MINMAX_CALIBRATION` takes its largest value, and `LEGACY_CALIBRATION` a high percentile. The
    two others take the range that loses the least information.
    """

    ENTROPY_CALIBRATION = enum.auto()
    ENTROPY_CALIBRATION_2 = enum.auto()
    LEGACY_CALIBRATION = enum.auto()
    MINMAX_CALIBRATION = enum.auto()


@dataclasses.dataclass
class DataLoaderCalibrator:
    """Finds the ranges of activations on batches of inputs.

    Args:
        dataloader: The batches. Each is a tensor, a dict of keyword arguments, or a list of
            positional arguments, optionally followed by labels, which are ignored.
        algo_type: How each range is chosen.
        cache_file: A file to write the ranges to.
        use_cache: Reads them from that file instead, if it was made for this model, these weights
            and this method.
        device: Has no effect.
    """

    dataloader: Iterable[Any]
    _: dataclasses.KW_ONLY
    algo_type: CalibrationAlgo = CalibrationAlgo.ENTROPY_CALIBRATION_2
    cache_file: str | None = None
    use_cache: bool = False
    device: Any = None


@dataclasses.dataclass
class CacheCalibrator:
    """Reads the ranges of activations from the file of an earlier calibration.

    If the file is missing or was made for another model or other weights, Kiln warns and does not
    quantize. It cannot read TensorRT's caches.

    Args:
        cache_file: The file that a `DataLoaderCalibrator` wrote.
        algo_type: Has no effect: the file's ranges are used as they are.
    """

    cache_file: str
    algo_type: CalibrationAlgo = CalibrationAlgo.ENTROPY_CALIBRATION_2
