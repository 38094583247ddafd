"""Columns that get room or another order, so that whole vectors can be stored and read."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln

from .building import Built

HALF = torch.float16
ROWS = 18000  # With 60 columns, enough for the rules to apply.


class Heads(nn.Module):
    """Attention with two heads of 30, and then a norm."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(60, 60) for _ in range(4))
        self.norm = nn.LayerNorm(60)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (2, 30)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(F.normalize(q, dim=-1), k, v)
        return self.norm(self.out(y.transpose(1, 2).flatten(2)))


def test_heads_of_an_odd_size_are_not_copied(device):
    built = Built(Heads(), torch.randn(ROWS // 8, 8, 60), device=device, dtype=HALF).agrees()
    assert all("f16[1, 18000, 64]" in line for line in built.nodes("matmul"))
    # The input gets its pitch, and the two norms remain.
    assert built.steps.count("loop") == 3


def test_what_is_not_finite_does_not_spread_through_the_room(device):
    x = torch.randn(ROWS // 8, 8, 60)
    built = Built(Heads(), x, device=device, dtype=HALF)
    x[3, 2, 59], x[5, 0, 0] = torch.nan, torch.inf
    y = built.compiled(*built.moved([x]))
    assert (~y.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() == [3, 5]
    assert y[[3, 5]].isnan().all()


def test_a_small_layer_keeps_its_columns(device):
    built = Built(Heads(), torch.randn(4, 8, 60), device=device, dtype=HALF).agrees()
    assert all("f16[1, 32, 60]" in line for line in built.nodes("matmul"))


def test_rows_that_end_within_a_vector_get_a_pitch_instead_of_a_copy(device):
    model = nn.Sequential(nn.LayerNorm(60), nn.Linear(60, 60), nn.GELU(), nn.Linear(60, 8))
    built = Built(model, torch.randn(ROWS, 60), device=device, dtype=HALF).agrees()
    assert built.steps == ["loop", "matmul", "matmul"]
    assert built.listing.count("f16[1, 18000, 60] strides [0, 64, 1]") == 2


def test_a_pitch_serves_dynamic_rows(device):
    model = nn.Sequential(nn.LayerNorm(60), nn.Linear(60, 60), nn.LayerNorm(60))
    rows = torch_kiln.Input(
        min_shape=(1, 60), opt_shape=(ROWS, 60), max_shape=(2 * ROWS, 60), dtype=HALF
    )
    built = Built(model, torch.randn(5, 60), device=device, dtype=HALF, inputs=[rows])
    assert built.agrees().agrees(torch.randn(131, 60)).steps == ["loop", "matmul", "loop"]


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("activates_first", [False, True])
def test_a_pixel_shuffle_between_convolutions_stores_vectors(activates_first, taps, device):
    middle = [nn.PReLU(32), nn.PixelShuffle(2)] if activates_first else [nn.PixelShuffle(2)]
    model = nn.Sequential(nn.Conv2d(8, 32, taps), *middle, nn.Conv2d(8, 8, 3))
    x = torch.randn(2, 8, 6, 7).contiguous(memory_format=torch.channels_last)
    first = Built(model, x, device=device, dtype=HALF).agrees().plan()["steps"][0]
    # Columns count up by one in the address, with jumps only after each line of a new pixel.
    assert "+ i1 +" in first["text"].splitlines()[-1]
    assert "(i1/4)" not in first["text"].splitlines()[-1]


def test_weights_with_room_or_a_pitch_are_refitted_and_saved(device, tmp_path):
    built = Built(Heads(), torch.randn(ROWS // 8, 8, 60), device=device, dtype=HALF)
    built.model = Heads().to(device, HALF).requires_grad_(False)
    torch_kiln.refit(built.compiled, built.model.state_dict())
    built.agrees()
    torch_kiln.save(built.compiled, tmp_path / "heads.kiln")
    built.compiled = torch_kiln.load(tmp_path / "heads.kiln", device=device)
    built.agrees()
