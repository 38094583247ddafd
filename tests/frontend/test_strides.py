"""Under `torch.compile`, outputs have eager's strides."""

import pytest
import torch
import torch.nn.functional as F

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
