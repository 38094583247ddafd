"""The bodies of requests and answers, with no HTTP and no Ray."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function
from torch_kiln.serving._contract import Contract
from torch_kiln.serving._protocol import Refusal, inflated, parse, respond
from torch_kiln.serving._runner import Runner

from .engines import body, file_of, ranged, tagger

BINARY = {"data": None, "parameters": {"binary_data_size": 16}}
MALFORMED = [
    (b"", "not valid JSON"),
    (b"\xff\xfe\xfa", "not valid JSON"),
    (b"[" * 100_000, "not valid JSON"),
    (b"[]", "the request must be an object"),
    (b"{}", "'inputs' must be a list, but is missing"),
    (body(inputs=[3]), "an input must be an object"),
    (body(inputs=[]), "lacks input 'ids', 'scale'"),
    (body({"name": "tokens"}), "no input 'tokens'. The model has: ids, scale"),
    (body(scale={"name": "ids"}), "'ids' is given twice"),
    (body({"datatype": "INT32"}), "'ids' has datatype 'INT32', but must be INT64"),
    (body({"shape": [9, 2]}), r"'ids' has shape \[9, 2\], but the engine accepts \(1..8, 1..12\)"),
    (body({"shape": [2]}), "'ids' has shape"),
    (body({"shape": [1, 2.0]}), "'ids' has shape"),
    (body({"shape": [-1, 1 << 70]}), "'ids' has shape"),
    (body({"data": [1]}), "'ids' has 1 values, but needs 2"),
    (body({"data": [[1], [2]]}), "not nested as its shape"),
    (body({"data": [1, [2]]}), r"holds \[2\], which is no INT64"),
    (body({"data": [1, 2.5]}), "holds 2.5, which is no INT64"),
    (body({"data": [1, True]}), "holds True"),
    (body({"data": [1, 1 << 63]}), "out of the range of INT64"),
    (body(scale={"data": ["1"]}), "holds '1', which is no FP32"),
    (body(scale={"data": [1e39]}), "out of the range of FP32"),
    (body({"data": None}), "exactly one of"),
    (body(BINARY), "needs 16 bytes, but the body has 0 left"),
    (body(BINARY | {"shape": [1, 3]}), "binary_data_size 16, but needs 24"),
    (body(outputs=[{"name": "y"}]), "no output 'y'"),
    (body(outputs=[{"name": "best"}] * 2), "asked for twice"),
    (body(outputs=[{"name": "best", "parameters": {"classification": 2}}]), "'classification'"),
    (body(parameters={"sequence_id": 1}), "'sequence_id' is not supported"),
    (body(id=5), "'id' must be a string"),
]


def test_a_malformed_request_is_refused_by_its_cause():
    contract = tagger()[2]
    for content, cause in MALFORMED:
        with pytest.raises(torch_kiln.InputError, match=cause):
            parse(contract, content)
    header = body(BINARY)
    with pytest.raises(torch_kiln.InputError, match="3 bytes after the JSON"):
        parse(contract, header + bytes(19), str(len(header)))
    for length in ("-1", "x", "9" * 5000, str(len(header) + 17)):
        with pytest.raises(torch_kiln.InputError, match="Inference-Header-Content-Length is"):
            parse(contract, header + bytes(16), length)


def test_a_raw_binary_request_takes_its_shape_from_its_size():
    def contract_of(function, *axes):
        return Contract(file_of(Function(function), ranged(*axes)))

    x = np.arange(6, dtype="<f4")
    rows = contract_of(torch.neg, (1, 4), 3)
    for contract, shape in (rows, (2, 3)), (contract_of(torch.neg, (1, 4), (1, 8)), (1, 6)):
        request = parse(contract, x.tobytes(), "0")
        assert np.array_equal(request.inputs[0], x.reshape(shape))
        assert request.outputs == [(0, True)]
    for contract, size, cause in [
        (rows, 20, r"of 20 bytes does not fit input .* FP32 \[-1, 3\]"),
        (rows, 60, r"has shape \[5, 3\], but the engine accepts"),
        (contract_of(torch.sum, (1, 4), (1, 8)), 24, "cannot tell the sizes"),
        (tagger()[2], 16, "one input, not 2"),
    ]:
        with pytest.raises(torch_kiln.InputError, match=cause):
            parse(contract, bytes(size), "0")


def test_data_may_be_flat_nested_or_binary():
    header = body(BINARY)
    for arguments in ([body()], [body({"data": [[1, 2]]})]):
        assert parse(tagger()[2], *arguments).inputs[0].tolist() == [[1, 2]]
    content = header + np.array([1, 2], "<i8").tobytes()
    assert parse(tagger()[2], content, str(len(header))).inputs[0].tolist() == [[1, 2]]


def test_inflating_stops_at_the_limit():
    packed = gzip.compress(bytes(50_000_000), 1)
    tracemalloc.start()
    with pytest.raises(Refusal, match="413.*larger than 1000 bytes"):
        inflated(packed, "gzip", 1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(packed)
    with pytest.raises(torch_kiln.InputError, match="not one whole gzip stream"):
        inflated(gzip.compress(b"{}")[:-4], "gzip", 1000)


DATATYPES = {
    "BOOL": (torch.bool, [True, False]),
    "UINT8": (torch.uint8, [0, 255]),
    "INT8": (torch.int8, [-128, 127]),
    "INT16": (torch.int16, [-32768, 5]),
    "INT32": (torch.int32, [-(1 << 31), 5]),
    "INT64": (torch.int64, [(1 << 62) + 1, -3]),
    "FP16": (torch.float16, [65504.0, -0.25]),
    "BF16": (torch.bfloat16, [2.0**100, -1.5]),
    "FP32": (torch.float32, [float("inf"), 2.0**-140]),
    "FP64": (torch.float64, [0.1, 1e300]),
}


def test_every_datatype_comes_back_exactly(device):
    examples = [torch.zeros(2, dtype=dtype) for dtype, _ in DATATYPES.values()]
    file = file_of(Function(lambda *xs: [x.flip(0) for x in xs]), *examples, device=device)
    contract, runner = Contract(file), Runner(file, device)
    inputs = [
        {"name": each.name, "datatype": datatype, "shape": [2], "data": values}
        for each, (datatype, (_, values)) in zip(contract.inputs, DATATYPES.items(), strict=True)
    ]
    request = parse(contract, json.dumps({"inputs": inputs}).encode())
    answer, length = respond(contract, "m", request, runner(request.inputs))
    came = {each["datatype"]: each["data"] for each in json.loads(answer)["outputs"]}
    assert came == {name: values[::-1] for name, (_, values) in DATATYPES.items()} and not length

    tensors = [torch.tensor(values, dtype=dtype) for dtype, values in DATATYPES.values()]
    raw = lambda x: x.view(torch.uint8).numpy().tobytes()
    for entry, x in zip(inputs, tensors):
        entry.update(data=None, parameters={"binary_data_size": x.nbytes})
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    request = parse(contract, b"".join([header, *map(raw, tensors)]), str(len(header)))
    answer, length = respond(contract, "m", request, runner(request.inputs))
    assert answer[length:] == b"".join(raw(x.flip(0)) for x in tensors)

    inputs[1].update(data=[0, 256], parameters=None)
    with pytest.raises(torch_kiln.InputError, match="out of the range of UINT8"):
        parse(contract, json.dumps({"inputs": inputs[1:2]}).encode())


class Sized(nn.Module):
    def forward(self, z, x, y):
        return (z * 1j)[None].T, x + y, x.shape[0]


def test_complex_numbers_are_pairs_and_sizes_are_scalars(device):
    rows = ranged((1, 8))
    file = file_of(Sized(), torch.ones(1, dtype=torch.complex64), rows, rows, device=device)
    contract = Contract(file)

    def request(count):
        shapes = {"z": [1, 2], "x": [2], "y": [count]}
        entry = lambda name, shape: {"name": name, "shape": shape, "datatype": "FP32"}
        inputs = [entry(*each) | {"data": [1, 2, 3][: each[1][-1]]} for each in shapes.items()]
        return parse(contract, json.dumps({"inputs": inputs}).encode())

    answer, _ = respond(contract, "m", request(2), Runner(file, device)(request(2).inputs))
    came = [(each["shape"], each["data"]) for each in json.loads(answer)["outputs"]]
    assert came == [([1, 1, 2], [-2, 1]), ([2], [2, 4]), ([], [2])]
    with pytest.raises(torch_kiln.InputError, match="input 'y' has shape"):
        request(3)


def test_what_cannot_be_served_is_refused_by_name():
    counter = Function(lambda x, total: total.add_(x) * 2, total=torch.zeros(4))
    with pytest.raises(torch_kiln.Unsupported, match=r"keeps state \(total\)"):
        Contract(file_of(counter, torch.ones(4)))
    with pytest.raises(torch_kiln.InputError, match="no weights"):
        Contract(file_of(nn.Linear(4, 4), torch.ones(4), weights=False))


def test_without_ray_the_core_imports_and_the_command_says_what_to_install():
    program = """
import sys
sys.modules["ray"] = None
from torch_kiln.serving import __main__, _batcher, _runner
sys.exit(__main__.main(["model.kiln"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 1 and "pip install 'torch-kiln[serve]'" in result.stderr
