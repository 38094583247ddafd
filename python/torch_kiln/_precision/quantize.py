"""The setting `quantize`: chooses the layers, calibrates them, and has the graph rewritten."""

from __future__ import annotations

import dataclasses
import operator
import os
from collections.abc import Sequence

import torch

from .._common.device import resolve_device
from .._common.settings import CompilationSettings
from .._core import InputError
from .._graph.capture import Capture
from .._graph.signature import Signature
from .._runtime.cache import Cache
from .._runtime.weight_encoding import WeightEncoding
from ..logging import _logger
from ..ptq import CacheCalibrator, CalibrationAlgo
from .activations import Activation, find_activations
from .calibration import Batches, Runner
from .calibration_cache import read_ranges, weights_digest, write_ranges
from .error_budget import most_sensitive
from .layers import Layer, find_layers, follows_stem, names_of, without
from .ranges import Range, Watched, find_ranges
from .rewrite import Rewriter

_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
# A layer with fewer input channels, such as a stem or a depthwise one, would gain nothing.
_LEAST_CHANNELS = 16
_METHODS = {
    CalibrationAlgo.MINMAX_CALIBRATION: "max",
    CalibrationAlgo.LEGACY_CALIBRATION: "percentile",
    CalibrationAlgo.ENTROPY_CALIBRATION: "entropy",
    CalibrationAlgo.ENTROPY_CALIBRATION_2: "entropy",
}


@dataclasses.dataclass
class Quantized:
    capture: Capture
    codings: Sequence[WeightEncoding] = ()
    # A line for each layer that the error budget left unquantized.
    report: str = ""


@torch.no_grad()
def quantized(
    capture: Capture, signature: Signature | None, settings: CompilationSettings
) -> Quantized:
    if settings.quantize is None:
        return Quantized(capture)
    kind, _, only_weights = settings.quantize.partition("_")
    layers = without(find_layers(capture), settings.quantize_exclude or (), capture)
    layers = [x for x in layers if x.channels >= _LEAST_CHANNELS]
    # Right after the stem, a low-contrast image spans so few INT8 steps that its detail is lost.
    layers = [x for x in layers if not (x.convolves and (only_weights or follows_stem(x)))]
    # A squeeze-and-excite gate has few features, whose ranges vary too much to calibrate.
    layers = [x for x in layers if not x.sees_one_pixel]
    if not layers:
        if not capture.is_fragment:
            _logger.warning(
                "The model has no layer that quantize=%r applies to.", settings.quantize
            )
        return Quantized(capture)
    data = getattr(settings.calibrator, "dataloader", settings.calibration)
    batches = Batches(data, capture, signature) if data is not None and signature else None
    if batches and settings.quantize_error_budget is not None:
        batches.hold()
    ranges = None if only_weights else _ranges(capture, layers, batches, settings)
    if ranges is None and not only_weights:
        _logger.warning("The model is not quantized, for want of calibration.")
        return Quantized(capture)
    device = capture.device if capture.is_fragment else resolve_device(settings.device)
    group, cache = settings.quantize_group_size, Cache.of(settings)
    rewriter = Rewriter(capture, _DTYPES[kind], group, ranges, device, cache)

    report = ""
    if settings.quantize_error_budget is not None and batches:
        unquantized = most_sensitive(rewriter, layers, batches, settings.quantize_error_budget)
        layers = [layer for layer in layers if layer not in unquantized]
        report = "\n".join(
            f"  '{names_of(layer, capture)[-1]}': quantizing it alone gives an error of {error:.3g}"
            for layer, error in unquantized.items()
        )
        if report:
            _logger.info("These layers stay wide, to meet the error budget:\n%s", report)
    return Quantized(*rewriter.rewritten(layers), report)


def _ranges(
    capture: Capture,
    layers: Sequence[Layer],
    batches: Batches | None,
    settings: CompilationSettings,
) -> dict[str, Range] | None:
    calibrator = settings.calibrator
    activations = find_activations(capture.gm.graph, layers)
    # One outlier would make all of INT8's steps coarser. FP8's relative precision is unaffected.
    method = settings.calibration_method or ("percentile" if settings.quantize == "int8" else "max")
    method = _METHODS[calibrator.algo_type] if calibrator else method
    if cache := getattr(calibrator, "cache_file", None):
        made_for = {
            "graph": f"{settings.quantize} {capture.fingerprint()}",
            "weights": weights_digest(capture),
            "method": f"{method} {float(settings.quantize_smoothing)}",
        }
        only_reads = isinstance(calibrator, CacheCalibrator)
        if only_reads or (calibrator.use_cache and os.path.exists(cache)):
            has_no_data = only_reads or not operator.length_hint(calibrator.dataloader, 1)
            needed = [x.name for x in activations if not x.pooled]
            cached = read_ranges(cache, made_for, needed, has_no_data)
            if cached is not None or only_reads:
                return cached
    if batches is None:
        raise InputError(f"quantize={settings.quantize!r} needs calibration=batches")

    watched = {x.name: _watched(x, capture, settings) for x in activations if not x.pooled}
    ranges = find_ranges(Runner(capture), batches, watched, method, settings.quantize == "int8")
    if cache:
        write_ranges(cache, made_for, ranges)
    return ranges


def _watched(activation: Activation, capture: Capture, settings: CompilationSettings) -> Watched:
    axis, strength = activation.axis, settings.quantize_smoothing
    channels = activation.x.meta["val"].shape[axis]
    is_plain = all(x.axis == axis and x.channels == channels for x in activation.layers)
    watched = Watched(activation.x, activation.readers[0], axis, activation.addend)
    if settings.quantize != "int8" or not (isinstance(channels, int) and is_plain):
        return watched
    peaks = [_channel_peaks(capture.owned[x.weight.name], x) for x in activation.layers]
    largest = torch.stack(peaks).amax(0) if peaks else None
    return dataclasses.replace(watched, strength=strength, weight_peaks=largest)


def _channel_peaks(weight: torch.Tensor, layer: Layer) -> torch.Tensor:
    by_channel = weight if layer.is_transposed else weight.transpose(0, 1)
    return by_channel.abs().flatten(1).amax(1).float()
