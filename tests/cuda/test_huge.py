"""Each family of kernels on a tensor of more than 2^31 elements."""

import torch
from ir_cases import DEVICE, EMULATED, HAS_GPU, IS_HOPPER, Case, on_gpu

__test__ = HAS_GPU
pytestmark = on_gpu

PERIOD = 7  # The data repeats along "n", but not at any power of two.
# The emulator checks only the test.
ELEMENTS = 2**16 if EMULATED else 2**31


def pointwise(g):
    return g.cast(g.map("neg", g.input("f16", ["n", 64])), "f16")


def sums(g):
    return g.reduce("add", g.input("f16", ["n", 776]), [1])


def rows(g):
    return g.matmul(g.input("f16", [1, "n", 64]), g.weight("f16", [1, 64, 64]))


def columns(g):
    return g.matmul(g.input("f16", [1, 2, 512]), g.input("f16", [1, "n", 512]))


def quantized(g):
    return g.decoding(g.input("bf16", [1, "n", 1024]), 24, "u8", 64)


def images(g):
    return g.conv(g.input("f16", ["n", 16, 16, 64]), g.weight("f16", [64, 3, 3, 64]), padding=1)


def colours(g):
    return g.conv(g.input("f16", ["n", 16, 16, 3]), g.weight("f16", [64, 3, 3, 3]), padding=1)


def attention(g):
    operands = [g.input("f16", ["n", 2, 72, 64], torch.randn) for _ in range(3)]
    return g.node("attention", operands, "f16", operands[0].shape, "value=0.125")


def scan(g):
    return g.node("scan", [g.input("i32", ["n", 300])], "i32", ["n", 300], "fn=add axes=[1]")


def sort(g):
    return g.node("sort", [g.input("f16", ["n", 300])], "i64", ["n", 2], "fn=max axes=[1]")


CASES = [
    *[("loops", pointwise), ("loops", sums), ("tiled", rows), ("thin", columns), ("stem", colours)],
    *[("flash 4x", attention), ("scan", scan), ("sort", sort)],
]
if IS_HOPPER:
    CASES += [("wgmma", rows), ("wgmma decoding", quantized), ("flash wgmma", attention)]
    CASES += [("wgmma halo", images), ("wgmma 128x64", images)]


def check(tactic, build):
    g = Case(n=(1, 64, 2**26))
    y = build(g)
    engine = g.output(y).check({"n": PERIOD}, exact=build is not attention, family=tactic)
    small = [x.to(DEVICE) for x in g.arguments({"n": PERIOD})]
    expected = engine(*small)[0]
    times = ELEMENTS // max(x.numel() for x in (*small, expected)) + 2
    shapes = (shape for _, shape, _ in g.inputs)
    large = [x.repeat([times if n == "n" else 1 for n in s]) for x, s in zip(small, shapes)]
    axis = y.shape.index("n")
    actual = engine(*large)[0].unflatten(axis, (times, PERIOD))
    assert torch.equal(actual, expected.unsqueeze(axis).expand_as(actual)), tactic
    assert any(step["tactic"].startswith(tactic) for step in engine.profile(*large))


# One test, since each case takes up to 30 GB.
def test_more_than_two_billion_elements():
    for tactic, build in CASES:
        check(tactic, build)
        torch.cuda.empty_cache()
