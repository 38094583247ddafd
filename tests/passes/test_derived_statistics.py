"""A norm of a shallow convolution takes its statistics from the convolution's input."""

import copy

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import relative_error

from .building import Built


def speech(norm, taps=10, **options):
    return nn.Sequential(nn.Conv1d(1, 256, taps, 5, **options), norm, nn.GELU())


def built_for_long_inputs(model, device, typical=(1, 1, 400000)):
    """The rule goes by the typical size, so that the calls can be small."""
    least = [*typical[:2], *[20] * len(typical[2:])]
    sizes = torch_kiln.Input(
        min_shape=least, opt_shape=typical, max_shape=typical, dtype=torch.half
    )
    return Built(model, torch.randn(least), device=device, dtype=torch.half, inputs=[sizes])


def is_derived(built):
    return built.steps[-1] == "conv"


@pytest.mark.parametrize(
    ("make", "typical"),
    [
        (lambda: speech(nn.GroupNorm(256, 256), bias=False), (1, 1, 400000)),
        (lambda: speech(nn.GroupNorm(8, 256), padding=3, dilation=2), (3, 1, 400000)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 128, 2, 1, 1), nn.InstanceNorm2d(128)),
            (2, 2, 400, 400),
        ),
    ],
)
def test_the_norm_joins_the_epilogue(make, typical, device):
    built = built_for_long_inputs(make(), device, typical)
    assert is_derived(built)
    built.agrees(torch.randn(*typical[:2], *[37] * len(typical[2:])))


@pytest.mark.parametrize(
    ("make", "typical"),
    [
        (lambda: speech(nn.GroupNorm(8, 256), taps=12), (1, 1, 400000)),  # Too deep.
        (lambda: speech(nn.GroupNorm(8, 256)), (1, 1, 4000)),  # Too small.
    ],
)
def test_other_norms_read_the_result(make, typical):
    assert not is_derived(built_for_long_inputs(make(), "cpu", typical))


@pytest.fixture
def high_pass(device):
    model = speech(nn.GroupNorm(256, 256))
    model[0].weight.data -= model[0].weight.data.mean(-1, keepdim=True)
    return built_for_long_inputs(model, device)


def test_filters_that_cancel_their_input_are_as_accurate_as_eager(high_pass):
    (x,) = high_pass.moved([torch.linspace(0, 6, 900).sin().add(20).view(1, 1, -1)])
    exact = copy.deepcopy(high_pass.model).double()(x.double())
    assert relative_error(high_pass.compiled(x), exact) <= relative_error(high_pass.model(x), exact)


def test_silence_stays_flat_and_infinity_spoils_all(high_pass):
    # A result rounded to 16 bits would lie up to 0.04 deviations from its unrounded mean.
    assert high_pass.compiled(*high_pass.moved([torch.ones(1, 1, 200)])).abs().max() < 1e-4
    high_pass.agrees(torch.randn(1, 1, 200).index_fill(2, torch.tensor(77), torch.inf))
