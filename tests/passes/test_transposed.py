"""A transposed convolution is a plain one, whose results interleave."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_kiln import Input

from .building import Built


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_every_window(stride):
    windows = list(itertools.product([1, 2, 3, 6], [0, 1, 2, 4], {0, stride - 1}, [1, 2, 3]))

    def each(x, w):
        return [
            F.conv_transpose1d(x, w[..., :taps], None, stride, padding, extra, 1, dilation)
            for taps, padding, extra, dilation in windows
        ]

    Built(each, torch.randn(1, 2, 10), torch.randn(2, 3, 6)).agrees()


@pytest.mark.parametrize(
    ("conv", "size"),
    [
        (nn.ConvTranspose1d(16, 16, 8, 4, 2), [9]),
        (nn.ConvTranspose2d(16, 16, 3, 2, 1, 1), [5, 6]),
        (nn.ConvTranspose2d(16, 16, 3, 1, 1), [5, 6]),
        (nn.ConvTranspose3d(8, 16, 4, 2, 1), [3, 4, 5]),
    ],
    ids=str,
)
def test_a_result_of_whole_phases_has_an_epilogue(conv, size, device):
    model = nn.Sequential(conv, nn.LeakyReLU())
    built = Built(model, torch.randn(2, conv.in_channels, *size), device=device).agrees()
    assert built.steps[-1] == "conv"


def test_a_deep_convolution_takes_fewer_taps_and_is_cropped():
    built = Built(nn.ConvTranspose1d(512, 8, 8, 4, 2), torch.randn(1, 512, 9)).agrees()
    assert built.steps[-2:] == ["conv", "loop"]


def test_dynamic_lengths(device):
    spec = Input(min_shape=(1, 8, 2), opt_shape=(1, 8, 9), max_shape=(1, 8, 40))
    conv = nn.ConvTranspose1d(8, 8, 8, 4, 2)
    built = Built(conv, torch.randn(1, 8, 9), device=device, inputs=[spec])
    assert built.agrees(torch.randn(1, 8, 2)).agrees(torch.randn(1, 8, 37)).steps[-1] == "conv"
