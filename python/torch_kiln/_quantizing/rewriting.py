"""Makes a copy of a capture in which some layers work on codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._capture import Capture
from .._coding import LARGEST, Coding
from .._editing import Editor
from . import ops
from .activations import Activation, find_activations
from .layers import Layer, packet_of
from .ranges import Range

aten = torch.ops.aten

# Floats lose nothing by leaving room for values that calibration did not see.
_HEADROOM = 2


@dataclasses.dataclass
class Rewriter:
    capture: Capture
    dtype: torch.dtype
    group: int
    # By the names of activations. None leaves them all as they are.
    ranges: Mapping[str, Range] | None

    def __post_init__(self) -> None:
        self._encoded: dict[Coding, tuple[torch.Tensor, torch.Tensor]] = {}
        self._by_tensor: dict[int, list[fx.Node]] = {}
        for node in self.capture.gm.graph.find_nodes(op="placeholder"):
            if node.name in self.capture.owned:
                self._by_tensor.setdefault(id(self.capture.owned[node.name]), []).append(node)

    def rewritten(self, layers: Sequence[Layer]) -> tuple[Capture, list[Coding]]:
        editor = Editor(self.capture)
        smoothed: dict[Layer, str] = {}
        for each in () if self.ranges is None else find_activations(self.capture.gm.graph, layers):
            if self.ranges and each.name in self.ranges:
                self._quantize(editor, each, self.ranges[each.name])
                if self.ranges[each.name].smoothing:
                    smoothed |= dict.fromkeys(each.layers, each.name)
        codings = {layer: self._coding(layer, smoothed.get(layer, "")) for layer in layers}
        weights: dict[Coding, tuple[fx.Node, fx.Node]] = {}
        for layer, coding in codings.items():
            if coding not in weights:
                weights[coding] = self._codes(editor, layer, coding)
                if self.ranges is None and not coding.is_transposed:
                    self._share_with_embeddings(editor, layer.weight, *weights[coding])
            self._decode(editor, layer, *weights[coding])
        return editor.finish(), list(weights)

    def _quantize(self, editor: Editor, activation: Activation, found: Range) -> None:
        # Padding is 0, which has to be the code 0.
        is_padded = any(layer.pads or not layer.convolves for layer in activation.layers)
        zero = -128 if self.dtype == torch.int8 and not (found.is_signed or is_padded) else 0
        largest = 127 - zero if self.dtype == torch.int8 else LARGEST[self.dtype] / _HEADROOM
        scale = torch.tensor(max(found.peak / largest, 1e-30))
        multiplier = (torch.tensor(found.smoothing) if found.smoothing else 1) / scale
        x, example = editor[activation.x], activation.x.meta["val"]
        given = [
            editor.constant(f"{activation.name}.{kind}", value.to(example.device))
            for kind, value in (("multiplier", multiplier), ("scale", scale))
        ]
        with editor.before(activation.readers[0]):
            codes = editor.call(ops.quantize, x, given[0], self.dtype, zero)
            restored = editor.call(ops.dequantize, codes, given[1], example.dtype, zero)
        for reader in activation.readers:
            editor[reader].replace_input_with(x, restored)

    def _coding(self, layer: Layer, smoothed: str) -> Coding:
        dtype, group = self.dtype, 0
        if dtype == torch.uint8:
            group = next((n for n in (self.group, 32) if layer.channels % n == 0), 0)
            dtype = dtype if group else torch.int8
        example = layer.weight.meta["val"]
        source, codes = (str(each).removeprefix("torch.") for each in (example.dtype, dtype))
        name, *tied = (self.capture.names.get(n.name, n.name) for n in self._tied(layer.weight))
        shape, is_transposed = tuple(example.shape), layer.is_transposed
        return Coding(name, shape, source, codes, is_transposed, group, smoothed, tuple(tied))

    def _tied(self, weight: fx.Node) -> list[fx.Node]:
        """All the placeholders of one tensor."""
        owned = self.capture.owned
        return self._by_tensor[id(owned[weight.name])] if weight.name in owned else [weight]

    def _codes(self, editor: Editor, layer: Layer, coding: Coding) -> tuple[fx.Node, fx.Node]:
        if layer.weight.name in self.capture.borrowed:  # The engine encodes it when it changes.
            with editor.at_start(layer.node):
                codes, scale = editor.trace(coding.encode, editor[layer.weight])
            return codes, scale
        if coding not in self._encoded:
            found = self.ranges and self.ranges.get(coding.smoothed)
            smoothing = torch.tensor(found.smoothing) if found else None
            weight = self.capture.owned[layer.weight.name].detach()
            self._encoded[coding] = coding.encode(weight, smoothing)
        codes, scale = map(editor.constant, coding.names(), self._encoded[coding])
        return codes, scale

    def _decode(self, editor: Editor, layer: Layer, codes: fx.Node, scale: fx.Node) -> None:
        with editor.before(layer.node):
            value = editor.call(ops.dequantize, codes, scale, layer.weight.meta["val"].dtype, 0)
            value = editor.call(aten.t.default, value) if layer.is_transposed else value
            for step in layer.path[1:]:
                rest: Any = fx.map_arg((step.args[1:], step.kwargs), editor.__getitem__)
                value = editor.call(step.target, value, *rest[0], **rest[1])
        editor[layer.node].replace_input_with(editor[layer.path[-1]], value)

    def _share_with_embeddings(
        self, editor: Editor, weight: fx.Node, codes: fx.Node, scale: fx.Node
    ) -> None:
        """A table that is tied to a layer's weight is then kept once."""
        for table in self._tied(weight):
            for lookup in table.users:
                if packet_of(lookup) is not aten.embedding:
                    continue
                ids = editor[lookup].all_input_nodes[-1]
                with editor.before(lookup):
                    rows = [editor.call(aten.embedding.default, x, ids) for x in (codes, scale)]
                    value = editor.call(ops.dequantize, *rows, table.meta["val"].dtype, 0)
                editor.replace(lookup, value)
