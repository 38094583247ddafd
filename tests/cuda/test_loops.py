"""Generated loop and scan kernels against the oracle."""

import math

import pytest
import torch
from ir_cases import (
    DEVICE,
    DTYPES,
    HAS_GPU,
    Case,
    among,
    below,
    distinct,
    on_gpu,
    proposed_tactics,
    wide,
)

from torch_kiln.runtime import checked_calls

__test__ = HAS_GPU
pytestmark = on_gpu

UNARY = """sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc lgamma sigmoid gelu floor ceil trunc round neg abs""".split()
BINARY = "add sub mul div rem min max eq ne lt le".split()
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, 0.3, -2.7, 6.0, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, 3, -7, 8, 31, 32, 64, 127, -128, 255, -(2**15), -(2**31), -(2**63), 2**40]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "f64"])
def test_functions_of_floats(dtype):
    g = Case()
    x, y = (g.input(dtype, [1000], among(SPECIAL)) for _ in range(2))
    results = [g.map(fn, x) for fn in UNARY]
    results += [g.map(fn, x, y) for fn in [*BINARY, "pow", "atan2", "copysign", "nextafter"]]
    g.output(*(r if r.dtype == "b8" else g.cast(r, dtype) for r in results)).check(exact=False)


@pytest.mark.parametrize("dtype", ["b8", "u8", "i8", "i16", "i32", "i64"])
def test_functions_of_integers(dtype):
    g = Case()
    x, y = (g.input(dtype, [1008], among(INTEGERS)) for _ in range(2))
    unary, binary = ["bit_not"], "bit_and bit_or bit_xor add mul min max eq ne lt le".split()
    if dtype != "b8":
        unary, binary = [*unary, "neg", "abs"], [*binary, "sub", "div", "rem", "shl", "shr"]
    g.output(*(g.map(fn, x) for fn in unary), *(g.map(fn, x, y) for fn in binary))
    g.output(g.map("select", g.map("lt", x, y), y, x)).check()


@pytest.mark.parametrize("size", [7, 64])
def test_casts(size):
    g = Case()
    for source in DTYPES:
        x = g.input(source, [size], among([0, 1, 0.4, 2.5, 3.7, 100.3, 127]))
        g.output(*(g.cast(x, dtype) for dtype in DTYPES if dtype != source))
    g.check()


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32", "f64"])
def test_views(dtype):
    g = Case()
    x = g.input(dtype, [3, 40, 72], below(100))
    g.output(g.permute(x, [0, 2, 1]), g.permute(x, [2, 1, 0]), g.permute(x, [1, 0, 2]))
    g.output(g.view(x, [3, 20, 64], "i0, 2*i1, i2 + 2"), g.view(x, [72, 5], "1, 39 - i1, 71 - i0"))
    g.output(g.view(x, [135, 64], "(i0*64 + i1)/2880, (i0*64 + i1)/72%40, (i0*64 + i1)%72"))
    g.output(g.view(x, [3, 44, 88], "i0, i1 - 1, i2 - 8", "pad", "value=5"))
    g.output(g.view(x, [4, 40, 76], "i0 - 1, i1, i2 - 3", "pad", "value=0"))
    y = g.input(dtype, [3, 40, 5], below(100))
    g.output(g.node("concat", [x, y, x], dtype, [3, 40, 149], "axes=[2]"))
    g.output(g.node("concat", [x, x], dtype, [3, 80, 72], "axes=[1]")).check()


REDUCTIONS = [
    *(([rows, n], [1]) for rows, n in [(300, 3), (37, 8), (9, 49), (70, 64), (5, 768), (3, 1001)]),
    *(([rows, n], [1]) for rows, n in [(2, 5120), (1, 70_001), (2, 66_560)]),
    *(([n, columns], [0]) for n, columns in [(3, 300), (49, 72), (700, 5), (3000, 16), (260, 264)]),
    ([3, 50, 24], [1]),
    ([6, 5, 33], [0, 2]),
    ([4, 0], [1]),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS, ids=str)
def test_reductions(shape, axes):
    g = Case()
    x = g.input("f16", shape)
    g.output(g.reduce("add", x, axes), g.reduce("max", g.input("f32", shape, distinct), axes))
    if 0 not in shape:
        g.output(g.reduce("argmin", x, axes))
    g.check()


@pytest.mark.parametrize("dtype", ["b8", "i8", "i32", "i64", "f32", "f64"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_of_each_dtype(dtype, axis):
    g = Case()
    values = [1, -1, 0] * 30 + [2] + [math.nan] * ("f" in dtype)
    x = g.input(dtype, [70, 200], among(values))
    g.output(*(g.reduce(fn, x, [axis]) for fn in ["add", "mul", "min", "max", "argmin", "argmax"]))
    g.check()


def softmax(g, x, axis):
    e = g.map("exp", g.map("sub", x, g.spread(g.reduce("max", x, [axis]), x.shape)))
    return g.cast(g.map("div", e, g.spread(g.reduce("add", e, [axis]), x.shape)), x.dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [([33, 5], 1), ([19, 197], 1), ([7, 1024], 1), ([2, 20_008], 1), ([3, 21, 40], 1)],
    ids=str,
)
def test_softmax_and_norm(dtype, shape, axis):
    g = Case()
    x, residual = (g.input(dtype, shape, torch.randn) for _ in range(2))
    total = g.map("add", x, residual)
    mean = lambda v: g.map("div", g.spread(g.reduce("add", v, [axis]), shape), g.constant(9, v))
    centred = g.map("sub", total, mean(total))
    normed = g.map("mul", centred, g.map("rsqrt", mean(g.map("mul", centred, centred))))
    scale = g.view(g.weight(dtype, [shape[axis]], torch.randn), shape, f"i{axis}")
    g.output(g.cast(total, dtype), g.cast(g.map("mul", normed, scale), dtype), softmax(g, x, axis))
    g.check(exact=False)


@pytest.mark.parametrize("hint", [3, 128, 2000])
def test_dynamic_sizes(hint):
    g = Case(m=(0, 4, 64), n=(1, hint, 5000))
    x = g.input("f16", ["m", "n"], torch.randn)
    y = g.input("f16", ["m", "8*n"], torch.randn)
    g.output(softmax(g, x, 1), softmax(g, y, 1), g.reduce("add", x, [0]), g.permute(x, [1, 0]))
    g.output(g.node("concat", [x, y], "f16", ["m", "9*n"], "axes=[1]"), g.reduce("argmax", x, [1]))
    sizes = [(4, hint), (1, 1), (0, 7), (33, 65), (2, 4999)]
    g.check(*({"m": m, "n": n} for m, n in sizes), exact=False)


@pytest.mark.parametrize("dtype", ["b8", "f16", "f32", "i64"])
def test_gather(dtype):
    g = Case()
    table = g.input(dtype, [50, 24])
    rows = g.view(g.input("i64", [33], below(50)), [33, 24], "i0")
    columns = g.input("i64", [50, 16], below(24))
    g.output(g.node("gather", [table, rows], dtype, [33, 24], "index=[0, i1] axes=[0]"))
    g.output(g.node("gather", [table, columns], dtype, [50, 16], "index=[i0, 0] axes=[1]")).check()


def test_position_out_of_range_is_reported():
    g = Case()
    table, rows = g.input("f32", [5, 8]), g.view(g.input("i64", [2]), [2, 8], "i0")
    g.output(g.node("gather", [table, rows], "f32", [2, 8], "index=[0, i1] axes=[0]"))
    engine, ones = g.engine(), torch.ones(5, 8, device=DEVICE)
    for bad in (5, -1, 2**32, -(2**63)):
        with pytest.raises(Exception, match="out of range"), checked_calls():
            engine(ones, torch.tensor([0, bad], device=DEVICE))
    assert engine(ones, torch.tensor([0, 4], device=DEVICE))[0].eq(1).all()


@pytest.mark.parametrize("dtype", ["i8", "i32", "i64", "f16", "f32", "f64"])
def test_scatter(dtype):
    g = Case()
    base, updates = g.input(dtype, [21, 7]), g.input(dtype, [16, 7])
    repeated = g.input("i64", [16, 7], below(21))
    once = g.view(g.input("i64", [16], distinct), [16, 7], "i0")
    for fn, at in [("", once), *((f"fn={fn}", repeated) for fn in ("add", "mul", "min", "max"))]:
        g.output(
            g.node("scatter", [base, updates, at], dtype, [21, 7], f"{fn} index=[0, i1] axes=[0]")
        )
    g.check()


def test_update_in_place():
    g = Case()
    cache, step = g.input("f16", [9, 64]), g.input("f16", [9, 64])
    total = g.cast(g.map("add", cache, g.spread(g.reduce("max", cache, [1]), [9, 64])), "f16")
    g.tail.append(f"update {cache.name} = {total.name}")
    g.output(g.map("mul", cache, step)).check()


@pytest.mark.parametrize("dtype", ["b8", "i64", "f16", "f64"])
@pytest.mark.parametrize(("shape", "axis"), [([5, "n"], 1), ([2, "n", 19], 1), (["n"], 0)], ids=str)
def test_scan(dtype, shape, axis):
    g = Case(n=(0, 300, 9000))
    x = g.cast(g.input(dtype, shape, among([1, -1, 1, 1])), wide(dtype))
    y = g.cast(g.input(dtype, shape, below(1000)), wide(dtype))
    for fn, operand in [("add", x), ("mul", x), ("max", y)]:
        g.output(g.node("scan", [operand], x.dtype, shape, f"fn={fn} axes=[{axis}]"))
    g.check(*({"n": n} for n in (300, 0, 1, 33, 4100)))


def check_forms(case, form, count=2):
    names = [name for name in proposed_tactics(case) if form in name]
    assert names
    for name in names[:count]:
        case.check(family=name)


@pytest.mark.parametrize("dtype", ["f16", "f32", "i64"])
def test_a_transpose_by_squares(dtype):
    g = Case(n=(1, 2, 3))
    x = g.permute(g.input(dtype, ["n", 12, 40], distinct), [0, 2, 1])
    y = g.cast(g.map("max", x, g.spread(g.weight(dtype, [1, 1, 12]), x.shape)), dtype)
    name = next(name for name in proposed_tactics(g.output(y)) if "transposed" in name)
    g.check({"n": 3}, {"n": 1}, family=name)


def test_two_vectors_for_each_thread():
    g = Case()
    x = g.input("f16", [64, 24])
    y = g.map("mul", x, g.spread(g.weight("f16", [1, 24]), x.shape))
    check_forms(g.output(g.cast(y, "f16")), "of 2 vectors")


@pytest.mark.parametrize("form", ["of 2 rows", "backwards"])
def test_forms_of_a_large_loop(form):
    g = Case()
    x = g.input("f64", [68096, 32])
    check_forms(g.output(g.map("sub", x, g.spread(g.reduce("max", x, [1]), x.shape))), form, 1)


@pytest.mark.parametrize("reduces", [False, True])
def test_heads_share_the_loads_of_a_table(reduces):
    g = Case()
    shape = [8, 6007, 64]
    x = g.permute(g.input("f16", [6007, 8, 64]), [1, 0, 2])
    if reduces:
        x = g.map("sub", x, g.spread(g.reduce("max", x, [2]), shape))
    g.output(g.cast(g.map("mul", x, g.view(g.input("f32", shape[1:]), shape, "i1, i2")), "f16"))
    check_forms(g, "share loads", 1)
