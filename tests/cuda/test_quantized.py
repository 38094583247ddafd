"""The kernels for 8-bit and 4-bit values that every GPU runs, against the oracle."""

import pytest
import torch
from ir_cases import DEVICE, DTYPES, HAS_GPU, Case, on_gpu
from problems import eight_bit, every_value, weight_only

__test__ = HAS_GPU
pytestmark = on_gpu


def awkward(shape):
    """Every float16, which holds each tie and each end of the 8-bit ranges."""
    return torch.arange(-(2**15), 2**15).short().view(torch.half).reshape(shape)


@pytest.mark.parametrize("arch", ["sm_75", None])
@pytest.mark.parametrize("width", [64, 1])
def test_every_conversion(width, arch):
    g = Case()
    x = g.input("f32", [65536 // width, width], awkward)
    x = x if width > 1 else g.view(x, [65535], "65535 - i0, 0")
    g.output(*(g.quantize(x, dtype) for dtype in ("i8", "u8", "e4m3")))
    g.output(*(g.cast(x, dtype) for dtype in ("e4m3", "e5m2")))
    for dtype in "i8", "e4m3", "e5m2":
        every = lambda _, dtype=dtype: torch.arange(256).byte().view(DTYPES[dtype])
        g.output(g.cast(g.input(dtype, [256], every), "f32"))
    g.check(**({"arch": arch} if arch else {}))


@pytest.mark.parametrize("family", ["thin", "tiled", "loops"])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize(
    "problem",
    [(1, 50, 576, "u8", 64), (11, 19, 160, "u8", 32, 2), (3, 33, 208, "i8"), (19, 16, 80, "e4m3")],
    ids=str,
)
def test_weights_are_decoded(problem, dtype, family):
    weight_only(dtype, *problem).check(family=family)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("stored", ["i8", "u8", "e4m3"])
def test_every_value_is_decoded_exactly(stored, dtype):
    every_value(dtype, stored, 8).check(family="thin")


def test_an_infinite_scale_spoils_only_its_own_column():
    g = weight_only("f16", 1, 24, 160, "u8", 32)
    g.weights[1][0] = torch.inf
    arguments, (expected, *_) = g.answer(0, {})
    (actual,) = g.engine(tactics=["thin"])(*(x.to(DEVICE) for x in arguments))
    assert torch.equal(actual[..., 1:].cpu(), expected[..., 1:])


def test_float32_activations_take_codes_too():
    weight_only("f32", 70, 40, 96, "u8", 32, 2).check(family="tiled")


def test_rows_come_and_go():
    g = Case(m=(0, 2, 100))
    g.output(g.decoding(g.input("f16", [1, "m", 128]), 24, "u8", 32))
    g.check(*({"m": m} for m in (2, 0, 1, 3, 17)), family="thin")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize("stored", ["i8", "e4m3"])
def test_eight_bit_products(stored, arch):
    eight_bit(stored, [2, 70, 144], [2, 40, 144], "f16").check(family="tiled", arch=arch)
    eight_bit(stored, [2, 9, 7, 24], [20, 3, 3, 24], "f32", padding=1).check(
        family="tiled", arch=arch
    )


def test_integer_sums_are_exact():
    g = Case()
    large = lambda shape: torch.randint(100, 128, shape)
    a, b = g.input("i8", [1, 20, 4099], large), g.input("i8", [1, 9, 4099], large)
    g.output(g.matmul(a, b, dtype="i32"), g.matmul(a, b, dtype="f32"), g.matmul(a, b)).check()
