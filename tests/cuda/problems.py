"""Builders of the small problems that several test modules share. Each gives a `Case`."""

import math

import torch
from ir_cases import DTYPES, GATES, Case, among, ascending, below, two_of_four, whole

# (input, filter, window)
CONVOLUTIONS = [
    ([2, 9, 11, 16], [24, 3, 3, 16], {"padding": 1}),
    ([1, 12, 12, 40], [72, 1, 1, 40], {"stride": 2}),
    ([2, 15, 14, 3], [10, 7, 7, 3], {"stride": 2, "padding": 3}),
    ([1, 64, 64, 3], [32, 7, 7, 3], {"stride": 2, "padding": 3}),
    ([1, 13, 10, 8], [8, 3, 2, 8], {"stride": (1, 2), "dilation": (2, 3), "padding": (2, 0)}),
    ([1, 8, 8, 8], [8, 4, 4, 8], {"padding": 1, "after": 2}),
    ([1, 8, 8, 8], [8, 3, 3, 8], {"stride": 2, "padding": 2, "after": 0}),
    ([2, 7, 7, 32], [48, 3, 3, 8], {"padding": 1}),
    ([1, 7, 7, 6], [9, 3, 3, 2], {"padding": 1}),
    ([2, 9, 9, 16], [16, 3, 3, 1], {"padding": 1}),
    ([3, 50, 8], [16, 5, 8], {"stride": 3, "padding": 2}),
    ([2, 5, 6, 7, 8], [16, 3, 3, 3, 8], {"stride": (1, 2, 1), "padding": 1}),
]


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


def grouped(dtype, groups, m, n, k, tail=None):
    g = Case()
    x, w = g.input(dtype, [1, m, k]), g.weight(dtype, [groups, n, k])
    y = g.grouped_matmul(x, w, ascending(m), "tf32" * (dtype == "f32"))
    if tail == "routed":  # Each row is weighed by a number that it looks up.
        table, places = g.input(dtype, [7]), g.input("i64", [m], among(range(7)))
        weights = g.node("gather", [table, places], dtype, [m], "index=[0] axes=[0]")
        y = g.cast(g.map("mul", y, g.view(weights, y.shape, "i1")), dtype)
    return g.output(g.gate(y) if tail == "gate" else y)


def gathered(dtype, groups, m, n, k, tail=None, tokens=9):
    """Each row is that of one of the tokens."""
    g = Case()
    table, places = g.input(dtype, [tokens, k]), g.input("i64", [m], below(tokens))
    places = g.view(places, [1, m, k], "i1")
    x = g.node("gather", [table, places], dtype, [1, m, k], "index=[0, i2] axes=[0]")
    y = g.grouped_matmul(x, g.weight(dtype, [groups, n, k]), ascending(m))
    return g.output(g.gate(y) if tail == "gate" else y)


def depth_major(dtype, groups, m, n, k):
    """The weights are an input that has its columns innermost, and so are not packed."""
    g = Case()
    x, w = g.input(dtype, [1, m, k]), g.permute(g.input(dtype, [groups, k, n]), [0, 2, 1])
    return g.output(g.grouped_matmul(x, w, ascending(m)))


def quantized_experts(dtype, groups, m, n, k, stored, group, terms=1, tail=None):
    g = Case()
    y = g.grouped_decoding(g.input(dtype, [1, m, k]), groups, n, ascending(m), stored, group, terms)
    return g.output(g.gate(y) if tail == "gate" else y)


def float32(build, *arguments, **window):
    """The problem in float32, without leave to round to TF32."""
    g = build("f32", *arguments, **window)
    g.lines = [line.replace("tf32", "") for line in g.lines]
    return g


def conv(dtype, x, w, affine=1, residual=False, **window):
    g = Case()
    attributes = "tf32" * (dtype == "f32")
    y = g.conv(
        g.input(dtype, x), g.weight(dtype, w), affine=affine, attributes=attributes, **window
    )
    if residual:
        y = g.cast(g.map("add", g.map("abs", y), g.input(dtype, y.shape)), dtype)
    return g.output(y)


def line_pair(dtype, x, first, last, filters=None, fill=whole, **symbols):
    """Two 1-D convolutions, each given as (taps, dilation, padding), and a residual."""
    g = Case(**symbols)
    channels, sparse = x[2], among([-1, 1] + [0] * 14)

    def convolve(y, count, taps, dilation, padding):
        w = g.weight(dtype, [count, taps, channels], sparse if fill is whole else among([1]))
        return g.conv(y, w, dilation=dilation, padding=padding, affine=2 if fill is whole else 0)

    y = convolve(g.input(dtype, x, fill), channels, *first)
    if fill is whole:  # The bounds keep every sum exact. The lower one tells padding from pixels.
        y = g.map("min", g.map("max", y, g.constant(1, y)), g.constant(3, y))
    y = convolve(g.cast(y, dtype), filters or channels, *last)
    return g.output(g.cast(g.map("add", y, g.input(dtype, y.shape)), dtype))


def inverted(dtype, x, channels, taps, stride=1, then=None, padding=None, **symbols):
    """A pointwise and a depthwise convolution with activations. `then` is "pools" or "projects"."""
    g = Case(**symbols)
    y = g.conv(g.input(dtype, x), g.weight(dtype, [channels, 1, 1, x[3]]), affine=2)
    # The bounds keep every sum exact in 16 bits. The lower one tells padding from pixels.
    y = g.cast(g.map("min", g.map("max", y, g.constant(1, y)), g.constant(3, y)), dtype)
    padding = taps // 2 if padding is None else padding
    y = g.conv(y, g.weight(dtype, [channels, taps, taps, 1]), stride, padding, affine=1)
    y = g.cast(g.map("abs", y), dtype)
    if then == "projects":
        y = g.cast(g.map("min", y, g.constant(3, y)), dtype)
        y = g.conv(y, g.weight(dtype, [x[3], 1, 1, channels], among([-1, 0, 0, 1])), affine=2)
        y = g.cast(g.map("add", y, g.input(dtype, y.shape)), dtype)
    return g.output(y, g.reduce("add", y, [1, 2])) if then == "pools" else g.output(y)


def every_value(dtype, stored, rows):
    """Each row of the result is a column of the decoded weights, which hold all finite values."""
    g = Case()
    bits = torch.arange(256 * 256).view(1, 256, 256).add(torch.arange(256)[:, None]).byte()
    if stored == "e4m3":
        bits[bits % 128 == 127] = 0
    w = g.weight(stored, bits.shape, lambda _: bits.view(DTYPES[stored]))
    depth = 512 if stored == "u8" else 256
    x = g.input(dtype, [1, rows, depth], lambda shape: torch.eye(rows, depth)[None])
    return g.output(g.node("matmul", [x, w], "f32", [1, rows, 256]))


def weight_only(dtype, m, n, k, stored, group=0, terms=1):
    g = Case()
    y = g.decoding(g.input(dtype, [1, m, k]), n, stored, group, terms)
    return g.output(g.map("add", y, g.input(dtype, y.shape)))


def eight_bit(stored, x, w, result, attributes="", **window):
    """With a quantized residual, and a result that is quantized again."""
    g = Case()
    x, w = g.input(stored, x), g.weight(stored, w)
    product = g.conv if len(x.shape) == 4 else g.matmul
    y = product(x, w, affine=2, attributes=attributes, dtype=result, **window)
    if result == "i32":
        return g.output(y)
    total = g.map("add", y, g.cast(g.input(stored, y.shape), "f32"))
    return g.output(g.quantize(g.map("mul", total, g.constant(1.5, total)), stored))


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


def window(g, scores):
    """The 150 keys up to a position that runs ahead of the query's."""
    distance = g.node("index", [], "i64", scores, "index=[i3 - 2*i2 - 70]")
    return g.map("lt", g.map("abs", distance), g.constant(75, distance))


def packed(shape):
    """Each query sees a run of keys. A few see none, and a few have a hole in theirs."""
    begin = torch.arange(shape[1])[:, None] // 37 * 90 % shape[2]
    length = among([0] + [130] * 60)([*shape[:2], 1])
    key = torch.arange(shape[2])
    return (begin <= key) & (key < begin + length) & (torch.rand(shape) > 1e-4)


def top_k(dtype, shape, kept):
    g = Case()
    result = [shape[0], kept, shape[2]]
    return g.output(g.node("sort", [g.input(dtype, shape)], "i64", result, "fn=max axes=[1]"))


def recurrence(
    cell, dtype, steps, batch, directions, units, attributes="", weights=None, **symbols
):
    g = Case(**symbols)
    fill = whole if cell == "relu" else torch.randn
    x = g.input(dtype, [steps, batch, directions, GATES[cell] * units], fill)
    return g.output(g.recurrence(cell, x, attributes, weights))


def attention(g, dtype, heads, queries, keys, size, mask=None, causal=False, extras=""):
    """Heads lie side by side in memory, as projections leave them."""
    shapes = [[2, n, h, size] for n, h in [(queries, heads[0]), (keys, heads[1]), (keys, heads[1])]]
    operands = [g.permute(g.input(dtype, s, torch.randn), [0, 2, 1, 3]) for s in shapes]
    scores = [2, heads[0], queries, keys]
    if mask == "padding":
        operands.append(g.view(g.input("b8", [2, keys], among([1, 1, 0])), scores, "i0, i3"))
    elif mask == "sparse":
        operands.append(g.input("b8", scores, among([1] + [0] * 40)))
    elif mask == "window":
        operands.append(window(g, scores))
    elif mask in ("packed", "packed floats"):
        floats = lambda shape: torch.where(packed(shape), 0, -1e30)
        kind, fill = ("b8", packed) if mask == "packed" else ("f32", floats)
        operands.append(g.view(g.input(kind, [2, queries, keys], fill), scores, "i0, i2, i3"))
    elif mask:
        bias = g.input(mask, scores[1:], among([0.0, 1.0, -2.0, -math.inf]))
        operands.append(g.view(bias, scores, "i1, i2, i3"))
    if "sinks" in extras:
        sinks = g.input("f32", [heads[0]], lambda shape: 4 + 3 * torch.randn(shape))
        operands.append(g.view(sinks, [*scores[:3], 1], "i1"))
    attributes = f"value={2 / math.sqrt(size)} {'causal' * causal} {extras}"
    y = g.node("attention", operands, dtype, [2, heads[0], queries, size], attributes)
    return g.output(g.permute(y, [0, 2, 1, 3]))


def attend(*arguments):
    return attention(Case(), *arguments)


# Problems with NaN and infinity in their inputs.

NOT_FINITE = torch.tensor([math.nan, math.inf, -math.inf])


def spoiled(shape):
    x = torch.randint(-2, 3, shape).float()
    x.view(-1)[torch.randperm(x.numel())[:3]] = NOT_FINITE
    return x


def with_gaps(dtype, filters, groups=2):
    g = Case()
    x = g.input(dtype, [2, 9, 10, filters[3] * groups], spoiled)
    w = g.weight(dtype, filters, among([-0.0, -0.0, -0.0, 0.0, 1.0, -1.0]))
    attributes = "gaps" + " tf32" * (dtype == "f32")
    return g.output(g.conv(x, w, padding=1, affine=2, attributes=attributes))


def spoiled_groups():
    """The rows after the last offset give zeros, though they are infinite."""
    g = Case()
    rows = lambda shape: spoiled(shape).index_fill(1, torch.arange(83, 90), math.inf)
    x, w = g.input("f16", [1, 90, 72], rows), g.weight("f16", [4, 48, 72], spoiled)
    return g.output(g.grouped_matmul(x, w, lambda _: torch.tensor([17, 17, 50, 83])))


def spoiled_keys(shape):
    k = torch.randn(shape)
    k[:, :, -3:, 0] = NOT_FINITE
    return k


def visible(shape):
    """The first sequence hides its spoiled keys, the second all keys, and the third none."""
    counts = torch.tensor([shape[3] - 5, 0, shape[3]]).view(3, 1, 1, 1)
    return (torch.arange(shape[3]) < counts).expand(shape)


def filling(shape):
    numbers = torch.where(visible(shape), torch.randn(shape), -1e4)
    return numbers.view(torch.int32) & ~1 | (~visible(shape)).int()


def masked(mask, kind, rows):
    g, shape = Case(), [3, 1, 70, 64]
    q, k, v = (g.input("f16", shape, fill) for fill in (torch.randn, spoiled_keys, torch.randn))
    given = g.input(mask, [3, 1, rows, 70], visible if mask == "b8" else filling)
    operands = [q, k, v, g.spread(given, [3, 1, 70, 70])]
    return g.output(g.node("attention", operands, "f16", shape, f"value=0.125 {kind}"))


def around(mean, spread=1.0):
    return lambda shape: mean + spread * torch.randn(shape)


def normalized(g, x, axes, centres=True, epsilon=1e-5):
    """x in float32, over its deviation along `axes`, as PyTorch's norms are lowered."""
    x = g.cast(x, "f32")
    count = g.node("index", [], "i64", [], f"index=[{'*'.join(str(x.shape[k]) for k in axes)}]")

    def mean(y):
        total = g.reduce("add", y, axes)
        return g.map("div", total, g.view(g.cast(count, "f32"), total.shape, ""))

    if centres:
        x = g.map("sub", x, g.spread(mean(x), x.shape))
    variance = mean(g.map("mul", x, x))
    factor = g.map("rsqrt", g.map("add", variance, g.constant(epsilon, variance)))
    return g.map("mul", x, g.spread(factor, x.shape))


def group_norm(g, y, size):
    """Of images with their channels last, in groups of `size`."""
    *rest, channels = y.shape
    axes, last = [f"i{k}" for k in range(len(rest))], len(rest)
    index = ", ".join([*axes, f"i{last}*{size} + i{last + 1}"])
    groups = g.view(y, [*rest, channels // size, size], index)
    n = normalized(g, groups, [*range(1, last), last + 1])
    return g.cast(
        g.view(n, y.shape, ", ".join([*axes, f"i{last}/{size}", f"i{last}%{size}"])), y.dtype
    )


def normed_image(dtype, x, w, size, residual=None, g=None):
    """A convolution and a group norm. `residual` fills a tensor that is added between them."""
    g = g or Case()
    padding = tuple(taps // 2 for taps in w[1:-1])
    y = g.conv(g.input(dtype, x), g.weight(dtype, w), padding=padding, affine=1)
    y.shape[1:-1] = x[1:-1]
    if residual:
        y = g.cast(g.map("add", y, g.input(dtype, y.shape, residual)), dtype)
    return g.output(group_norm(g, y, size))


def normed_rows(dtype, m, k, n, form="layer", residual=torch.randn, gamma=1.0, g=None):
    """A matmul with a residual, a norm and a matmul.

    `form` is "layer" or "rms". It may go on with " plain" for a norm without weights, or " gate"
    for a gate at the end. `gamma` is the typical size of the norm's weight.
    """
    g = g or Case()
    y = g.matmul(g.input(dtype, [1, m, 64]), g.weight(dtype, [1, k, 64], among([0] * 15 + [1])))
    x = g.cast(g.map("add", y, g.input(dtype, y.shape, residual)), dtype)
    y = normalized(g, x, [2], centres="layer" in form)
    vector = lambda fill: g.spread(g.weight(dtype, [1, 1, k], fill), y.shape)
    if "plain" not in form:
        y = g.map("mul", y, vector(around(gamma, gamma / 3)))
        y = g.map("add", y, vector(torch.randn)) if "layer" in form else y
    y = g.cast(y, dtype)
    z = g.matmul(y, g.weight(dtype, [1, n, k], around(0, k**-0.5)), affine=int("layer" in form))
    return g.output(g.gate(z) if "gate" in form else z)
