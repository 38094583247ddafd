"""Bags of one length are a gather and a reduction in one loop. Others are scattered."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import Function
from torch_kiln import Input, InputError
from torch_kiln.runtime import checked_calls

from .building import Built

MODES = pytest.mark.parametrize("mode", ["sum", "mean", "max"])


def ids(*shape, dtype=torch.int64):
    return torch.randint(10, shape, dtype=dtype)


def is_one_reduction(built):
    return built.steps == ["loop"] and not built.nodes("scatter")


@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("padding", [None, 3])
def test_bags_of_one_length_are_one_loop(mode, dtype, padding, device):
    model, x = nn.EmbeddingBag(10, 16, mode=mode, padding_idx=padding), ids(7, 5)
    x[2] = 3
    if padding:
        model.weight.data[padding] = torch.nan
    assert is_one_reduction(Built(model, x, device=device, dtype=dtype).agrees())


@pytest.mark.parametrize("shape", [(1, 5), (6, 1), (1, 1), (3, 70)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_weighted_bags(shape, dtype, device):
    model = Function(
        lambda x, each, table: F.embedding_bag(x, table, mode="sum", per_sample_weights=each),
        table=torch.randn(10, 12),
    )
    built = Built(model, ids(*shape, dtype=dtype), torch.randn(shape), device=device)
    assert is_one_reduction(built.agrees())


@MODES
@pytest.mark.parametrize("lengths", [(4, 4, 4), (2, 4, 9)], ids=str)
def test_dynamic_bags(mode, lengths, device):
    least, usual, most = zip((1, 6, 40), lengths)
    spec = Input(min_shape=least, opt_shape=usual, max_shape=most, dtype=torch.int64)
    built = Built(nn.EmbeddingBag(10, 16, mode=mode), ids(*usual), device=device, inputs=[spec])
    assert is_one_reduction(built.agrees().agrees(ids(*least)).agrees(ids(*most)))


@MODES
@pytest.mark.parametrize(
    ("end", "step", "includes_last", "are_equal"),
    [(12, 4, False, True), (13, 4, True, True), (12, 5, False, False), (6, 2, False, False)],
)
def test_offsets_that_are_an_arange(end, step, includes_last, are_equal, mode, device):
    def bags(x, table):
        offsets = torch.arange(0, end, step, device=x.device)
        return F.embedding_bag(x, table, offsets, mode=mode, include_last_offset=includes_last)

    built = Built(Function(bags, table=torch.randn(10, 16)), ids(12), device=device).agrees()
    assert is_one_reduction(built) == are_equal


@MODES
def test_offsets_that_are_data(mode, device):
    model = nn.EmbeddingBag(10, 16, mode=mode, padding_idx=1)
    built = Built(model, ids(12), torch.tensor([0, 4, 8]), device=device)
    assert built.agrees().agrees(ids(12), torch.tensor([0, 0, 9])).nodes("scatter")


def tables(count):
    return Function(
        lambda x, bags: torch.stack([bag(x[k]) for k, bag in enumerate(bags)], 1),
        bags=nn.ModuleList(nn.EmbeddingBag(10 + k, 16) for k in range(count)),
    )


def test_many_tables_share_a_launch_that_writes_their_stack(device):
    stacked = Function(
        lambda x, tables, top: top(tables(x).flatten(1)), tables=tables(12), top=nn.Linear(192, 8)
    )
    built = Built(stacked, ids(12, 9, 4), device=device).agrees()
    assert built.steps == ["loop", "matmul"]


@pytest.mark.parametrize("bad", [-1, 15])
def test_an_id_out_of_range_names_its_table(bad, device):
    built = Built(tables(12), ids(12, 9, 4), device=device).agrees()
    built.args[0][5, 8, 3] = bad
    with pytest.raises(InputError, match=r"out of range .*bags\.5"), checked_calls():
        built.compiled(*built.args)
