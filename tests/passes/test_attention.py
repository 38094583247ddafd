"""Attention is found however it is spelled, and masks keep their meaning in every row."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import Function, assert_as_accurate_as_eager
from torch_kiln import Input

from .building import Built

B, H, L, D = 2, 4, 6, 16
HALF = torch.float16


def qkv(key_heads=H, keys=L):
    return torch.randn(B, H, L, D), *torch.randn(2, B, key_heads, keys, D).unbind()


def padding():
    """True attends. The first sequence is padded on the left, and the second is empty."""
    return torch.tensor([[0, 0, 1, 1, 1, 1], [0] * 6], dtype=torch.bool)


def triangle(q):
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions <= positions[:, None]


def only_attention(built):
    """Whether the one attention step is causal, and the strides of its mask, if it has one."""
    assert built.steps.count("attention") == 1 and "matmul" not in built.steps
    head, *operands = built.listing.split("\nattention ")[1].split("\nrun ")[0].strip().splitlines()
    mask = operands[3].split("strides ")[1].split(" from")[0] if len(operands) == 5 else None
    return "causal" in head, mask and eval(mask)


def flat(x):
    return x.flatten(0, 1)


SPELLINGS = {
    "divided": lambda q, k, v: (q @ k.mT / math.sqrt(D)).softmax(-1) @ v,
    "query_scaled": lambda q, k, v: ((q * 0.25) @ k.mT).softmax(-1) @ v,
    "both_scaled": lambda q, k, v: ((q * 0.5) @ (k.mT * 0.5)).softmax(-1) @ v,
    "float32_softmax": lambda q, k, v: F.softmax(q @ k.mT * 0.25, -1, dtype=torch.float).half() @ v,
    "bmm": lambda q, k, v: torch.bmm(torch.bmm(flat(q) * 0.25, flat(k).mT).softmax(-1), flat(v)),
    "einsum": lambda q, k, v: torch.einsum(
        "bhij,bhjd->bhid", (torch.einsum("bhid,bhjd->bhij", q, k) * 0.25).softmax(-1), v
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, device):
    built = Built(SPELLINGS[name], *qkv(), device=device, dtype=HALF).agrees()
    assert only_attention(built) == (False, None)


def with_weights(q, k, v):
    weights = (q @ k.mT * 0.25).softmax(-1)
    return weights @ v, weights


NEAR_MISSES = {
    "weights_are_returned": with_weights,
    "over_queries": lambda q, k, v: (q @ k.mT * 0.25).softmax(-2) @ v,
    "weights_transposed": lambda q, k, v: (q @ k.mT * 0.25).softmax(-1).mT @ v,
    "capped_twice": lambda q, k, v: (q @ k.mT).tanh().tanh().softmax(-1) @ v,
    "capped_after_a_bias": lambda q, k, v: (q @ k.mT + v[..., :L]).tanh().softmax(-1) @ v,
    "sink_keeps_its_weight": lambda q, k, v: (
        torch.cat([q @ k.mT * 0.25, v[..., :1]], -1).softmax(-1)[..., 1:] @ v
    ),
    "mild_fill": lambda q, k, v: (q @ k.mT * 0.25).masked_fill(~triangle(q), -1).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay_matmuls(name, device):
    built = Built(NEAR_MISSES[name], *qkv(), device=device, dtype=HALF).agrees()
    assert "attention" not in built.steps


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True], ids=["padded", "causal"])
@pytest.mark.parametrize("fill", ["-inf", "lowest", "-1e4"])
@pytest.mark.parametrize("how", ["fill", "add"])
def test_spelled_rows_that_see_nothing_keep_eagers_answer(how, fill, causal, dtype, device):
    if (how, fill) == ("add", "-1e4"):
        fill = "-30"  # Adding -1e4 leaves eager only its own rounding errors.
    value = torch.finfo(dtype).min if fill == "lowest" else float(fill)

    def model(q, k, v, keep):
        visible = keep[:, None, None] & triangle(q) if causal else keep[:, None, None]
        scores = q @ k.mT * 0.25
        if how == "fill":
            return scores.masked_fill(~visible, value).softmax(-1) @ v
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, value)
        return (scores + mask).softmax(-1) @ v

    if fill == "-30":
        built = Built(model, *qkv(), padding() | (torch.arange(L) == 0), device=device, dtype=dtype)
    else:
        built = Built(model, *qkv(), padding(), device=device, dtype=dtype)
    is_causal, strides = only_attention(built.agrees())
    assert is_causal == (causal and fill == "-inf" and how == "fill")
    assert strides[1] == 0 and (strides[2] == 0) == (is_causal or not causal)


TRIANGLES = {
    "compared": triangle,
    "tril": lambda q: q.new_ones(L, L, dtype=torch.bool).tril(),
    "not_triu": lambda q: ~q.new_ones(L, L).triu(1).bool(),
    "additive": lambda q: q.new_full((L, L), -math.inf).triu(1),
}


@pytest.mark.parametrize("name", TRIANGLES)
def test_a_triangle_becomes_causal(name, device):
    model = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, TRIANGLES[name](q))
    built = Built(model, *qkv(), device=device, dtype=HALF).agrees()
    assert only_attention(built) == (True, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_so_does_a_triangle_of_the_lowest_number(dtype, device):
    mask = lambda q: torch.where(triangle(q), 0, torch.finfo(dtype).min).to(dtype)
    model = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q))
    built = Built(model, *qkv(), device=device, dtype=dtype).agrees()
    assert only_attention(built) == (True, None)


@pytest.mark.parametrize("diagonal", [-1, 1])
def test_a_shifted_triangle_does_not(diagonal, device):
    mask = lambda q: q.new_ones(L, L, dtype=torch.bool).tril(diagonal)
    model = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q))[:, :, 1:]
    causal, strides = only_attention(Built(model, *qkv(), device=device, dtype=HALF).agrees())
    assert not causal and strides[:2] == [0, 0]


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_padding_splits_from_the_triangle(dtype, device):
    def model(q, k, v, keep):
        return F.scaled_dot_product_attention(q, k, v, triangle(q) & keep[:, None, None])

    built = Built(model, *qkv(), padding(), device=device, dtype=dtype)
    # Eager's fused GPU kernels disagree among themselves on rows that see nothing.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        built.agrees()
    causal, strides = only_attention(built)
    assert causal and strides[1:] == [0, 0, 1]


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_repeated_keys_become_groups(key_heads, spelled, dtype, device):
    def model(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, H // key_heads, -1, -1).flatten(1, 2) for x in (k, v))
        return SPELLINGS["divided"](q, k, v) if spelled else F.scaled_dot_product_attention(q, k, v)

    built = Built(model, *qkv(key_heads, keys=9), device=device, dtype=dtype).agrees()
    assert f"attention {B}x{H}x{L}x{D} by {B}x{key_heads}x9x{D}" in built.listing


def test_tiled_keys_are_no_groups(device):
    tiled = lambda x: x.repeat(1, 2, 1, 1)
    model = lambda q, k, v: F.scaled_dot_product_attention(q, tiled(k), tiled(v))
    Built(model, *qkv(2), device=device, dtype=HALF).agrees()


def test_a_bias_stays_beside_the_triangle(device):
    def model(q, k, v, bias):
        return (q @ k.mT * 0.25 + bias).masked_fill(~triangle(q), -math.inf).softmax(-1) @ v

    built = Built(Function(model, bias=torch.randn(H, L, L)), *qkv(), device=device, dtype=HALF)
    causal, strides = only_attention(built.agrees())
    assert causal and strides[0] == 0


def test_multihead_attention_at_any_size(device):
    model = Function(lambda x, layer: layer(x, x, x)[0], layer=nn.MultiheadAttention(64, 4))
    spec = Input(min_shape=(1, 1, 64), opt_shape=(7, 3, 64), max_shape=(20, 5, 64), dtype=HALF)
    built = Built(model, device=device, dtype=HALF, inputs=[spec])
    assert built.steps.count("attention") == 1 and built.steps.count("matmul") == 2
    for length, batch in [(1, 1), (7, 3), (20, 2)]:
        built.agrees(torch.randn(length, batch, 64))


def capped(q, k, v):
    scores = (q @ k.mT * 0.7 / 2).tanh() * 2
    return scores.masked_fill(~triangle(q), -math.inf).softmax(-1) @ v


def with_sinks(q, k, v, sinks):
    both = torch.cat([q @ k.mT * 0.25, sinks.view(H, 1, 1).expand(B, -1, q.shape[2], -1)], -1)
    return (both - both.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_a_soft_cap_stays_in_the_kernel(dtype, device):
    built = Built(capped, *qkv(), device=device, dtype=dtype).agrees()
    assert only_attention(built) == (True, None) and "cap 2" in built.listing


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_sinks_stay_in_the_kernel(dtype, device):
    sinks = torch.tensor([0.5, -math.inf, 300, math.nan])
    built = Built(with_sinks, *qkv(), sinks, device=device, dtype=dtype).agrees()
    assert built.steps.count("attention") == 1 and "matmul" not in built.steps


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
@pytest.mark.parametrize("how", ["fill", "add"])
def test_a_sink_as_low_as_the_fill_shares_a_row_that_sees_nothing(how, dtype, device):
    lowest = torch.finfo(dtype).min

    def model(q, k, v, keep, sink):
        scores, keep = q @ k.mT * 0.25, keep[:, None, None]
        penalty = torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, lowest)
        scores = scores.masked_fill(~keep, lowest) if how == "fill" else scores + penalty
        return torch.cat([scores, sink.expand(B, H, L, 1)], -1).softmax(-1)[..., :-1] @ v

    built = Built(model, *qkv(), padding(), torch.tensor([lowest]), device=device, dtype=dtype)
    assert built.agrees().steps.count("attention") == 1


@pytest.mark.parametrize("model", [capped, Function(with_sinks, sinks=torch.randn(H))])
def test_what_has_no_kernel_keeps_its_cap_and_sinks(model, device):
    # It is recognized for float16, but stays float32, for which the heads are too large.
    settings = {"enabled_precisions": {HALF}, "autocast_max_depth_of_reduction": 4}
    built = Built(model, *torch.randn(3, B, H, L, 136), device=device, **settings).agrees()
    assert "attention" not in built.steps


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("magnitude", [1, 1e-15, 1e15])
def test_float32_is_one_kernel_and_as_accurate_as_eager(magnitude, spelled, device):
    q, k, v = torch.randn(3, 2, 3, 300, 64).unbind()
    model = SPELLINGS["query_scaled"] if spelled else F.scaled_dot_product_attention
    built = Built(model, q * magnitude, k / magnitude, v * magnitude**2, device=device)
    assert built.steps == ["attention"]
    assert_as_accurate_as_eager(built.compiled, built.model, *built.args)


def test_float32_keeps_infinities_and_the_largest_values(device):
    q, k, v = qkv()
    q, k[0, 0, 2, 0], v[0, 1, 3, 5], v[1, 0, 1, 2] = q.abs(), -math.inf, math.inf, math.nan
    v[1, 1, 0, 0] = torch.finfo(torch.float32).max
    built = Built(SPELLINGS["divided"], q, k, v, device=device)
    torch.testing.assert_close(
        built.compiled(*built.args), built.model(*built.args), equal_nan=True
    )


def test_attention_writes_its_part_of_a_concat(device):
    def joined(q, k, v, x, up, down):
        heads = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return F.linear(torch.cat([heads, F.linear(x, up).relu()], 2), down)

    weights = torch.randn(32, 32) / 4, torch.randn(32, 128) / 8
    args = *torch.randn(3, 2, 3, 40, 32), torch.randn(2, 40, 32), *weights
    steps = Built(joined, *args, device=device, dtype=torch.float16).agrees().plan()["steps"]
    assert [step["title"].split()[0] for step in steps] == ["attention", "matmul", "matmul"]
