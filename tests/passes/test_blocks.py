"""Models of inverted residual blocks, whose steps a GPU may fuse."""

import pytest
import torch
from torchvision.models import efficientnet_b0, mobilenet_v3_large

from comparing import randomise_norms

from .building import Built


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [mobilenet_v3_large, efficientnet_b0])
def test_blocks_are_as_accurate_as_eager(make, dtype, device):
    x = torch.randn((32, 3, 224, 224) if device == "cuda" else (2, 3, 32, 32))
    built = Built(randomise_norms(make().features[:5]), x, device=device, dtype=dtype)
    assert device == "cpu" or "depthwise" in built.compiled._run_on_acc_0.engine.describe()
    ours, eager = built.compiled(*built.args), built.model(*built.args)
    exact = built.model.double()(built.args[0].double())
    assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()
