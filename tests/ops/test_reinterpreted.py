"""Memory that is seen as two dtypes, and written through either."""

import pytest
import torch

from whole_modules import check_whole


def clears_signs(x):
    y = x * 2
    y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
    return y


def reads_after_a_write(x):
    y = x + 1
    bits = y.view(torch.int32)
    before = bits.clone()
    y[0] = 3
    return before, bits


def writes_single_bytes(x):
    y = x.clone()
    low, pairs = y.view(torch.uint8), y.view(torch.int64)
    low[:, ::4] = 7
    y[:, 1] = -1
    pairs[-1:, 1] += 1
    return y, low, pairs


def writes_through_a_chain(x):
    y = x.clone()
    halves = y[:, 2:].view(torch.int32).view(torch.int16)
    halves[:, 0] = 5
    return y, halves


def keeps_the_bits_of_other_elements(x):
    packed = (x > 0).int() * -3  # As floats these are NaN, and as bools more than 1.
    packed.view(torch.bfloat16)[:, 0] = 1.5
    packed.view(torch.bool)[:, 5] = True
    return packed


def rounds_before_it_shows_bits(x):
    return (x.bfloat16() * 1.37).view(torch.int16)


@pytest.mark.parametrize(
    "function",
    [
        clears_signs,
        reads_after_a_write,
        writes_single_bytes,
        writes_through_a_chain,
        keeps_the_bits_of_other_elements,
        rounds_before_it_shows_bits,
    ],
)
def test_both_views_agree(function, device):
    check_whole(function, torch.randn(3, 4), torch.randn(1, 4), torch.randn(9, 4), device=device)


def test_a_write_reaches_the_input(device):
    def flip_signs(x):
        x.view(torch.int32).bitwise_xor_(-(2**31))
        return x + 1

    x = torch.randn(5, device=device)
    fast, given = check_whole(flip_signs, x, device=device), x.clone()
    fast(given)
    assert torch.equal(given, -x)
