"""The description of a model's input: its dtype, and its shape or range of shapes."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch

from .._pickles import stable_pickle
from . import enums

Shape = tuple[int, ...]
_FIELDS = ("min_shape", "opt_shape", "max_shape")


@stable_pickle
class Input:
    """Describes one tensor argument of a model: its dtype, and its shape or range of shapes.

    Give exactly one of `shape`, the three shapes of a range, or `profiles`.

    Args:
        shape: A fixed shape.
        min_shape: The smallest size of each axis that the engine is to accept.
        opt_shape: The typical shape, for which kernels are tuned.
        max_shape: The largest size of each axis.
        profiles: Several ranges, each a dict with those three keys. The engine accepts everything
            from the smallest to the largest, and is tuned for each `opt_shape`.
        shared_dims: `{axis: name}`. Dynamic axes with the same name, in any input, always have the
            same size. The field names of a `min_shape` that is a named tuple count too.
        dtype: The element type. The default is float32, or for TorchScript that of the weights.
        format: The memory layout of the example that is traced. Engines accept every layout.
        name: What errors and a .kiln file call this input. The default is the name of the model's
            argument, by which Python passes it in any case.
        torch_tensor: An example, kept as an attribute. Tracing does not use it.
        tensor_domain: The range `[low, high)` of the random values that are used for tracing.
        is_shape_tensor: Has no effect.

    Raises:
        ValueError: The shapes are missing, have different ranks, or are not ordered as min <= opt
            <= max.
    """

    class _ShapeMode(Enum):
        STATIC = 0
        DYNAMIC = 1

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        profiles: Sequence[Mapping[str, Sequence[int]]] | None = None,
        shared_dims: Mapping[int, str] | None = None,
        dtype: torch.dtype | enums.dtype | None = None,
        format: torch.memory_format | enums.memory_format = torch.contiguous_format,
        name: str = "",
        torch_tensor: torch.Tensor | None = None,
        tensor_domain: tuple[float, float] = (0, 2),
        is_shape_tensor: bool = False,
    ) -> None:
        bounds = zip(_FIELDS, (min_shape, opt_shape, max_shape), strict=True)
        given = {field: value for field, value in bounds if value is not None}
        if (shape is not None) + bool(given) + bool(profiles) != 1:
            raise ValueError(
                "Input needs exactly one of: shape; min_shape, opt_shape and max_shape; profiles"
            )
        self.profiles = [_check_range(each) for each in profiles or ()]
        self.shape: Shape | dict[str, Shape]
        if shape is not None:
            self.shape = _check_shape(shape, "shape")
        else:
            self.shape = _union(self.profiles or [_check_range(given)])
        low, _, high = self._bounds()
        fields = enumerate(getattr(min_shape, "_fields", ()))
        self.shared_dims = {axis: field for axis, field in fields if low[axis] != high[axis]}
        for axis, shared in (shared_dims or {}).items():
            if not -len(low) <= axis < len(low) or low[axis] == high[axis]:
                raise ValueError(f"shared_dims names axis {axis}, which is not a dynamic axis")
            self.shared_dims[axis % len(low)] = shared
        if len(tensor_domain) != 2 or not tensor_domain[0] < tensor_domain[1]:
            raise ValueError(f"tensor_domain must be (low, high), low < high, not {tensor_domain}")
        self.dtype = enums.dtype._from(dtype or enums.dtype.unknown)
        self.format = enums.memory_format._from(format)
        if not self.format.try_to(torch.memory_format):
            raise ValueError(f"no PyTorch tensor has the layout {self.format}. Leave `format` out.")
        self.name = name
        self.torch_tensor = torch_tensor
        self.tensor_domain = tensor_domain
        self.is_shape_tensor = is_shape_tensor

    @property
    def shape_mode(self) -> _ShapeMode:
        """`STATIC` if `shape` is a tuple, or `DYNAMIC` if it is a dict of the three shapes."""
        return self._ShapeMode.DYNAMIC if isinstance(self.shape, dict) else self._ShapeMode.STATIC

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Input:
        """Returns a fixed input with the shape, dtype and layout of `tensor`."""
        layouts = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
        layout = next(
            (each for each in layouts if tensor.is_contiguous(memory_format=each)),
            torch.contiguous_format,
        )
        return cls(tensor.shape, dtype=tensor.dtype, format=layout, torch_tensor=tensor)

    @classmethod
    def from_tensors(cls, tensors: Iterable[torch.Tensor]) -> list[Input]:
        """Returns `from_tensor` of each tensor."""
        return [cls.from_tensor(tensor) for tensor in tensors]

    def example_tensor(self, optimization_profile_field: str | None = None) -> torch.Tensor:
        """Returns a random CPU tensor that fits this input.

        Args:
            optimization_profile_field: For a range, "min_shape", "opt_shape" or "max_shape". For a
                fixed shape, None. Anything else raises `ValueError`.
        """
        field = optimization_profile_field
        if isinstance(self.shape, dict):
            if field is None or field not in _FIELDS:
                raise ValueError(f"a dynamic Input needs one of {_FIELDS}, not {field!r}")
            return self._random(self.shape[field])
        if field is not None:
            raise ValueError(f"a static Input has no {field}")
        return self._random(self.shape)

    def _bounds(self) -> tuple[Shape, Shape, Shape]:
        if isinstance(self.shape, dict):
            low, opt, high = (tuple(self.shape[field]) for field in _FIELDS)
            return low, opt, high
        return (tuple(self.shape),) * 3

    def _torch_dtype(self) -> torch.dtype | None:
        found: torch.dtype | None = enums.dtype._from(self.dtype).try_to(torch.dtype)
        return found

    def _random(self, shape: Shape, default: torch.dtype = torch.float32) -> torch.Tensor:
        dtype = self._torch_dtype() or default
        generator = torch.Generator()  # Compiling must not disturb the caller's random numbers.
        values = torch.empty(shape, device="cpu").uniform_(*self.tensor_domain, generator=generator)
        if not (dtype.is_floating_point or dtype.is_complex):
            values.floor_()
        return values.to(dtype, memory_format=enums.memory_format._from(self.format).value)

    def __repr__(self) -> str:
        shapes = self.shape if isinstance(self.shape, dict) else {"shape": self.shape}
        listed = ", ".join(f"{field}={shape}" for field, shape in shapes.items())
        return f"Input({listed}, dtype={self.dtype})"


def _check_shape(shape: Any, field: str) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"{field} must be a sequence of ints, not {shape!r}") from None
    if any(size < 0 for size in sizes):
        raise ValueError(
            f"{field} {sizes} has a negative size. For a size that varies, give min_shape, "
            "opt_shape and max_shape."
        )
    return sizes


def _check_range(given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    if missing := [field for field in _FIELDS if field not in given]:
        raise ValueError(f"a dynamic Input also needs {' and '.join(missing)}")
    shapes = {field: _check_shape(given[field], field) for field in _FIELDS}
    _check_ranks(shapes.values())
    for axis, (low, opt, high) in enumerate(zip(*shapes.values(), strict=True)):
        if not low <= opt <= high:
            raise ValueError(f"axis {axis} needs min <= opt <= max, but has {low}, {opt}, {high}")
    return shapes


def _check_ranks(shapes: Iterable[Shape]) -> None:
    shapes = list(shapes)
    if len(set(map(len, shapes))) > 1:
        raise ValueError(f"the shapes of an Input must have one rank, but are {shapes}")


def _union(ranges: list[dict[str, Shape]]) -> dict[str, Shape]:
    _check_ranks(each["opt_shape"] for each in ranges)
    return {
        "min_shape": tuple(map(min, zip(*(each["min_shape"] for each in ranges), strict=True))),
        "opt_shape": ranges[0]["opt_shape"],
        "max_shape": tuple(map(max, zip(*(each["max_shape"] for each in ranges), strict=True))),
    }


def gather_inputs(
    inputs: Any, arg_inputs: Any, kwarg_inputs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword inputs, however they were spelled."""
    if inputs is not None and arg_inputs is not None:
        raise AssertionError("give `inputs` or `arg_inputs`, not both: they mean the same")
    args = arg_inputs if inputs is None else inputs
    if not isinstance(args, list | tuple):
        args = () if args is None else (args,)
    return tuple(args), dict(kwarg_inputs or {})
