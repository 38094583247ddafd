"""A convolution of a nearest-upsampled image runs on the small image."""

import copy
import re

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import assert_as_accurate_as_eager, assert_same
from torch_kiln import Input, _core

from .building import Built
from .running import Running

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
DEEP = 256  # Enough channels for 16-bit floats to gain.


def image(*size, batch=1, channels=48):
    return torch.randn(batch, channels, *(size or (20, 22)))


def decoder(*after, factor=2, taps=3, mode="nearest", conv=nn.Conv2d, channels=48, **window):
    return nn.Sequential(
        nn.Upsample(scale_factor=factor, mode=mode),
        conv(channels, 40, taps, **{"padding": "same"} | window),
        *after,
    )


def parts(built, **options):
    return len(built.nodes("conv", **options) + built.nodes("matmul", **options))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 4),
        ({"bias": False, "mode": "nearest-exact"}, 4),
        ({"padding": 0}, 4),
        ({"padding": 3}, 4),
        ({"taps": 5}, 4),
        ({"taps": (2, 4)}, 4),
        ({"taps": 2, "padding": 0}, 1),  # Parts with equal windows are then merged.
        ({"groups": 2}, 4),
        ({"factor": 3}, 9),
        ({"factor": (1, 2), "stride": (2, 1), "padding": 1, "taps": 5}, 2),
        ({"factor": (4, 2)}, 6),
    ],
    ids=str,
)
def test_each_part_is_a_convolution_of_the_small_image(settings, count, device):
    assert parts(Built(decoder(**settings), image(24, 26), device=device).agrees()) == count


@pytest.mark.parametrize(
    ("settings", "size", "count"),
    [({"conv": nn.Conv1d, "taps": 7}, [601], 2), ({"conv": nn.Conv3d}, [3, 5, 6], 8)],
    ids=["line", "volume"],
)
def test_other_ranks(settings, size, count, device):
    assert parts(Built(decoder(**settings), image(*size), device=device).agrees()) == count


@pytest.mark.parametrize(
    "settings",
    [{"mode": "bilinear"}, {"factor": 1.5}, {"stride": 2, "padding": 1}, {"dilation": 2}],
    ids=str,
)
def test_other_convolutions_stay(settings, device):
    assert parts(Built(decoder(**settings), image(), device=device).agrees()) == 1


def test_a_convolution_that_saves_too_little_stays():
    assert parts(Built(decoder(), image(), dtype=torch.half)) == 1
    assert parts(Built(decoder(), image()), parallelism=132) == 1


def test_dynamic_sizes(device):
    spec = Input(min_shape=(1, 48, 2, 2), opt_shape=(2, 48, 20, 20), max_shape=(3, 48, 40, 40))
    built = Built(decoder(nn.ReLU()), image(20, 20, batch=2), device=device, inputs=[spec])
    assert parts(built.agrees(image(2, 2)).agrees(image(5, 9, batch=3))) == 4


def test_one_loop_sums_the_parts_and_activates():
    model = decoder(nn.BatchNorm2d(40), nn.SiLU(), nn.Conv2d(40, 8, 3), channels=DEEP)
    built = Built(model, image(channels=DEEP), dtype=torch.half).agrees()
    assert built.steps == ["loop", "conv", "conv", "conv", "matmul", "loop", "conv"]


@HALVES
def test_the_parts_on_the_target(dtype, device):
    """A GPU folds only larger images, so it is given the graph that the host folded."""
    built = Built(decoder(channels=DEEP), image(channels=DEEP), dtype=dtype)
    text, weights = _core.text.optimize(built.lowered), built.model.state_dict()
    names = re.findall(r'= weight\(\).*? name="(.*?)"', text)
    (actual,) = Running(text, device, *(weights[name] for name in names))(*built.args)
    assert parts(built) == 4
    assert_same(actual, built.model(*built.args))


@HALVES
@pytest.mark.parametrize("mean", [0, 200])
def test_filters_that_cancel_a_large_mean_keep_their_accuracy(dtype, mean):
    model = decoder(channels=DEEP, padding=0)
    model[1].weight.data -= model[1].weight.data.mean((2, 3), keepdim=True)
    built = Built(model, image(channels=DEEP) + mean, dtype=dtype)
    assert parts(built) == 4
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_give_what_eager_does(value):
    built = Built(decoder(), image())
    (x,) = built.args
    x[0, 3, 0, 0] = x[0, 5, 9, 20] = x[0, 0, 19, 21] = value
    actual, expected = built.compiled(x), built.model(x)
    assert parts(built) == 4 and expected.isnan().any()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same(actual, expected)


def test_refitted_and_live_weights():
    built, other = Built(decoder(), image()), decoder().requires_grad_(False)
    (x,) = built.args
    live = copy.deepcopy(built.model)
    compiled = torch.compile(live, backend="kiln", options={"device": "cpu"})
    assert_same(compiled(x), built.model(x))
    live.load_state_dict(other.state_dict())
    torch_kiln.refit(built.compiled, other.state_dict())
    assert_same([compiled(x), built.compiled(x)], [other(x)] * 2)
