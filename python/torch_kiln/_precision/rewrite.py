"""Makes a copy of a capture in which some layers have quantized weights and activations."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._graph.capture import Capture
from .._graph.editor import Editor
from .._runtime import quantize_ops as ops
from .._runtime.cache import Cache
from .._runtime.weight_encoding import LARGEST, WeightEncoding, quantize_weight
from .activations import Activation, find_activations
from .layers import Layer, packet_of
from .ranges import Range

aten = torch.ops.aten

# FP8 loses no precision by leaving room for values that calibration did not see.
_HEADROOM = 2


def _transposed(editor: Editor, matrices: fx.Node) -> fx.Node:
    return editor.call(aten.transpose.int, matrices, -2, -1)


@dataclasses.dataclass
class Rewriter:
    capture: Capture
    dtype: torch.dtype
    group: int
    # By the names of activations. None leaves them all as they are.
    ranges: Mapping[str, Range] | None
    # Where weights are quantized.
    device: torch.device
    cache: Cache

    def __post_init__(self) -> None:
        # Quantized weights, by their encoding and the scale of the input that is smoothed, if any.
        self._encoded: dict[tuple[WeightEncoding, float], list[torch.Tensor]] = {}
        # The multiplier and the scale of each activation.
        self._factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._by_tensor: dict[int, list[fx.Node]] = {}
        for node in self.capture.gm.graph.find_nodes(op="placeholder"):
            if node.name in self.capture.owned:
                self._by_tensor.setdefault(id(self.capture.owned[node.name]), []).append(node)

    def rewritten(self, layers: Sequence[Layer]) -> tuple[Capture, list[WeightEncoding]]:
        editor = Editor(self.capture)
        inputs: dict[Layer, str] = {}
        for each in () if self.ranges is None else find_activations(self.capture.gm.graph, layers):
            # Calibration says nothing of the size of a value that it only saw as 0.
            if (found := (self.ranges or {}).get(each.name)) and found.peak and not each.pooled:
                self._quantize(editor, each, found)
                inputs |= dict.fromkeys(each.layers, each.name)
        encodings = {layer: self._encoding(layer, inputs.get(layer, "")) for layer in layers}
        weights: dict[WeightEncoding, list[fx.Node]] = {}
        for layer, encoding in encodings.items():
            if encoding not in weights:
                weights[encoding] = self._quantized_weight(editor, layer, encoding)
                for lookup in self._lookups(layer):
                    self._look_up(editor, lookup, *weights[encoding])
            self._decode(editor, layer, *weights[encoding])
        return editor.finish(), list(weights)

    def _quantize(self, editor: Editor, activation: Activation, found: Range) -> None:
        # Padding adds zeros, so a padded activation needs a zero point of 0.
        is_padded = any(layer.pads or not layer.convolves for layer in activation.layers)
        zero = -128 if self.dtype == torch.int8 and not (found.is_signed or is_padded) else 0
        largest = 127 - zero if self.dtype == torch.int8 else LARGEST[self.dtype] / _HEADROOM
        scale = torch.tensor(max(found.peak / largest, 1e-20))
        smoothing = torch.tensor(found.smoothing or 1.0)
        smoothing = (
            smoothing.view(-1, *[1] * (-1 - activation.axis)) if found.smoothing else smoothing
        )
        x, example = editor[activation.x], activation.x.meta["val"]

        def constant(kind: str, value: torch.Tensor) -> fx.Node:
            return editor.constant(f"{activation.name}.{kind}", value.to(example.device))

        self._factors[activation.name] = smoothing / scale, scale
        multiplier: fx.Node | None = constant("multiplier", smoothing / scale)
        if before := activation.unpooled:
            with editor.before(activation.x):
                quantized = editor.call(
                    ops.quantize, editor[before.x], multiplier, self.dtype, zero
                )
                x.replace_input_with(
                    editor[before.x], editor.call(aten.to.dtype, quantized, example.dtype)
                )
        with editor.before(activation.readers[0]):
            given = (None, self.dtype, 0) if before else (multiplier, self.dtype, zero)
            quantized = editor.call(ops.quantize, x, *given)
            smoothed = editor.call(
                ops.dequantize, quantized, constant("scale", scale), example.dtype, zero
            )
            plain = smoothed
            if found.smoothing:
                steps = constant("steps", scale / smoothing)
                plain = editor.call(ops.dequantize, quantized, steps, example.dtype, zero)
        for layer in activation.layers:
            editor[layer.node].update_arg(layer.position, smoothed)
        for reader in activation.readers:
            editor[reader].replace_input_with(x, plain)

    def _encoding(self, layer: Layer, activation: str) -> WeightEncoding:
        # A tied embedding table stays at 8 bits, since its error shows in input and output.
        dtype, group = torch.int8 if self._lookups(layer) else self.dtype, 0
        if dtype == torch.uint8:
            group = next((n for n in (self.group, 32) if layer.channels % n == 0), 0)
            dtype = dtype if group else torch.int8
        example = layer.weight.meta["val"]
        source, target = (str(each).removeprefix("torch.") for each in (example.dtype, dtype))
        name, *tied = (self.capture.names.get(n.name, n.name) for n in self._tied(layer.weight))
        found = (self.ranges or {}).get(activation)
        is_own = len(layer.path) == 1 and sum(len(n.users) for n in self._tied(layer.weight)) == 1
        return WeightEncoding(
            name,
            tuple(example.shape),
            source,
            target,
            layer.is_transposed,
            group,
            activation if found and found.smoothing else "",
            tuple(tied),
            tuple(found.means or ()) if found and is_own and layer.convolves else (),
            layer.is_stack,
        )

    def _tied(self, weight: fx.Node) -> list[fx.Node]:
        """All the placeholders of one tensor."""
        owned = self.capture.owned
        return self._by_tensor[id(owned[weight.name])] if weight.name in owned else [weight]

    def _quantized_weight(
        self, editor: Editor, layer: Layer, encoding: WeightEncoding
    ) -> list[fx.Node]:
        if layer.weight.name in self.capture.borrowed:  # The engine encodes it when it changes.
            with editor.at_start(layer.node):
                rows = editor[layer.weight]
                rows = _transposed(editor, rows) if encoding.is_transposed else rows
                if encoding.is_stack:
                    rows = editor.call(aten.reshape.default, rows, [-1, layer.channels])
                dtype = getattr(torch, encoding.dtype)
                parts = editor.call(quantize_weight, rows, dtype, encoding.group)
                return [editor.call(operator.getitem, parts, k) for k in range(2)]
        factors = self._factors[encoding.smoothed] if encoding.smoothed else ()
        if (key := (encoding, float(factors[1]) if factors else 0)) not in self._encoded:
            weight = self.capture.owned[layer.weight.name].detach()
            made = encoding.encode(weight.to(self.device), factors, self.cache)
            self._encoded[key] = [each.to(weight.device) for each in made]
        return list(map(editor.constant, encoding.names(), self._encoded[key]))

    def _decode(
        self,
        editor: Editor,
        layer: Layer,
        quantized: fx.Node,
        scale: fx.Node,
        shift: fx.Node | None = None,
    ) -> None:
        with editor.before(layer.node):
            example = layer.weight.meta["val"]
            if layer.is_stack:  # A grouped matmul takes scales in the dtype of its rows.
                scale = editor.call(aten.to.dtype, scale, example.dtype)
            value = editor.call(ops.dequantize, quantized, scale, example.dtype, 0)
            if layer.is_stack:
                value = editor.call(aten.reshape.default, value, [len(example), -1, layer.channels])
            value = _transposed(editor, value) if layer.is_transposed else value
            for step in layer.path[1:]:
                rest: Any = fx.map_arg((step.args[1:], step.kwargs), editor.__getitem__)
                value = editor.call(step.target, value, *rest[0], **rest[1])
        editor[layer.node].replace_input_with(editor[layer.path[-1]], value)
        if shift:
            product, users = editor[layer.node], list(editor[layer.node].users)
            with editor.after(layer.node):
                shifted = editor.call(aten.add.Tensor, product, shift)
            for user in users:
                user.replace_input_with(product, shifted)

    def _lookups(self, layer: Layer) -> list[fx.Node]:
        """The embeddings tied to the layer's weight, which can share its quantized values."""
        if self.ranges is not None or layer.is_transposed:
            return []
        return [
            n for x in self._tied(layer.weight) for n in x.users if packet_of(n) is aten.embedding
        ]

    def _look_up(self, editor: Editor, lookup: fx.Node, quantized: fx.Node, scale: fx.Node) -> None:
        ids = editor[lookup].all_input_nodes[-1]
        with editor.before(lookup):
            rows = [editor.call(aten.embedding.default, x, ids) for x in (quantized, scale)]
            value = editor.call(ops.dequantize, *rows, lookup.meta["val"].dtype, 0)
        editor.replace(lookup, value)
