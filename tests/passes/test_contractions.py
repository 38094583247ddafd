"""Folding into matmuls and convolutions, their forms, siblings and gates."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import Function, randomise_norms

from .building import Built

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def image(channels=8, size=8):
    return torch.randn(2, channels, size, size).contiguous(memory_format=torch.channels_last)


def linears(*widths, bias=True):
    return nn.ModuleList(nn.Linear(32, n, bias=bias) for n in widths)


def last_step(built):
    return built.listing.split("\nrun ")[-1]


@DTYPES
@pytest.mark.parametrize("has_bias", [False, True])
def test_batch_norm_folds_or_runs_in_the_epilogue(has_bias, dtype, device):
    model = randomise_norms(nn.Sequential(nn.Conv2d(8, 16, 3, bias=has_bias), nn.BatchNorm2d(16)))
    built = Built(model, image(), device=device, dtype=dtype).agrees()
    (conv,) = built.nodes("conv")
    assert conv.count("%") == (4 if has_bias else 5)
    assert built.steps[-1] == "conv" and (" map " in last_step(built)) == has_bias


@DTYPES
def test_any_chain_of_per_channel_maps_folds(dtype, device):
    model = Function(
        lambda x, layer, a, b: (b - layer(x) * a) / 3 - b,
        layer=nn.Linear(32, 16, bias=False),
        a=torch.randn(16),
        b=torch.randn(16),
    )
    built = Built(model, torch.randn(3, 5, 32), device=device, dtype=dtype).agrees()
    assert built.steps == ["matmul"] and " map " not in last_step(built)


def test_a_per_row_factor_does_not_fold(device):
    model = Function(
        lambda x, layer, a: layer(x) * a, layer=nn.Linear(32, 16), a=torch.randn(16, 1)
    )
    built = Built(model, torch.randn(16, 32), device=device).agrees()
    assert " mul " in last_step(built)


def test_a_float32_result_is_not_rounded_to_16_bits(device):
    model = Function(lambda x, layer: layer(x).float() * 1e6, layer=nn.Linear(32, 16))
    built = Built(model, torch.randn(4, 32), device=device, dtype=torch.half)
    actual, expected = built.compiled(*built.args), built.model(*built.args)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e3)


def test_an_infinite_factor_does_not_fold(device):
    model = Function(lambda x, layer: layer(x) * float("inf"), layer=nn.Linear(32, 16))
    Built(model, torch.randn(4, 32), device=device).agrees()


FORMS = {
    "pointwise": (lambda: nn.Conv2d(8, 16, 1), "matmul"),
    "strided_pointwise": (lambda: nn.Conv2d(8, 16, 1, 2), "conv"),
    "padded_pointwise": (lambda: nn.Conv2d(8, 16, 1, padding=1), "conv"),
    "patches": (lambda: nn.Conv2d(8, 16, 4, 4), "matmul"),
    "patches_with_a_rest": (lambda: nn.Conv2d(8, 16, 3, 3), "matmul"),
    "overlapping": (lambda: nn.Conv2d(8, 16, 4, 2), "conv"),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, 2, 1, groups=8), "loop"),
    "depthwise_multiplied": (lambda: nn.Conv2d(8, 24, (3, 2), 1, 2, 2, groups=8), "loop"),
    "grouped": (lambda: nn.Conv2d(8, 8, 3, groups=2), "conv"),
}


@DTYPES
@pytest.mark.parametrize("name", FORMS)
def test_convolution_forms(name, dtype, device):
    make, kind = FORMS[name]
    built = Built(make(), image(), device=device, dtype=dtype).agrees()
    assert built.steps[-1] == kind and len(built.steps) <= 2


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_shallow_matmuls_are_loops(depth, device):
    built = Built(torch.matmul, torch.randn(2, 5, depth), torch.randn(2, depth, 7), device=device)
    assert built.agrees().steps == ["loop"]


def test_a_shared_matrix_merges_the_batch(device):
    model = lambda a, b: torch.bmm(a, b.expand(3, -1, -1).mT)
    built = Built(model, torch.randn(3, 5, 16), torch.randn(8, 16), device=device).agrees()
    assert "matmul 1x15x16 by 1x8x16" in built.listing


@DTYPES
def test_siblings_merge(dtype, device):
    layers = linears(32, 8) + linears(16, bias=False)
    model = Function(
        lambda x, p: ((p[0](x) * 0.3).amax(-1), p[1](x).sum(-1), p[2](x).amin(-1)), p=layers
    )
    built = Built(model, torch.randn(5, 32), device=device, dtype=dtype).agrees()
    assert built.steps.count("matmul") == 1 and "by 1x56x32" in built.listing


def test_siblings_with_epilogues_of_their_own_stay_apart(device):
    model = Function(lambda x, p: (p[0](x).relu(), p[1](x).tanh()), p=linears(16, 16))
    assert Built(model, torch.randn(5, 32), device=device).agrees().steps == ["matmul"] * 2


def geglu(x, p):
    value, gate = p[0](x).chunk(2, -1)
    return value * F.gelu(gate)


GATES = {
    "swiglu": (lambda x, p: F.silu(p[0](x)) * p[1](x), (24, 24)),
    "geglu": (geglu, (48,)),
    "glu": (lambda x, p: F.glu(p[0](x)), (48,)),
}


@DTYPES
@pytest.mark.parametrize("name", GATES)
def test_a_gate_runs_in_the_epilogue(name, dtype, device):
    function, widths = GATES[name]
    model = Function(function, p=linears(*widths))
    built = Built(model, torch.randn(2, 5, 32), device=device, dtype=dtype).agrees()
    assert built.steps == ["matmul"]


def test_a_gate_whose_half_is_needed_elsewhere(device):
    def model(x, p):
        gate = p[0](x)
        return F.silu(gate) * p[1](x), gate

    Built(Function(model, p=linears(24, 24)), torch.randn(5, 32), device=device).agrees()


@pytest.mark.parametrize(
    ("channels", "taps", "filled"), [(56, 40, 64), (56, 19, 56), (48, 40, 48), (72, 128, 80)]
)
def test_the_groups_of_a_long_window_are_filled_to_whole_rows(channels, taps, filled, device):
    model = nn.Conv1d(3 * channels, 144, taps, padding=taps // 2, groups=3)
    x = torch.randn(2, 3 * channels, 120)
    x[0, channels, 7] = torch.nan  # It must stay in its group.
    built = Built(model, x, device=device, dtype=torch.half).agrees()
    assert f"[144, 1, {taps}, {filled}]" in built.plan()["steps"][-1]["text"]


def test_each_of_several_parallel_blocks_adds_its_own_residual(device):
    class Blocks(nn.Module):
        def __init__(self):
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv1d(8, 8, k, padding="same") for k in (3, 5, 7))

        def forward(self, *inputs):
            first, second, third = (conv(x) + x for conv, x in zip(self.convs, inputs))
            return (first + second + third) / 3

    built = Built(Blocks(), *torch.randn(3, 2, 8, 40).unbind(), device=device).agrees()
    convs = [step["text"] for step in built.plan()["steps"] if step["title"].startswith("conv")]
    assert sorted(text.count("= load") for text in convs) == [1, 1, 3]
