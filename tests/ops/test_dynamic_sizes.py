"""Sizes that each call chooses. `python tests/ops conformance --dynamic` tries every op."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_kiln
from comparing import Function, assert_same
from torch_kiln._pytorch.guards import noting_questions

from .checking import assert_matches, check, compiled


@pytest.mark.parametrize("factor", [0.5, 0.7])
def test_a_size_that_tracing_fixed_through_a_float_is_checked(factor, device):
    def head(x):
        return x[: int(x.shape[0] * factor)] + 1

    same, other = (10, 11), 20
    module = compiled(head, *map(torch.randn, same), device=device)
    assert_matches(module, head, list(map(torch.randn, same)), device)
    with pytest.raises(torch_kiln.InputError, match="traced assuming"):
        module(torch.randn(other, device=device))


@pytest.mark.parametrize("end", [lambda x, y: 5, lambda x, y: y.shape[0]], ids=["fixed", "other"])
def test_a_size_that_tracing_took_as_unclamped_is_checked(end, device):
    def mean_of_first(x, y):
        part = x.flatten()[: end(x, y)]
        return part.sum() / part.shape[0] + y

    calls = [(torch.randn(n, n + 1), torch.randn(m)) for n, m in ((5, 7), (3, 4))]
    module = compiled(mean_of_first, *calls, device=device)
    assert_matches(module, mean_of_first, calls, device)
    with pytest.raises(torch_kiln.InputError, match="traced assuming"):
        module(torch.randn(2, 2, device=device), torch.randn(6, device=device))


def test_a_size_that_the_model_did_not_read_may_differ_from_the_traced_one(device):
    def crop_and_pool(x):
        return x[..., : x.shape[2]] + 1, F.max_pool2d(x, 2, 2, 1, ceil_mode=True)

    calls = (torch.randn(1, 2, *size) for size in ((10, 12), (9, 9), (11, 6)))
    check(crop_and_pool, *calls, device=device)


def test_arithmetic_on_sizes(device):
    def compute(x):
        rows, columns = x.shape
        part = x[: round(rows * 0.7), : torch.sym_int(columns * 0.6)]
        return part * columns**-0.5, F.pad(x, (0, -columns % 4)), x.roll(rows, 1), rows * columns

    check(compute, torch.randn(8, 6), torch.randn(11, 20), torch.randn(5, 3), device=device)


def test_roots_of_sizes_are_pythons(device):
    def roots(x):
        n = x.shape[0]
        return [torch.sym_int(r) for r in (n**0.5, n ** (1 / 3), n**0.25)]

    powers = {n**k for n in range(2, 33) for k in (2, 3, 4)}
    check(roots, *(torch.zeros(n) for n in (10, *powers)), device=device)


def test_powers_and_logarithms_in_float64_are_right_to_the_last_bit(device):
    def compute(x, exponents):
        return x[:, None] ** exponents, x.log2()

    special = [0.0, -0.0, -1, -2, 1e308, math.inf, -math.inf, math.nan]
    x = torch.tensor([*range(1, 24), *special], dtype=torch.float64)
    exponents = torch.tensor([0.5, -0.5, 3, -1, *special], dtype=torch.float64)
    module = compiled(compute, (x, exponents), device=device)
    powers, logarithms = (y.cpu() for y in module(x.to(device), exponents.to(device)))
    assert_same((powers, logarithms), compute(x, exponents))
    assert powers[:23, :4].tolist() == [[n**e for e in (0.5, -0.5, 3, -1)] for n in range(1, 24)]
    assert logarithms[:23].tolist() == [math.log2(n) for n in range(1, 24)]


def test_bits_and_negative_divisors_of_sizes(device):
    def compute(x):
        a, b = x.shape
        bits = a & 1, a & 6, a & -4, -a & 11, a | 5, a & b, a | b
        return x + 1, *bits, (a % -4) << 3, (b // (a - 20)) << 1

    check(compute, *map(torch.randn, ((7, 10), (12, 5), (18, 3), (2, 15))), device=device)


def test_resizing_by_any_factor(device):
    def resize(x):
        modes = ("nearest", "bicubic", "area")
        return [F.interpolate(x, scale_factor=s, mode=mode) for s in (0.7, 1.5) for mode in modes]

    check(resize, torch.randn(1, 2, 10, 12), torch.randn(1, 2, 17, 7), device=device)


def test_a_factor_that_leaves_the_size_as_it_is(device):
    def resize(x):
        ways = [(x, "nearest", 1.09), (x, "nearest", (1.09, 1.5)), (x, "bilinear", 1.09)]
        ways += [(x[:, :, 0], "linear", 1.09), (x[:, :, None], "trilinear", 1.09)]
        if device == "cuda":  # Eager's CPU kernels differ here.
            ways += [
                (x, "nearest-exact", 1.09),
                (x, "bicubic", 1.09),
                (x[:, :, 0], "nearest", 1.09),
            ]
            ways += [(x, "bilinear", (1.09, 1.5))]
        return [F.interpolate(y, scale_factor=factor, mode=mode) for y, mode, factor in ways]

    check(resize, torch.randn(1, 2, 10, 9), device=device)
    check(
        lambda x: resize(x)[:4], torch.randn(1, 2, 30, 20), torch.randn(1, 2, 10, 9), device=device
    )


def test_resizing_sets_no_bound_on_channels():
    def resize(x):
        return [F.interpolate(x, size=(5, 5), mode=mode) for mode in ("nearest", "bilinear")]

    with FakeTensorMode():
        x = torch.empty(1, 2, 9, 9, device="cuda")
    with noting_questions():
        shapes = ({1: torch.export.Dim.DYNAMIC(max=50)},)
        program = torch.export.export(Function(resize), (x,), dynamic_shapes=(shapes,))
    assert [each.upper for each in program.range_constraints.values()] == [50]


def test_a_contraction_over_sizes_that_may_be_one(device):
    def contract(a, b):
        return torch.tensordot(a, b, ([0, 2], [1, 0]))

    calls = [(torch.randn(k, n, 3), torch.randn(3, k, 1)) for k, n in ((4, 5), (1, 1))]
    check(contract, *calls, device=device)


def test_a_size_is_not_solved_from_a_minimum(device):
    def between_fallbacks(x):
        return torch.linalg.qr(x)[1].abs().sum() * x

    x = torch.randn(5, 3, device=device)
    shapes = (({0: torch.export.Dim.AUTO},),)
    exported = torch.export.export(Function(between_fallbacks), (x,), dynamic_shapes=shapes)
    module = torch_kiln.dynamo.compile(exported, min_block_size=1, device=device)
    assert_same(module(x), between_fallbacks(x))


def test_a_derived_size_that_is_one_broadcasts(device):
    def add_steps(x):
        return x + x[:2].diff(dim=0), x[:2][1:].expand(3, -1)

    check(add_steps, torch.randn(4, 3), torch.randn(7, 3), device=device)
