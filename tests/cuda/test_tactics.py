"""Forces every kernel variant, each on one of a set of awkward problems, against the oracle."""

import collections
import functools
import itertools
import os
import random
import re

import pytest
import torch
from ir_cases import DTYPES, EMULATES_HOPPER, Case, among, on_gpu, proposed_tactics, two_of_four
from test_portable import attention

from torch_kiln import _core

__test__ = torch.cuda.is_available() or EMULATES_HOPPER
pytestmark = on_gpu

# How many of its problem's variants each test forces. None has more than 1000. By default, each
# variant is forced on at least one problem.
MOST = int(os.environ.get("KILN_TEST_VARIANTS", "0"))
AT_LEAST = 24
# Forces only those with this in their names.
ONLY = os.environ.get("KILN_TEST_TACTICS", "")


def matmul(dtype, batch, m, n, k, affine, tail=None, shared=False):
    g = Case()
    attributes = "tf32" * (dtype == "f32")
    x = g.input(dtype, [batch, m, k])
    w = g.input(dtype, [batch, n, k]) if batch > 1 else g.weight(dtype, [1, n, k])
    if shared:
        x = g.spread(g.input(dtype, [1, m, k]), [batch, m, k])
    y = g.matmul(x, w, affine, attributes, dtype="f32" if tail == "wide" else None)
    if tail == "residual":
        y = g.cast(g.map("add", g.map("abs", y), g.input(dtype, y.shape)), dtype)
    if tail == "gate":
        y = g.cast(
            g.map("mul", y, g.map("abs", g.matmul(x, g.weight(dtype, w.shape), affine))), dtype
        )
    return g.output(g.permute(y, [0, 2, 1]) if tail == "transpose" else y)


def conv(dtype, x, w, affine=1, residual=False, **window):
    g = Case()
    attributes = "tf32" * (dtype == "f32")
    y = g.conv(
        g.input(dtype, x), g.weight(dtype, w), affine=affine, attributes=attributes, **window
    )
    if residual:
        y = g.cast(g.map("add", g.map("abs", y), g.input(dtype, y.shape)), dtype)
    return g.output(y)


def every_code(dtype, code, rows):
    """Each row of the result is a column of the decoded weights, which hold all finite codes."""
    g = Case()
    bits = torch.arange(256 * 256).view(1, 256, 256).add(torch.arange(256)[:, None]).byte()
    if code == "e4m3":
        bits[bits % 128 == 127] = 0
    w = g.weight(code, bits.shape, lambda _: bits.view(DTYPES[code]))
    depth = 512 if code == "u8" else 256
    x = g.input(dtype, [1, rows, depth], lambda shape: torch.eye(rows, depth)[None])
    return g.output(g.node("matmul", [x, w], "f32", [1, rows, 256]))


def coded(dtype, m, n, k, code, group=0, terms=1):
    g = Case()
    y = g.decoding(g.input(dtype, [1, m, k]), n, code, group, terms)
    return g.output(g.map("add", y, g.input(dtype, y.shape)))


def eight_bit(code, x, w, result, attributes="", **window):
    """With a residual of codes, and a result that is quantized again."""
    g = Case()
    x, w = g.input(code, x), g.weight(code, w)
    product = g.conv if len(x.shape) == 4 else g.matmul
    y = product(x, w, affine=2, attributes=attributes, dtype=result, **window)
    if result == "i32":
        return g.output(y)
    total = g.map("add", y, g.cast(g.input(code, y.shape), "f32"))
    return g.output(g.quantize(g.map("mul", total, g.constant(1.5, total)), code))


def sparse(dtype, x, w, **window):
    g = Case()
    product = g.conv if len(x) == 4 else g.matmul
    x, w = g.input(dtype, x), g.weight(dtype, w, two_of_four)
    return g.output(product(x, w, affine=1, attributes="sparse", **window))


def reduction(shape, axes, fn="add"):
    g = Case()
    x = g.input("f16", shape)
    total = g.reduce(fn, x, axes)
    return g.output(total if "arg" in fn else g.map("sub", x, g.spread(total, shape)))


def scan(shape):
    g = Case()
    return g.output(g.node("scan", [g.input("i32", shape)], "i32", shape, "fn=add axes=[1]"))


def attend(*arguments):
    return attention(Case(), *arguments)


SMALL = [
    (matmul, "f16", 1, 129, 264, 1536, 2, "residual"),
    (matmul, "bf16", 1, 1, 1000, 3072, 1),
    (matmul, "f16", 1, 67, 131, 1496, 1, "transpose"),
    (matmul, "bf16", 1, 41, 200, 1536, 1, "gate"),
    (matmul, "f32", 1, 97, 76, 772, 2, "residual"),
    (matmul, "f16", 3, 65, 72, 768, 0, "wide"),
    (matmul, "f16", 2, 31, 40, 200, 0, None, True),
    (matmul, "f16", 1, 3, 50, 22, 2, "residual"),
    (matmul, "bf16", 1, 2, 64, 520, 1, "gate"),
    (matmul, "f64", 2, 131, 67, 53, 1),
    (conv, "f16", [3, 13, 11, 256], [136, 3, 3, 256], 2, True, {"padding": 1}),
    (conv, "bf16", [2, 17, 19, 72], [24, 2, 3, 72], 1, False, {"stride": (2, 3), "dilation": 2}),
    (conv, "f32", [1, 23, 9, 128], [50, 3, 3, 128], 1, True, {"stride": 2, "padding": (2, 1)}),
    (conv, "f16", [2, 9, 9, 256], [88, 3, 3, 128], 1, False, {"padding": 1}),
    (conv, "f16", [2, 37, 21, 96], [120, 3, 3, 32], 1, True, {"padding": 2, "dilation": 2}),
    (conv, "bf16", [3, 16, 24, 384], [72, 3, 3, 384], 1, True, {"padding": 1}),
    (conv, "f16", [2, 1501, 80], [72, 3, 80], 1, False, {"stride": 2, "padding": 1}),
    (conv, "f16", [2, 29, 31, 48], [48, 5, 5, 1], 2, False, {"padding": 2}),
    (conv, "f16", [2, 29, 31, 48], [48, 3, 3, 1], 2, True, {"stride": 2, "padding": 1}),
    (coded, "bf16", 1, 1000, 3072, "u8", 64),
    (coded, "f16", 13, 203, 1056, "u8", 32, 2),
    (coded, "bf16", 3, 131, 1040, "i8"),
    (coded, "f16", 37, 72, 512, "i8", 128),
    (coded, "bf16", 2, 264, 784, "e4m3"),
    (coded, "f16", 301, 136, 256, "e4m3"),
    (coded, "bf16", 131, 200, 2880, "u8", 96, 2),
    (coded, "bf16", 50, 72, 3328, "i8", 32, 2),
    (eight_bit, "i8", [1, 129, 1552], [1, 264, 1552], "f16"),
    (eight_bit, "i8", [2, 67, 768], [2, 131, 768], "i32"),
    (eight_bit, "e4m3", [1, 41, 3072], [1, 200, 3072], "f32", "wide"),
    (eight_bit, "i8", [3, 13, 11, 256], [136, 3, 3, 256], "f32", {"stride": 2, "padding": 1}),
    (eight_bit, "e4m3", [2, 17, 19, 144], [72, 3, 3, 144], "f16", {"padding": 1}),
    (sparse, "bf16", [1, 301, 1024], [1, 272, 1024]),
    (sparse, "f16", [3, 13, 11, 128], [80, 3, 3, 128], {"padding": 1}),
    (attend, "f16", (3, 3), 197, 197, 64, None, False),
    (attend, "bf16", (4, 2), 301, 301, 64, None, True),
    (attend, "bf16", (8, 2), 1, 1031, 128, "padding", False),
    (attend, "f16", (2, 2), 259, 389, 128, "padding", True),
    (attend, "f16", (2, 1), 131, 77, 64, "f16", False),
    (attend, "f16", (2, 2), 67, 259, 40, "sparse", False),
    (attend, "f16", (1, 1), 35, 135, 256, "f32", True),
    (reduction, [37, 776], [1]),
    (reduction, [3, 20011], [1], "max"),
    (reduction, [5, 203, 24], [1]),
    (reduction, [2, 1031, 12], [1], "argmax"),
    (reduction, [70, 1032], [1], "argmin"),
    (scan, [3, 4099, 1]),
    (scan, [2, 131, 37]),
]
# With several tiles for each block.
LARGE = [
    (matmul, "f16", 1, 9001, 1032, 328, 2, "residual"),
    (matmul, "bf16", 1, 700, 8200, 192, 0, "gate"),
    (matmul, "f32", 1, 20011, 264, 40, 1),
    (conv, "f16", [5, 101, 83, 64], [64, 3, 3, 64], 2, True, {"padding": 1}),
    (conv, "bf16", [2, 131, 157, 40], [12, 3, 3, 40], 1, False, {"padding": 1}),
    (conv, "f32", [1, 67, 70, 72], [136, 3, 3, 72], 1, True, {"padding": 1}),
    (conv, "f16", [2, 45, 50, 192], [200, 5, 3, 192], 0, False, {"padding": (1, 2)}),
    (conv, "f16", [3, 225, 223, 3], [64, 7, 7, 3], 2, False, {"stride": 2, "padding": 3}),
    (conv, "f32", [2, 4001, 1], [200, 10, 1], 1, True, {"stride": 5}),
    (coded, "bf16", 9, 40008, 768, "u8", 32),
    (eight_bit, "e4m3", [1, 9001, 336], [1, 1032, 336], "bf16"),
    (eight_bit, "i8", [5, 101, 83, 64], [64, 3, 3, 64], "f16", {"padding": 1}),
    (attend, "bf16", (2, 2), 523, 1301, 80, None, False),
]
PROBLEMS = SMALL + LARGE


def make(problem):
    build, *arguments = problem
    window = arguments.pop() if isinstance(arguments[-1], dict) else {}
    return build(*arguments, **window)


def variants(case):
    """One tactic's name for each distinct kernel, with a random choice of its run-time settings."""
    names = proposed_tactics(case)
    random.Random(0).shuffle(names)
    names = [name for name in names if ONLY in name]
    # Each combination of features comes once before any comes twice.
    by_features = {}
    for code, name in {name.split("; ")[0]: name for name in names}.items():
        by_features.setdefault(re.sub(r"\d+", "", code), []).append(name)
    return [name for turn in itertools.zip_longest(*by_features.values()) for name in turn if name]


@functools.cache
def shares():
    """Deals each variant to the least busy of the problems that have it, the rarest first."""
    offers = collections.defaultdict(dict)
    with torch.random.fork_rng([]):
        for number, problem in enumerate(PROBLEMS):
            for name in variants(make(problem)):
                offers[name.split("; ")[0]][number] = name
    dealt = [[] for _ in PROBLEMS]
    for offer in sorted(offers.values(), key=len):
        number = min(offer, key=lambda number: len(dealt[number]))
        dealt[number].append(offer[number])
    return dealt


@pytest.mark.parametrize(
    "problem", PROBLEMS, ids=lambda p: f"{'large ' * (p in LARGE)}{p[0].__name__}{p[1:]}"
)
def test_every_variant(problem):
    case = make(problem)
    own = [] if MOST else shares()[PROBLEMS.index(problem)]
    names = list(dict.fromkeys(own + variants(case)))
    wrong = []
    for name in names[: MOST or max(len(own), AT_LEAST)]:
        print(name)  # Shows which one it was if the GPU faults.
        try:
            case.check(exact=problem[0] is not attend, family=name)
        except AssertionError as error:
            wrong.append(f"{name}: {str(error)[:200]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("level", [0, 3])
def test_steps_that_run_side_by_side_wait_for_what_they_read(level):
    g = Case()
    x = g.input("f16", [2, 14, 14, 64])
    weight = lambda taps: g.weight("f16", [64, taps, taps, 64], among([-1, 1] + [0] * 30))
    for _ in range(4):
        a, b, c = (g.conv(x, weight(taps), padding=taps // 2) for taps in (5, 1, 3))
        total = g.map("add", g.conv(a, weight(1)), g.map("sub", g.conv(b, weight(3), padding=1), c))
        bounded = g.map("min", g.map("max", total, g.constant(-2, total)), g.constant(2, total))
        x = g.cast(bounded, "f16")
    assert any(step["overtakes"] for step in _core.text.plan(g.output(x).graph().text())["steps"])
    g.check(*[{}] * 10, optimization_level=level)


def test_a_chain_of_steps_of_few_rows_is_tuned_as_a_whole():
    g = Case()
    x = g.input("f16", [1, 2, 256])
    for columns in [512, 384, 256] * 5:
        y = g.matmul(x, g.weight("f16", [1, columns, x.shape[2]], among([-1, 1] + [0] * 30)))
        x = g.cast(g.map("min", y, g.constant(2, y)), "f16")
    g.output(x).check(optimization_level=3)


def test_graphs_are_patched_for_new_sizes():
    g = Case(m=(1, 128, 1000))
    y = g.matmul(g.input("f16", [1, "m", 64]), g.weight("f16", [1, 72, 64]), affine=1)
    g.output(g.reduce("max", y, [2]))
    # More sizes than an engine keeps graphs for, each often enough to get one.
    g.check(*({"m": m} for m in range(100, 180) for _ in range(2)))


def test_dynamic_rows_and_images():
    g = Case(m=(0, 128, 20000), n=(1, 2, 8), h=(1, 32, 200))
    g.output(g.matmul(g.input("f16", [1, "m", 256]), g.weight("f16", [1, 200, 256]), affine=1))
    g.output(g.conv(g.input("bf16", ["n", "h", 37, 64]), g.weight("bf16", [72, 3, 3, 64]), 2, 1))
    sizes = [(128, 2, 32), (0, 1, 1), (1, 1, 2), (19999, 8, 199), (777, 3, 14)]
    g.check(*(dict(zip("mnh", each)) for each in sizes), optimization_level=1)
