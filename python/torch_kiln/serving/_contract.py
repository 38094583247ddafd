"""What a served engine takes and gives, and whether its calls may be joined. It loads nothing."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from .. import _core
from .._core import InputError, Unsupported

Array = np.ndarray[Any, np.dtype[Any]]

# For each dtype: the protocol's name, and what holds it. NumPy has no bfloat16, so that is bits.
_DATATYPES = {
    "bool": ("BOOL", "?"),
    "uint8": ("UINT8", "u1"),
    "int8": ("INT8", "i1"),
    "int16": ("INT16", "<i2"),
    "int32": ("INT32", "<i4"),
    "int64": ("INT64", "<i8"),
    "float16": ("FP16", "<f2"),
    "bfloat16": ("BF16", "<u2"),
    "float32": ("FP32", "<f4"),
    "float64": ("FP64", "<f8"),
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An input or an output. An int is an INT64 with no axes."""

    name: str
    port: _core.Port
    datatype: str
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, name: str, port: _core.Port) -> Tensor:
        if port.dtype not in _DATATYPES:
            raise Unsupported(f"'{name}' is {port.dtype}, which the KServe protocol cannot carry")
        datatype, dtype = _DATATYPES[port.dtype]
        return cls(name, port, datatype, np.dtype(dtype))

    @property
    def shape(self) -> list[int]:
        """With -1 for a size that varies."""
        ranges = zip(self.port.min, self.port.max, strict=True)
        return [low if low == high else -1 for low, high in ranges]


class Contract:
    def __init__(self, file: _core.File) -> None:
        manifest = file.manifest()
        if not manifest.python:
            raise InputError("this is a cache's entry, which lacks the model's signature")
        if file.missing():
            raise InputError("this file has no weights. Refit it and save it again to serve it.")
        if manifest.state:
            raise Unsupported(
                f"this engine keeps state ({', '.join(json.loads(manifest.python)['state'])}), so "
                "an answer would depend on other requests and on the replica. To serve it, make "
                "the state an input and an output of the model."
            )
        self._signature = signature = _core.Signature(file.graph)
        self.inputs = [Tensor.of(port.name, port) for port in signature.inputs]
        self.outputs = list(map(Tensor.of, manifest.outputs, signature.outputs))
        batching = _core.find_batching(file.graph)
        self.obstacle = batching.obstacle
        self._input_axes, self._output_axes = batching.inputs, batching.outputs
        # The input and the axis whose size is a call's number of rows.
        self._counted = next(((k, a) for k, a in enumerate(self._input_axes) if a >= 0), None)

    @property
    def row_axis(self) -> int | None:
        """The batch axis of the first input that has one."""
        return self._counted[1] if self._counted else None

    @property
    def max_rows(self) -> int:
        """The most rows in a batch, or 0 if calls cannot be batched."""
        return self.inputs[self._counted[0]].port.max[self._counted[1]] if self._counted else 0

    @property
    def max_elements(self) -> int:
        return sum(math.prod(each.port.max) for each in self.inputs)

    def rows(self, inputs: Sequence[Array]) -> int:
        return int(inputs[self._counted[0]].shape[self._counted[1]]) if self._counted else 1

    def check(self, inputs: Sequence[Array], rows: int | None = None) -> None:
        """Raises InputError unless the engine takes these sizes, or these with so many rows."""
        sizes: list[int] = []
        for k, (each, x) in enumerate(zip(self.inputs, inputs, strict=True)):
            shape = [int(x)] if each.port.is_int else list(x.shape)
            if rows is not None and self._input_axes[k] >= 0:
                shape[self._input_axes[k]] = rows
            sizes += shape
        self._signature.check(sizes)

    def kind(self, inputs: Sequence[Array]) -> Hashable:
        """A key that is equal for calls that can share a batch without padding."""
        axes = self._input_axes
        counts = {inputs[k].shape[axis] for k, axis in enumerate(axes) if axis >= 0}
        if len(counts) != 1 or 0 in counts:
            return object()
        return tuple(
            (x.shape, x.tobytes()) if axis < 0 else x.shape[:axis] + x.shape[axis + 1 :]
            for x, axis in zip(inputs, axes, strict=True)
        )

    def join(self, calls: Sequence[Sequence[Array]]) -> list[Array]:
        if len(calls) == 1:
            return list(calls[0])
        return [
            parts[0] if axis < 0 else np.concatenate(parts, axis)
            for parts, axis in zip(zip(*calls, strict=True), self._input_axes, strict=True)
        ]

    def split(self, outputs: Sequence[Array], rows: Sequence[int]) -> list[list[Array]]:
        """The outputs of each of the calls that were joined, which had so many rows."""
        if len(rows) == 1:
            return [list(outputs)]
        ends = np.cumsum(rows)
        parts = [
            [y] * len(rows)
            if axis < 0
            else np.split(y, ends[:-1] * y.shape[axis] // ends[-1], axis)
            for y, axis in zip(outputs, self._output_axes, strict=True)
        ]
        return [[each[k] for each in parts] for k in range(len(rows))]
