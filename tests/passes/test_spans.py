"""Attention learns which keys each query sees, and its answers stay eager's."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comparing import Function, assert_same
from torch_kiln import Input, _core

from .building import Built

L = 520
HALF = torch.float16


def qkv(length=L):
    return torch.randn(3, 2, 2, length, 16).unbind()


def positions(q):
    key = torch.arange(q.shape[2], device=q.device)
    return key[:, None], key


def attention_of(built):
    (line,) = built.nodes("attention")
    return line


def has_mask(line):
    return len(re.findall(r"%\d+", line)) == 6


def spans_of(built):
    """What the engine computes as the op's last operand, for the first batch and head."""
    spans = re.findall(r"%\d+", attention_of(built))[-1]
    text = re.sub(r"output %\d+.*", f"output {spans}", _core.text.optimize(built.lowered))
    engine = _core.Engine(_core.parse(text), oracle=True)
    engine.load([])
    return engine(*(x.cpu() for x in built.args))[0][0, 0]


BANDS = {
    "sliding": lambda query, key: (key <= query) & (key > query - 100),
    "both ways": lambda query, key: (query - key).abs() <= 40,
    "negated": lambda query, key: ~((query - key).abs() > 40),
    "ahead": lambda query, key: key <= query + 7,
    "chunks": lambda query, key: (key >= query // 128 * 128) & (key <= query),
}


@pytest.mark.parametrize("name", BANDS)
def test_a_band_needs_no_mask(name, device):
    model = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, BANDS[name](*positions(q)))
    built = Built(model, *qkv(), device=device, dtype=HALF).agrees()
    assert "spans" in attention_of(built) and not has_mask(attention_of(built))
    assert built.plan()["prepared_bytes"] + built.plan()["arena_bytes"] < L * L


def test_keys_outside_a_band_are_no_band(device):
    def model(q, k, v):
        query, key = positions(q)
        return F.scaled_dot_product_attention(q, k, v, (query - key).abs() > 40)

    assert has_mask(attention_of(Built(model, *qkv(), device=device, dtype=HALF).agrees()))


def test_a_window_and_padding_at_any_length(device):
    def model(q, k, v, keep):
        mask = BANDS["sliding"](*positions(q)) & keep[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask)

    shapes = lambda *s: {
        f"{name}_shape": [n if each == L else each for each in s]
        for name, n in [("min", 2), ("opt", L), ("max", 900)]
    }
    inputs = [Input(**shapes(2, 2, L, 16), dtype=HALF)] * 3 + [
        Input(**shapes(2, L), dtype=torch.bool)
    ]
    built = Built(model, device=device, dtype=HALF, inputs=inputs)
    assert built.plan()["arena_bytes"] < L * L
    for length in (2, 130, 700):
        keep = torch.stack([torch.arange(length) >= length // 3, torch.rand(length) < 0.9])
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # For rows that see nothing.
            built.agrees(*qkv(length), keep)


def documents():
    """Three sequences are packed into one."""
    return torch.bucketize(torch.arange(L), torch.tensor([100, 350]), right=True).expand(2, L)


@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("how", ["sdpa", "added", "filled"])
def test_blocks_are_found_on_the_device(how, dtype, device):
    lowest = torch.finfo(dtype).min

    def model(q, k, v, ids):
        same = ((ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0))[:, None]
        if how == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, same)
        scores = q @ k.mT * 0.25
        penalty = torch.where(same, 0, lowest).to(dtype)
        masked = scores + penalty if how == "added" else scores.masked_fill(~same, lowest)
        return masked.softmax(-1) @ v

    built = Built(model, *qkv(), documents(), device=device, dtype=dtype).agrees()
    assert spans_of(built)[[0, 99, 100, 519]].tolist() == [
        [0, 100, 0],
        [0, 100, 0],
        [100, 350, 0],
        [350, L, 0],
    ]
    # Sequences that are mixed up, and padding, whose rows see no key.
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        built.agrees(*qkv(), torch.randint(-1, 3, (2, L)))


def test_a_finite_penalty_hides_nothing_from_a_row_that_sees_only_such_keys(device):
    def model(q, k, v, penalty):
        query, key = positions(q)
        scores = (q @ k.mT * 0.25 + penalty[:, None, None]).masked_fill(key > query, -math.inf)
        return scores.softmax(-1) @ v

    penalty = torch.where(torch.arange(L) < torch.tensor([[200], [0]]), -3e38, 0)
    built = Built(model, *qkv(), penalty, device=device, dtype=torch.bfloat16).agrees()
    assert spans_of(built)[[199, 200]].tolist() == [[0, L, 1], [200, L, 0]]


def penalized(how, penalty):
    """Causal attention that puts a finite penalty on the later keys."""

    def model(q, k, v):
        query, key = positions(q)
        mask = torch.where(key <= query, 0, penalty).to(q.dtype)
        if how == "sdpa":
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores = q @ k.mT * 0.25
        masked = scores + mask if how == "added" else scores.masked_fill(key > query, penalty)
        return masked.softmax(-1) @ v

    return model


@pytest.mark.parametrize("length", [40, L])
@pytest.mark.parametrize(
    ("how", "dtype", "penalty", "size"),
    [
        ("sdpa", HALF, -65504.0, 200),
        ("sdpa", torch.bfloat16, -1e9, 1e5),
        ("added", torch.float32, -1e9, 1e5),
        ("filled", torch.bfloat16, -1e30, 1e16),
    ],
    ids=str,
)
def test_scores_can_make_up_for_a_finite_penalty(how, dtype, penalty, size, length, device):
    built = Built(penalized(how, penalty), *qkv(length), device=device, dtype=dtype).agrees()
    if length == L:  # Ordinary scores cannot, so the later keys are skipped.
        assert spans_of(built)[[0, 99]].tolist() == [[0, 1, 0], [0, 100, 0]]
    # Every score lies below the penalty, except that of the last key.
    q, k, v = qkv(length)
    q[1], k[1], k[1, :, -1] = size, -size, size
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        built.agrees(q, k, v)


def test_a_bias_for_each_head_is_not_searched(device):
    model = Function(F.scaled_dot_product_attention, attn_mask=torch.randn(2, L, L))
    assert "spans" not in attention_of(Built(model, *qkv(), device=device, dtype=HALF).agrees())


@pytest.mark.parametrize(
    ("kind", "implementation", "feature"),
    [("gemma3_text", "sdpa", "causal"), ("gemma2", "eager", "cap="), ("gpt_oss", "eager", "sinks")],
)
def test_published_models(kind, implementation, feature, device):
    from transformers import AutoConfig, AutoModel

    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, vocab_size=50)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16, sliding_window=90)
    config = AutoConfig.for_model(kind, **sizes, **heads, num_local_experts=4, pad_token_id=0)
    net = AutoModel.from_config(config, attn_implementation=implementation)
    model = Function(lambda ids, keep, net: net(ids, keep, use_cache=False)[0], net=net)
    keep = torch.arange(L) >= torch.tensor([[0], [150]])
    built = Built(model, torch.randint(1, 50, (2, L)), keep.long(), device=device)
    lines = built.nodes("attention")
    assert len(lines) == 2 and all(feature in line and "spans" in line for line in lines)
    actual, expected = built.compiled(*built.args), built.model(*built.args)
    assert_same(actual[keep], expected[keep])
