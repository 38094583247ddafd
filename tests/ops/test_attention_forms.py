"""`flex_attention`, and the ops of the backends that a decomposed CUDA graph holds."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_kiln
from comparing import Function, assert_as_accurate_as_eager, assert_same, segments
from torch_kiln._runtime.engine import open_program
from whole_modules import check_whole

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def heads(batch, queries, keys):
    return torch.randn(batch, 4, queries, 16), *torch.randn(2, batch, 4, keys, 16)


def attention_ops(fast):
    return open_program(fast.engines()[0].program).graph.text().count("= attention(")


SCORES = {
    "plain": lambda slopes: None,
    "bias": lambda slopes: lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
    "capped": lambda slopes: lambda s, b, h, i, j: (s / 2).tanh() * 2,
    "hiding": lambda slopes: lambda s, b, h, i, j: torch.where(i > j, s, -torch.inf),
}


@pytest.mark.parametrize("kind", SCORES)
def test_a_score_function_at_any_size(kind, device):
    def attend(x, slopes):
        q, k, v = x.split([4, 2, 2], 1)
        k, v = (each.repeat(1, 1, 2, 1) for each in (k, v))
        return flex_attention(q, k, v, SCORES[kind](slopes), enable_gqa=True, scale=0.3)

    calls = [torch.randn(batch, 8, length, 16) for batch, length in ((2, 6), (1, 1), (3, 11))]
    fast = check_whole(Function(attend, slopes=torch.rand(4)), *calls, device=device)
    assert attention_ops(fast) == (kind in ("plain", "bias"))


@pytest.mark.parametrize("kind", ["plain", "bias", "capped"])
def test_a_block_mask_hides_keys_that_are_nan_and_may_leave_a_query_none(kind, device):
    mask = create_block_mask(lambda b, h, i, j: (j < i) & (j < 5), None, None, 8, 8, device=device)
    q, k, v = heads(2, 8, 8)
    k[:, :, 4:] = torch.nan

    def attend(q, k, v, slopes):
        return flex_attention(q, k, v, SCORES[kind](slopes), mask)

    check_whole(Function(attend, slopes=torch.rand(4)), (q, k, v), device=device)


def test_the_log_of_the_sums(device):
    check_whole(lambda *x: flex_attention(*x, return_lse=True), heads(1, 5, 7), device=device)


def test_flex_attention_under_torch_compile(device, engine_calls):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + 0.1 * j) * 2

    given = [x.to(device) for x in heads(1, 5, 7)]
    options = dict(device=device, require_full_compilation=True)
    assert_same(torch.compile(attend, backend="kiln", options=options)(*given), attend(*given))
    assert len(engine_calls) == 1


def swapped(op, q, k, v, *rest):
    return op(*(x.transpose(1, 2) for x in (q, k, v)), *rest)[0].transpose(1, 2)


# Each is causal. The flag says whether the last query lines up with the last key.
BACKENDS = {
    "flash": (lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.0, True)[0], True),
    "efficient": (
        lambda *x: aten._scaled_dot_product_efficient_attention(*x, None, False, 0.0, True)[0],
        False,
    ),
    "cudnn": (
        lambda *x: aten._scaled_dot_product_cudnn_attention(*x, None, False, 0.0, True)[0],
        False,
    ),
    "inner flash": (
        lambda *x: swapped(aten._flash_attention_forward, *x, None, None, 5, 9, 0.0, True, False),
        True,
    ),
    "inner efficient": (
        lambda *x: swapped(aten._efficient_attention_forward, *x, *[None] * 5, 0.0, 2),
        True,
    ),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_ops_of_cuda_backends(backend, device):
    op, is_from_end = BACKENDS[backend]
    given = tuple(x.to(device, torch.half) for x in heads(2, 5, 9))
    program = torch.export.export(Function(op), given)
    fast = torch_kiln.dynamo.compile(program, device=device, require_full_compilation=True)
    sees = torch.ones(5, 9, dtype=torch.bool, device=device).tril(4 if is_from_end else 0)
    assert_same(fast(*given), F.scaled_dot_product_attention(*given, sees))
    if device == "cuda":
        assert_same(fast(*given), op(*given))


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_a_decomposed_graph_is_one_engine(backend, is_masked, device):
    def attend(q, k, v):
        mask = (k[..., 0] > -1)[:, :, None] if is_masked else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not is_masked) + 1

    given = tuple(x.to(device, torch.half) for x in heads(2, 37, 37))
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH], set_priority=True):
        program = torch.export.export(Function(attend), given).run_decompositions()
    fast = torch_kiln.dynamo.compile(program, device=device, require_full_compilation=True)
    assert segments(fast) == ["_run_on_acc_0"]
    assert_as_accurate_as_eager(fast, Function(attend), *given)
