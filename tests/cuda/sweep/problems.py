"""Small, odd problems of each kind. Their numbers are whole, so most have one exact answer."""

import math
import random

import torch
from ir_cases import GATES, among, ascending, below, distinct, two_of_four, whole, wide
from problems import around, group_norm, normed_rows

from sweep.drawing import Problem

# What attention kernels take, of the large heads only some. Others are padded to the next.
HEAD_SIZES = [*range(8, 257, 8), 288, 352, 384, 512]
MANY = 135  # More tiles than an H100 has multiprocessors, so that a block takes several.


def prefixes(shape):
    """Each row is true up to some length, which may be 0."""
    return torch.arange(shape[-1]) < torch.randint(shape[-1] + 1, [*shape[:-1], 1])


def attention_mask(p, dtype, scores):
    dtype, fill = p.one_of(
        ("b8", prefixes),
        ("b8", among([1, 1, 0])),
        ("b8", among([1] + [0] * 20)),
        (dtype, among([0.0, 1.0, -2.0, -math.inf])),
        ("f32", among([0.0, 0.5, -1e4, -math.inf])),
    )
    axes = p.one_of([0, 3], [0, 3], [3], [2, 3], [1, 3], [1, 2, 3], [0, 1, 2, 3], [2])
    mask = p.strided(dtype, [scores[k] for k in axes], fill)
    return p.view(mask, scores, ", ".join(f"i{k}" for k in axes))


def any_spans(shape):
    """Mostly a window that moves with the query. Some are empty, or reach far outside the keys."""
    begin = torch.arange(shape[1]) * 2 + torch.randint(-20, 100, [shape[0], 1])
    end = begin + torch.randint(-5, 200, [shape[0], 1])
    bounds, odd = torch.stack([begin, end], 2), among([-(2**31), 0, 2**31 - 1])([*shape[:2], 2])
    bounds = torch.where(torch.rand(odd.shape) < 0.005, odd, bounds)
    return torch.cat([bounds, torch.ones_like(bounds[..., :1])], 2)


def attention(p, seed, number):
    # Any 36 problems in a row have every head size.
    heads_in_turn = random.Random(seed).sample(HEAD_SIZES, len(HEAD_SIZES))
    head = heads_in_turn[number % len(HEAD_SIZES)] - p.one_of(0, 0, 0, 0, 0, 1, 4)
    dtype = p.one_of("f16", "bf16", "f32" if head <= 128 else "f16")
    batch = MANY if head <= 32 and p.chance(0.2) else p.varying(p.one_of(1, 3))
    key_heads, group = p.one_of((1, 1), (2, 1), (3, 1), (1, 2), (2, 3), (1, 8))
    heads = key_heads * group
    if head > 256:  # Such heads get a kernel only for many scores.
        queries, keys = p.varying(100, 64), p.unbounded(400)
    else:
        queries = p.varying(p.one_of(8, 200 // group), may_be_empty=True)
        keys = p.varying(*p.one_of((40, 1), (40, 1), (200, 1), (200, 384)), may_be_empty=True)

    def operand(heads, length, head=head):
        if p.chance(0.5):
            return p.strided(dtype, [batch, heads, length, head], torch.randn)
        return p.permute(p.input(dtype, [batch, length, heads, head], torch.randn), [0, 2, 1, 3])

    values = operand(key_heads, keys, p.size(head) if p.chance(0.1) else head)
    operands = [operand(heads, queries), operand(key_heads, keys), values]
    scale = p.one_of(1, 1, 2, -1) / math.sqrt(head)
    attributes = f"value={scale} {'causal' * p.chance(0.4)} {'cap=2.0' * p.chance(0.2)}"
    if p.chance(0.6):
        operands.append(attention_mask(p, dtype, [batch, heads, queries, keys]))
    if p.chance(0.3):
        spans = p.input("i32", [batch, queries, 3], any_spans)
        operands.append(p.view(spans, [batch, heads, queries, 3], "i0, i2, i3"))
        attributes += " spans"
    if p.chance(0.2):
        sinks = p.input("f32", [heads], among([0.0, 3.0, 200.0, -math.inf]))
        operands.append(p.view(sinks, [batch, heads, queries, 1], "i1"))
        attributes += " sinks"
    y = p.node("attention", operands, dtype, [batch, heads, queries, values.shape[3]], attributes)
    p.is_exact = False
    p.output(p.permute(y, [0, 2, 1, 3]) if p.chance(0.5) else y)


def float_type(p):
    """A dtype, and the attributes of a product of it."""
    halves = [("f16", ""), ("bf16", "")]
    return p.one_of(*halves, *halves, ("f32", "tf32"), ("f32", ""), ("f64", ""))


def rows_of(p, dtype, batch, depth):
    """The left operand of a matmul. A few rows may come from a reduction, as from a norm."""
    few = p.chance(0.4)
    rows = p.varying(16 if few else 150, may_be_empty=True)
    if batch == 1 and p.chance(0.05):
        rows = f"{rows} + {64 * MANY}"
    x = p.strided(dtype, [batch, rows, depth])
    if few and p.chance(0.5):
        x = p.cast(p.map("sub", x, p.spread(p.reduce("max", x, [2]), x.shape)), dtype)
    return x


def matmul(p, *_):
    dtype, attributes = float_type(p)
    if p.chance(0.5):
        operand, batch, columns = p.weight, 1, p.size(140)
        depth = p.size(p.one_of(72, 136, 400), p.one_of(1, 8, 8))
    else:
        operand, batch, columns = p.strided, p.one_of(1, 1, 2, p.varying(3), MANY), p.varying(70)
        depth = p.one_of(p.varying(72), f"8*{p.varying(17)}")
    x = rows_of(p, dtype, batch, depth)
    affine = p.one_of(0, 1, 2) if isinstance(columns, int) else 0
    result = p.one_of(dtype, dtype, wide(dtype))

    def product():
        return p.matmul(x, operand(dtype, [batch, columns, depth]), affine, attributes, result)

    y = product()
    if p.chance(0.2):
        y = p.cast(p.map("max", y, p.map("abs", product())), result)
    p.finish(y)


def many_tiles(p, *_):
    """Each block has several tiles, which are deep enough to hide an epilogue behind."""
    dtype, batch = p.one_of("f16", "bf16"), p.one_of(1, 1, 3)
    rows = f"{p.varying(700)} + {128 * MANY // batch}"
    depth, columns = 448 + p.size(136, 8), p.size(p.one_of(40, 300), p.one_of(1, 8, 8))
    w = (p.weight if batch == 1 else p.input)(dtype, [batch, columns, depth])
    p.finish(p.matmul(p.input(dtype, [batch, rows, depth]), w, p.one_of(0, 1)))


def grouped_matmul(p, *_):
    dtype, attributes = float_type(p)
    dtype = "f32" if dtype == "f64" else dtype
    most, groups = p.one_of(9, 150, 300), p.one_of(p.size(8), p.size(8), p.size(70))
    rows, is_gated = p.varying(most, may_be_empty=True), p.chance(0.3)
    columns, depth = p.size(144, 16 if is_gated else 1), p.size(136, p.one_of(1, 8, 8))
    stored, group = p.one_of(None, None, None, "u8", "i8", "e4m3"), p.one_of(32, 32, 64, 128)
    depth = group * p.size(5) if stored else depth
    x = p.strided(dtype, [1, rows, depth])
    count = p.calls[-1].get(rows, rows)
    beside_edges = among([n + k for n in (0, 16, 32, 64, 128) for k in (-1, 0, 1)])
    offsets = p.one_of(
        ascending(count),
        ascending(count + 9),
        lambda shape: beside_edges(shape).clamp(min=0).cumsum(0),
        lambda shape: torch.arange(1, shape[0] + 1),  # One row each: the most tiles.
        among([0, 1, count // 2, count, -1, -(2**31), 2**31 - 1]),
    )
    if stored:
        y = p.grouped_decoding(x, groups, columns, offsets, stored, group, p.one_of(1, 2))
    else:
        if p.chance(0.25):
            w = p.permute(p.strided(dtype, [groups, depth, columns]), [0, 2, 1])
        else:
            w = p.one_of(p.weight, p.weight, p.strided)(dtype, [groups, columns, depth])
        y = p.grouped_matmul(x, w, offsets, attributes, p.one_of(dtype, dtype, "f32"))
    p.finish(p.gate(y) if is_gated else y)


def gathered_rows(p, *_):
    """A grouped matmul whose rows are looked up, as those of a mixture's first layer are."""
    dtype, tokens = p.one_of("f16", "bf16"), p.size(70)
    rows, groups = p.varying(p.one_of(9, 150, 300), may_be_empty=True), p.one_of(p.size(8), MANY)
    is_gated, depth = p.chance(0.5), 64 * p.size(9)
    places = p.view(p.input("i64", [rows], below(tokens)), [1, rows, depth], "i1")
    table = p.strided(dtype, [tokens, depth])
    x = p.node("gather", [table, places], dtype, [1, rows, depth], "index=[0, i2] axes=[0]")
    w = p.weight(dtype, [groups, p.size(48 if groups == MANY else 144, 16), depth])
    y = p.grouped_matmul(x, w, ascending(p.calls[-1].get(rows, rows) + 3))
    # A gate's products are too large to be exact in 16 bits, so nothing may be added to them.
    p.output(p.gate(y)) if is_gated else p.finish(y)


def convolve(p, operand, channels, filters, groups=1, rank=2, fill=whole, **options):
    """With `channels` and `filters` in each group."""
    each_axis = lambda *options: tuple(p.one_of(*options) for _ in range(rank))
    taps = each_axis(1, 2, 3) if rank == 3 else each_axis(1, 2, 3, 3, 3, 5)
    stride, dilation = each_axis(1, 1, 1, 1, 2, 3), each_axis(1, 1, 1, 2)
    before = each_axis(0, 1, 1, 2)
    after = p.one_of(before, before, each_axis(0, 1, 3))
    reaches = [d * (k - 1) + 1 - a - b for k, d, a, b in zip(taps, dilation, before, after)]
    image = [p.varying({1: 150, 2: 20, 3: 6}[rank], least=max(reach, 1)) for reach in reaches]
    batch, channels_in_all = p.one_of(1, 1, 2, p.varying(3)), channels * groups
    if rank == 2 and channels_in_all <= 16 and p.chance(0.1):
        batch = MANY
    if p.chance(0.3):
        planes = p.input(operand, [batch, channels_in_all, *image])
        x = p.permute(planes, [0, *range(2, rank + 2), 1])
    else:
        x = p.strided(operand, [batch, *image, channels_in_all])
    w = p.weight(operand, [filters * groups, *taps, channels], fill)
    return p.conv(x, w, stride, before, dilation, after, p.one_of(0, 1, 2), **options)


def convolution(p, *_):
    dtype, attributes = float_type(p)
    channels, filters, groups = p.one_of(
        (p.size(4), p.size(70), 1),
        (p.size(40), p.size(40), 1),
        (p.size(72, 8), p.size(70), 1),
        (p.size(64, p.one_of(1, 32)), p.size(20), p.one_of(2, 3)),
        (1, p.one_of(1, 1, 2), p.size(40)),
    )
    rank = p.one_of(1, 2, 2, 2, 2, 3)
    p.finish(convolve(p, dtype, channels, filters, groups, rank, attributes=attributes))


def line_or_volume(p, *_):
    """Convolutions in one and three dimensions, with rows that TMA can read."""
    dtype, attributes = p.one_of(("f16", ""), ("bf16", ""), ("f32", "tf32"))
    channels, groups = p.one_of((p.size(40, 8), 1), (p.size(136, 8), 1), (p.size(48, 16), 2))
    filters = p.size(p.one_of(40, 70))
    if p.chance(0.5):
        return p.finish(convolve(p, dtype, channels, filters, groups, 3, attributes=attributes))
    taps, dilation = p.one_of((p.size(12), p.size(9)), (p.size(70), 1), (p.size(4), p.size(300)))
    reach = dilation * (taps - 1)
    padding, stride = p.one_of(0, reach // 2, reach), p.one_of(1, 1, 1, 2, p.size(9))
    length = p.varying(300, least=max(reach + 1 - 2 * padding, 1))
    x = p.strided(
        dtype, [MANY if taps < 5 and p.chance(0.1) else p.varying(2), length, channels * groups]
    )
    w = p.weight(dtype, [filters * groups, taps, channels])
    p.finish(p.conv(x, w, stride, padding, dilation, None, p.one_of(0, 1, 2), attributes))


def narrow_lines(p, *_):
    """One 1-D convolution of 16, 32 or 64 channels, or a run of two."""
    dtype, channels = p.one_of("f16", "bf16"), p.one_of(16, 32, 64)
    length = f"{64 // channels} * {p.varying(200, least=72)}"
    y = p.input(dtype, [MANY if p.chance(0.05) else p.varying(3), length, channels])

    def convolve_line(x, filters):
        taps, dilation = 1 + p.size(5), p.one_of(1, 1, 3, 5, 2 if channels == 64 else 7)
        reach = dilation * (taps - 1)
        w = p.weight(dtype, [filters, taps, channels], among([-1, 1] + [0] * 14))
        return p.conv(x, w, 1, p.one_of(0, reach // 2, reach), dilation, affine=p.one_of(0, 1, 2))

    if p.chance(0.7):
        y = convolve_line(y, channels)
        y = p.cast(p.map("min", p.map("max", y, p.constant(1, y)), p.constant(2, y)), dtype)
    p.finish(convolve_line(y, p.one_of(channels, channels + 1 - p.size(8))))


def inverted_residual(p, *_):
    """A run of steps: a depthwise convolution, with pointwise ones around it or a pool."""
    dtype, depth = p.one_of("f16", "bf16"), p.size(72, 8)
    channels = p.size(140, p.one_of(2, 8, 8))
    taps = tuple(p.one_of(2, 3, 3, 3, 5) for _ in range(2))
    stride = tuple(p.one_of(1, 1, 2) for _ in range(2))
    before = tuple(p.one_of(k // 2, k // 2, 0, k - 1) for k in taps)
    after = p.one_of(before, before, (0, 1))
    image = [p.varying(20, least=k + 2) for k in taps]
    x = p.strided(dtype, [p.one_of(1, 2, p.varying(5)), *image, depth])
    y = p.conv(x, p.weight(dtype, [channels, 1, 1, depth]), affine=p.one_of(0, 1, 2))
    y = p.cast(p.map("min", p.map("max", y, p.constant(1, y)), p.constant(2, y)), dtype)
    if p.chance(0.3):
        y, channels = x, depth
    w = p.weight(dtype, [channels, *taps, 1])
    y = p.conv(y, w, stride, before, after=after, affine=p.one_of(0, 1, 2))
    match p.one_of("pools", "projects", "plain"):
        case "pools":
            return p.output(y, p.reduce("add", y, [1, 2]))
        case "projects":
            y = p.cast(p.map("min", p.map("abs", y), p.constant(2, y)), dtype)
            w = p.weight(dtype, [p.size(40, 2), 1, 1, channels], among([-1, 0, 0, 1]))
            y = p.conv(y, w, affine=p.one_of(0, 1))
    p.finish(y)


def image_norm(p, *_):
    """A run of steps: a convolution, and the statistics of a group or instance norm."""
    p.is_exact = False
    dtype, size = p.one_of("f16", "bf16"), p.one_of(1, 1, 2, 4, 6, 8, 16)
    depth, channels = p.one_of(3, 8, 16, 64), p.size(96, math.lcm(size, 8))
    least = (2050 if size == 1 else 8200) // size  # Fewer pixels are summed in one step.
    height = p.one_of(1, 8, 16, 19)
    image = [height, p.one_of(least // height + p.size(40), 64 * (least // height // 64 + 1))]
    taps = [p.one_of(1, 3) if height > 1 else 1, p.one_of(1, 3, 3)]
    x = p.input(dtype, [p.one_of(1, 2, p.varying(3)), *image, depth])
    y = p.conv(
        x, p.weight(dtype, [channels, *taps, depth]), 1, tuple(k // 2 for k in taps), affine=1
    )
    y.shape[1:3] = image
    if p.chance(0.5):
        y = p.cast(p.map("add", y, p.input(dtype, y.shape)), dtype)
    p.output(group_norm(p, y, size))


def row_norm(p, *_):
    """A run of steps: a layer or RMS norm between two matmuls."""
    p.is_exact = False
    form = p.one_of("layer", "rms") + p.one_of("", "", " plain", " gate")
    sizes = p.varying(15), p.size(400, 32), p.size(200, 16)
    normed_rows(p.one_of("f16", "bf16"), *sizes, form, around(p.one_of(0, 0, 1, 8)), g=p)


def long_sums(p, *_):
    """A run of steps: a matmul with a long sum, and a loop over its rows."""
    dtype, depth = p.one_of("f16", "bf16"), p.one_of(2048, 2304, 3072)
    x, w = p.input(dtype, [1, p.varying(70), depth]), p.weight(dtype, [1, p.size(100, 8), depth])
    y = p.matmul(x, w, p.one_of(0, 1, 2))
    p.output(p.map("sub", y, p.spread(p.reduce("max", y, [2]), y.shape)))
    p.is_exact = False


def quantized_weights(p, *_):
    dtype, stored = (
        p.one_of("f16", "bf16", "f16", "bf16", "f32"),
        p.one_of("u8", "u8", "i8", "e4m3"),
    )
    group = p.one_of(0, 16, 32, 32, 64, 96, 128)
    depth = p.size(400, group or p.one_of(2, 16, 32))
    x = rows_of(p, dtype, 1, depth)
    p.finish(p.decoding(x, p.size(140), stored, group, terms=p.one_of(1, 2)))


def eight_bit(p, *_):
    stored = p.one_of("i8", "e4m3")
    result = p.one_of("f16", "bf16", "f32", "i32" if stored == "i8" else "f32")
    depth, columns = p.size(p.one_of(48, 144), p.one_of(1, 16, 16)), p.size(100)
    if p.chance(0.5):
        y = convolve(p, stored, depth, columns, dtype=result)
    else:
        x = p.strided(stored, [1, p.varying(150), depth])
        y = p.matmul(x, p.weight(stored, [1, columns, depth]), p.one_of(0, 1, 2), dtype=result)
    p.output(p.quantize(y, stored)) if result == "f32" and p.chance(0.5) else p.finish(y)


def sparse(p, *_):
    dtype, columns = p.one_of("f16", "bf16"), p.size(96, 16)
    if p.chance(0.3):
        return p.finish(convolve(p, dtype, 128, columns, fill=two_of_four, attributes="sparse"))
    depth = p.one_of(128, 256)
    x, w = rows_of(p, dtype, 1, depth), p.weight(dtype, [1, columns, depth], two_of_four)
    p.finish(p.matmul(x, w, p.one_of(0, 1, 2), "sparse"))


def recurrence(p, *_):
    dtype, attributes = p.one_of(("f16", ""), ("bf16", ""), ("f32", "tf32"), ("f32", ""))
    weights = p.one_of("f16", "bf16") if dtype == "f32" and p.chance(0.2) else dtype
    # Only whole numbers hide that products round more than the result does.
    cell = "relu" if attributes or weights != dtype else p.one_of("lstm", "gru", *GATES)
    p.is_exact = cell == "relu"
    steps, batch = p.varying(6, least=3), p.varying(p.one_of(9, 40), may_be_empty=True)
    shape = [steps, batch, p.one_of(1, 2), GATES[cell] * p.size(p.one_of(40, 140))]
    x = p.strided(dtype, shape, whole if p.is_exact else torch.randn)
    p.output(p.recurrence(cell, x, attributes, weights, p.one_of(None, p.strided)))


def lines(p, longest):
    """A shape with one axis that may be long, and that axis."""
    shape = [p.varying(p.one_of(4, 20)) for _ in range(p.one_of(0, 1, 1, 2))]
    axis = p.random.randint(0, len(shape))
    shape.insert(axis, p.varying(p.one_of(40, 300, longest)))
    return shape, axis


def any_type(p):
    return p.one_of("f16", "bf16", "f32", "f64", "b8", "u8", "i8", "i16", "i32", "i64")


def reduction(p, *_):
    shape, axis = lines(p, 3000)
    axes = sorted({axis, p.random.randrange(len(shape))}) if p.chance(0.3) else [axis]
    x = p.strided(any_type(p), shape)
    for fn in p.random.sample(["add", "min", "max", "argmin", "argmax"], p.one_of(1, 1, 2)):
        y = p.reduce(fn, x, axes)
        p.output(y if "arg" in fn or p.chance(0.5) else p.map("max", x, p.spread(y, shape)))


def pointwise(p, *_):
    dtype, (shape, axis) = any_type(p), lines(p, 300)
    x = p.cast(p.map("max", p.strided(dtype, shape), p.strided(dtype, shape)), dtype)
    index = [f"i{k}" for k in range(len(shape))]
    resized = lambda length: [*shape[:axis], length, *shape[axis + 1 :]]
    match p.one_of("pad", "gather", "scatter", "pool", "plain"):
        case "pad":
            index[axis] += f" - {p.one_of(0, 1, 8)}"
            x = p.view(x, resized(f"{shape[axis]} + 9"), ", ".join(index), "pad", "value=1")
        case "pool":
            index[axis] += f" + i{len(shape)} - 1"
            windows = p.view(x, [*shape, 3], ", ".join(index), "pad", "value=0")
            x = p.cast(p.reduce("max", windows, [len(shape)]), dtype)
        case "gather" | "scatter" as op:
            index[axis], others = "0", resized(p.size(40))
            shortest = min(call.get(shape[axis], shape[axis]) for call in p.calls)
            at = p.input("i64", others, below(shortest))
            where = f"index=[{', '.join(index)}] axes=[{axis}]"
            if op == "gather":
                x = p.node(op, [x, at], dtype, others, where)
            else:
                fn = p.one_of("add", "min", "max")
                x = p.node(op, [x, p.input(dtype, others), at], dtype, shape, f"{fn=!s} {where}")
    p.finish(x)


def whole_vectors(p, *_):
    """Pointwise work whose sizes let a thread take several vectors, or a square of them."""
    dtype = any_type(p)
    shape = [p.varying(3), 8 * p.one_of(1, 3, 4, 16), 4 * p.one_of(1, 3, 8, 32), p.one_of(1, 8, 32)]
    order = p.random.sample(range(4), 4)
    x = p.permute(p.input(dtype, [shape[order.index(k)] for k in range(4)]), order)
    factors = p.spread(p.weight(dtype, [1, 1, *shape[2:]]), shape)
    p.finish(p.cast(p.map("max", p.one_of(x, p.strided(dtype, shape)), factors), dtype))


def scan(p, *_):
    dtype, (shape, axis) = any_type(p), lines(p, 2500)
    fn = p.one_of("add", "add", "mul", "min", "max")
    x = p.cast(p.strided(dtype, shape, among([1, -1]) if fn == "mul" else below(100)), wide(dtype))
    p.output(p.node("scan", [x], x.dtype, shape, f"fn={fn} axes=[{axis}]"))


def sort(p, *_):
    dtype, (shape, axis) = any_type(p), lines(p, 4500)
    special = [math.nan, math.inf, -math.inf, -0.0] * ("f" in dtype)
    x = p.strided(dtype, shape, p.one_of(distinct, among([0, 1, -1, 2, *special])))
    if p.chance(0.5):
        shape = [*shape[:axis], f"min({p.size(600)}, {shape[axis]})", *shape[axis + 1 :]]
    p.output(p.node("sort", [x], "i64", shape, f"fn={p.one_of('min', 'max')} axes=[{axis}]"))


def suppression(p, *_):
    def boxes(shape):
        corners = torch.randint(40, [shape[0], 2])
        return torch.cat([corners, corners + torch.randint(20, corners.shape)], 1)

    count = p.varying(p.one_of(70, 1100))
    x = p.input(p.one_of("f32", "f64"), [count, 4], boxes)
    p.output(p.node("call", [x], "b8", [count], 'name="nms" value=0.3701'))


# Each with its share of the kernels that a sweep compiles.
KINDS = {
    "attention": (attention, 30),
    "matmul": (matmul, 18),
    "many_tiles": (many_tiles, 2),
    "grouped_matmul": (grouped_matmul, 6),
    "gathered_rows": (gathered_rows, 2),
    "convolution": (convolution, 18),
    "line_or_volume": (line_or_volume, 9),
    "narrow_lines": (narrow_lines, 3),
    "inverted_residual": (inverted_residual, 4),
    "image_norm": (image_norm, 3),
    "row_norm": (row_norm, 3),
    "long_sums": (long_sums, 1),
    "quantized_weights": (quantized_weights, 12),
    "eight_bit": (eight_bit, 6),
    "sparse": (sparse, 3),
    "recurrence": (recurrence, 5),
    "reduction": (reduction, 6),
    "pointwise": (pointwise, 3),
    "whole_vectors": (whole_vectors, 2),
    "scan": (scan, 2),
    "sort": (sort, 1.5),
    "suppression": (suppression, 0.5),
}


def problem_named(name):
    """A name is a kind, a seed and a number, as in `matmul-0-17`."""
    kind, seed, number = name.split("-")
    problem = Problem(name)
    torch.manual_seed(problem.random.getrandbits(32))  # For its weights.
    KINDS[kind][0](problem, int(seed), int(number))
    return problem
