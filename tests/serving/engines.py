"""Small engines, and requests for them."""

import functools
import io
import json

import numpy as np
import torch
from torch import nn

import torch_kiln
from torch_kiln import _core
from torch_kiln.serving._contract import Contract

VOCABULARY = 50


def ranged(*axes, dtype=torch.float32):
    """An axis is a size, or its least and greatest size."""
    low, high = zip(*(each if isinstance(each, tuple) else (each, each) for each in axes))
    usual = [(a + b + 1) // 2 for a, b in zip(low, high)]
    return torch_kiln.Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype)


def content_of(model, *inputs, device="cpu", **options):
    compiled = torch_kiln.compile(model.eval(), inputs=list(inputs), device=device)
    torch_kiln.save(compiled, file := io.BytesIO(), output_format="kiln", **options)
    return file.getvalue()


def file_of(model, *inputs, **options):
    return _core.File.from_bytes(content_of(model, *inputs, **options))


class Tagger(nn.Module):
    """Has a second dynamic size that padding would disturb, and an input that all rows share."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 3)

    def forward(self, ids, scale):
        x = self.embedding(ids)
        scores = self.head(x - x.mean(1, keepdim=True) + x[:, -1:]) * scale
        return {"scores": scores, "best": ids.amax(1), "twice": scale * 2}


@functools.cache
def tagger():
    """The model, its file, and its contract."""
    model = Tagger()
    file = file_of(model, ranged((1, 8), (1, 12), dtype=torch.int64), torch.ones(1))
    return model, file, Contract(file)


def tagged(rows=1, length=5, scale=1.0):
    """Inputs for the tagger."""
    return [torch.randint(VOCABULARY, (rows, length)).numpy(), np.array([scale], np.float32)]


@torch.no_grad()
def eager(model, inputs):
    outputs = model(*(torch.tensor(x) for x in inputs))
    return torch.utils._pytree.tree_leaves(outputs)


def as_tensors(arrays):
    return [torch.tensor(x) for x in arrays]


def body(ids=(), scale=(), **fields):
    """A request for the tagger, with these changes."""
    inputs = [
        {"name": "ids", "datatype": "INT64", "shape": [1, 2], "data": [1, 2]} | dict(ids),
        {"name": "scale", "datatype": "FP32", "shape": [1], "data": [1.5]} | dict(scale),
    ]
    return json.dumps({"inputs": inputs} | fields).encode()
