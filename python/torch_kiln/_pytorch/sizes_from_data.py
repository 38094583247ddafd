"""Lets PyTorch's shape rules trace tensors whose sizes depend on data.

A rule may ask about such a size, as a convolution's does to choose a library. Tracing has no
answer and would fail. Here the rule gets the answer for a typical large size. That decides only
the example of the op's result, since the graph holds the op itself. The model's own questions
still have no answer.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch._library.fake_impl import FakeImplCtx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, uninteresting_files

# A prime, so that no rule takes a shortcut for multiples of something.
TYPICAL_SIZE = 1009
# Whatever the rules of these ops ask, their results have the same shapes.
_ONE_SHAPE = re.compile(
    r"_?conv.*|_?upsample.*|.*_norm|.*attention|linear|matmul|bmm|mm|einsum|.*pad.*|.*softmax"
)


@contextlib.contextmanager
def answering_shape_rules() -> Iterator[None]:
    evaluate = SymNode.evaluate

    def answered(node: SymNode, *args: Any, **kwargs: Any) -> Any:
        try:
            return evaluate(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            op = _op_being_recorded(sys._getframe()) if node.is_bool() else None
            if op is None or (answer := _typical_answer(node)) is None:
                raise
        if not (_ONE_SHAPE.fullmatch(op) or _is_about_tiny_sizes(node.expr)):
            # The model may read the result's shape, so each call checks that it is as traced.
            assumed = node.expr if answer else sympy.Not(node.expr)
            node.shape_env.guard_or_defer_runtime_assert(assumed, f"the shape rule of {op}")
        return answer

    uninteresting_files().add(__file__)  # So guards are attributed to our caller.
    with (
        mock.patch.object(SymNode, "evaluate", answered),
        # The older function, which torchvision's `nms` uses, promises a size of at least 2.
        mock.patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
    ):
        yield


def _op_being_recorded(frame: FrameType | None) -> str | None:
    """The name of the op whose example is being made, if it gives only tensors."""
    while frame and frame.f_code is not proxy_tensor.proxy_call.__code__:
        frame = frame.f_back
    if frame is None or not frame.f_locals["pre_dispatch"]:
        return None
    op = frame.f_locals["func"]
    gives_tensors = all("Tensor" in str(each.type) for each in op._schema.returns)
    return op.overloadpacket.__name__ if gives_tensors and op._schema.returns else None


def _typical_answer(node: SymNode) -> sympy.Basic | None:
    env, values = node.shape_env, {}
    for symbol in node.expr.free_symbols:
        if symbol in env.backed_var_to_val:
            values[symbol] = env.backed_var_to_val[symbol]
        elif symbol.is_integer:
            bounds = env.var_to_range[symbol]
            values[symbol] = sympy.Integer(max(bounds.lower, min(bounds.upper, TYPICAL_SIZE)))
    answer = node.expr.xreplace(values)
    return answer if answer in (sympy.true, sympy.false) else None


def _is_about_tiny_sizes(condition: sympy.Basic) -> bool:
    """Whether it only sets sizes 0 and 1 aside, which Kiln's rules need not."""
    if isinstance(condition, sympy.And | sympy.Or | sympy.Not):
        return all(map(_is_about_tiny_sizes, condition.args))
    sides = condition.args
    return any(x in (0, 1, 2) for x in sides) and not any("Mod" in type(x).__name__ for x in sides)


def with_traceable_checks() -> contextlib.AbstractContextManager[Any]:
    """Dynamo cannot trace `torch._check_tensor_all`, with which transformers checks its inputs."""
    return mock.patch.object(torch, "_check_tensor_all_with", _assert_all)


def _assert_all(error_type: type, cond: torch.Tensor, message: Any = None) -> None:
    torch._assert_async(cond.all(), "the model checks it")
