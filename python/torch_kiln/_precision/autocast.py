"""Which float32 ops may not be lowered to 16 bits, by the settings and by calibration data.

The pass `lower-precision` decides the rest from the graph alone.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from .._common.settings import CompilationSettings, engine_options
from .._graph.capture import UNMATCHED_IN_FRAGMENT, Capture
from .._graph.nodes import (
    KEEP_FLOAT32,
    calls_of,
    list_ops,
    matching_ops,
    module_paths,
    op_name,
    origin_of,
)
from .._graph.signature import Signature
from .._pytorch.internals import pytree
from .._pytorch.sizes import traced_value
from ..logging import _logger, _warn_once
from .calibration import Batches, Runner

_PRODUCT = re.compile(r"linear|mm|matmul|conv|attention|einsum|dot|lstm|gru|rnn|\.(add)?mv")


def mark_float32_ops(capture: Capture, settings: CompilationSettings) -> None:
    if not engine_options(settings)["precision"]:
        return
    graph = capture.gm.graph
    is_half = _is_half_model(capture)
    by_op = matching_ops(graph, settings.autocast_excluded_ops or ())
    patterns = list(map(re.compile, settings.autocast_excluded_nodes or ()))
    for node in calls_of(graph):
        is_named = any(each.match(name) for name in _names_of(node) for each in patterns)
        node.meta[KEEP_FLOAT32] = is_half or is_named or node in by_op
    names = {name for node in calls_of(graph) for name in _names_of(node)}
    for pattern in patterns if capture.is_fragment else ():
        if not any(map(pattern.match, names)):
            _warn_once(f"autocast_excluded_nodes has {pattern.pattern!r}, {UNMATCHED_IN_FRAGMENT}")


def _is_half_model(capture: Capture) -> bool:
    """Whether the model has 16-bit weights. Its float32 regions are then deliberate."""
    placeholders = capture.gm.graph.find_nodes(op="placeholder")
    weights = [n for n in placeholders if n.name in capture.owned or n.name in capture.borrowed]
    for nodes in (weights, placeholders):
        dtypes = {getattr(node.meta["val"], "dtype", None) for node in nodes}
        if dtypes & {torch.half, torch.bfloat16, torch.float32}:
            return not dtypes.isdisjoint({torch.half, torch.bfloat16})
    return False


def _names_of(node: fx.Node) -> Iterator[str]:
    yield node.name
    for path in module_paths(node):
        yield from (path, path.rpartition(".")[2])


@torch.no_grad()
def calibrated(
    capture: Capture, signature: Signature, settings: CompilationSettings
) -> tuple[CompilationSettings, str]:
    """Replaces the calibration data in the settings by the names of the ops with large values.

    Also returns a report with a line for each of those ops.
    """
    batches = settings.autocast_calibration_dataloader
    settings = dataclasses.replace(settings, autocast_calibration_dataloader=None)
    if batches is None or not engine_options(settings)["precision"]:
        return settings, ""
    peaks = _peaks(capture, Batches(batches, capture, signature))
    large = dict(_too_large(capture, peaks, settings.autocast_max_output_threshold))
    if not large:
        return settings, ""
    reasons = {
        node: f"a value reaches {peak:.5g}"
        + (f" in '{path}'" if (path := origin_of(node)[1]) else "")
        for node, peak in reversed(large.items())
        if _is_product(node)
    }
    _logger.info("These ops stay in float32:\n%s", report := list_ops(reasons))
    names = [*(settings.autocast_excluded_nodes or ()), f"({'|'.join(n.name for n in large)})$"]
    return dataclasses.replace(settings, autocast_excluded_nodes=names), report


def _peaks(capture: Capture, batches: Batches) -> dict[fx.Node, float]:
    """The largest finite magnitude of each node's float32 results."""
    peaks: dict[fx.Node, float] = {}

    def note(node: fx.Node, result: Any) -> None:
        if node.name in capture.owned and node in peaks:  # A weight is the same for every batch.
            return
        for x in pytree.tree_leaves(result):
            if torch.is_tensor(x) and x.dtype == torch.float32 and x.numel():
                peaks[node] = max(float(x.abs().nan_to_num_(0, 0).max()), peaks.get(node, 0))

    runner = Runner(capture)
    for name, inputs in batches:
        runner.run_batch(name, inputs, after=note)
    return peaks


def _too_large(
    capture: Capture, peaks: Mapping[fx.Node, float], limit: float
) -> Iterator[tuple[fx.Node, float]]:
    reached: dict[fx.Node, float] = {}
    for node in reversed(calls_of(capture.gm.graph)):
        operands = [n for n in node.all_input_nodes if torch.is_tensor(n.meta.get("val"))]
        peak = max(peaks.get(node, 0), reached.get(node, 0))
        # A scale or a shift by channel may be folded into the product before it.
        if not _is_product(node) and len(main := [n for n in operands if not _is_vector(n)]) == 1:
            reached[main[0]] = max(peak, reached.get(main[0], 0))
        # An attention's mask is large on purpose, and is never narrowed.
        narrowed: Any = node.args[:3] if "attention" in op_name(node.target) else operands
        if (peak := max([peak, *(peaks.get(n, 0) for n in narrowed)])) > limit:
            yield node, peak


def _is_product(node: fx.Node) -> bool:
    return bool(_PRODUCT.search(op_name(node.target)))


def _is_vector(node: fx.Node) -> bool:
    return sum(traced_value(size) != 1 for size in node.meta["val"].shape) <= 1
