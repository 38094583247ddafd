"""TorchScript's operators on things other than tensor data, in a form that keeps sizes symbolic."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# What a branch yields for a variable that only the other one's code goes on to use.
UNINITIALIZED = object()


class Instance(dict[str, Any]):
    """An object of a scripted class, as its attributes."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """The items that a loop appended to a list. In the list, this stands for all of them."""

    tensor: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Number:
    """A 0-d tensor whose value is known without running the model. Traces hold sizes in these."""

    value: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, value: Any) -> Number:
        if isinstance(value, bool | torch.SymBool):
            return cls(value, torch.bool)
        return cls(value, torch.float64 if _is_float(value) else torch.int64)

    def tensor(self) -> torch.Tensor:
        return torch.scalar_tensor(self.value, dtype=self.dtype, device="cpu")

    def promotes_like_a_scalar(self, other: Any) -> bool:
        """Whether `other` gives the same dtype with the bare value as with this tensor."""
        if not isinstance(other, torch.Tensor) or other.dim() == 0:
            return False
        return bool(torch.can_cast(self.dtype, other.dtype))


def _is_float(value: Any) -> bool:
    return isinstance(value, float | torch.SymFloat)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": lambda a, b, mode: a // b if mode == "floor" else _truncated_quotient(a, b),
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
}


def integer_arithmetic(name: str, operands: Sequence[Any]) -> Number | None:
    """The result of a tensor op on int64 `Number`s, if it is one of those that sizes go through."""
    values = [x.value if isinstance(x, Number) and x.dtype == torch.int64 else x for x in operands]
    if name not in _ON_SIZES or not all(isinstance(x, int | torch.SymInt | str) for x in values):
        return None
    if name == "div" and not isinstance(values[-1], str):
        return None
    return Number(_ON_SIZES[name](*values), torch.int64)


def scalar_of(value: Any) -> Any:
    if isinstance(value, Number):
        return value.value
    return value.item() if isinstance(value, torch.Tensor) else value


def _truth(value: Any) -> Any:
    scalar = scalar_of(value)
    return scalar if isinstance(scalar, torch.SymBool) else scalar != 0


def _comparing(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """A SymBool compares by identity with anything but another, so it is decided first."""
    return lambda *pair: compare(*(bool(x) if isinstance(x, torch.SymBool) else x for x in pair))


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        best, *rest = operands[0] if len(operands) == 1 else operands
        for each in rest:
            best = pick(best, each)
        return best

    return apply


def _range_length(start: Any, stop: Any, step: int) -> Any:
    return torch.sym_max(0, -((start - stop) // step))


def _in_place(change: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript's list and dict mutators return the container."""

    def apply(container: Any, *operands: Any) -> Any:
        change(container, *operands)
        return container

    return apply


def _ignore(*_: Any) -> None:
    return None


# What a tensor or a number says of itself. A `Number` is passed as it is.
CONVERSIONS: dict[str, Callable[..., Any]] = {
    "NumToTensor": Number.of,
    "Int": lambda x: torch.sym_int(scalar_of(x)),
    "IntImplicit": scalar_of,
    "Float": lambda x: torch.sym_float(scalar_of(x)),
    "FloatImplicit": scalar_of,
    "ScalarImplicit": scalar_of,
    "item": scalar_of,
    "Bool": _truth,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "format": str.format,
    "str": str,
    "type": lambda device: device.type,
    "warn": _ignore,
    "Print": _ignore,
    "wait": lambda result: result,
    "unchecked_cast": lambda x: x,
    "unchecked_unwrap_optional": lambda x: x,
    "_unwrap_optional": lambda x: x,
    "Uninitialized": lambda: UNINITIALIZED,
    "set_grad_enabled": lambda _: None,
    "is_grad_enabled": lambda: False,
    "is_autocast_enabled": lambda: False,
    "is_scripting": lambda: True,
    "TupleIndex": operator.getitem,
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
}

# Ops whose first operand is a tensor, and which read none of its elements.
PROPERTIES: dict[str, Callable[..., Any]] = {
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "shape": lambda x: list(x.shape),
    "stride": lambda x, *axis: x.stride(*axis) if axis else list(x.stride()),
    "len": lambda x: x.shape[0],
    "dim": lambda x: x.dim(),
    "numel": lambda x: x.numel(),
    "device": lambda x: x.device,
    "is_cuda": lambda x: x.is_cuda,
    "is_cpu": lambda x: x.is_cpu,
    "is_mps": lambda x: False,
    "is_xpu": lambda x: False,
    "is_quantized": lambda x: False,
    "is_nested": lambda x: False,
    "requires_grad": lambda x: False,
    "is_floating_point": lambda x: x.is_floating_point(),
    "data": lambda x: x.detach(),
}

# Ops whose first operand is a number, a list, a dict or a string.
BUILTINS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "remainder": operator.mod,
    "divmod": lambda a, b: (a // b, a % b),
    "__lshift__": lambda a, b: a * 2**b,
    "__rshift__": lambda a, b: a // 2**b,
    "neg": operator.neg,
    "abs": abs,
    "pow": lambda a, b: torch.sym_float(a) ** b,
    "sqrt": torch.sym_sqrt,
    "floor": math.floor,
    "ceil": math.ceil,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "eq": _comparing(operator.eq),
    "ne": _comparing(operator.ne),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": torch.sym_not,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "len": len,
    "sum": sum,
    "any": any,
    "all": all,
    "index": lambda items, item: items.index(item),
    "count": lambda items, item: items.count(item),
    "join": str.join,
    "startswith": str.startswith,
    "endswith": str.endswith,
    "log": math.log,
    "exp": math.exp,
    "round": lambda x: torch.sym_float(round(x)),
    "list": list,
    "dict": dict,
    "copy": lambda items: items.copy(),
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "get": dict.get,
    "keys": list,
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
    "pop": lambda items, *where: items.pop(*where),
    "add_": operator.iadd,
    "append": _in_place(list.append),
    "_set_item": _in_place(operator.setitem),
    "extend": list.extend,
    "insert": list.insert,
    "reverse": list.reverse,
    "update": dict.update,
    "clear": lambda items: items.clear(),
    "Delete": operator.delitem,
}
