"""`verify` tells a choice between nearly equal values from a fault."""

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function
from torch_kiln._tools.ties import is_near_tie


@pytest.mark.parametrize(
    "choose",
    [
        lambda scores: scores.topk(20).indices,
        lambda scores: scores.argsort(descending=True),
        lambda scores: scores.view(20, 10).argmax(1),
        lambda scores: (scores > scores.median()).long(),
    ],
)
def test_near_ties_are_no_fault(choose, device):
    score = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8))
    model = Function(lambda x, score: choose(score(x).amax(-1)), score=score).eval().to(device)
    x = (torch.randn(64) + 1e-6 * torch.randn(200, 64)).to(device)
    fast = torch_kiln.compile(model, inputs=[x], device=device)
    assert torch_kiln.verify(fast, model, [x]).cause == "tie"


@pytest.mark.parametrize(
    ("chosen", "is_tie"), [([2, 1], True), ([1, 0], False), ([1, 1], False), ([1, 9], False)]
)
def test_a_wrong_choice_is_no_tie(chosen, is_tie):
    graph = torch.fx.Graph()
    topk = graph.call_function(torch.ops.aten.topk.default, (graph.placeholder("x"), 2))
    theirs, ours = torch.tensor([0.999, 1.00001, 1.0]), torch.tensor([0.999, 1.0, 1.00001])
    indices = torch.tensor(chosen), torch.tensor([1, 2])
    assert is_near_tie(topk, (ours, theirs), indices) == is_tie
