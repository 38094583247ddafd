"""The bodies of KServe's v2 inference protocol over HTTP, with its binary tensor extension."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import reprlib
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .._core import InputError
from ._contract import Array, Contract, Tensor

JSON_LENGTH = "Inference-Header-Content-Length"

_T = TypeVar("_T")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
# Triton's extensions. To ignore one would give another answer than the one that was asked for.
_UNSUPPORTED = "classification", "sequence_id", "shared_memory_region"
_quoting = reprlib.Repr()
_quoting.maxstring = 100
quoted = _quoting.repr


class Refusal(Exception):
    """An HTTP status, with its cause. An InputError stands for 400."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(status, cause)
        self.status, self.cause = status, cause


@dataclasses.dataclass
class Request:
    id: str | None
    inputs: list[Array]
    # The position of each output that is wanted, and whether it is wanted as binary.
    outputs: list[tuple[int, bool]]


def too_large(limit: int) -> Refusal:
    return Refusal(413, f"the request is larger than {limit} bytes, the --max-request-bytes")


def inflated(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"Content-Encoding is {quoted(encoding)}, not gzip or deflate")
    stream = zlib.decompressobj(zlib.MAX_WBITS + 16 * (encoding == "gzip"))
    try:
        content = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {encoding}: {error}") from None
    if len(content) > limit:
        raise too_large(limit)
    if not stream.eof or stream.unused_data:
        raise InputError(f"the body is not one whole {encoding} stream")
    return content


def parse(contract: Contract, body: bytes, json_length: str | None = None) -> Request:
    """Raises InputError unless the request is whole, and its shapes are in the engine's range."""
    if json_length == "0":
        header, binary = _raw_header(contract, len(body)), memoryview(body)
    else:
        header, binary = _header(body, json_length)
    given: dict[int, Array] = {}
    for entry in _typed(header.get("inputs"), list, "'inputs'"):
        k = _position(entry, contract.inputs, "input")
        if k in given:
            raise InputError(f"input '{contract.inputs[k].name}' is given twice")
        given[k], binary = _input(contract.inputs[k], entry, binary)
    if missing := [f"'{each.name}'" for k, each in enumerate(contract.inputs) if k not in given]:
        raise InputError(f"the request lacks input {', '.join(missing)}")
    if binary:
        raise InputError(f"{len(binary)} bytes after the JSON belong to no input")
    inputs = [given[k] for k in sorted(given)]
    contract.check(inputs)
    identifier = None if header.get("id") is None else _typed(header["id"], str, "'id'")
    return Request(identifier, inputs, _wanted(contract, header))


def _raw_header(contract: Contract, size: int) -> dict[str, Any]:
    """The JSON that a raw binary request leaves out. Its size has to tell its shape."""
    raw = f"a raw binary request ({JSON_LENGTH} is 0)"
    if len(contract.inputs) != 1:
        raise InputError(f"{raw} is for a model with one input, not {len(contract.inputs)}")
    tensor = contract.inputs[0]
    shape = tensor.shape
    if shape.count(-1) > 1 and contract.row_axis is not None:
        shape[contract.row_axis] = 1
    if shape.count(-1) > 1:
        raise InputError(f"{raw} cannot tell the sizes of input '{tensor.name}', {tensor.shape}")
    step = abs(math.prod(shape)) * tensor.dtype.itemsize
    shape = [size // max(step, 1) if each == -1 else each for each in shape]
    if math.prod(shape) * tensor.dtype.itemsize != size:
        raise InputError(
            f"{raw} of {size} bytes does not fit input '{tensor.name}', which is "
            f"{tensor.datatype} {tensor.shape}"
        )
    entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": shape}
    return {
        "inputs": [entry | {"parameters": {"binary_data_size": size}}],
        "parameters": {"binary_data_output": True},
    }


def _header(body: bytes, json_length: str | None) -> tuple[dict[str, Any], memoryview]:
    end = len(body)
    if json_length is not None:
        end = int(json_length) if json_length.isdecimal() and len(json_length) < 20 else -1
        if not 0 < end <= len(body):
            raise InputError(
                f"{JSON_LENGTH} is {quoted(json_length)}, but the body has {len(body)} bytes"
            )
    try:
        header = json.loads(body[:end])
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    return _typed(header, dict, "the request"), memoryview(body)[end:]


def _typed(value: Any, kind: type[_T], what: str) -> _T:
    if not isinstance(value, kind):
        came = "missing" if value is None else quoted(value)
        raise InputError(f"{what} must be {_JSON_NAMES[kind]}, but is {came}")
    return value


def _parameters(entry: dict[str, Any]) -> dict[str, Any]:
    given = entry.get("parameters")
    parameters = {} if given is None else _typed(given, dict, "'parameters'")
    for name in _UNSUPPORTED:
        if name in parameters:
            raise InputError(f"the parameter '{name}' is not supported")
    return parameters


def _position(entry: Any, tensors: Sequence[Tensor], role: str) -> int:
    name = _typed(_typed(entry, dict, f"an {role}").get("name"), str, f"an {role}'s name")
    names = [each.name for each in tensors]
    if name not in names:
        raise InputError(f"there is no {role} {quoted(name)}. The model has: {', '.join(names)}")
    return names.index(name)


def _wanted(contract: Contract, header: dict[str, Any]) -> list[tuple[int, bool]]:
    usual = _typed(_parameters(header).get("binary_data_output", False), bool, "binary_data_output")
    wanted: dict[int, bool] = {}
    for entry in (
        [] if header.get("outputs") is None else _typed(header["outputs"], list, "'outputs'")
    ):
        k = _position(entry, contract.outputs, "output")
        if k in wanted:
            raise InputError(f"output '{contract.outputs[k].name}' is asked for twice")
        wanted[k] = _typed(_parameters(entry).get("binary_data", usual), bool, "binary_data")
    return list(wanted.items()) or [(k, usual) for k in range(len(contract.outputs))]


def _input(tensor: Tensor, entry: dict[str, Any], binary: memoryview) -> tuple[Array, memoryview]:
    """Parses one input. Returns it, and the rest of `binary`."""
    what = f"input '{tensor.name}'"
    if (datatype := entry.get("datatype")) != tensor.datatype:
        raise InputError(f"{what} has datatype {quoted(datatype)}, but must be {tensor.datatype}")
    shape = _shape(tensor, _typed(entry.get("shape"), list, f"the shape of {what}"))
    size = _parameters(entry).get("binary_data_size")
    if (size is None) == (entry.get("data") is None):
        raise InputError(f"{what} needs exactly one of 'data' and 'binary_data_size'")
    if size is None:
        flat, size = _from_json(tensor, entry["data"], shape), 0
    else:
        needed = math.prod(shape) * tensor.dtype.itemsize
        if type(size) is not int or size != needed:
            raise InputError(f"{what} has binary_data_size {quoted(size)}, but needs {needed}")
        if size > len(binary):
            raise InputError(f"{what} needs {size} bytes, but the body has {len(binary)} left")
        flat = np.frombuffer(binary[:size], tensor.dtype)
        if tensor.datatype == "BOOL":
            flat = flat.view(np.uint8) != 0  # Kernels rely on true being 1.
    try:
        return flat.reshape(shape), binary[size:]
    except ValueError:
        raise InputError(f"{what} has shape {shape}, which is too large") from None


def _shape(tensor: Tensor, shape: list[Any]) -> list[int]:
    port = tensor.port
    if len(shape) != len(port.min) or not all(
        type(size) is int and low <= size <= high
        for size, low, high in zip(shape, port.min, port.max, strict=True)
    ):
        accepted = "()" if port.is_int else port.accepted_shape()
        raise InputError(
            f"input '{tensor.name}' has shape {quoted(shape)}, but the engine accepts {accepted}"
        )
    return shape


def _from_json(tensor: Tensor, data: Any, shape: list[int]) -> Array:
    """The data is flat, or nested as the shape says."""
    what = f"input '{tensor.name}'"
    values = _typed(data, list, f"the data of {what}")
    if values and type(values[0]) is list:
        values = [values]
        for size in shape:
            if not all(type(each) is list and len(each) == size for each in values):
                raise InputError(f"the data of {what} is not nested as its shape {shape} says")
            values = list(itertools.chain.from_iterable(values))
    if len(values) != math.prod(shape):
        raise InputError(f"{what} has {len(values)} values, but needs {math.prod(shape)}")

    is_float = "F" in tensor.datatype
    allowed = {int, float} if is_float else {bool} if tensor.datatype == "BOOL" else {int}
    if not set(map(type, values)) <= allowed:
        stray = next(each for each in values if type(each) not in allowed)
        raise InputError(f"{what} holds {quoted(stray)}, which is no {tensor.datatype}")
    try:
        wide = np.array(values, np.float64 if is_float else np.int64)
        narrow = torch.from_numpy(wide).to(getattr(torch, tensor.port.dtype))
        back = narrow.to(torch.float64 if is_float else torch.int64).numpy()
        fits = np.array_equal(np.isinf(back), np.isinf(wide)) if is_float else (back == wide).all()
    except OverflowError:
        fits = False
    if not fits:
        raise InputError(f"{what} holds a number that is out of the range of {tensor.datatype}")
    return as_array(narrow)


def as_array(x: torch.Tensor) -> Array:
    return (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy()


def respond(
    contract: Contract, model: str, request: Request, outputs: Sequence[Array]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    entries, blocks = [], []
    for k, is_binary in request.outputs:
        tensor, y = contract.outputs[k], outputs[k]
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": y.shape}
        if is_binary:
            blocks.append(y.tobytes())
            entries.append(entry | {"parameters": {"binary_data_size": y.nbytes}})
        else:
            flat = y.reshape(-1)
            is_bits = tensor.datatype == "BF16"
            numbers = (flat.astype(np.uint32) << 16).view(np.float32) if is_bits else flat
            entries.append(entry | {"data": numbers.tolist()})
    identifier = {} if request.id is None else {"id": request.id}
    described = {"model_name": model, "model_version": "1", **identifier, "outputs": entries}
    header = json.dumps(described, separators=(",", ":")).encode()
    return b"".join([header, *blocks]), len(header) if blocks else None
