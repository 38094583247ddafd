"""Makes the call that a TorchScript node stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..._core import Unsupported
from ..._pytorch import jit
from ..._pytorch.internals import assume, pytree
from ..._pytorch.jit import Node
from ..._pytorch.sizes import is_static
from ..fused_layers import FUSED_LAYERS
from .blocks import as_tensor
from .graph import Script
from .memory import Memory
from .values import (
    BUILTINS,
    CONVERSIONS,
    NUMBERS,
    PROPERTIES,
    SYMBOLIC,
    Number,
    Rows,
    integer_arithmetic,
)

_TAKES_SCALAR = {"add", "sub", "mul", "div", "floor_divide", "rsub"}
_READS_A_NUMBER = {"Int", "IntImplicit", "Float", "FloatImplicit", "ScalarImplicit", "item", "Bool"}
# Torch-TensorRT lets an input be half where the weights are float32, and the reverse.
_MEETS_WEIGHTS = re.compile(r"_?conv.*|linear|matmul|mm")
# TorchScript holds a dtype as an int.
_DTYPES = {
    torch.ops.prim.dtype(torch.empty(0, dtype=each, device="meta")): each
    for each in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
        *(torch.complex64, torch.complex128),
    )
}
_DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Caller:
    def __init__(self, script: Script, memory: Memory) -> None:
        self._script, self._memory = script, memory
        self._converted: list[tuple[Tensor, Tensor]] = []
        # The symbols that stand for elements of tensors, as opposed to sizes.
        self.read_symbols: set[Any] = set()

    @staticmethod
    def has_rows(value: Any) -> bool:
        return isinstance(value, list) and any(isinstance(item, Rows) for item in value)

    def is_same(self, old: Any, new: Any) -> bool:
        """Whether `new` is `old`, perhaps in another dtype or on another device."""
        if not isinstance(old, Tensor):
            return not isinstance(new, (Tensor, *SYMBOLIC)) and bool(old == new)
        return old is new or any(a is old and b is new for a, b in self._converted)

    def call(self, node: Node, operands: list[Any]) -> Any:
        space, name = node.kind().split("::")
        first = operands[0] if operands else None
        self._memory.read(operands)
        if any(map(self.has_rows, operands)) and name not in ("append", "extend", "add_"):
            return self._call_on_rows(name, *operands)
        if space in ("aten", "prim"):
            if name in _READS_A_NUMBER and isinstance(first, Tensor):
                number = CONVERSIONS[name](self._memory.value_of(first))
                self.read_symbols |= {*free_unbacked_symbols(number)}
                return number
            if name == "tolist":
                numbers = as_tensors(first).tolist()
                self.read_symbols |= {*free_unbacked_symbols(pytree.tree_leaves(numbers))}
                return numbers
            if name == "unbind" and not is_static(operands[0].shape[operands[1]]):
                return [Rows(operands[0].movedim(operands[1], 0))]
            if name in CONVERSIONS:
                return _own_symbol(CONVERSIONS[name](*operands))
            if name == "dtype":
                return _DTYPE_CODES[operands[0].dtype]
            if isinstance(first, Number):
                if name in ("detach", "clone", "contiguous") or _keeps_dtype(name, operands):
                    return first
                if number := integer_arithmetic(name, operands):
                    return number
                if name in PROPERTIES:
                    return PROPERTIES[name](*as_tensors(operands))
            elif isinstance(first, Tensor):
                if name in PROPERTIES:
                    return PROPERTIES[name](*operands)
            elif name in BUILTINS and not _is_tensor_op(node):
                return _own_symbol(BUILTINS[name](*operands))
        if node.schema() == "(no schema)":
            raise Unsupported(f"Kiln cannot read {node.kind()} {self._script.place()}")
        return self._operator(space, name, jit.parse_schema(node.schema()), operands)

    def _operator(self, space: str, name: str, schema: Any, operands: list[Any]) -> Any:
        if name.removesuffix("_") in _TAKES_SCALAR and isinstance(second := operands[1], Number):
            if second.promotes_like_a_scalar(operands[0]):
                operands[1] = second.value
        operands = as_tensors(operands)
        if _MEETS_WEIGHTS.fullmatch(name) and operands[0].dtype != operands[1].dtype:
            operands[0] = operands[0].to(operands[1].dtype)
        pairs = list(zip(schema.arguments, operands, strict=True))
        args = [_as_argument(each, value) for each, value in pairs if not each.kwarg_only]
        kwargs = {each.name: _as_argument(each, value) for each, value in pairs if each.kwarg_only}
        if name in FUSED_LAYERS:
            return FUSED_LAYERS[name](*args)
        if name == "copy_":
            _assume_no_broadcast(*args[:2])
        op: Any = _from_data
        if name not in ("tensor", "as_tensor"):
            op = getattr(
                getattr(getattr(torch.ops, space), name), schema.overload_name or "default"
            )
        result = op(*args, **kwargs)
        written = [value for each, value in pairs if each.alias_info and each.alias_info.is_write]
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(written)):
            self._memory.write(tensor)
        is_open = "empty" in name or torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        if not (written or is_open):
            self._memory.follow(result, op, args, kwargs)
        if name == "to":
            self._converted.append((args[0], result))
        return result

    def _call_on_rows(self, name: str, items: Any, *rest: Any) -> Any:
        """An op on a list whose length is known only at run time."""
        if name not in ("len", "stack", "cat", "__getitem__"):
            raise Unsupported(f"a list of no fixed length meets '{name}' {self._script.place()}")
        parts = [x.tensor if isinstance(x, Rows) else x[None] for x in as_tensors(items)]
        if name == "len":
            return sum(part.shape[0] for part in parts)
        if name == "cat":
            axis = rest[0] % (parts[0].dim() - 1)
            return torch.cat(
                [part.movedim(0, axis).flatten(axis, axis + 1) for part in parts], axis
            )
        if name == "stack":
            return torch.cat(parts).movedim(0, *rest)
        # The items of an `unbind` are views.
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).select(0, *rest)


def as_tensors(value: Any) -> Any:
    return pytree.tree_map_only(Number, Number.tensor, value)


def _own_symbol(number: Any) -> Any:
    """An int that is rounded from a float from data gets a symbol, since it may become a size.

    PyTorch's shape rules can decide nothing about the formula, and take long to find that out.
    """
    if not isinstance(number, torch.SymInt) or not free_unbacked_symbols(number):
        return number
    if not type(number.node.expr).__name__.endswith("ToInt"):
        return number
    return as_tensor(number, torch.device("cpu")).item()


def _assume_no_broadcast(target: Tensor, source: Tensor) -> None:
    """PyTorch cannot trace a copy between sizes that depend on data. Each call checks this."""
    for a, b in zip(reversed(target.shape), reversed(source.shape), strict=False):
        if free_unbacked_symbols(b) or (free_unbacked_symbols(a) and b != 1):
            assume(a == b)


def _from_data(data: Any, *, dtype: Any, device: Any, **_: Any) -> Tensor:
    return torch.as_tensor(data, dtype=_DTYPES.get(dtype, dtype), device=device)


def _as_argument(argument: torch.Argument, value: Any) -> Any:
    if isinstance(value, torch.SymBool) and str(argument.type) == "bool":
        return bool(value)  # Here it counts as a question of the model's.
    # Loading a trace turns the numbers that it passed as tensors back into numbers.
    if isinstance(value, NUMBERS) and "ScalarType" in str(argument.real_type):
        return _DTYPES.get(value, value)
    return value


def _keeps_dtype(name: str, operands: Sequence[Any]) -> bool:
    """Whether the op is a `to` that leaves a `Number` what it is."""
    dtypes = [_DTYPES.get(each) for each in operands[1:3] if type(each) is int][:1]
    return name == "to" and dtypes == [operands[0].dtype]


def _is_tensor_op(node: Node) -> bool:
    """Tells `pow(2, tensor)` from `pow(2, 3)`."""
    types = [value.type() for value in node.inputs()]
    is_container = isinstance(types[0], torch.ListType | torch.DictType) if types else True
    return not is_container and any(isinstance(each, torch.TensorType) for each in types)
