"""Under `torch.compile`, outputs have eager's strides."""

import pytest
import torch
import torch.nn.functional as F

import torch_kiln
from comparing import assert_same


def layouts(a, b, image, volume):
    return (
        *(a.copysign(b), a // b, b // a, torch.div(a, 2, rounding_mode="floor"), a.xlogy(b)),
        *((a // b).sin(), (a // b).contiguous(), 3 // a),
        *(F.interpolate(volume, size=(3, 4, 5)), F.interpolate(image, scale_factor=2)),
        *(F.interpolate(a[None], size=7), F.pad(image, (1, 1, 1, 1), "reflect")),
    )


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_ops_that_pytorch_traces_with_other_strides(dynamic, device):
    a, b = torch.rand(6, 5).mT + 1, torch.rand(5, 6) + 1
    image, volume = (torch.randn(2, *sizes, 3).movedim(-1, 1) for sizes in ([4, 5], [2, 3, 4]))
    args = [x.to(device) for x in (a, b, image, volume)]
    options = {"require_full_compilation": True, "device": device}
    actual = torch.compile(layouts, backend="kiln", dynamic=dynamic, options=options)(*args)
    expected = layouts(*args)
    assert_same(actual, expected)
    assert [x.stride() for x in actual] == [x.stride() for x in expected]


class Windowing(torch.nn.Module):
    def forward(self, x):
        return x.as_strided((2, 2), (1, 2), 1) * 2


def test_a_storage_offset_counts_from_the_storage(device):
    model, whole = Windowing(), torch.arange(16.0, device=device)
    fast = torch_kiln.compile(model, inputs=[whole[:8]], device=device)
    lazy = torch.compile(model, backend="kiln", options={"device": device})
    assert_same([fast(whole[:8]), lazy(whole[:8])], [model(whole[:8])] * 2)
    assert_same(lazy(whole[4:12]), model(whole[4:12]))
    with pytest.raises(torch_kiln.InputError, match="'x' has the storage offset 4"):
        fast(whole[4:12])
