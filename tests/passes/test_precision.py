"""Which roundings stay, and which float32 work may be done in 16 bits."""

import collections
import copy
import re

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import torch_kiln
from comparing import Function, randomise_norms, relative_error

from .building import Built

HALVES = pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)


@HALVES
@pytest.mark.parametrize(
    "step",
    [lambda x, y: x > y, lambda x, y: (x * 37).floor(), lambda x, y: (x * 99).int()],
    ids=["compared", "floor", "int"],
)
def test_step_functions_see_eagers_roundings(step, half, device):
    x = torch.rand(4096) * 3
    y = (x.to(half) * 1.7 + 0.25) * x.to(half)
    built = Built(lambda x, y: step((x * 1.7 + 0.25) * x, y), x, y, device=device, dtype=half)
    assert torch.equal(built.compiled(*built.args), built.model(*built.args))


@HALVES
def test_a_compared_matmul_is_rounded_first(half, device):
    # Each sum is 4097, which both 16-bit types round to 4096.
    x, w = torch.ones(8, 16), torch.zeros(8, 16)
    w[:, 0], w[:, 1] = 4096, 1
    built = Built(Function(lambda x, w: x @ w.T == 4096, w=w), x, device=device, dtype=half)
    assert built.compiled(*built.args).all()


def lowered(model, x, device, half=torch.half, **settings):
    """The result's error against float32, and the operand dtype of each contraction step."""
    built = Built(model, x, device=device, enabled_precisions={half}, **settings)
    actual, expected = built.compiled(*built.args), built.model(*built.args)
    assert actual.dtype == torch.float32
    steps = [step.splitlines() for step in built.listing.split("run ")[1:]]
    steps = [step for step in steps if step[0].startswith(("matmul", "conv", "attention"))]
    dtypes = [step[2].split()[1].split("[")[0] for step in steps]
    return relative_error(actual, expected), dtypes, built


@HALVES
def test_a_residual_network_keeps_16_bits_between_layers(half, device):
    def model(x, layers):
        x = layers[0](x).relu()
        return layers[2]((layers[1](x) + x).relu())

    layer = lambda: nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
    model = Function(model, layers=randomise_norms(nn.ModuleList(layer() for _ in range(3))))
    error, dtypes, built = lowered(model, torch.randn(1, 16, 8, 8), device, half)
    assert dtypes == ["f16" if half == torch.half else "bf16"] * 3
    assert error < 2 * torch.finfo(half).eps
    assert built.listing.split("run ", 1)[1].count("store f32") == 1


UNSAFE = {
    "angles": lambda x, layer: (layer(x) * 1000).sin(),
    "exponentials": lambda x, layer: layer((x + 12).exp()),
    "grids": lambda x, layer: F.grid_sample(
        x[None, None], layer(x).view(1, 4, 8, 2), align_corners=True
    ),
    "boxes": lambda x, layer: x[torchvision.ops.nms(layer(x)[:, :4], x[:, 0], 0.5)],
    "counts": lambda x, layer: layer((x * 1e5).long().float()),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_contractions_stay_float32(name, device):
    model = Function(UNSAFE[name], layer=nn.Linear(16, 16))
    error, dtypes, _ = lowered(model, torch.randn(4, 16), device)
    assert dtypes == ["f32"] and error < 1e-3


def test_float32_attention_is_fused_in_16_bits(device):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    error, dtypes, built = lowered(layer, torch.randn(2, 9, 64), device)
    assert set(dtypes) == {"f16"} and built.steps.count("attention") == 1 and error < 2e-3


def stack():
    layers = {"first": nn.Linear(16, 32), "act": nn.GELU(), "last": nn.Linear(32, 16)}
    return nn.Sequential(nn.Sequential(collections.OrderedDict(layers)), nn.LayerNorm(16))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"autocast_excluded_nodes": {"^first$"}}, ["f32", "f16"]),
        ({"autocast_excluded_nodes": r"0\.last"}, ["f16", "f32"]),
        ({"autocast_excluded_nodes": ["linear_1"]}, ["f16", "f32"]),
        ({"autocast_excluded_ops": {"torch.ops.aten.linear.default"}}, ["f32", "f32"]),
        ({"autocast_excluded_ops": {torch.ops.aten.gelu}}, ["f16", "f16"]),
        ({"autocast_max_depth_of_reduction": 16}, ["f16", "f32"]),
        ({"autocast_calibration_dataloader": [torch.ones(4, 16)]}, ["f16", "f16"]),
        (
            {
                "autocast_calibration_dataloader": [torch.ones(4, 16)],
                "autocast_max_output_threshold": 0.01,
            },
            ["f32", "f32"],
        ),
    ],
    ids=str,
)
def test_settings_keep_products_wide(settings, expected, device):
    error, dtypes, _ = lowered(stack(), torch.randn(4, 16), device, **settings)
    assert dtypes == expected and error < 2e-3


def test_a_half_models_float32_regions_stay(device):
    model = Function(lambda x, layer: (y := layer(x.half()).float()) @ y.T, layer=nn.Linear(16, 16))
    assert lowered(model.half(), torch.randn(8, 16), device)[1] == ["f16", "f32"]


class Loud(nn.Module):
    """Its residual stream outgrows float16 in the middle, as that of T5 does."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
        self.gain = nn.Parameter(torch.full((16,), 3e5))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.layers[0](x).tanh()
        x = x + self.layers[2](self.layers[1](x) * self.gain)
        return self.layers[3](F.layer_norm(x, [16]))


def test_calibration_keeps_what_would_overflow(device, tmp_path):
    model, x = Loud(), torch.randn(4, 16)
    assert not copy.deepcopy(model).half()(x.half()).isfinite().all()
    assert not lowered(copy.deepcopy(model), x, device)[0] < 1
    data = torch.utils.data.TensorDataset(torch.randn(12, 16), torch.arange(12))
    loader = torch.utils.data.DataLoader(data, 4)
    error, dtypes, built = lowered(model, x, device, autocast_calibration_dataloader=loader)
    assert dtypes == ["f16", "f32", "f32", "f16"] and error < 2e-3
    assert model.calls == 2
    report = torch_kiln.profile(built.compiled, built.args)
    assert re.findall(r"in '(.*)'", report.kept_wide) == ["layers.1", "layers.2"]
    report.save_html(tmp_path / "page.html")
    assert "layers.1" in str(report) and "stay in float32" in (tmp_path / "page.html").read_text()
    torch_kiln.save(built.compiled, tmp_path / "m.kiln")
    for other in torch_kiln.load(tmp_path / "m.kiln", device=device), copy.deepcopy(built.compiled):
        assert torch.equal(other(*built.args), built.compiled(*built.args))


def test_a_large_mask_does_not_keep_attention_wide(device):
    mask = torch.full((9, 9), torch.finfo().min).triu(1)
    model = Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), mask=mask)
    x = torch.randn(1, 2, 9, 16)
    assert lowered(model, x, device, autocast_calibration_dataloader=[x])[1] == ["f16"]


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        (torch.ones(4, 16), "iterable of batches"),
        ([torch.ones(4, 16), torch.ones(4, 15)], r"batch 1: .*\(4, 15\), not \(any, 16\)"),
        ([{"input": torch.ones(4, 16) * torch.nan}], "batch 0: input 'input' holds NaN"),
        ([torch.ones(4, 16).double()], "batch 0: .*float64"),
        ([[]], "batch 0: the call has 0 positional"),
    ],
)
def test_bad_calibration_data_is_named(batches, message):
    with pytest.raises(torch_kiln.InputError, match=message):
        lowered(stack(), torch.ones(4, 16), "cpu", autocast_calibration_dataloader=batches)
