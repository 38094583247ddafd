"""The kernel that runs all steps of a recurrent layer, against the oracle."""

import math
import re

import pytest
import torch
from ir_cases import EMULATED, FEATURES, HAS_GPU, Case, on_gpu, proposed_tactics
from problems import recurrence

from comparing import assert_same

__test__ = HAS_GPU
pytestmark = on_gpu

HAS_CLUSTERS = "clusters" in FEATURES
EXCHANGES = ["block", "grid", *["cluster"] * HAS_CLUSTERS]
PROBLEMS = [
    ("lstm", "f16", 7, 11, 2, 43),
    ("gru", "bf16", 6, 19, 1, 24),
    ("gru", "f32", 5, 3, 2, 21),
    ("tanh", "f16", 5, 1, 1, 70),
    ("relu", "f32", 5, 9, 2, 37, "tf32"),
    ("relu", "f32", 5, 2, 1, 20, "", "bf16"),
]


def extremes(case, exchange):
    """The tactics of this exchange with the fewest and with the most blocks and rows."""
    names = [name for name in proposed_tactics(case) if name.startswith(f"recurrence {exchange}")]
    names.sort(key=lambda name: [int(n) for n in re.findall(r"\d+", name)])
    return names[0], names[-1]


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
def test_each_cell_and_exchange(problem, exchange):
    case = recurrence(*problem)
    for name in extremes(case, exchange):
        case.check(exact=problem[0] == "relu", family=name)


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_any_length_and_batch(exchange):
    case = recurrence("lstm", "f16", "t", "b", 2, 17, t=(0, 9, 99), b=(0, 3, 99))
    calls = [{"t": t, "b": b} for t, b in [(1, 1), (4, 0), (0, 2), (2, 19), (9, 3)]]
    case.check(*calls, exact=False, family=f"recurrence {exchange}")


def test_a_team_of_a_grid_takes_several_jobs():
    case = recurrence("relu", "f16", 4, 45, 2, 16)
    case.check(family="recurrence grid of 2 rows 1")


def test_weights_that_the_registers_cannot_hold():
    recurrence("relu", "f32", 30, 2, 1, 230).check(family="recurrence block")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_older_gpus(dtype, arch):
    recurrence("gru", dtype, 9, 3, 2, 20).check(exact=False, family="recurrence grid", arch=arch)


@pytest.mark.parametrize("exchange", EXCHANGES)
@pytest.mark.parametrize(("cell", "dtype"), [("lstm", "f16"), ("relu", "f32")])
def test_nan_and_infinity_stay_in_their_rows(cell, dtype, exchange):
    def spoiled(shape):
        x = torch.randn(shape)
        x[1, 0, 0, 3], x[2, 1, 1, 5], x[3, 2, 0, 7] = math.inf, -math.inf, math.nan
        # A grid's blocks wait for each other's outputs until those differ from this NaN.
        x[1, 3, 0] = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
        return x

    g = Case()
    g.output(
        g.recurrence(cell, g.input(dtype, [5, 6, 2, 20 * (4 if cell == "lstm" else 1)], spoiled))
    )
    g.check(exact=False, family=f"recurrence {exchange}")


def test_a_recurrence_is_tuned():
    recurrence("gru", "f16", 9, 5, 2, 16).check(exact=False, optimization_level=2)


@pytest.mark.skipif(EMULATED, reason="emulated streams take turns")
@pytest.mark.parametrize("exchange", ["grid of 64", *["cluster of 8"] * HAS_CLUSTERS])
def test_captured_calls_on_several_streams_give_the_same_bits(exchange):
    """Each launch wants most of the GPU, and its blocks wait for each other."""
    case = recurrence("lstm", "f16", 50, 6, 2, 512)
    arguments, (expected, *_) = case.answer(0, {})
    engine, inputs = case.engine(tactics=[f"recurrence {exchange}"]), [x.cuda() for x in arguments]
    (first,) = engine(*inputs)
    assert_same(first.cpu(), expected)
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(4)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results += engine(*inputs)
    streams = [torch.cuda.Stream() for _ in graphs]
    for graph, stream in 20 * list(zip(graphs, streams)):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(each, first) for each in results)
