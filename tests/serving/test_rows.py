"""Calls are joined only where that cannot change an answer."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import Function, assert_same
from torch_kiln import _core
from torch_kiln.serving._contract import Contract
from torch_kiln.serving._runner import Runner

from .engines import as_tensors, eager, file_of, ranged

X = ranged((1, 8), (2, 6), 4)


def _written(x):
    y = torch.zeros_like(x)
    y[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)] = x[:, 0]
    return y


def _on_data(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


INDEPENDENT = {
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "time_major": lambda: Function(
        lambda x, attend: attend(*[x.transpose(0, 1)] * 3)[0], attend=nn.MultiheadAttention(4, 2)
    ),
    "lstm": lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True),
    "convolution": lambda: Function(
        lambda x, net: net(x.mT),
        net=nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)),
    ),
    "picked": lambda: Function(lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)]),
    "written": lambda: Function(_written),
    "flattened": lambda: Function(lambda x: (x + torch.arange(x.shape[1])[:, None]).flatten(0, 1)),
    "sorted": lambda: Function(
        lambda x: (torch.cat([x.sort(1)[0].cumsum(1), torch.ones_like(x)], 1), x.new_ones(3))
    ),
}
DEPENDENT = {
    "mean": lambda x: x - x.mean((0, 1)),
    "flip": lambda x: x.flip(0, 1),
    "first_row": lambda x: x + x[:1, :1],
    "position": lambda x: x + torch.arange(x.shape[0])[:, None, None] * x.shape[1],
    "count": lambda x: x / (x.shape[0] * x.shape[1]),
    "pairs": lambda x: x.sum(1) @ x.sum(1).T,
    "scrambled": lambda x: x.sum(1).T.reshape(-1, 4),
    "interleaved": lambda x: x.sum(1).T.flatten(),
    "rolled": lambda x: x.sum(1).flatten().roll(1).view(-1, 4),
    "shifted": lambda x: F.pad(x.sum(1).flatten(), (1, -1)).view(-1, 4),
    "looked_up": lambda x: x.sum(1)[x[:, 0].argmax(1) * 0],
    "attended": lambda x: F.scaled_dot_product_attention(*[x.sum(1)[None, None]] * 3),
    "grouped": lambda x: torch._grouped_mm(
        x.sum(1).repeat(1, 2).bfloat16(),
        torch.arange(128).view(2, 8, 8).bfloat16(),
        torch.arange(1, 99, 50, dtype=torch.int32),
    ),
    "selected": lambda x: x[x > 0],
    "branch": _on_data,
    "random": lambda x: x + torch.rand_like(x),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_joined_calls_give_what_each_gives_alone(name, device):
    model = INDEPENDENT[name]()
    file = file_of(model, X, device=device)
    contract, rows = Contract(file), [2, 1, 4]
    assert (contract.obstacle, contract.max_rows) == ("", 8)
    calls = [[torch.randn(n, 3, 4).numpy()] for n in rows]
    answers = contract.split(Runner(file, device)(contract.join(calls)), rows)
    for call, answer in zip(calls, answers, strict=True):
        assert_same(as_tensors(answer), eager(model, call))


@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_meet_are_not_joined(name):
    contract = Contract(file_of(Function(DEPENDENT[name]), X))
    call = [torch.randn(2, 3, 4).numpy()]
    assert contract.obstacle and contract.max_rows == 0
    assert contract.kind(call) != contract.kind(call)


def test_the_obstacle_names_its_op_and_line():
    obstacle = Contract(file_of(Function(DEPENDENT["mean"]), X)).obstacle
    assert re.match(r"aten.mean.dim at .*comparing.py:\d+ ", obstacle)


def test_the_rows_need_not_be_the_first_axis(device):
    model = Function(lambda x: x.cumsum(0))
    file = file_of(model, X, device=device)
    contract, calls = Contract(file), [[torch.randn(3, n, 4).numpy()] for n in (2, 3)]
    assert contract.max_rows == 6
    answers = contract.split(Runner(file, device)(contract.join(calls)), [2, 3])
    assert_same(list(map(as_tensors, answers)), [eager(model, call) for call in calls])


def test_sizes_that_the_model_leaves_apart_are_joined_where_they_are_equal(device):
    model = Function(lambda x, mask: x * mask[torch.arange(x.shape[0])])
    file = file_of(model, ranged((1, 8), 4), ranged((1, 8), 4), device=device)
    contract = Contract(file)
    *calls, uneven = ([torch.randn(n, 4).numpy() for n in ns] for ns in [(2, 2), (3, 3), (2, 3)])
    assert contract.kind(calls[0]) == contract.kind(calls[1]) != contract.kind(uneven)
    answers = contract.split(Runner(file, device)(contract.join(calls)), [2, 3])
    assert_same(list(map(as_tensors, answers)), [eager(model, call) for call in calls])


LOOP = """
symbol n min=1 max=8 hint=4
%x = input() f32[n, 4] name="x"
body
  %h = input() f32[n, 4]
  %next = view(%h) f32[n, 4] index=[{row}, 3 - i1]
  update %h = %next
end
%loop = loop(%x) b8[] index=[{trips}]
%y = result(%loop) f32[n, 4] axes=[0]
output %y
"""


@pytest.mark.parametrize(
    "row, trips, is_joined", [("i0", "3", True), ("i0", "n", False), ("n - 1 - i0", "3", False)]
)
def test_a_loop_is_followed(row, trips, is_joined):
    batching = _core.find_batching(_core.parse(LOOP.format(row=row, trips=trips)))
    assert (not batching.obstacle) == is_joined


MOVES = [
    lambda x, a, b: x.transpose(a, b),
    lambda x, a, b: x.flatten(min(a, b), max(a, b)),
    lambda x, a, b: x.unsqueeze(a),
    lambda x, a, b: x.flip(a),
    lambda x, a, b: x.roll(1, a),
    lambda x, a, b: x.cumsum(a),
    lambda x, a, b: x.sort(a)[0],
    lambda x, a, b: x - x.amax(a, keepdim=True),
    lambda x, a, b: x.narrow(a, 0, 1) * x,
    lambda x, a, b: x.repeat_interleave(2, a),
    lambda x, a, b: torch.cat([x, x.new_ones(x.shape)], a),
    lambda x, a, b: torch.stack([x, -x], a).flatten(b, b + 1),
    lambda x, a, b: F.pad(x.movedim(a, -1), (1, -1)).movedim(-1, a),
    lambda x, a, b: x.transpose(a, b).reshape(x.shape),
    lambda x, a, b: x.transpose(a, b).flatten().view(x.transpose(a, b).shape),
    lambda x, a, b: x.flatten().view(-1, 4),
    lambda x, a, b: x.gather(a, x.argsort(dim=a, stable=True)),
    lambda x, a, b: torch.zeros_like(x).scatter_add(a, x.argmax(a, keepdim=True).expand_as(x), x),
    lambda x, a, b: (x.movedim(a, -1) + torch.arange(x.shape[a])).movedim(-1, a),
    lambda x, a, b: x * x.shape[a],
    lambda x, a, b: x[None] @ x[None].mT @ x[None],
]


@pytest.mark.slow
def test_no_random_program_is_joined_wrongly():
    joined = 0
    for seed in range(400):
        rng = random.Random(seed)
        steps = [(rng.choice(MOVES), rng.randrange(60), rng.randrange(60)) for _ in range(3)]

        def program(x, steps=steps):
            for move, a, b in steps:
                x = move(x, a % x.dim(), b % x.dim())
            return x

        model = Function(program)
        contract = Contract(file_of(model, ranged((1, 8), (1, 8), 4, dtype=torch.float64)))
        for shapes in ([(2, 3, 4), (3, 3, 4)], [(3, 2, 4), (3, 3, 4)]):
            calls = [[torch.randn(shape).double().numpy()] for shape in shapes]
            if contract.kind(calls[0]) == contract.kind(calls[1]):
                whole = [y.numpy() for y in eager(model, contract.join(calls))]
                answers = contract.split(whole, [2, 3])
                assert_same(list(map(as_tensors, answers)), [eager(model, x) for x in calls])
                joined += 1
    assert 100 < joined < 390


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Bert", "GPT2", "Llama"])
def test_transformers_are_joined(family):
    import transformers

    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    config = getattr(transformers, f"{family}Config")(vocab_size=50, use_cache=False, **sizes)
    net = getattr(transformers, f"{family}Model")(config)
    model = Function(lambda ids, mask, net: net(ids, attention_mask=mask)[0], net=net)
    tokens = ranged((1, 8), (2, 12), dtype=torch.int64)
    file = file_of(model, tokens, tokens)
    contract, rows = Contract(file), [1, 3]
    assert contract.obstacle == ""
    masks = [(torch.arange(6) < torch.randint(2, 7, (n, 1))).long() for n in rows]
    calls = [[torch.randint(50, mask.shape).numpy(), mask.numpy()] for mask in masks]
    answers = contract.split(Runner(file, "cpu")(contract.join(calls)), rows)
    assert_same(list(map(as_tensors, answers)), [eager(model, call) for call in calls])
