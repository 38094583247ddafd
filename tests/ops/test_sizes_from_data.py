"""Sorting, and the ops whose results' sizes depend on the data."""

import pytest
import torch

import torch_kiln
from comparing import Function, assert_same

from .checking import check, compiled

NAN, INF = float("nan"), float("inf")


def with_ties(*shape):
    x = torch.randint(-20, 20, shape).float()
    return torch.where(x > 17, NAN, torch.where(x < -18, -INF, x))


@pytest.mark.parametrize("lengths", [(7,), (300, 1, 5000)])
def test_sort_is_stable_and_puts_nan_last(lengths, device):
    def sort(x):
        return x.sort(dim=0, stable=True)[1], x.sort(dim=0, descending=True, stable=True)[1]

    check(sort, *(with_ties(n, 3) for n in lengths), device=device)


def test_top_k_with_a_dynamic_k(device):
    calls = [torch.randperm(2 * n).view(2, n).float() for n in (90, 9000, 6)]
    check(lambda x: (*x.topk(x.shape[1] // 2), *x.topk(1, largest=False)), *calls, device=device)


def test_order_statistics_with_nan(device):
    statistics = lambda x: (x.median(1)[0], x.nanmedian(1)[0], x.kthvalue(3, 1)[0], x.nanmedian())
    check(statistics, with_ties(6, 9), with_ties(6, 50), device=device)


def test_searches(device):
    def search(x, y):
        edges = y.sort()[0]
        return torch.searchsorted(edges, x), torch.bucketize(x, edges, right=True), torch.isin(x, y)

    calls = [(torch.randint(99, (4, 5)), torch.randint(99, (n,))) for n in (8, 1, 64, 131)]
    check(search, *calls, device=device)


def test_masks_select_none_one_or_all(device):
    def select(x):
        rows = x[x[:, 0] > 0]
        y = x.clone()
        y[x[:, 0] > 0] = rows.flip(0) * 2
        return rows.softmax(1), rows.sum(0), y, (x > 0).nonzero(), rows.shape[0], rows @ rows.T

    x = torch.rand(6, 4) + 0.1
    one = torch.cat([x[:1], -x[1:]])
    check(select, torch.randn(6, 4), x, -x, one, torch.randn(33, 4), device=device)


def test_masked_select_with_a_mask_that_broadcasts_the_tensor(device):
    check(torch.masked_select, (torch.randn(3), torch.rand(5, 3) > 0.1), device=device)


def test_unique_counts_are_integers_whatever_tracing_says(device):
    def unique(x):
        values, inverse, counts = x.unique(return_inverse=True, return_counts=True)
        runs = x.unique_consecutive(return_counts=True)
        return values, inverse + 1, counts * 2, runs, x.unique(dim=0)

    calls = [torch.randint(3, (n, 2)).float() for n in (9, 70)]
    check(unique, *calls, torch.ones(2, 2), device=device)


def test_items_as_sizes_bounds_and_scalars(device):
    def use(x, n, gain):
        count = n.item()
        torch._check(count >= 0)
        torch._check(count <= x.shape[0])
        steps = torch.arange(count, device=x.device)
        return x[:count] * gain.item(), x.topk(count)[0], steps, x.new_ones(count, 2), count + 1

    calls = [(torch.randn(8), torch.tensor(n), torch.tensor(n / 4)) for n in (3, 0, 1, 8)]
    module = check(use, *calls, device=device)
    with pytest.raises(torch_kiln.InputError, match="9"):
        module(*(x.to(device) for x in (torch.randn(8), torch.tensor(9), torch.tensor(1.0))))


def test_counts_decide_lengths(device):
    def count(x):
        return x.repeat_interleave(x), x.bincount(), x.bincount(x * 0.5, minlength=4)

    calls = torch.tensor([3, 0, 7, 3]), torch.tensor([0, 0, 0]), torch.tensor([1])
    check(count, *calls, device=device)


def test_a_maximum_of_nothing_is_an_error_as_in_eager(device):
    def largest(x):
        chosen = x[x > 0]
        torch._check(chosen.shape[0] > 0)
        return chosen.max()

    module = compiled(largest, torch.randn(9), device=device)
    with pytest.raises(torch_kiln.InputError):
        module(-torch.rand(9, device=device))


def test_python_numbers_are_returned_with_their_types(device):
    def numbers(x):
        return x.sum().item(), (x.sum() > 0).item(), x.argmax().item(), x.shape[0] / 2, x + 1

    check(numbers, torch.tensor([1.0, 2, 3]), torch.tensor([-1.0, -2.5]), device=device)


def test_a_part_of_a_concat_may_be_made_before_its_size_is_read(device):
    def joined(x, w):
        high, product = x[x > 1], (x @ w).flatten()
        low = x[x < -1]
        return torch.cat([high, low]), torch.cat([product, low]) * 2, high[:, None] * low, product

    check(joined, (torch.randn(7, 8), torch.randn(8, 8)), device=device)


def test_a_slice_from_a_position_in_the_data(device):
    def from_peak(x):
        return x[:, x[0].argmax().item() :] * 2

    check(from_peak, torch.randn(3, 8), torch.randn(3, 8), device=device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[: (x > 0).sum()] * 2,
        lambda x: (found := x.round().unique(return_inverse=True))[0][found[1]],
    ],
    ids=["tensor as a bound", "inverse as an index"],
)
def test_a_module_compiles_where_plain_export_fails(function, device):
    x = torch.randn(9, device=device)
    module = torch_kiln.compile(
        Function(function), inputs=[x], device=device, require_full_compilation=True
    )
    assert_same([module(x), module(x - 1)], [function(x), function(x - 1)])


def test_a_bound_on_a_size_may_exceed_64_bits(device):
    def mask_twice(x):
        kept = x[x > -1]
        doubled = torch.cat([kept, kept])
        return doubled[doubled > 0]

    check(mask_twice, torch.randn(7), torch.randn(12), device=device)
