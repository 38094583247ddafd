"""Grouped matmuls, and the mixtures of experts that are made of them."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import torch_kiln
from comparing import Function, assert_same, relative_error, segments
from passes.building import Built
from torch_kiln import Input, _core
from torch_kiln._graph.nodes import describe_tensor

BF16 = torch.bfloat16
ROWS = 20


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def experts(x, ends, w):
    return torch._grouped_mm(x, w.mT, ends)


def gated(x, ends, w):
    gate, up = experts(x, ends, w).chunk(2, -1)
    return F.silu(gate) * up


def built(function, device, w=None, **settings):
    model = Function(function, w=torch.randn(4, 48, 16) if w is None else w)
    x, ends = torch.randn(ROWS, 16), offsets(3, 3, 11, ROWS)
    return Built(model, x, ends, device=device, dtype=BF16, **settings)


@pytest.mark.parametrize("function", [experts, gated])
def test_it_checks_the_offsets_and_reads_the_weights_where_they_lie(function, device):
    b = built(function, device).agrees()
    for ends in [(0, 0, 0, ROWS), (ROWS,) * 4, (1, 2, 3, ROWS)]:
        b.agrees(torch.randn(ROWS, 16), offsets(*ends))
    assert b.steps == ["loop", "grouped_matmul"] and "prepare" not in b.listing


@pytest.mark.parametrize("function", [experts, gated])
def test_weights_in_the_other_order_are_packed_once(function, device):
    b = built(lambda x, ends, w: function(x, ends, w.mT), device, torch.randn(4, 16, 48)).agrees()
    assert b.steps == ["loop", "grouped_matmul"]
    assert b.compiled._run_on_acc_0.engine.packed() == [0]  # The given form is not kept.


def test_experts_can_be_refitted(device):
    b = built(gated, device)
    b.model.w.normal_()
    torch_kiln.refit(b.compiled, b.model.state_dict())
    b.agrees()


@pytest.mark.parametrize(
    "ends", [(9, 4, 12, 0), (-5, 3, 2**31 - 1, -(2**31)), (-1, 3, 5, ROWS), (1, 2, 4, 3)], ids=str
)
def test_offsets_that_decrease_are_reported(ends, device):
    b = built(experts, device)
    with pytest.raises(torch_kiln.InputError, match="out of range in aten._grouped_mm"):
        with torch_kiln.runtime.checked_calls():
            b.compiled(b.args[0], offsets(*ends).to(device))
    b.agrees()


@pytest.mark.parametrize("ends", [(0, 0, 0, 0), (2, 5, 5, 9), (0, 3, 99, 2**31 - 1)], ids=str)
def test_a_row_takes_the_first_group_that_ends_after_it_or_gives_zeros(ends, device):
    b = built(experts, device)
    x, w = b.args[0], b.model.w
    expected = x.new_zeros(ROWS, 48)
    for group, end in reversed(list(enumerate(ends))):
        expected[: max(end, 0)] = x[: max(end, 0)] @ w[group].T
    assert_same(b.compiled(x, offsets(*ends).to(device)), expected)


def test_an_expert_without_rows_is_not_used(device):
    w = torch.randn(4, 48, 16)
    w[1] = torch.nan
    built(gated, device, w).agrees()


@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [([16, 16], [16, 16], (8, 16)), ([2, 8, 16], [16, 16], (8, 16)), ([2, 8, 16], [2, 16, 8], ())],
)
def test_other_forms_are_refused(a, b, ends):
    args = torch.randn(a), torch.randn(b), *([offsets(*ends)] if ends else [])
    with pytest.raises(_core.Unsupported, match="only a matrix of rows"):
        Built(torch._grouped_mm, *args, dtype=BF16)


def test_an_op_in_pytorch_reads_a_view_of_a_weight_without_a_copy(device):
    model = Function(lambda x, ends, w: gated(x + 1, ends, w[1:]), w=torch.randn(3, 48, 16))
    model = model.to(device, BF16)
    args = torch.randn(ROWS, 16).to(device, BF16), offsets(7, ROWS).to(device)
    settings = {"torch_executed_ops": {torch.ops.aten._grouped_mm.default}, "min_block_size": 1}
    compiled = torch_kiln.compile(model, inputs=args, device=device, **settings)
    sizes = []
    first = getattr(compiled, segments(compiled)[0])
    first.register_forward_hook(lambda _, __, y: sizes.append(y.shape))
    assert_same(compiled(*args), model(*args))
    assert sizes == [args[0].shape]


def test_a_file_with_a_grouped_matmul_has_version_2(tmp_path, device):
    b, path = built(gated, device), tmp_path / "experts.kiln"
    torch_kiln.save(b.compiled, path)
    assert path.read_bytes()[8] == 2
    assert_same(torch_kiln.load(path, device=device)(*b.args), b.model(*b.args))


@pytest.mark.parametrize("count", [50, 20000])
@pytest.mark.parametrize(("bins", "low", "high"), [(128, 0, 127), (7, -3, 40), (60, 0, 0)])
def test_a_histogram_of_integers(count, bins, low, high):
    # Eager has it only on a GPU, so the call is lowered directly.
    x = torch.randint(-9, 140, [count], dtype=torch.int32)
    expected = torch.histc(x.double(), bins, low, high).int()
    lowering = _core.Lowering(tf32_matmul=False, tf32_conv=False)
    arguments = [lowering.input("x", describe_tensor(x), [_core.Size(count)]), bins, low, high]
    names = ["self", "bins", "min", "max"]
    y = lowering.call("histc", names, arguments, (), [describe_tensor(expected)])
    lowering.output(y, False)
    engine = _core.Engine(lowering.finish())
    engine.load([])
    assert_same(engine(x)[0], expected)


class Decoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, vocab_size=99)
        heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=16)
        mixture = dict(num_experts=40, moe_intermediate_size=24) if kind == "qwen3_moe" else {}
        config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **mixture)
        config.initializer_range = 0.2  # So that the experts matter beside the residual.
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, ids):
        return self.model(ids, use_cache=False).last_hidden_state


class Layer(nn.Module):
    """The experts alone. In 16 bits, any rounding before a router could choose other experts."""

    def __init__(self, kind):
        super().__init__()
        self.experts = Decoder(kind).model.layers[0].mlp.experts

    def forward(self, x, scores):
        weights, chosen = scores[:, : self.experts.num_experts].topk(2)
        return self.experts(x, chosen, weights)


def assert_has_no_wait_and_fused_gates(b, layers):
    assert b.steps.count("grouped_matmul") == 2 * layers and "read" not in b.steps
    assert len(re.findall(r"grouped_matmul.* by \d+x\d+x2x8x\d+", b.listing)) == layers


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize("lengths", [[1], [9], [9, 2, 70]], ids=str)
def test_a_model_of_transformers_is_one_engine(kind, lengths, device):
    ids = [torch.randint(99, [1, n]) for n in lengths]
    shapes = {"min_shape": (1, 2), "opt_shape": (1, 9), "max_shape": (1, 4096)}
    inputs = [Input(**shapes, dtype=torch.int64)] if len(lengths) > 1 else None
    b = Built(Decoder(kind), ids[0], device=device, inputs=inputs)
    assert_has_no_wait_and_fused_gates(b, 2)
    for each in ids:
        b.agrees(each)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_the_experts_of_transformers_in_16_bits(kind, dtype, device):
    scores = torch.rand(33, 40).argsort(1) / 64
    b = Built(Layer(kind), torch.randn(33, 32), scores, device=device, dtype=dtype).agrees()
    assert_has_no_wait_and_fused_gates(b, 1)


@pytest.mark.parametrize("tokens", [1, 9])
def test_routing_takes_few_steps(tokens, device):
    b = Built(Layer("qwen3_moe"), torch.randn(tokens, 32), torch.rand(tokens, 40), device=device)
    waves = b.agrees().waves()
    assert "scan" not in b.steps
    assert waves.index("grouped_matmul") == (2 if tokens == 1 else 3)


def dequantized(w, scheme):
    """What a stack of matrices with their outputs first becomes."""
    dtype = {"int8": torch.int8, "fp8_": torch.float8_e4m3fn, "int4": torch.uint8}[scheme[:4]]
    codes, scale = torch.ops.kiln.quantize_weight(w.flatten(0, 1), dtype, 32 * (scheme[3] == "4"))
    return torch.ops.kiln.dequantize(codes, scale.to(w.dtype), w.dtype, 0).view(w.shape)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("scheme", ["int8_weights", "fp8_weights", "int4_weights"])
def test_quantized_experts(scheme, is_transposed, tmp_path, device):
    given = lambda w: w.mT.contiguous() if is_transposed else w
    first, second = torch.randn(2, 4, 48, 96, dtype=BF16, device=device)
    model = Function(
        lambda x, ends, w: gated(x, ends, w.mT if is_transposed else w), w=given(first)
    )
    args = torch.randn(ROWS, 96), offsets(3, 3, 11, ROWS)
    b = Built(model, *args, device=device, dtype=BF16, quantize=scheme)
    assert re.search(r"^grouped_matmul .*\n.*\n  @\d+ (i8|u8|e4m3)\[4, 3, 2, 8, ", b.listing, re.M)
    assert_same(b.compiled(*b.args), gated(*b.args, dequantized(first, scheme)))

    torch_kiln.save(b.compiled, tmp_path / "experts.kiln")
    loaded = torch_kiln.load(tmp_path / "experts.kiln", device=device)
    torch_kiln.refit(loaded, {"w": given(second)})
    assert_same(loaded(*b.args), gated(*b.args, dequantized(second, scheme)))


@torch.no_grad()
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_live_experts_of_transformers_are_quantized(dtype, device, engine_calls):
    layer = Layer("mixtral").to(device, dtype)
    args = [x.to(device, dtype) for x in (torch.randn(5, 32), torch.rand(5, 40).argsort(1) / 64)]
    fast = torch.compile(layer, backend="kiln", options={"quantize": "int8_weights"})
    assert relative_error(fast(*args), layer(*args)) < 0.03
    assert re.search(r"@\d+ i8\[8, 6, 2, 8, 32\]", engine_calls[0].engine.listing())


STACKED = {
    "bmm": torch.bmm,
    "matmul": torch.matmul,
    "baddbmm": lambda x, w: torch.baddbmm(x[..., :1], x, w),
}


@pytest.mark.parametrize(
    ("op", "scheme", "is_transposed"),
    [
        ("bmm", "int4_weights", True),
        ("bmm", "int8_weights", False),
        ("matmul", "fp8_weights", True),
        ("baddbmm", "int8_weights", True),
    ],
)
def test_a_quantized_stack_for_batches_of_rows(op, scheme, is_transposed, tmp_path, device):
    given = lambda w: w.mT.contiguous() if is_transposed else w
    first, second = torch.randn(2, 4, 48, 96, dtype=BF16, device=device)
    model = Function(lambda x, w: STACKED[op](x, w if is_transposed else w.mT), w=given(first))
    rows = Input(min_shape=(4, 1, 96), opt_shape=(4, 5, 96), max_shape=(4, 99, 96), dtype=BF16)
    settings = {"device": device, "dtype": BF16, "quantize": scheme, "inputs": [rows]}
    b = Built(model, torch.randn(4, 5, 96), **settings)
    assert re.search(r"^grouped_matmul .*\n.*\n  @\d+ (i8|u8|e4m3)\[4, 48, ", b.listing, re.M)
    for count in 1, 5, 70:
        x = torch.randn(4, count, 96, dtype=BF16, device=device)
        assert_same(b.compiled(x), STACKED[op](x, dequantized(first, scheme).mT))

    torch_kiln.save(b.compiled, tmp_path / "stack.kiln")
    loaded = torch_kiln.load(tmp_path / "stack.kiln", device=device)
    torch_kiln.refit(loaded, {"w": given(second)})
    assert_same(loaded(x), STACKED[op](x, dequantized(second, scheme).mT))


@torch.no_grad()
@pytest.mark.parametrize("is_live", [False, True])
def test_the_experts_of_llama_4_are_quantized(is_live, device, engine_calls):
    config = transformers.Llama4TextConfig(
        hidden_size=64, intermediate_size=32, num_local_experts=3
    )
    layer = transformers.models.llama4.modeling_llama4.Llama4TextExperts(config).to(device, BF16)
    for weight in layer.parameters():
        weight.normal_(std=0.1)
    x, options = torch.randn(15, 64).to(device, BF16), {"quantize": "int8_weights"}
    if is_live:
        y = torch.compile(layer, backend="kiln", options=options)(x)
        listing = engine_calls[0].engine.listing()
    else:
        b = Built(layer, x, device=device, dtype=BF16, **options)
        y, listing = b.compiled(x), b.listing
    assert relative_error(y, layer(x)) < 0.03
    assert re.search(r"@\d+ i8\[3, 4, 2, 8, 64\]", listing) and " i8[3, 64, 32]" in listing


def test_float32_experts_can_be_computed_in_16_bits(device):
    args = torch.randn(33, 32), torch.rand(33, 40)
    b = Built(Layer("mixtral"), *args, device=device, enabled_precisions={torch.float16})
    assert len(re.findall(r"^grouped_matmul .*\n  @\d+ f16", b.listing, re.MULTILINE)) == 2
    assert_same(b.compiled(*b.args).half(), b.model(*b.args).half())


@torch.no_grad()
def test_live_weights_are_not_copied(device, engine_calls):
    layer = Layer("qwen3_moe").to(device, BF16)
    args = [x.to(device, BF16) for x in (torch.randn(5, 32), torch.rand(5, 40).argsort(1) / 64)]
    assert_same(torch.compile(layer, backend="kiln", fullgraph=True)(*args), layer(*args))
    (call,) = engine_calls
    listing = call.engine.listing()
    assert "prepare" not in listing and "x2x8x" in listing


@torch.no_grad()
def test_live_weights_in_the_other_order_are_not_copied(device, engine_calls):
    model = Function(lambda x, ends, w: gated(x, ends, w.mT), w=torch.randn(4, 16, 48))
    model = model.to(device, BF16)
    args = torch.randn(ROWS, 16).to(device, BF16), offsets(3, 3, 11, ROWS).to(device)
    fast = torch.compile(model, backend="kiln", fullgraph=True)
    for _ in range(2):
        assert_same(fast(*args), model(*args))
        model.w.normal_()
    assert "prepare" not in engine_calls[0].engine.listing()
