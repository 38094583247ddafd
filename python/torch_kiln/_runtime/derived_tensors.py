"""Finds the tensors that a model derived from a weight, such as a cached table or a view.

A refit that changed the weight but not such a tensor would answer differently from a fresh compile,
so it is refused.
"""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .. import _core
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._pickles import stable_pickle
from .._pytorch.internals import is_traceable_wrapper_subclass, memory_of

aten = torch.ops.aten

# In a program's metadata: by layer, an attribute with Python's or NumPy's floats.
NUMBERS = "kiln_numbers"

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Dependent:
    """The tensor `name` depends on `weight`. It mirrors the struct in src/engine/refitting.h."""

    name: str
    weight: str
    kind: str
    dtype: str = "uint8"
    digest: int = 0


def find_dependents(program: ExportedProgram, capture: Capture) -> list[Dependent]:
    """Lists the derived tensors. `capture` is that of `program`, before any quantization."""
    tensors = {capture.names.get(key, key): x for key, x in capture.owned.items()}
    nodes = [n for n in capture.gm.graph.find_nodes(op="placeholder") if n.name in capture.owned]
    used = {id(capture.owned[node.name]) for node in nodes if node.users}
    read = {name for name, x in tensors.items() if id(x) in used}
    plain = {name: x for name, x in tensors.items() if _is_plain(x)}

    # The module keeps state in the model's own memory, so its aliases stay aliases.
    aliasing = Aliasing(capture.gm.graph)
    written = (capture.owned[node.name] for node in nodes if aliasing.is_written(node))
    state = {memory_of(x) for x in written if _is_plain(x)}
    frozen = {name: x for name, x in plain.items() if memory_of(x) not in state}

    unread = [name for name in frozen if name not in read and name in program.state_dict]
    unread = [name for name in unread if frozen[name].is_floating_point() or frozen[name].dim()]
    pairs = dict.fromkeys(_tables(program, unread, read & frozen.keys()), "table")
    pairs |= dict.fromkeys(_cached_numbers(program, unread), "table")
    pairs |= {pair: "alias" for pair in _overlapping(frozen) if pair[0] in read}
    stamps = {weight: _stamp(tensors[weight]) for weight in {weight for _, weight in pairs}}
    found = [
        Dependent(name, weight, kind, *stamps[weight]) for (name, weight), kind in pairs.items()
    ]
    for weight, x in tensors.items():
        if is_traceable_wrapper_subclass(x) or x.layout != torch.strided:
            parts = [name for name in read if name.startswith(f"{weight}.")]
            found += [Dependent(min(parts), weight, "part")] if parts else []
    return found


def _tables(
    program: ExportedProgram, unread: Sequence[str], read: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Pairs each weight that the graph never reads with what a model may have cached in its place.

    Such a table is a tensor of floats that no state dict holds. Nothing records how it was made.
    """
    attributes, buffers = [], []
    placeholders = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        name, example = str(spec.target), node.meta.get("val")
        if name not in read or not (example.is_floating_point() or example.is_complex()):
            continue
        is_literal = any(user.target is aten.lift_fresh_copy.default for user in node.users)
        if spec.kind == InputKind.CONSTANT_TENSOR and not is_literal:
            attributes.append(name)
        elif spec.kind == InputKind.BUFFER and not spec.persistent:
            buffers.append(name)

    for weight in unread:
        # Most buffers are made from no weight, and none from a weight outside its own module.
        inside = [name for name in buffers if weight.startswith(name[: name.rfind(".") + 1])]
        path = weight.split(".")[:-1]
        nearness = {
            name: len(os.path.commonprefix([path, name.split(".")[:-1]]))
            for name in attributes + inside
        }
        nearest = max(nearness.values(), default=0)
        yield from ((name, weight) for name, depth in nearness.items() if depth == nearest)


def numbers_of_layers(model: torch.nn.Module) -> dict[str, str]:
    """For each layer, an attribute with Python or NumPy floats, which may come from a weight.

    PyTorch's own layers keep no such numbers.
    """

    def has_floats(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(has_floats, value[:1]))
        return isinstance(value, float) or type(value).__module__ == "numpy"

    return {
        path: name
        for path, layer in model.named_modules()
        if not type(layer).__module__.startswith("torch.")
        for name, value in vars(layer).items()
        if has_floats(value)
    }


def _cached_numbers(program: ExportedProgram, unread: Sequence[str]) -> Iterator[tuple[str, str]]:
    """A layer that runs and never reads its own weight may have kept that weight's `item()`."""
    stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
    ran = {"", *(path for stack in stacks for path, _ in stack.values())}
    numbers = program.graph_module.meta.get(NUMBERS, {})
    for weight in unread:
        if (layer := weight.rpartition(".")[0]) in ran and layer in numbers:
            yield f"{layer}.{numbers[layer]}".lstrip("."), weight


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    """The names of different tensors whose spans of memory meet, in both orders."""
    spans: dict[int, list[tuple[int, int, str]]] = defaultdict(list)
    for name, x in tensors.items():
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        start = int(x.storage_offset()) * x.itemsize
        spans[memory_of(x)].append((start, start + (last + 1) * x.itemsize, name))
    for group in map(sorted, spans.values()):
        for k, (_, end, first) in enumerate(group):
            for start, _, second in group[k + 1 :]:
                if start >= end:
                    break
                if tensors[first] is not tensors[second]:
                    yield from ((first, second), (second, first))


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = x.layout == torch.strided and not is_traceable_wrapper_subclass(x)
    return is_dense and x.dtype in _DTYPES and x.numel() > 0 and not x.is_meta


def _stamp(x: torch.Tensor) -> tuple[str, int]:
    dtype = x.dtype.to_real() if x.is_complex() else x.dtype
    return str(dtype).removeprefix("torch."), digest_of(x, dtype)


def digest_of(x: torch.Tensor, dtype: torch.dtype) -> int:
    x = x.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(x) if x.is_complex() else x
    return _core.digest(real.to("cpu", dtype).contiguous())
