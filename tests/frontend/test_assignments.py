"""Assigning to a buffer leaves the tensor that it replaces as it was."""

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import assert_same


class Line(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.register_buffer("first", torch.zeros(4))
        self.register_buffer("second", torch.ones(4))

    def forward(self, x):
        return self.step(self, x)


def delay(m, x):
    before, m.first = m.first, x + 1
    return before, before[1:]


def shift(m, x):
    oldest, m.first, m.second = m.second, x * 2, m.first.view(4)
    return oldest + x


def swap(m, x):
    m.first, m.second = m.second.view(4), m.first.view(4)
    return m.first * x, m.second


def overwrite(m, x):
    """A write, unlike an assignment, does reach an earlier view."""
    view = m.first[1:]
    m.first.copy_(x)
    return view


@pytest.mark.parametrize("step", [delay, shift, swap, overwrite])
@torch.no_grad()
def test_later_calls_agree(step, device):
    eager, calls = Line(step).to(device), torch.randn(3, 4, device=device)
    program = torch.export.export(Line(step).to(device), (calls[0].clone(),))
    compiled = torch_kiln.dynamo.compile(
        program, [calls[0].clone()], device=device, require_full_compilation=True
    )
    for x in calls:
        assert_same(compiled(x), eager(x))
