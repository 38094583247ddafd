"""TorchScript's functions and classes. PyTorch 2.16 has them only under private names."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import Block, Graph, Node, parse_schema
from torch.jit._script import script
from torch.jit._serialization import load, save

__all__ = ["Block", "Graph", "Node", "load", "parse_schema", "save", "script"]


def handle_of(module: Any) -> Any:
    """The C++ object behind a `torch.jit.ScriptModule`."""
    return module._c


def is_handle(value: Any) -> bool:
    return isinstance(value, torch._C.ScriptModule | torch._C.ScriptObject)


def has_method(module: Any, name: str) -> bool:
    return bool(module._c._has_method(name))


def method_of(module: Any, name: str) -> Any:
    return module._c._get_method(name)


def class_name_of(module: Any) -> str:
    """Such as "__torch__.torch.nn.modules.linear.Linear"."""
    return str(module._c._type().qualified_name())


def named_attributes(module: Any) -> list[tuple[str, Any]]:
    """All attributes of a module and its submodules, by path."""
    return list(torch._C._jit_debug_module_iterators(module._c)["named_attributes"])  # type: ignore[attr-defined]


def replace_contents(module: Any, other: Any) -> None:
    """Gives `module` the code and the attributes of `other`."""
    module._reconstruct(other._c)
    vars(module).pop("forward", None)
