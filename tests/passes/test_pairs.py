"""Rotary embeddings of interleaved pairs, with the norm before them, are one loop."""

import pytest
import torch
import torch.nn.functional as F

from torch_kiln import Input

from .building import Built


def by_swapping(x, cos, sin):
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(-2) * sin


def rotated(x, cos, sin):
    real, imaginary, cos, sin = x[..., 0::2], x[..., 1::2], cos[..., 0::2], sin[..., 1::2]
    return real * cos - imaginary * sin, real * sin + imaginary * cos


def by_stacking(x, cos, sin):
    return torch.stack(rotated(x, cos, sin), -1).flatten(-2)


def by_assigning(x, cos, sin):
    y = torch.empty_like(x)
    y[..., 0::2], y[..., 1::2] = rotated(x, cos, sin)
    return y


def operands(tokens=9, head=32):
    return torch.randn(2, tokens, 3, head), *torch.randn(2, tokens, 1, head)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head", [32, 6])
@pytest.mark.parametrize("rotate", [by_swapping, by_stacking, by_assigning])
def test_a_norm_and_a_rotation_are_one_loop(rotate, head, dtype, device):
    def model(x, cos, sin):
        return rotate(F.rms_norm(x, [head], eps=1e-6), cos, sin).transpose(1, 2).contiguous()

    built = Built(model, *operands(head=head), device=device, dtype=dtype).agrees()
    (step,) = built.plan()["steps"]
    # A guard that differs between neighbours would keep a load from taking a whole vector.
    assert step["text"].count("store") == 1 and " if " not in step["text"]


def test_a_rotation_of_two_joined_sequences(device):
    def model(x, y, cos, sin):
        return by_swapping(torch.cat([x, y * 2], 1), cos, sin)

    x, cos, sin = operands()
    built = Built(model, x[:, :4].clone(), x[:, 4:].clone(), cos, sin, device=device)
    assert built.agrees().steps == ["loop"]


def test_a_rotation_after_a_projection(device):
    def model(x, w, cos, sin):
        y = x @ w
        return y + cos.flip(-1), by_stacking(y, cos, sin)

    x, cos, sin = operands()
    Built(model, x, torch.randn(32, 32), cos, sin, device=device, dtype=torch.half).agrees()


@pytest.mark.parametrize(("heads", "is_stored"), [(16, True), (4, False)])
def test_a_table_in_parts_is_joined_if_many_heads_read_it(heads, is_stored):
    def model(x, a, b):
        return x * torch.cat([a, b], -1)

    parts = torch.randn(4096, 1, 32), torch.randn(4096, 1, 96)
    built = Built(model, torch.randn(4096, heads, 128), *parts).agrees()
    assert (" if " not in built.plan()["steps"][-1]["text"]) == is_stored


def test_assigned_pairs_of_a_dynamic_length(device):
    def model(x):
        y = torch.zeros_like(x)
        y[:, 1::2], y[:, 0::2] = x[:, 0::2] + 1, x[:, 1::2] * 2
        return y

    spec = Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(9, 16))
    built = Built(model, torch.randn(4, 16), device=device, inputs=[spec])
    assert not built.agrees(torch.randn(9, 16)).agrees(torch.randn(1, 16)).nodes("scatter")


@pytest.mark.parametrize(
    ("width", "first", "second"),
    [(17, "0:16:2", "1::2"), (16, "0::4", "1::4"), (16, "0::2", "2::2"), (16, "0::2", "1:15:2")],
)
def test_assignments_that_leave_elements_stay(width, first, second, device):
    a, b = (slice(*(int(n) if n else None for n in s.split(":"))) for s in (first, second))

    def model(x):
        y = x + 1
        y[:, a], y[:, b] = x[:, a] * 2, x[:, b] * 3
        return y

    assert Built(model, torch.randn(3, width), device=device).agrees().nodes("scatter")


SHUFFLES = {
    "swapped": lambda x: x.unflatten(1, (-1, 2)).flip(2).flatten(1),
    "reversed": lambda x: x.flip(1),
    "repeated": lambda x: x.repeat_interleave(2, 1),
    "repeated four times": lambda x: x.repeat_interleave(4, 1),
    "even": lambda x: x[:, 0::2].repeat_interleave(2, 1),
    "odd": lambda x: x[:, 1::2].repeat_interleave(2, 1),
    "shifted": lambda x: x[:, 1:9].repeat_interleave(2, 1),
    "padded": lambda x: F.pad(x.flip(1), (8, 8)),
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("width", [16, 12])
def test_loads_that_shuffle_a_vector(width, dtype, device):
    for shuffle in SHUFFLES.values():
        x = torch.arange(5 * width).view(5, width).to(dtype)
        Built(lambda x, shuffle=shuffle: shuffle(x) + 1, x, device=device).agrees()
