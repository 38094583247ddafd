"""Tracing drops a `contiguous()` that does nothing. For other strides it would have made a copy.

A write that follows then misses the caller's tensor in eager, so the engine refuses such strides.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from ._aliasing import Aliasing, memory_of
from ._capture import Capture
from ._guards import TracingMode

# In a program's metadata: the inputs on which the model calls `contiguous`, if they are known.
_MADE_CONTIGUOUS = "kiln_made_contiguous"


class NotingContiguous(TracingMode):
    def __init__(self) -> None:
        self._tensors: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous and not torch.compiler.is_dynamo_compiling():
            self._tensors.append(args[0])
        return func(*args, **(kwargs or {}))

    def note_in(self, program: ExportedProgram) -> None:
        memory = set(map(memory_of, self._tensors))
        program.graph_module.meta[_MADE_CONTIGUOUS] = [
            node.name
            for node in program.graph.find_nodes(op="placeholder")
            if _is_strided(example := node.meta.get("val")) and memory_of(example) in memory
        ]


def guard_strides(capture: Capture, program: ExportedProgram) -> None:
    """Puts the call back for the written inputs that may have had one. Lowering does the rest."""
    graph, known = capture.gm.graph, program.graph_module.meta.get(_MADE_CONTIGUOUS)
    if not (inputs := [x for x in capture.inputs if known is None or x.name in known]):
        return
    aliasing = Aliasing(graph)
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        for node in filter(aliasing.is_written, inputs):
            with (example := node.meta["val"]).fake_mode:
                call = graph.call_function(torch.ops.aten.contiguous.default, (node,))
                call.meta["val"] = example.contiguous()


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided
