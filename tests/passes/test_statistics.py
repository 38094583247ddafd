"""Long reductions for norms, which read their tensor once."""

import pytest
import torch
from torch import nn

from torch_kiln import _core

from .building import Built


def split_for_a_gpu(model, x):
    """The optimized graph of a model without weights, and the steps that a GPU would get."""
    built = Built(model, x, dtype=x.dtype)
    return _core.text.optimize(built.lowered, parallelism=132), built.plan()["steps"]


def run(text, x):
    engine = _core.Engine(_core.parse(text), oracle=True)
    engine.load([])
    return engine(x)[0]


def image(dtype, mean=0.0, size=(64, 65)):
    x = torch.randn(2, 16, *size, dtype=torch.float64) + mean
    return x.to(dtype).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [(64, 64), (67, 61)])
@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float16, 0), (torch.float16, 1000), (torch.bfloat16, 100)]
)
@pytest.mark.parametrize("has_outliers", [False, True])
def test_a_variance_in_one_pass_is_as_accurate_as_eager(has_outliers, dtype, mean, size):
    model, x = nn.GroupNorm(4, 16, affine=False), image(dtype, mean, size)
    if has_outliers:  # Some of them are pivots.
        x[torch.rand(x.shape) < 0.02] += 500
    text, steps = split_for_a_gpu(model, x)
    assert len(steps) == 3 and steps[0]["text"].count("reduce") == 2
    exact = model(x.double())
    assert (run(text, x) - exact).norm() <= 1.05 * (exact.to(dtype) - exact).norm()


def test_a_variance_in_one_pass_keeps_what_is_not_finite_to_its_group():
    model, x = nn.GroupNorm(4, 16, affine=False), image(torch.float16)
    x[0, 0] = torch.inf
    x[0, 5, 3, 3], x[1, 8, 9, 9], x[1, 12:] = torch.nan, -torch.inf, 7
    torch.testing.assert_close(
        run(split_for_a_gpu(model, x)[0], x), model(x.double()).half(), equal_nan=True
    )


def test_float32_keeps_two_passes_over_each_chunk():
    model, x = nn.GroupNorm(4, 16, affine=False), image(torch.float32)
    first = split_for_a_gpu(model, x)[1][0]["text"]
    assert first.count("load") == 1 and "div" in first


def test_reductions_of_the_same_elements_share_a_loop(device):
    def spread(x):
        return x.amax(1).sin() @ x.amin(1).cos().T

    built = Built(spread, torch.randn(8, 40, 16), device=device).agrees()
    assert sum("reduce" in step["text"] for step in built.plan()["steps"]) == 1
