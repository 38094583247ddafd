"""Writes through views, to inputs and to buffers."""

import itertools

import pytest
import torch

import torch_kiln
from comparing import Function, assert_same

from .checking import check, compiled


def test_ops_that_change_a_tensors_shape_leave_its_other_views_alone(device):
    def reshape_in_place(x):
        y = x * 2
        before = y.view(-1)
        y.t_().unsqueeze_(0)
        y[0, 0] += 1
        z = x.clone()
        return y, before, z.resize_(2, 2).add_(1), x.new_empty(0).resize_(3).fill_(4)

    check(reshape_in_place, torch.randn(3, 3), device=device)


def test_a_copy_that_is_a_view_at_size_one_is_refused_only_if_that_shows(device):
    def write_to_copy(x):
        y = x * 2
        return y.T.reshape(-1).add_(1), y

    module = check(write_to_copy, torch.randn(3, 4), torch.randn(2, 4), device=device)
    with pytest.raises(torch_kiln.InputError, match="would be a view"):
        module(torch.randn(1, 4, device=device))
    check(lambda x: write_to_copy(x)[0], torch.randn(3, 4), torch.randn(1, 4), device=device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize(
    "derive",
    [
        lambda y: y[::2].contiguous(),
        lambda y: y[1:, :2].contiguous(),
        lambda y: y[:, :3].contiguous(),
        lambda y: y[:, ::2].flatten(),
        lambda y: y[1:].T.contiguous(),
        lambda y: y.reshape(-1),
    ],
)
def test_a_write_is_refused_exactly_where_eager_shares_otherwise(derive, dtype, device):
    def write(x):
        y = x * 2
        return derive(y).add_(1), y

    def shares(x):
        return derive(x).untyped_storage() is x.untyped_storage()

    traced, other = torch.randn(5, 6, dtype=dtype), torch.randn(7, 8, dtype=dtype)
    module = check(write, traced, other, device=device)
    for shape in itertools.product(range(2, 5), range(3, 7)):
        x = torch.randn(shape, dtype=dtype, device=device)
        if shares(x) == shares(traced):
            assert_same(module(x), write(x))
        else:
            would_be = "a view" if shares(x) else "a copy"
            with pytest.raises(torch_kiln.InputError, match=f"would be {would_be}"):
                module(x)


def test_a_write_is_not_refused_for_a_copy_that_it_does_not_reach(device):
    def write(x):
        y = x * 2
        total = y.T.contiguous().sum(0)
        return y.reshape(-1).add_(1), y, total

    check(write, torch.randn(3, 4), torch.randn(1, 4), device=device)


def test_a_cache_is_the_modules_own_buffer(device):
    def append(row, cache, length):
        cache.index_copy_(0, length, row)
        length.add_(1).remainder_(4)
        return cache.sum(0)

    state = dict(cache=torch.zeros(4, 3), length=torch.zeros(1, dtype=torch.int64))
    module = check(append, *torch.randn(6, 1, 3), device=device, **state)
    module.cache.zero_()
    row = torch.randn(1, 3, device=device)
    assert_same(module(row), row[0])


def test_inputs_that_share_memory(device):
    def add_to_first(a, b):
        return a.add_(1) * b

    x = torch.arange(6.0, device=device)
    with pytest.raises(torch_kiln.InputError, match="shares memory"):
        compiled(add_to_first, (x[:4].clone(), x[2:].clone()), device=device)(x[:4], x[2:])

    exported = torch.export.export(Function(add_to_first), (x[:4], x[2:]))
    module = torch_kiln.dynamo.compile(exported, min_block_size=1, device=device)
    ours, theirs = x.clone(), x.clone()
    assert_same([module(ours[:4], ours[2:]), ours], [add_to_first(theirs[:4], theirs[2:]), theirs])


def test_only_overlaps_with_a_written_input_are_refused(device):
    def add_to_middle(a, b, c):
        return b.add_(1).sum() + a.sum() + c.sum()

    module = compiled(add_to_middle, tuple(map(torch.ones, (6, 2, 1))), device=device)
    x = torch.zeros(8, device=device)
    for a, b, c in itertools.product(range(3), range(7), range(8)):
        inputs = x[a : a + 6], x[b : b + 2], x[c : c + 1]
        if a - 2 < b < a + 6 or b <= c < b + 2:
            with pytest.raises(torch_kiln.InputError, match="'args_1', which shares memory"):
                module(*inputs)
        else:
            assert module(*inputs) == sum(each.sum() for each in inputs)


def test_bits_seen_as_another_dtype(device):
    def reinterpret(x):
        bytes = x.view(torch.uint8)
        return x.view(torch.int32), bytes, bytes.view(torch.int64), x.bfloat16().view(torch.int16)

    check(reinterpret, torch.randn(3, 4), device=device)


def test_an_out_argument_is_written_or_resized(device):
    def into(x, target):
        torch.mul(x, 2, out=target[1])
        return torch.add(x, x, out=x.new_empty(0))

    check(into, (torch.randn(3), torch.randn(2, 3)), device=device)
