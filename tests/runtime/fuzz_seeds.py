"""Writes the inputs that fuzz.cpp starts from into a folder."""

import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import nn

import torch_kiln
from comparing import Function

from .file_format import split
from .models import ROWS, Tally, classifier, compile_tally, saved


def engines():
    yield compile_tally(Tally(), "cpu")
    for model, example in [
        (classifier(), ROWS),
        (nn.Sequential(nn.Conv2d(2, 2, 3), nn.MaxPool2d(2)), torch.ones(1, 2, 6, 6)),
        (Function(lambda x: x[x > 0].cumsum(0).sort().values), ROWS),
        (Function(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), ROWS),
        (Function(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)), ROWS),
    ]:
        yield torch_kiln.compile(model.eval(), inputs=[example], device="cpu")


def seeds():
    """Each begins with the number of its reader."""
    for content in map(saved, engines()):
        manifest, data = split(content)
        offset, length = manifest["graph"]
        yield b"\0" + data[offset : offset + length]
        yield b"\1" + json.dumps(manifest).encode() + b"\0" + data
        yield b"\2" + content
    page = Path(__file__).parents[2] / "docs" / "architecture.md"
    for text in re.findall(r"```kiln\n(.*?)```", page.read_text(), re.DOTALL):
        yield b"\0" + text.encode()
    for array in np.ones((2, 3), "<f2"), np.asfortranarray(np.ones((2, 3), ">i8")):
        np.save(file := io.BytesIO(), array)
        yield b"\3" + file.getvalue()
    yield b"\3" + safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones((), "?")})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (folder / f"seed{number}").write_bytes(seed)
