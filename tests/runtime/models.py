"""Small models, and ways to look at a process."""

import copy
import io
import multiprocessing
import re
from pathlib import Path

import torch
from torch import nn

import torch_kiln

ROWS = torch_kiln.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(16, 8))


def classifier():
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 5)
    layers[1].running_mean.normal_()
    return nn.Sequential(*layers).eval()


def deep(width, depth):
    """Some of its weights are read as they are, and some are folded first."""
    layers = [
        layer
        for k in range(depth)
        for layer in (nn.Linear(width, width), *[nn.BatchNorm1d(width)] * (k % 2), nn.Tanh())
    ]
    return nn.Sequential(*layers).eval()


class Tally(nn.Module):
    """Has state, a buffer outside its state dict, a tied weight, keywords and nested results."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.register_buffer("total", torch.randn(8))
        self.register_buffer("offset", torch.randn(8), persistent=False)

    def forward(self, x, *, gain, flip=False):
        y = self.second(self.first(x).tanh()) * gain + self.offset
        self.total += y.sum(0)
        return {"y": -y if flip else y, "more": [self.total * 2, None, x.shape[0]]}


def compile_tally(model, device, **settings):
    keywords = {"gain": torch.ones(8), "flip": True}
    return torch_kiln.compile(
        model, inputs=[ROWS], kwarg_inputs=keywords, device=device, **settings
    )


def saved(compiled, **options):
    file = io.BytesIO()
    torch_kiln.save(compiled, file, **{"output_format": "kiln"} | options)
    return file.getvalue()


def resident_bytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def in_child(function):
    """Runs it in a fork of this process, and gives the exit code."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = classifier()
        self.register_buffer("total", torch.ones(5))

    def forward(self, x):
        y = self.model(x)
        self.total += y.sum(0)
        return y.sin() + self.total


def partly_compiled(model, device):
    settings = {"torch_executed_ops": {"aten.relu"}, "min_block_size": 1, "device": device}
    return torch_kiln.compile(copy.deepcopy(model).to(device), inputs=[ROWS], **settings)
