"""Guards the strides of written inputs on which the model calls `contiguous()`.

Tracing drops that call if it does nothing. With other strides eager would copy, and a later write
would miss the caller's tensor. So the engine refuses such strides.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._pytorch.guards import TracingMode
from .._pytorch.internals import memory_of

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
    """Puts the call back for each written input that may have had one. Lowering adds the check."""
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
