"""Questions about single nodes of a captured graph: their op, effects and source line."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from .. import _core
from .._common.source_files import is_pytorchs
from .._pytorch.internals import (
    OpOverload,
    OpOverloadPacket,
    is_traceable_wrapper_subclass,
    schema_of,
)
from .._pytorch.sizes import is_static, traced_value

# Set in the `meta` of a node that may not be lowered to 16 bits.
KEEP_FLOAT32 = "kiln_wide"
# Set in that of a product whose weights have the 2:4 pattern of zeros.
SPARSE = "kiln_sparse"
# Set in that of a placeholder from Dynamo: where the model keeps the tensor, such as `fc.weight`.
PATH = "kiln_path"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Torch-TensorRT sees a graph after decomposition, so its users exclude ops by these other names.
_DECOMPOSED_NAMES = {
    "convolution": r"conv(_transpose)?\dd|_convolution",
    "_convolution": r"conv(_transpose)?\dd|convolution",
    "addmm": "linear",
    "mm": "matmul",
    "bmm": "matmul",
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
    "max_pool2d_with_indices": "max_pool2d",
    "_to_copy": "to",
}


def calls_of(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def op_name(op: Any) -> str:
    """A name such as "aten.add.Tensor" or "mul", from an op or any spelling of its name."""
    if not isinstance(op, str | OpOverload | OpOverloadPacket):
        op = getattr(op, "__name__", op)
    return str(op).removeprefix("torch.ops.").replace("::", ".")


def matching_ops(graph: fx.Graph, ops: Collection[Any]) -> set[fx.Node]:
    patterns = list(map(_pattern_for, ops))
    return {n for n in calls_of(graph) if any(p.fullmatch(op_name(n.target)) for p in patterns)}


def _pattern_for(op: Any) -> re.Pattern[str]:
    """Matches the op, its in-place form, and what decomposes to it."""
    parts = re.escape(op_name(op)).split(r"\.")
    if len(parts) == 1:
        return re.compile(rf"(\w+\.)?{parts[0]}_?(\.\w+)?")
    space, name, *overload = parts
    pattern = rf"{space}\.{name}_?\.{overload[0] if overload else '.+'}"
    if space == "aten" and name in _DECOMPOSED_NAMES:
        pattern += rf"|aten\.({_DECOMPOSED_NAMES[name]})\..+"
    return re.compile(pattern)


def has_effect(node: fx.Node) -> bool:
    """Whether `node` draws random numbers, or exists for something other than its result."""
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    if op.namespace == "_c10d_functional":  # Every rank must keep their order.
        return True
    if torch.Tag.nondeterministic_seeded in op.tags:
        names = (argument.name for argument in schema_of(op).arguments)
        given = dict(zip(names, node.args, strict=False)) | node.kwargs
        if "attention" in op.name():
            return bool(given.get("dropout_p"))
        return given.get("train", True) is not False
    return not schema_of(op).returns and not op.name().startswith(("aten::_assert", "aten::sym_"))


def device_of(node: fx.Node) -> torch.device | None:
    value = node.meta.get("val")
    return value.device if isinstance(value, torch.Tensor) else None


def describe_tensor(tensor: torch.Tensor) -> _core.Meta:
    """The dtype, shape and strides of a traced tensor, as the C++ lowering takes them."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise _core.Unsupported("only dense tensors are supported")
    if is_traceable_wrapper_subclass(tensor):
        raise _core.Unsupported(f"a {type(tensor).__name__} is no plain tensor")
    return _core.Meta(
        str(tensor.dtype).removeprefix("torch."),
        [traced_value(size) for size in tensor.shape],
        [traced_value(stride) for stride in tensor.stride()],
        traced_value(tensor.storage_offset()),
        all(map(is_static, tensor.shape)),
        any(isinstance(size, torch.SymInt) and size.node.hint is None for size in tensor.shape),
        tensor.is_cuda,
    )


def origin_of(node: fx.Node) -> tuple[str, str, str]:
    """Returns the node's op, the path of its module, and its line in the model's source."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not is_pytorchs(frame[0])] or frames
    op = node.target if isinstance(node.target, OpOverload) else function_name(node.target)
    return str(op), modules[-1][0] if modules else "", ":".join(frames[-1]) if frames else ""


def path_in_model(expression: str) -> str:
    """Dynamo's `L['self']._modules['fc']._parameters['weight']` as `fc.weight`. Paths stay."""
    below_root = re.sub(r"^[LG]\['\w+'\]", "", expression)
    dotted = re.sub(r"(?:\._(?:modules|parameters|buffers))?\['?([^]']*)'?\]", r".\1", below_root)
    return dotted.lstrip(".")


def module_paths(node: fx.Node) -> list[str]:
    """The paths of the modules around the node, outermost first."""
    return [path_in_model(path) for path, _ in node.meta.get("nn_module_stack", {}).values()]


def function_name(target: Any) -> str:
    return str(getattr(target, "__name__", target))


def origin_meta(node: fx.Node) -> dict[str, Any]:
    """The entries of `node.meta` that attribute a node to a place in the model."""
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}


def list_ops(reasons: Mapping[fx.Node, str]) -> str:
    """Formats a line for each op, with its source line and its reason."""
    lines: Counter[str] = Counter()
    for node, reason in reasons.items():
        if node.target is not operator.getitem:
            op, _, source = origin_of(node)
            lines[f"  {op}{f' at {source}' if source else ''}: {reason}"] += 1
    return "\n".join(line + (f" ({n} times)" if n > 1 else "") for line, n in lines.items())
