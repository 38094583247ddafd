"""A compiled `nn.TransformerEncoder` leaves at the padded positions what inference does."""

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import assert_same
from torch_kiln import Input


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("has_norm", [False, True])
@torch.no_grad()
def test_padding_gives_eagers_values(has_norm, device):
    layer, norm = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.LayerNorm(16)
    norm.bias.normal_()
    model = nn.TransformerEncoder(layer, 2, norm if has_norm else None).eval().to(device)
    text = Input(min_shape=(1, 1, 16), opt_shape=(3, 6, 16), max_shape=(4, 8, 16))
    mask = Input(min_shape=(1, 1), opt_shape=(3, 6), max_shape=(4, 8), dtype=torch.bool)
    fast = torch_kiln.compile(
        model,
        arg_inputs=[text],
        kwarg_inputs={"src_key_padding_mask": mask},
        device=device,
        require_full_compilation=True,
    )
    x = torch.randn(2, 5, 16, device=device)
    at_the_end = torch.arange(5, device=device) >= torch.tensor([[3], [4]], device=device)
    for padded in at_the_end, at_the_end.flip(1), at_the_end[:1]:
        given = dict(src=x[: len(padded)], src_key_padding_mask=padded)
        assert_same(fast(**given), model(**given))
