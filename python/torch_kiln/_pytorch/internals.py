"""Private names of PyTorch's that the rest of Kiln uses. `import torch` has loaded all of them."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C import _DisableAutocast as DisableAutocast
from torch._C import _increment_version as increment_version
from torch._C import _is_tracing as is_jit_tracing
from torch._C import _len_torch_dispatch_stack as count_dispatch_modes
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import active_fake_mode, detect_fake_mode
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
    unset_fake_temporarily,
)
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.node import _get_qualified_name as qualified_name
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = [
    "DisableAutocast",
    "DispatchKey",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "LazyGraphModule",
    "OpOverload",
    "OpOverloadPacket",
    "UnsupportedOperatorException",
    "active_fake_mode",
    "count_dispatch_modes",
    "detect_fake_mode",
    "disable_current_modes",
    "enable_python_dispatcher",
    "enter_autocast",
    "exit_autocast",
    "increment_version",
    "is_contiguous_or_false",
    "is_fake",
    "is_jit_tracing",
    "is_traceable_wrapper_subclass",
    "pytree",
    "qualified_name",
]

assert_async = torch._assert_async
# Tells a trace that a condition on sizes holds, and has each call check it.
assume = torch._check
foreach_copy_ = torch._foreach_copy_
# As a traced graph calls it.
set_grad_enabled = torch._C._set_grad_enabled
# How often a tensor has been written to. A tensor from inference mode has no such count.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")

# The attributes of a module that hold its hooks, and the tables of the hooks for all modules.
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"
GLOBAL_HOOKS = _global_forward_pre_hooks, _global_forward_hooks


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def identity_of(tensor: torch.Tensor) -> int:
    """A key that is equal for all Python objects of one tensor, while it lives."""
    return tensor._cdata


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, which need not be coalesced."""
    entries = tensor.to_sparse_coo()
    return entries._indices(), entries._values()


def is_custom_op(name: str) -> bool:
    """Whether `torch.library.custom_op` defined it."""
    return name in OPDEFS


def body_of_custom_op(name: str, device_type: str | None) -> Callable[..., Any]:
    op = OPDEFS[name]
    body: Callable[..., Any] = op._backend_fns.get(device_type) or op._init_fn
    return body


def keywords_of_export() -> list[str]:
    """Export runs a graph module through `fx.Interpreter`, and passes keywords by position.

    Called from the graph's `process_inputs`, this finds their names in the order that they came in.
    """
    frame: Any = sys._getframe()
    for _ in range(6):
        frame = frame.f_back or frame
        if frame.f_globals.get("__name__") == "torch.export._trace":
            return list(frame.f_locals.get("kwargs", ()))
    return []


def memory_of(tensor: torch.Tensor) -> int:
    """A key that is equal for tensors of one storage, while they live."""
    return int((tensor.untyped_storage() if tensor.layout == torch.strided else tensor)._cdata)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    if op is torch.ops.aten.sym_storage_offset.default:
        return None  # It would be asked of a blank tensor, whose offset is 0.
    if op._can_decompose():
        return op.decompose
    function: Callable[..., Any] | None = decomposition_table.get(op)
    return function


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Within a trace, lets ops run on real tensors and leave no node."""
    with (
        torch._C.DisableTorchFunction(),
        disable_proxy_modes_tracing(),
        unset_fake_temporarily(),
    ):
        yield
