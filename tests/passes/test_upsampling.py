"""A nearest upsampling folds into the filters of the convolution after it."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
from comparing import Function, assert_as_accurate_as_eager, assert_same
from torch_kiln import Input, _core

from .building import Built
from .running import Running

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def image(*size, batch=1):
    return torch.randn(batch, 48, *(size or (32, 34)))


def decoder(*after, factor=2, taps=3, mode="nearest", conv=nn.Conv2d, outputs=48, **window):
    return nn.Sequential(
        conv(48, 48, 1),
        nn.Upsample(scale_factor=factor, mode=mode),
        conv(48, outputs, taps, **{"padding": "same"} | window),
        *after,
    )


def phases(built):
    return len(built.nodes("conv"))


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 4),
        ({"bias": False, "mode": "nearest-exact"}, 4),
        ({"padding": 0}, 4),
        ({"padding": 3}, 4),
        ({"taps": 5}, 4),
        ({"taps": (2, 4)}, 4),
        ({"factor": 3}, 9),
        ({"factor": (1, 2), "outputs": 64}, 2),
        ({"factor": (4, 2)}, 6),  # The two middle rows are equal.
    ],
    ids=str,
)
def test_each_phase_is_a_convolution_of_the_small_image(settings, count, device):
    assert phases(Built(decoder(**settings), image(36, 40), device=device).agrees()) == count


def test_one_spatial_axis(device):
    model = decoder(conv=nn.Conv1d, taps=7, factor=4)
    assert phases(Built(model, image(700, batch=2), device=device).agrees()) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "bilinear"},
        {"factor": 1.5},
        {"stride": 2, "padding": 1},
        {"dilation": 2},
        {"groups": 2},
        {"outputs": 8},
        {"taps": 2, "padding": 0},  # The result has an odd size.
    ],
    ids=str,
)
def test_other_convolutions_stay(settings, device):
    assert phases(Built(decoder(**settings), image(), device=device).agrees()) == 1


def test_a_convolution_too_small_for_its_launches_stays():
    assert phases(Built(decoder(), image(8, 8))) == 1
    assert len(Built(decoder(), image()).nodes("conv", parallelism=132)) == 1


def test_dynamic_sizes(device):
    spec = Input(min_shape=(1, 48, 2, 2), opt_shape=(2, 48, 32, 32), max_shape=(3, 48, 40, 40))
    built = Built(decoder(nn.ReLU()), image(32, 32, batch=2), device=device, inputs=[spec])
    assert phases(built.agrees(image(2, 2)).agrees(image(5, 9, batch=3))) == 4


@pytest.mark.parametrize("after", [nn.Identity(), nn.LeakyReLU(), nn.SiLU(), nn.PReLU(48)], ids=str)
def test_the_epilogues_activate_and_interleave(after):
    model = decoder(nn.BatchNorm2d(48), after, nn.Conv2d(48, 8, 3))
    built = Built(model, image(), dtype=torch.half).agrees()
    assert built.steps[built.steps.index("matmul") + 1 :] == ["conv"] * 5


def test_the_epilogues_write_into_a_concat_with_a_skip_connection():
    model = Function(
        lambda x, skip, up, last: last(torch.cat([up(x), skip], 1)),
        up=decoder(nn.ReLU()),
        last=nn.Conv2d(96, 8, 3),
    )
    built = Built(model, image(), image(64, 68), dtype=torch.half).agrees()
    assert built.steps == ["loop", "matmul"] + ["conv"] * 5


def test_results_that_are_used_before_and_after_an_activation(device):
    def uses(x, up):
        y = up(x)
        return y, y.relu().transpose(2, 3), F.group_norm(y, 4), torch.cat([y, y * 2], 1)

    assert phases(Built(Function(uses, up=decoder()), image(), device=device).agrees()) == 4


@HALVES
def test_the_phases_on_the_target(dtype, device):
    """A GPU folds only larger images, so it is given the graph that the host folded."""
    built = Built(decoder(nn.SiLU(), nn.Conv2d(48, 8, 1)), image(), dtype=dtype)
    text, weights = _core.text.optimize(built.lowered), built.model.state_dict()
    names = re.findall(r'= weight\(\).*? name="(.*?)"', text)
    (actual,) = Running(text, device, *(weights[name] for name in names))(*built.args)
    assert phases(built) == 4
    assert_same(actual, built.model(*built.args))


@HALVES
@pytest.mark.parametrize("mean", [0, 10])
@pytest.mark.parametrize("factor", [2, 3])
def test_summed_weights_keep_the_accuracy(dtype, mean, factor):
    model = decoder(factor=factor)
    model[0].bias.data += mean
    model[2].weight.data -= model[2].weight.data.mean((2, 3), keepdim=True)
    built = Built(model, image(), dtype=dtype)
    assert phases(built) == factor**2
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)


def test_an_image_without_rounding_errors_folds_only_in_float32():
    assert phases(Built(decoder()[1:], image(), dtype=torch.half)) == 1
    assert phases(Built(decoder()[1:], image()).agrees()) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_sums_of_the_largest_weights_do_not_overflow(dtype):
    model = decoder(bias=False)
    model[0].weight.data *= 1e-3
    model[0].bias.data *= 1e-3
    model[2].weight.data[5, 7] = torch.finfo(dtype).max
    built = Built(model, image(), dtype=dtype)
    actual, expected = built.compiled(*built.args), built.model(*built.args)
    assert phases(built) == 4 and expected.isfinite().all()
    assert_same(actual.unbind(1), expected.unbind(1))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_values_that_are_not_finite_reach_the_same_results(value):
    built = Built(decoder()[1:], image())
    (x,) = built.args
    x[0, 3, 0, 0] = x[0, 5, 9, 20] = x[0, 0, 31, 33] = value
    actual, expected = built.compiled(x), built.model(x)
    # Where eager adds products of one infinity with weights of both signs, their sum has one sign.
    has_one_sign = actual.isinf() & expected.isnan()
    assert phases(built) == 4 and has_one_sign.any() == (value == value)
    assert_same(actual.masked_fill(has_one_sign, torch.nan), expected)


def test_refitted_and_live_weights():
    built, other = Built(decoder(), image()), decoder().requires_grad_(False)
    (x,) = built.args
    live = copy.deepcopy(built.model)
    compiled = torch.compile(live, backend="kiln", options={"device": "cpu"})
    assert_same(compiled(x), built.model(x))
    live.load_state_dict(other.state_dict())
    torch_kiln.refit(built.compiled, other.state_dict())
    assert_same([compiled(x), built.compiled(x)], [other(x)] * 2)
