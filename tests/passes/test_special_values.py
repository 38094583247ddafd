"""Rewrites keep eager's answer for NaN, infinities, signed zeros and large angles."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
from comparing import Function, assert_same

from .building import Built

HALF, INF, NAN = torch.float16, math.inf, math.nan
KEYS, USED = 8, 5


def agrees_with_the_cpu(built):
    """Eager's GPU kernels let NaN cross groups and taps too, depending on which one cuDNN picks."""
    actual = built.compiled(*built.args).cpu()
    expected = built.model.to("cpu", torch.double)(*(x.cpu().double() for x in built.args))
    assert expected.isfinite().any() and not expected.isfinite().all()
    assert_same(actual, expected.to(actual.dtype))


def spoiled_cache():
    """Unused slots hold NaN and infinities. The second sequence uses no slot."""
    q, k, v = torch.randn(3, 2, 2, KEYS, 16)
    k[:, :, USED:] = torch.tensor([NAN, INF, -INF])[:, None]
    return q, k, v, torch.arange(KEYS) >= torch.tensor([USED, 0]).view(2, 1, 1, 1)


def future(s):
    return s.new_ones(KEYS, KEYS, dtype=torch.bool).triu(1)


def penalty(s, hidden):
    return torch.zeros_like(hidden, dtype=s.dtype).masked_fill(hidden, -INF)


def bias(s):
    return torch.arange(KEYS, device=s.device).to(s.dtype) / 4


MASKS = {
    "fill": lambda s, unused: s.masked_fill(unused, -INF),
    "where": lambda s, unused: torch.where(~unused, s, -INF),
    "lowest": lambda s, unused: s.masked_fill(unused, torch.finfo(s.dtype).min),
    "finite": lambda s, unused: s.masked_fill(unused, -1e4),
    "bias_first": lambda s, unused: (s + bias(s)).masked_fill(unused, -INF),
    "bias_last": lambda s, unused: s.masked_fill(unused, -INF) + bias(s),
    "causal": lambda s, unused: s.masked_fill(future(s), -INF),
    "causal_lowest": lambda s, unused: s.masked_fill(future(s), torch.finfo(s.dtype).min),
    "both": lambda s, unused: s.masked_fill(future(s) | unused, -INF),
    "two_fills": lambda s, unused: s.masked_fill(future(s), -INF).masked_fill(unused, -1e4),
    # What is added hides no NaN.
    "added": lambda s, unused: s + penalty(s, unused),
    "added_causal": lambda s, unused: s + penalty(s, future(s)),
    "added_and_fill": lambda s, unused: (s + penalty(s, unused)).masked_fill(future(s), -1e4),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_fill_hides_keys_that_are_not_finite(name, device):
    model = lambda q, k, v, unused: MASKS[name](q @ k.mT / 4, unused).softmax(-1) @ v
    built = Built(model, *spoiled_cache(), device=device, dtype=HALF).agrees()
    assert built.steps.count("attention") == 1


@pytest.mark.parametrize("head", [16, 136], ids=["fused", "decomposed"])
@pytest.mark.parametrize("name", ["fill", "two_fills"])
def test_so_does_attention_that_is_kept_in_float32(name, head, device):
    model = lambda q, k, v, unused: MASKS[name](q @ k.mT / 4, unused).softmax(-1) @ v
    settings = {"enabled_precisions": {HALF}, "autocast_max_depth_of_reduction": 4}
    *operands, unused = spoiled_cache()
    operands = [F.pad(x, (0, head - x.shape[-1])) for x in operands]
    built = Built(model, *operands, unused, device=device, **settings).agrees()
    assert ("attention" in built.steps) == (head == 16)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_the_mask_of_sdpa_is_added(dtype, device):
    model = lambda q, k, v, unused: F.scaled_dot_product_attention(q, k, v, ~unused)
    q, k, v, unused = spoiled_cache()
    k[:, 0, USED:] = 1
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        Built(model, q, k, v, unused, device=device, dtype=dtype).agrees()


def test_a_finite_fill_can_beat_the_scores(device):
    model = lambda q, k, v, unused: (q @ k.mT).masked_fill(unused, -1e4).softmax(-1) @ v
    _, _, v, unused = spoiled_cache()
    q = torch.full_like(v, 40)
    Built(model, q, -q, v, unused, device=device, dtype=HALF).agrees()


@pytest.mark.parametrize("normalized", [False, True])
def test_a_temperature_does_not_overflow_the_queries(normalized, device):
    def model(q, k, v, temperature):
        return ((F.normalize(q, dim=-1) if normalized else q) @ k.mT * temperature).softmax(-1) @ v

    q, k, v = torch.randn(3, 1, 2, KEYS, 16)
    q[..., 0], k[..., 0] = 6e4, 0
    model = Function(model, temperature=torch.tensor([0.5, 2]).view(2, 1, 1))
    built = Built(model, q, k / 4, v, device=device, dtype=HALF).agrees()
    assert ("attention" in built.steps) == normalized


FACTORS = torch.tensor([1, INF, -INF, NAN, 0, -0.0, 3e4, -2])
CHAINS = {
    "times": lambda y, s: y * s,
    "over": lambda y, s: y / s,
    "shifted": lambda y, s: (y - 0.5) * s + 1,
    "zero": lambda y, s: y * -0.0,
}


@pytest.mark.parametrize(("dtype", "has_bias"), [(torch.float32, False), (HALF, True)], ids=str)
@pytest.mark.parametrize("name", CHAINS)
def test_factors_meet_the_sum_and_not_its_terms(name, dtype, has_bias, device):
    layer = nn.Linear(16, 8, bias=has_bias)
    model = Function(lambda x, layer, s: CHAINS[name](layer(x), s), layer=layer, s=FACTORS.clone())
    built = Built(model, torch.randn(6, 16) / 4, device=device, dtype=dtype).agrees()
    assert built.steps == ["matmul"]
    actual, expected = built.compiled(*built.args), built.model(*built.args)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def test_a_refit_may_bring_an_infinite_factor(device):
    make = lambda s: Function(lambda x, conv, s: conv(x) * s, conv=nn.Conv2d(3, 8, 3), s=s)
    first, second = make(torch.ones(8, 1, 1)), make(FACTORS.view(8, 1, 1).clone()).to(device)
    built = Built(first, torch.randn(1, 3, 6, 6), device=device, immutable_weights=False)
    torch_kiln.refit(built.compiled, second.state_dict())
    assert_same(built.compiled(*built.args), second(*built.args).detach())


def spoiled(*shape):
    x = torch.randn(shape)
    x.view(-1)[torch.randperm(x.numel())[:3]] = torch.tensor([NAN, INF, -INF])
    return x


@pytest.mark.parametrize(("channels", "groups"), [(32, 8), (256, 32)])
def test_nan_stays_in_its_group(channels, groups, device):
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=groups).requires_grad_(False)
    conv.weight[:, 0, 0, 0] = -0.0  # A pruned weight still multiplies.
    x = spoiled(1, channels, 32, 1024 // channels)
    built = Built(nn.Sequential(conv, nn.ReLU()), x, device=device, dtype=HALF)
    assert f"groups={groups}" not in built.nodes("conv")[0]
    agrees_with_the_cpu(built)


TRANSPOSED = {
    "uneven_phases": lambda: nn.ConvTranspose2d(8, 8, 3, 2, 1),
    "uncropped": lambda: nn.ConvTranspose2d(8, 8, 4, 2, 1),
    "few_channels": lambda: nn.ConvTranspose2d(3, 8, 3, 2),
    "empty_phases": lambda: nn.ConvTranspose2d(8, 4, 1, 2),
    "dilated": lambda: nn.ConvTranspose2d(8, 4, 2, 2, dilation=2),
    "depthwise": lambda: nn.ConvTranspose2d(8, 8, 3, 2, groups=8),
    "line": lambda: nn.ConvTranspose1d(8, 4, 5, 3, groups=2),
}


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("name", TRANSPOSED)
def test_nan_reaches_only_its_own_taps(name, dtype, device):
    conv = TRANSPOSED[name]()
    x = spoiled(2, conv.in_channels, *[5] * len(conv.stride))
    agrees_with_the_cpu(Built(conv, x, device=device, dtype=dtype))


@pytest.mark.parametrize("slope", [0.01, 0, 1e-60, -0.5, 3])
def test_leaky_relu_keeps_every_special_value(slope, device):
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, -1e-45, 2.0, -2.0])
    built = Built(nn.LeakyReLU(slope), x, device=device)
    actual, expected = built.compiled(*built.args).cpu(), F.leaky_relu(x, slope)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[3:], expected.signbit()[3:])
    assert bool(built.nodes("max")) == (slope == 0.01)


def test_sums_of_negative_zeros_are_positive(device):
    def model(x):
        one = x[:, :1]
        return [1 / y for y in (one.sum(1), one.mean(1), x[0, 0].sum(), x.sum(1), one.prod(1))]

    Built(model, torch.full((3, 4), -0.0), device=device).agrees()


@pytest.mark.parametrize("is_mean", [False, True])
def test_only_a_variance_is_summed_around_the_means_of_its_chunks(is_mean):
    """That form gives NaN for an infinite term. Only it has a choice in it."""
    model = lambda x, c: ((x - (x.mean() if is_mean else c / 3)) ** 2).sum()
    built = Built(model, torch.ones(2**17 - 1), torch.ones(1))
    assert bool(built.nodes("select", parallelism=132)) == is_mean


ANGLES = {
    "product": lambda t, layer: (t[:, :1] * layer.weight[0]).sin(),
    "phase": lambda t, layer: (t * 0.3 + 1.1).cos(),
    "projected": lambda t, layer: (layer(t) * 2 * math.pi + layer.weight[0]).sin(),
    "fourier": lambda t, layer: (t[:, :1] @ layer.weight[:1] * math.tau).cos(),
}


@pytest.mark.parametrize("name", ANGLES)
def test_angles_keep_eagers_rounding(name, device):
    layer = nn.Linear(16, 16, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.randint(-8, 8, (16, 16)) / 8)  # Sums are exact in any order.
    t = torch.randint(100, 1000, (4, 16)).float()
    Built(Function(ANGLES[name], layer=layer), t, device=device, dtype=torch.bfloat16).agrees()


def spectrum(wave, window):
    return torch.stft(wave, 1024, window=window, return_complex=True).mT


def by_basis(wave, window):
    angles = torch.outer(*(torch.arange(n, device=wave.device) for n in (1024, 513))) % 1024
    frames = wave.unfold(-1, 1024, 512) * window
    return sum((frames @ f(angles * (math.tau / 1024))) ** 2 for f in (torch.cos, torch.sin))


POWERS = {
    "squared": lambda wave, window: spectrum(wave, window).abs() ** 2,
    "parts": lambda wave, window: torch.view_as_real(spectrum(wave, window)).square().sum(-1),
    "scaled": lambda wave, window: spectrum(wave * 32767, window).abs() / 2,
    "by_basis": by_basis,
}


@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("name", POWERS)
def test_spectra_stay_float32(name, logged, device):
    def model(wave, window, bank):
        bands = POWERS[name](wave, window) @ bank
        return bands.clamp(min=1e-10).log10() if logged else bands

    model = Function(model, window=torch.ones(1024), bank=torch.rand(513, 16))
    tone = torch.sin(torch.arange(2048) * 0.1728)[None]
    built = Built(model, tone, device=device, enabled_precisions={HALF})
    if name == "by_basis" and not logged:  # Its transform may be lowered, but not its squares.
        assert torch_kiln.verify(built.compiled, built.model, built.args)
    else:
        built.agrees()


def test_a_given_spectrum_stays_float32_before_its_logarithm(device):
    model = Function(lambda power, bank: (power @ bank + 1e-12).log(), bank=torch.rand(16, 8))
    power = torch.rand(2, 16) * torch.tensor([[1e-9], [1e6]])
    Built(model, power, device=device, enabled_precisions={HALF}).agrees()


ACTIVATIONS = {
    "snake": lambda x: x + x.sin() ** 2,
    "squared_relu": lambda x: x.relu() ** 2,
    "layer_norm": lambda x: F.layer_norm(x, [16]),
    "rms_norm": lambda x: x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt(),
    "log_spectrum": lambda x: torch.fft.fft(x).abs().log(),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_other_squares_are_lowered(name):
    model = lambda x, layer: layer(ACTIVATIONS[name](x)).log_softmax(-1)
    built = Built(Function(model, layer=nn.Linear(16, 16)), torch.randn(4, 16))
    assert " f16[" in built.nodes("matmul", lower_precision="f16")[0]
