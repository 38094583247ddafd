"""Hopper's convolutions of narrow lines, and the forms of the others that large problems take."""

import math

import pytest
from ir_cases import EMULATED, IS_HOPPER, among, on_gpu, variants
from problems import conv, line_pair

rarely_infinite = among([math.inf, -math.inf, math.nan] + [0, 0, 1, -1] * 5000)

# Each with a part of the name of the tactic to force.
CASES = {
    "line of 64": (lambda: conv("f16", [2, 300, 64], [64, 3, 64], 2, True, padding=1), "line 4x"),
    "line of 32": (
        lambda: conv("bf16", [2, 402, 32], [20, 5, 32], dilation=3, padding=4),
        "line 6x",
    ),
    "line of 16": (lambda: conv("f16", [1, 1100, 16], [16, 4, 16], dilation=5), "line 4x"),
    "pair of 64": (lambda: line_pair("f16", [2, 270, 64], (3, 2, 2), (2, 1, 0)), "line pair 6x"),
    "pair of 32": (lambda: line_pair("bf16", [1, 530, 32], (3, 5, 5), (3, 3, 2)), "line pair 4x"),
    "pair of 16": (
        lambda: line_pair("f16", [2, 600, 16], (2, 3, 1), (3, 1, 1), 11),
        "line pair 4x",
    ),
    "pair, many tiles": (
        lambda: line_pair("f16", [900, 4, 16], (2, 1, 1), (2, 1, 0)),
        "line pair 4x",
    ),
    "pair, not finite": (
        lambda: line_pair("f16", [1, 600, 32], (3, 3, 3), (2, 1, 1), fill=rarely_infinite),
        "line pair 4x",
    ),
    "whole cache lines": (
        lambda: conv("f16", [2, 131, 72], [72, 3, 72], 2, True, padding=1),
        "200x128 swap pair depth",
    ),
    "multicast": (
        lambda: conv("f16", [67, 3, 2, 136], [8, 2, 2, 136], 1, True),
        "halo 128x128 teams twins",
    ),
    "stem": (lambda: conv("f16", [2, 9, 21, 3], [60, 3, 3, 3], 2, True, padding=1), "direct"),
}

if IS_HOPPER:
    pytestmark = on_gpu

    @pytest.mark.parametrize("name", CASES)
    def test_kernel(name):
        build, part = CASES[name]
        case = build()
        case.check(family=next(each for each in variants(case) if part in each))

    def test_pairs_of_any_length():
        case = line_pair("f16", ["n", "2*m", 32], (3, 3, 3), (5, 1, 2), n=(0, 2, 3), m=(1, 99, 400))
        sizes = [(2, 99), (0, 5), (3, 1), (1, 257)]
        case.check(*(dict(zip("nm", each)) for each in sizes), family="line pair")

elif not EMULATED:

    def test_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__)
