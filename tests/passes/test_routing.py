"""The passes that shorten the chains of small steps after a sort or a top-k."""

import pytest
import torch

from passes.building import Built


def ids(count, below=6):
    return torch.randint(below, [count])


def test_tests_on_the_positions_of_a_top_k_are_decided(device):
    def look_up(scores, table):
        chosen = scores.topk(3).indices
        rows = chosen.int().long().clamp(max=39) // 4
        return table[rows].masked_fill((chosen >= 40)[..., None], 0)

    b = Built(look_up, torch.randn(5, 40), torch.randn(10, 8), device=device).agrees()
    assert not any(b.nodes(op) for op in ("select", "lt", "le", "min", "rem", "div"))
    assert not any("i32" in line for line in b.nodes("cast"))


def test_tests_that_positions_can_fail_stay(device):
    def look_up(scores, table):
        chosen = scores.topk(39).indices
        return table[chosen.clamp(max=38) - 1].masked_fill((chosen >= 39)[..., None], 0)

    b = Built(look_up, torch.randn(5, 40), torch.randn(39, 8), device=device).agrees()
    assert all(b.nodes(op) for op in ("select", "lt", "le", "min"))


@pytest.mark.parametrize(
    "function",
    [
        lambda p: p.to(torch.int8) * 4 < 0,  # It wraps.
        lambda p: p.bool().long() < 1,
        lambda p: (p - 20) // 3 + (p - 20) % 3,
        lambda p: (p.to(torch.uint8) - 1) > 200,
    ],
)
def test_positions_that_wrap_or_turn_negative(function, device):
    Built(lambda x: function(x.argsort()), torch.randn(40), device=device).agrees()


def counts(x, bins=9):
    return (x[:, None] == torch.arange(bins, device=x.device)).sum(0)


def test_the_running_sum_of_a_histogram_is_one_count(device):
    b = Built(lambda x: counts(x).cumsum(0), ids(50, 14) - 2, device=device).agrees()
    assert b.steps == ["loop"]


@pytest.mark.parametrize("change", [lambda n: n[1:], lambda n: n.flip(0), lambda n: n.bool()])
def test_other_running_sums_stay(change, device):
    b = Built(lambda x: change(counts(x)).cumsum(0), ids(50), device=device).agrees()
    assert "scan" in b.steps


def test_a_count_needs_no_sort(device):
    b = Built(lambda x: counts(x.sort().values), ids(50), device=device).agrees()
    assert not b.nodes("sort")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.sort().values * x).sum(),
        lambda x: (x.sort().values * x[x.argsort(descending=True)]).sum(),
        lambda x: x.topk(40).values.sum(),
    ],
)
def test_a_sum_that_depends_on_the_order_keeps_its_sort(function, device):
    assert Built(function, ids(50), device=device).agrees().nodes("sort")


def by_scatter(order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return inverse


@pytest.mark.parametrize("invert", [by_scatter, torch.argsort])
@pytest.mark.parametrize("count", [7, 50])
def test_what_is_sorted_only_to_be_put_back_stays_in_place(count, invert, device):
    def weigh(keys, weights, y):
        order = keys.argsort(stable=True)
        return (y * weights[order, None])[invert(order)]

    b = Built(weigh, ids(count), torch.randn(count), torch.randn(count, 8), device=device).agrees()
    assert len(b.nodes("gather")) == 1
    assert len(b.nodes("sort")) == len(b.nodes("scatter")) == (count > 32)


def test_the_order_of_another_sort_is_not_undone(device):
    def weigh(keys, weights, y):
        return (y * weights[weights.argsort(), None])[by_scatter(keys.argsort(stable=True))]

    b = Built(weigh, ids(50), torch.randn(50), torch.randn(50, 8), device=device).agrees()
    assert len(b.nodes("gather")) == 2
