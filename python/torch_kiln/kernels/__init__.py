"""Runs a user's CUDA C++, PTX or Triton kernels as steps of an engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import Unsupported
from .._frontend.extensions import dynamo_tensorrt_converter
from .._pytorch.internals import body_of_custom_op, is_custom_op, memory_of, pytree, schema_of
from .._runtime.user_kernel import Kernel
from ..logging import _warn_once
from ._specs import (
    Custom,
    DimSize,
    Elementwise,
    InputDecl,
    KernelSpec,
    Numel,
    OutputDecl,
    ReduceDims,
    Reduction,
    SameAs,
    ScalarInput,
)
from ._triton import tracing_triton

__all__ = [
    "Custom",
    "DimSize",
    "Elementwise",
    "InputDecl",
    "Kernel",
    "KernelSpec",
    "Numel",
    "OutputDecl",
    "ReduceDims",
    "Reduction",
    "SameAs",
    "ScalarInput",
    "cuda_kernel_op",
    "inline_op",
    "ptx_op",
]


def inline_op(op_name: str, *, supports_dynamic_shapes: bool = True, **keywords: Any) -> None:
    """Makes engines run the body of a custom op, so that the op needs no fallback to PyTorch.

    The body may call PyTorch ops, `Kernel.launch` and Triton kernels. It is traced once, so other
    Python in it does not run again. If it cannot be traced, the op runs in PyTorch with a warning.

    Args:
        op_name: The name that was given to `torch.library.custom_op`, such as "vision::blur".
        supports_dynamic_shapes: False leaves the op to PyTorch where a size varies.
        keywords: Other arguments of `dynamo_tensorrt_converter`.
    """
    space, _, name = op_name.partition("::")
    op = getattr(getattr(torch.ops, space), name).default
    if not is_custom_op(op_name):
        _warn_once(f"{op_name} runs in PyTorch, since torch.library.custom_op did not define it.")
        return

    @dynamo_tensorrt_converter(op, supports_dynamic_shapes=supports_dynamic_shapes, **keywords)
    def convert(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        body = body_of_custom_op(op_name, tensors[0].device.type if tensors else None)
        return _trace_body(body, schema_of(op), args, kwargs)


def _trace_body(body: Callable[..., Any], schema: Any, args: Any, kwargs: Any) -> Any:
    # A kernel sees strides and storage, so each tensor gets dense memory of its own.
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    own = pytree.tree_map_only(
        Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), given
    )
    changed = [each.name for each in schema.arguments if each.is_write and each.name in given]
    read = pytree.tree_leaves([value for name, value in own.items() if name not in changed])
    kept = {memory_of(x) for x in read if isinstance(x, Tensor)}
    values = list(own.values())
    try:
        with tracing_triton(lambda x: memory_of(x) not in kept):
            result = body(*values[: len(args)], **{name: own[name] for name in kwargs})
    except (RuntimeError, TypeError) as error:
        raise Unsupported(f"its body cannot be traced: {error}") from error
    for name in changed:
        for target, value in zip(*map(pytree.tree_leaves, (given[name], own[name])), strict=True):
            if target is not None:
                target.copy_(value)
    return result


def cuda_kernel_op(
    op_name: str,
    spec: KernelSpec,
    *,
    meta_fn: Callable[..., Any] | None = None,
    eager_fn: Callable[..., Any] | None = None,
    aot_fn: Callable[..., Any] | None = None,
    schema: str | None = None,
    **keywords: Any,
) -> None:
    """Defines a PyTorch op from the description of a CUDA kernel, for eager and for engines.

    Args:
        op_name: Such as "example::scale". The op is then `torch.ops.example.scale`.
        spec: The kernel's source, parameters, results and grid.
        meta_fn: Takes the op's arguments and returns empty results, instead of `spec.outputs`.
        eager_fn: Computes the op in PyTorch. It is used only with an `aot_fn`, a `Custom` geometry
            or an incomplete `spec`, which Kiln cannot launch.
        aot_fn: A launch written for TensorRT's plugin API. Kiln never calls it.
        schema: The op's signature. By default it is made from `spec` or `meta_fn`.
        keywords: Other arguments of `inline_op`.

    Raises:
        ValueError: Kiln cannot launch the kernel, and `meta_fn` or `eager_fn` is missing.
    """
    is_described = bool(spec.inputs and (spec.outputs or meta_fn) and spec.geometry)
    if not is_described or aot_fn or isinstance(spec.geometry, Custom):
        return ptx_op(op_name, b"", spec.kernel_name, meta_fn, eager_fn, aot_fn, schema=schema)
    make_outputs = meta_fn or spec._make_outputs
    kernel = Kernel(spec.kernel_source, spec.kernel_name)

    def run(*args: Any) -> Any:
        args = spec._checked(op_name, args)
        outputs = make_outputs(*args)
        spec._launch(kernel, args, pytree.tree_leaves(outputs))
        return outputs

    schema = schema or spec._signature(meta_fn)
    op = torch.library.custom_op(op_name, run, mutates_args=(), schema=schema)
    op.register_fake(make_outputs)
    inline_op(op_name, **keywords)


def ptx_op(
    op_name: str,
    ptx: bytes,
    kernel_name: str,
    meta_fn: Callable[..., Any] | None,
    eager_fn: Callable[..., Any] | None,
    aot_fn: Callable[..., Any] | None,
    *,
    schema: str | None = None,
    **_: Any,
) -> None:
    """Defines an op that runs in PyTorch, for programs written for TensorRT's plugin API.

    Kiln ignores the PTX, and warns. To run PTX inside an engine, use `Kernel` and `inline_op`.

    Args:
        op_name: Such as "example::scale".
        ptx: Not used.
        kernel_name: Not used.
        meta_fn: Takes the op's arguments and returns empty results.
        eager_fn: Computes the op.
        aot_fn: Not used.
        schema: The op's signature. By default it is made from the annotations of `meta_fn`.

    Raises:
        ValueError: `meta_fn` or `eager_fn` is None.
    """
    if meta_fn is None or eager_fn is None:
        raise ValueError(
            f"{op_name} needs a KernelSpec with inputs, outputs and a geometry other than Custom, "
            "or else both meta_fn and eager_fn"
        )
    schema = schema or torch.library.infer_schema(meta_fn, mutates_args=())
    torch.library.custom_op(op_name, eager_fn, mutates_args=(), schema=schema).register_fake(
        meta_fn
    )
    _warn_once(
        f"{op_name} runs in PyTorch, since its launch is written against TensorRT's plugin API. "
        "To put it into the engine, launch it with torch_kiln.kernels.Kernel."
    )
