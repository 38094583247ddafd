"""Prints the report of the setting `dryrun`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from .._common.settings import CompilationSettings
from .._graph.nodes import list_ops, op_name
from ..logging import _logger
from .partition import Segment


def print_dry_run(
    segments: Sequence[Segment], reasons: Mapping[fx.Node, str], settings: CompilationSettings
) -> None:
    total = sum(segment.op_count for segment in segments)
    supported = total - Segment(False, list(reasons)).op_count
    sizes = [segment.op_count for segment in segments if segment.is_engine]
    left = Counter(
        op_name(node.target) for each in segments if not each.is_engine for node in each.nodes
    )
    lines = [
        " Dry-Run Results for Graph ".center(100, "+"),
        f"The graph has {total} operators. Kiln supports {supported}: "
        f"{100 * supported / total if total else 100:.2f}% coverage.",
        f"Unsupported or excluded:\n{list_ops(reasons) or '  none'}",
        f"Left in PyTorch: {', '.join(f'{op}: {n}' for op, n in left.items()) or 'none'}",
        f"Compiled with: {settings}",
        "Graph Structure:",
    ]
    for index, segment in enumerate(segments):
        lines += [
            f"  _run_on_{'acc' if segment.is_engine else 'gpu'}_{index}: {segment.op_count} ops",
            f"    Inputs: {', '.join(map(_describe, segment.inputs()))}",
            f"    Outputs: {', '.join(map(_describe, segment.outputs()))}",
        ]
    lines.append(f"Aggregate Stats: {len(sizes)} engines with {sum(sizes)} ops")
    advice = "no other min_block_size would do better"
    if len(sizes) > 1 and min(sizes) < max(sizes):
        advice = f"min_block_size={min(sizes) + 1} drops the smallest engine"
    elif sum(sizes) < supported:
        advice = "a smaller min_block_size may put more ops into engines"
    lines.append(f"Recommendations: {advice}.")
    text = "\n".join(lines)
    print(text)
    if isinstance(settings.dryrun, bool):
        return
    if os.path.exists(settings.dryrun):
        _logger.warning("%s exists already, so the report is not written to it.", settings.dryrun)
    else:
        with open(settings.dryrun, "w", encoding="utf-8") as file:
            print(text, file=file)


def _describe(node: fx.Node) -> str:
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor):
        return f"Tensor: {tuple(example.shape)}@{str(example.dtype).removeprefix('torch.')}"
    return type(example).__name__
