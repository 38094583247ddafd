"""Index algebra against brute force. Expressions go in and come out as IR text."""

from __future__ import annotations

import functools
import math
import random
import re

import numpy as np
import pytest

from torch_kiln import _core

SYMBOLS = "symbol b min=1 max=6 hint=2\nsymbol s min=1 hint=5\nsymbol h min=3 hint=9\n"
SIZES = [{"b": 1, "s": 1, "h": 3}, {"b": 2, "s": 5, "h": 4}, {"b": 6, "s": 4, "h": 7}]


def index_graph(expression: str, shape: list[str]) -> str:
    return f"{SYMBOLS}%0 = index() i64[{', '.join(shape)}] index=[{expression}]\noutput %0\n"


def simplified(expression: str, shape: list[str]) -> str:
    text = _core.text.canonical(index_graph(expression, shape))
    return re.search(r"(?:index=\[|value=)([^\]\n]*)", text)[1]


def evaluate(expression: str, shape: list[str], sizes: dict[str, int]) -> np.ndarray:
    extents = [eval(size.replace("/", "//"), dict(sizes)) for size in shape]
    names = {f"i{k}": axis for k, axis in enumerate(np.indices(extents))}
    names |= {"min": np.minimum, "max": np.maximum, **sizes}
    return np.broadcast_to(eval(expression.replace("/", "//"), names), extents)


def random_expression(rng: random.Random, rank: int, depth: int) -> str:
    if depth == 0:
        leaves = [f"i{k}" for k in range(rank)] * 3 + ["b", "s", "h", str(rng.randint(-9, 9))]
        return rng.choice(leaves)
    a, b = (random_expression(rng, rank, rng.randrange(depth)) for _ in range(2))
    divisor = rng.choice(["2", "3", "4", "6", "8", "12", "s", "b*s", "2*s", "h-2", "(h+1)/2", "-3"])
    forms = [f"{a} + {b}", f"{a} - {b}", f"{a}*({divisor}) + {b}", f"min({a}, {b})"]
    forms += [f"max({a}, {b})", f"{a}*{b}", *[f"{a}/({divisor})", f"{a}%({divisor})"] * 3]
    return f"({rng.choice(forms)})"


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_ranges_agree_with_brute_force(seed: int) -> None:
    rng = random.Random(seed)
    for _ in range(500):
        shape = rng.choices(["2", "3", "4", "12", "s", "b*s", "4*s", "h-2", "(h+1)/2"], k=2)
        expression = random_expression(rng, 2, 5)
        result = simplified(expression, shape)
        low, high = -math.inf, math.inf
        if re.search("[a-z]", result):
            low, high = _core.text.range_of_index(index_graph(expression, shape))
        for sizes in SIZES:
            expected = evaluate(expression, shape, sizes)
            assert np.array_equal(evaluate(result, shape, sizes), expected), (expression, shape)
            assert low <= expected.min() and expected.max() <= high, (expression, shape)


def digits(offset: str, sizes: list[str]) -> list[str]:
    result = []
    for size in reversed(sizes[1:]):
        result.append(f"({offset})%({size})")
        offset = f"({offset})/({size})"
    return [offset, *reversed(result)]


def flatten(index: list[str], sizes: list[str]) -> str:
    return functools.reduce(lambda a, p: f"({a})*({p[1]}) + {p[0]}", zip(index, sizes), "0")


def product(sizes: list[str]) -> str:
    return "*".join(f"({size})" for size in sizes)


def random_shuffle(rng: random.Random) -> tuple[list[str], list[int]]:
    sizes = rng.choices(["2", "3", "4", "12", "b", "s", "h-2", "(h+1)/2"], k=rng.randint(2, 4))
    return sizes, rng.sample(range(len(sizes)), len(sizes))


def shuffled(offset: str, sizes: list[str], order: list[int]) -> str:
    """Reshape to `sizes`, permute, and flatten again."""
    index = digits(offset, sizes)
    return flatten([index[k] for k in order], [sizes[k] for k in order])


def test_a_shuffle_and_its_inverse_cancel() -> None:
    rng = random.Random(0)
    for _ in range(300):
        sizes, order = random_shuffle(rng)
        inverse = [order.index(k) for k in range(len(order))]
        there = shuffled("i0", sizes, order)
        back = shuffled(there, [sizes[k] for k in order], inverse)
        assert simplified(back, [product(sizes)]) == "i0", (sizes, order)


def test_the_digits_of_a_flat_index_are_its_axes() -> None:
    rng = random.Random(1)
    for _ in range(200):
        sizes, _ = random_shuffle(rng)
        axes = [f"i{k}" for k in range(len(sizes))]
        assert [simplified(d, sizes) for d in digits(flatten(axes, sizes), sizes)] == axes, sizes


def test_invert_finds_the_element_at_each_offset() -> None:
    rng = random.Random(2)
    for _ in range(150):
        sizes, order = random_shuffle(rng)
        shape = [product(sizes)]
        offset = shuffled(rng.choice(["i0", f"{shape[0]} - 1 - i0"]), sizes, order)
        inverse = _core.text.invert_index(index_graph(offset, shape))
        assert inverse is not None, (sizes, order, offset)
        for values in SIZES[:2]:
            offsets = evaluate(offset, shape, values)
            assert np.array_equal(evaluate(inverse[0], shape, values), np.argsort(offsets))


@pytest.mark.parametrize("offset", ["2*i0 + i1", "i0", "4*i0 + i1 + 1", "4*i0 + i1/2", "i0*i1"])
def test_invert_refuses_what_is_no_bijection(offset: str) -> None:
    assert _core.text.invert_index(index_graph(offset, ["3", "4"])) is None


@pytest.mark.parametrize(
    ("expression", "shape", "expected"),
    [
        ("(h - 1)/2 + 1", [], "(h + 1)/2"),
        ("((h + 1)/2 + 1)/2", [], "(h + 3)/4"),
        ("(768*b*s)/(64*s)", [], "12*b"),
        ("min(s, 9223372036854775807)", [], "s"),
        ("min(min(s, 8), 9)", [], "min(s, 8)"),
        ("max(s - s/2, 0)", [], "-(s/2) + s"),
        ("min(i0%s, s - 1)", ["b*s"], "-(i0/s)*s + i0"),
        ("min(i0/s*12 + i1, 12*b - 1)", ["b*s", "12"], "i1 + 12*(i0/s)"),
        ("(i0*64 + i1)/(64*s)", ["b*s", "64"], "i0/s"),
        ("(i0*(h - 2) + h - 3 - i1)/(h - 2)", ["b", "h - 2"], "i0"),
        ("min(i0, s - 2)", ["s"], "min(i0, s - 2)"),
    ],
)
def test_canonical_forms(expression: str, shape: list[str], expected: str) -> None:
    forms = {expected, "min(s - 2, i0)"} if expected == "min(i0, s - 2)" else {expected}
    assert simplified(expression, shape) in forms


def test_overflow_is_an_error() -> None:
    with pytest.raises(_core.InputError, match="overflows 64 bits"):
        simplified("4611686018427387904*s*4", [])
