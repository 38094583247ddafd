"""Forces every kernel variant, each on one of a set of awkward problems, against the oracle."""

import collections
import functools
import os
import re

import pytest
import torch
from ir_cases import EMULATES_HOPPER, Case, among, on_gpu, variants
from problems import (
    attend,
    conv,
    depth_major,
    eight_bit,
    float32,
    grouped,
    inverted,
    matmul,
    quantized_experts,
    reduction,
    scan,
    sparse,
    top_k,
    weight_only,
)

from torch_kiln import _core

__test__ = torch.cuda.is_available() or EMULATES_HOPPER
pytestmark = on_gpu

# How many of its problem's variants each test forces. None has more than 1000. By default, each
# variant is forced on at least one problem.
MOST = int(os.environ.get("KILN_TEST_VARIANTS", "0"))
AT_LEAST = 24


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
    (grouped, "bf16", 5, 301, 272, 200, "gate"),
    (grouped, "f16", 67, 8, 131, 520, "routed"),
    (depth_major, "bf16", 5, 301, 200, 328),
    (quantized_experts, "bf16", 5, 301, 144, 768, "u8", 64, 1, "gate"),
    (quantized_experts, "f16", 19, 8, 131, 288, "i8", 32, 2),
    (float32, matmul, 1, 131, 172, 772, 2, "residual"),
    (float32, matmul, 3, 41, 48, 136, 1),
    (float32, grouped, 5, 301, 272, 200, "gate"),
    (float32, conv, [2, 13, 11, 16], [50, 3, 3, 16], 1, True, {"stride": 2, "padding": (2, 1)}),
    (top_k, "f16", [3, 131, 2], 9),
    (top_k, "i64", [1, 1031, 1], 1031),
    (conv, "f16", [3, 13, 11, 256], [136, 3, 3, 256], 2, True, {"padding": 1}),
    (conv, "bf16", [2, 17, 19, 72], [24, 2, 3, 72], 1, False, {"stride": (2, 3), "dilation": 2}),
    (conv, "f32", [1, 23, 9, 128], [50, 3, 3, 128], 1, True, {"stride": 2, "padding": (2, 1)}),
    (conv, "f16", [2, 9, 9, 256], [88, 3, 3, 128], 1, False, {"padding": 1}),
    (conv, "f16", [2, 37, 21, 96], [120, 3, 3, 32], 1, True, {"padding": 2, "dilation": 2}),
    (conv, "bf16", [3, 16, 24, 384], [72, 3, 3, 384], 1, True, {"padding": 1}),
    (conv, "f16", [2, 1501, 80], [72, 3, 80], 1, False, {"stride": 2, "padding": 1}),
    (conv, "f16", [3, 777, 32], [40, 11, 32], 1, True, {"padding": 25, "dilation": 5}),
    (conv, "bf16", [2, 301, 144], [96, 36, 48], 1, False, {"padding": 18}),
    (conv, "f16", [2, 5, 17, 11, 72], [40, 3, 3, 3, 72], 2, True, {"padding": 1}),
    (conv, "bf16", [2, 7, 19, 21, 8], [24, 3, 3, 3, 8], 1, False, {"stride": 2, "padding": 1}),
    (conv, "f16", [2, 29, 31, 48], [48, 5, 5, 1], 2, False, {"padding": 2}),
    (conv, "f16", [2, 29, 31, 48], [48, 3, 3, 1], 2, True, {"stride": 2, "padding": 1}),
    (inverted, "f16", [3, 14, 14, 24], 72, 5, 1, "pools"),
    (inverted, "bf16", [2, 19, 23, 48], 136, 3, 2, "projects"),
    (weight_only, "bf16", 1, 1000, 3072, "u8", 64),
    (weight_only, "f16", 13, 203, 1056, "u8", 32, 2),
    (weight_only, "bf16", 3, 131, 1040, "i8"),
    (weight_only, "f16", 37, 72, 512, "i8", 128),
    (weight_only, "bf16", 2, 264, 784, "e4m3"),
    (weight_only, "f16", 301, 136, 256, "e4m3"),
    (weight_only, "bf16", 131, 200, 2880, "u8", 96, 2),
    (weight_only, "bf16", 50, 72, 3328, "i8", 32, 2),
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
    (attend, "bf16", (2, 1), 203, 523, 64, "window", False, "cap=3.0"),
    (attend, "f16", (1, 1), 197, 517, 128, "packed", True, "sinks"),
    (attend, "f16", (2, 2), 70, 600, 24, "packed floats", False, "spelled cap=5.0 sinks"),
    (attend, "f32", (2, 1), 67, 131, 40, "padding", True),
    (attend, "f32", (4, 1), 2, 300, 128, None, False, "cap=3.0 sinks"),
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
    (float32, matmul, 1, 9001, 520, 104, 1, "residual"),
    (matmul, "f16", 1, 5903, 136, 180, 1, "residual"),  # Its rows get a pitch.
    (grouped, "bf16", 37, 1501, 1040, 128, "gate"),
    (conv, "f16", [5, 101, 83, 64], [64, 3, 3, 64], 2, True, {"padding": 1}),
    (conv, "bf16", [2, 131, 157, 40], [12, 3, 3, 40], 1, False, {"padding": 1}),
    (conv, "f32", [1, 67, 70, 72], [136, 3, 3, 72], 1, True, {"padding": 1}),
    (conv, "f16", [2, 45, 50, 192], [200, 5, 3, 192], 0, False, {"padding": (1, 2)}),
    (conv, "f16", [3, 225, 223, 3], [64, 7, 7, 3], 2, False, {"stride": 2, "padding": 3}),
    (conv, "f32", [2, 4001, 1], [200, 10, 1], 1, True, {"stride": 5}),
    (conv, "f16", [3, 30011, 32], [32, 7, 32], 1, True, {"padding": 9, "dilation": 3}),
    (conv, "f16", [2, 23, 45, 50, 32], [32, 3, 3, 3, 32], 1, False, {"padding": 1}),
    (weight_only, "bf16", 9, 40008, 768, "u8", 32),
    (eight_bit, "e4m3", [1, 9001, 336], [1, 1032, 336], "bf16"),
    (eight_bit, "i8", [5, 101, 83, 64], [64, 3, 3, 64], "f16", {"padding": 1}),
    (attend, "bf16", (2, 2), 523, 1301, 80, None, False),
    (attend, "f16", (38, 19), 401, 401, 32, None, True),
]
PROBLEMS = SMALL + LARGE


def make(problem):
    build, *arguments = problem
    window = arguments.pop() if isinstance(arguments[-1], dict) else {}
    return build(*arguments, **window)


def described(arguments):
    return tuple(getattr(x, "__name__", x) for x in arguments)


def kind_of_kernel(tactic):
    """Each tile of `tiled` comes with many splits, stages and slices, which share their code."""
    kernel = tactic.split("; ")[0]
    return re.sub(r" \dx\d+B|(?<=split) \d+", "", kernel) if kernel.startswith("tiled") else kernel


@functools.cache
def shares():
    """Deals each variant to the least busy of the problems that have it, the rarest first."""
    offers = collections.defaultdict(dict)
    with torch.random.fork_rng([]):
        for number, problem in enumerate(PROBLEMS):
            for name in variants(make(problem)):
                offers[kind_of_kernel(name)][number] = name
    dealt = [[] for _ in PROBLEMS]
    for offer in sorted(offers.values(), key=len):
        number = min(offer, key=lambda number: len(dealt[number]))
        dealt[number].append(offer[number])
    return dealt


@pytest.mark.parametrize(
    "problem", PROBLEMS, ids=lambda p: f"{'large ' * (p in LARGE)}{p[0].__name__}{described(p[1:])}"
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


def test_a_grouped_matmul_is_tuned():
    grouped("f16", 9, 70, 96, 72, "gate").check(optimization_level=3)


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
