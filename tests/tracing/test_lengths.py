"""Lengths that come through tensors, or through Python's `len`, `int` and `float`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
from comparing import Function, assert_same
from torch_kiln._pytorch import export_internals
from torch_kiln._pytorch.symbolic_builtins import _replaceable_types
from whole_modules import check_whole

SIGNALS = [torch.randn(2, 3, 9), torch.randn(1, 3, 4), torch.randn(5, 3, 31)]


@pytest.fixture
def without_dynamo(monkeypatch):
    """Dynamo would hide a failure of plain tracing, and has limits of its own."""
    export = export_internals.export

    def plain_only(*args, strict=False):
        if strict:
            pytest.fail("Dynamo was needed")
        return export(*args)

    monkeypatch.setattr(export_internals, "export", plain_only)


def trimmed(x):
    return x[..., : torch.ceil(torch.as_tensor(2 * x.shape[-1] / 3)).long()] * 2


def cut_and_written(x):
    start, y = (x[0, 0] > 0).sum(), x.clone()
    y[None, :, [0, 2], start:] = 0
    return y, x[x[:, :, 0] > 0, start - 2 : start]


def by_its_shape(x):
    return x / torch._shape_as_tensor(x)[1:].prod(), torch._shape_as_tensor(x[0, :, 0])


def through_builtins(x):
    scale = min(12 / x.shape[-1], 1.5)
    width = int(math.ceil(float(x.shape[-1]) / 4) * 4)
    assert isinstance(width, int)
    pooled = F.avg_pool1d(x, int(x.shape[-1]))
    return F.pad(x, (0, width - x.shape[-1])) * scale + torch.arange(len(x)).to(x)[
        :, None, None
    ], pooled


def counted(x):
    kept = x[x > 0]
    return torch.ones(len(kept) + int((x < -1).sum()), device=x.device) * float(x.max())


@pytest.mark.parametrize(
    "function", [trimmed, cut_and_written, by_its_shape, through_builtins, counted]
)
def test_the_whole_range_holds(function, device, without_dynamo):
    check_whole(function, *SIGNALS, device=device)
    assert globals().keys().isdisjoint(["len", "int", "float", "min", "max"])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(3, 4, 3, padding=1),
            nn.GroupNorm(2, 4),
            nn.ConvTranspose1d(4, 4, 4, stride=2, padding=1),
            nn.BatchNorm1d(4),
            nn.Upsample(scale_factor=2),
            nn.AvgPool1d(2),
        )

    def forward(self, x):
        frames = x[:, 0].exp().ceil().sum(1).clamp_min(1).long().max()
        ramp = torch.arange(frames, dtype=x.dtype, device=x.device)
        y = self.layers((x.mean(2, keepdim=True) * ramp).sin()).transpose(1, 2)
        return F.scaled_dot_product_attention(y, y, y).reshape(x.shape[0], -1)


def test_layers_over_a_predicted_duration(device, without_dynamo):
    check_whole(Decoder(), *SIGNALS, torch.full((2, 3, 4), -200.0), device=device)


def test_what_a_shape_rule_assumed_is_checked_if_the_shape_depends_on_it(device):
    def pooled(x):
        y = F.max_pool1d(x[x > 0][None], 2, 3, ceil_mode=True)
        return y * y.shape[-1]

    fast = torch_kiln.compile(Function(pooled), inputs=[torch.ones(12)], device=device)
    for count in range(2, 12):
        x = (torch.arange(12, device=device) < count).float()
        assert_same(fast(x), pooled(x))


def test_a_branch_on_the_number_of_boxes_is_not_decided_by_a_rule(device):
    ops = pytest.importorskip("torchvision.ops")

    def any_left(boxes):
        return boxes + 1 if ops.nms(boxes, boxes[:, 0], 0.5).numel() > 1 else boxes

    apart = torch.tensor([[0.0, 0, 1, 1], [5, 5, 6, 6]], device=device)
    fast = torch_kiln.compile(Function(any_left), inputs=[apart], device=device)
    for boxes in apart, apart[[0, 0]]:
        assert_same(fast(boxes), any_left(boxes))


@pytest.mark.parametrize("strict", [False, True])
def test_a_check_of_a_tensor_stays(strict, device):
    def checked(x):
        torch._check_tensor_all(x >= 0)
        return x + len(x)

    spec = torch_kiln.Input(min_shape=(1,), opt_shape=(2,), max_shape=(8,))
    settings = dict(device=device, strict=strict, require_full_compilation=True)
    fast = torch_kiln.compile(Function(checked), inputs=[spec], **settings)
    assert_same(fast(x := torch.rand(5, device=device)), checked(x))
    with pytest.raises(torch_kiln.InputError):
        fast(-x)


def test_a_model_that_needs_a_plain_number_is_traced_without_stand_ins(device, without_dynamo):
    def looked_up(x):
        return x * {0: 2, 1: 3}[int(torch.tensor(1))] + len(x)

    check_whole(looked_up, torch.randn(3), device=device)


@pytest.mark.parametrize(
    ("source", "replaceable"),
    [
        ("def f(n: int | None) -> float: return isinstance(n, (int, float)) and int(n)", 2),
        ("type(n) is int", 1),
        ("x.to(dtype=float); int.from_bytes(b)", 0),
    ],
)
def test_only_types_that_are_called_or_tested_against_get_stand_ins(source, replaceable):
    assert len(_replaceable_types(source)) == replaceable
