"""Torch-TensorRT's way to describe a kernel: its parameters, its results and its grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._pickles import stable_pickle
from .._runtime.user_kernel import Kernel


@stable_pickle
@dataclass(frozen=True)
class InputDecl:
    """A tensor argument, which the kernel gets as a pointer to contiguous memory.

    Args:
        name: The argument's name.
        dtype: If it is given, a call with another dtype raises `ValueError`.
    """

    name: str
    dtype: torch.dtype | None = None


@stable_pickle
@dataclass(frozen=True)
class ScalarInput:
    """An argument that is a number.

    Args:
        name: The argument's name.
        py_type: `float`, `int` or `bool`.
    """

    name: str
    py_type: type


@stable_pickle
@dataclass(frozen=True)
class SameAs:
    """Gives an output the shape of a tensor input.

    Args:
        input_idx: The input's name, or its position among the tensors.
    """

    input_idx: int | str = 0


@stable_pickle
@dataclass(frozen=True)
class ReduceDims:
    """Gives an output the shape of a tensor input without some of its axes.

    Args:
        input_idx: The input's name, or its position among the tensors.
        dims: The axes to remove.
        keepdim: Keeps them with size 1 instead.
    """

    input_idx: int | str
    dims: tuple[int, ...]
    keepdim: bool = False


@stable_pickle
@dataclass(frozen=True)
class OutputDecl:
    """A result, which Kiln allocates and passes to the kernel as a pointer.

    Args:
        name: The result's name.
        shape: How its shape follows from an input's.
        dtype_from: The name of the input whose dtype it has. By default that is the one in `shape`.
    """

    name: str
    shape: SameAs | ReduceDims
    dtype_from: str | None = None


@stable_pickle
@dataclass(frozen=True)
class Numel:
    """An extra int parameter: the number of elements of the input `input_name`."""

    input_name: str


@stable_pickle
@dataclass(frozen=True)
class DimSize:
    """An extra int parameter: the size of the input `input_name` along `axis`."""

    input_name: str
    axis: int


@stable_pickle
@dataclass(frozen=True)
class Elementwise:
    """A grid with one thread for each element of the first result.

    Args:
        block: The threads of a block.
        layout: "flat" numbers the elements along x. With "nd" the block covers the result's last
            axes, innermost first, and the other axes go to z.
    """

    block: tuple[int, ...] = (256,)
    layout: str = "flat"

    def _grid_and_block(self, shape: Sequence[int]) -> tuple[Any, Any]:
        if self.layout == "flat":
            return _ceil_div(math.prod(shape), self.block[0]), self.block[0]
        if self.layout != "nd" or len(self.block) > min(len(shape), 3):
            raise ValueError(f"{self} does not fit a result of rank {len(shape)}")
        grid = [*map(_ceil_div, reversed(shape), self.block), 1, 1][:3]
        grid[2] *= math.prod(shape[: -len(self.block)])
        return grid, self.block


@stable_pickle
@dataclass(frozen=True)
class Reduction:
    """A grid with one block for each element of the first result.

    Args:
        reduce_dims: The axes that the kernel reduces. The grid does not depend on them.
        block_size: The threads of a block.
    """

    reduce_dims: tuple[int, ...]
    block_size: int = 256

    def _grid_and_block(self, shape: Sequence[int]) -> tuple[Any, Any]:
        return math.prod(shape), self.block_size


@stable_pickle
@dataclass(frozen=True)
class Custom:
    """A grid that `fn` computes with TensorRT's plugin API. Such an op runs in PyTorch."""

    fn: Callable[..., Any]


@stable_pickle
@dataclass
class KernelSpec:
    """Describes a CUDA kernel for `cuda_kernel_op`.

    The kernel's parameters are its inputs, then its extras, and then its outputs.

    Args:
        kernel_source: CUDA C++.
        kernel_name: The name of its `extern "C"` entry point.
        inputs: The op's arguments.
        outputs: The op's results.
        extras: Sizes that the kernel gets as ints.
        geometry: The grid: an `Elementwise` or a `Reduction`.
        include_paths: Has no effect. CUDA's own headers are available.
        compile_std: Has no effect. The source is compiled as C++17.
        arch_override: Has no effect. It is compiled for the GPU in use.

    Raises:
        ValueError: An output or an extra refers to no tensor input.
    """

    kernel_source: str
    kernel_name: str
    inputs: Sequence[InputDecl | ScalarInput] = ()
    outputs: Sequence[OutputDecl] = ()
    extras: Sequence[Numel | DimSize] = ()
    geometry: Any = None
    # Kiln compiles C++17 for the GPU in use, with CUDA's own headers.
    include_paths: Sequence[str] | None = None
    compile_std: str = "c++17"
    arch_override: str | None = None

    def __post_init__(self) -> None:
        names = [each.name for each in self.inputs or () if isinstance(each, InputDecl)]
        used = [each.input_name for each in self.extras]
        used += [n for y in self.outputs or () for n in (y.shape.input_idx, y.dtype_from or 0)]  # type: ignore[misc]
        if unknown := [each for each in used if each not in (*names, *range(len(names)))]:
            raise ValueError(f"the spec refers to {unknown[0]!r}, but its tensors are {names}")

    def _signature(self, meta_fn: Callable[..., Any] | None) -> str:
        if meta_fn and not self.outputs:
            return torch.library.infer_schema(meta_fn, mutates_args=())
        takes = (f"{getattr(x, 'py_type', Tensor).__name__} {x.name}" for x in self.inputs)
        return f"({', '.join(takes)}) -> ({', '.join(['Tensor'] * len(self.outputs))})"

    def _checked(self, op_name: str, args: Sequence[Any]) -> tuple[Any, ...]:
        for declared, x in zip(self.inputs, args, strict=True):
            if isinstance(declared, InputDecl) and declared.dtype not in (None, x.dtype):
                raise ValueError(
                    f"{op_name} takes '{declared.name}' as {declared.dtype}, not {x.dtype}"
                )
        return tuple(x.contiguous() if isinstance(x, Tensor) else x for x in args)

    def _tensors(self, args: Sequence[Any]) -> dict[int | str, Tensor]:
        pairs = zip(self.inputs, args, strict=True)
        named = {each.name: x for each, x in pairs if isinstance(each, InputDecl)}
        return dict([*named.items(), *enumerate(named.values())])

    def _make_outputs(self, *args: Any) -> Any:
        tensors, made = self._tensors(args), []
        for output in self.outputs:
            like, rule = tensors[output.shape.input_idx], output.shape
            shape = list(like.shape)
            if isinstance(rule, ReduceDims):
                for axis in sorted((axis % len(shape) for axis in rule.dims), reverse=True):
                    shape[axis : axis + 1] = [1] * rule.keepdim
            made.append(
                (tensors[output.dtype_from] if output.dtype_from else like).new_empty(shape)
            )
        return made[0] if len(made) == 1 else tuple(made)

    def _launch(self, kernel: Kernel, args: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        tensors = self._tensors(args)
        extras = [
            tensors[x.input_name].shape[x.axis]
            if isinstance(x, DimSize)
            else tensors[x.input_name].numel()
            for x in self.extras
        ]
        grid, block = self.geometry._grid_and_block(outputs[0].shape)
        kernel.launch(grid, block, [*args, *extras, *outputs], writes=outputs)


def _ceil_div(size: int, unit: int) -> int:
    return (size + unit - 1) // unit
