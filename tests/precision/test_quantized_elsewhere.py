"""Models that ModelOpt, torchao and PT2E have quantized, and PyTorch's own 8-bit products."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same, relative_error, segments
from torch_kiln import InputError

from .models import products, stack

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def convnet():
    layers = [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16 * 36, 32)).eval()


def check(quantized, plain, x, device, operands):
    """Kiln lies far nearer to the quantized model than that does to the plain one."""
    compiled = torch_kiln.compile(quantized, inputs=[x], device=device)
    assert segments(compiled) == ["_run_on_acc_0"]
    assert set(products(compiled)) == {operands}
    eager = quantized.module() if isinstance(quantized, torch.export.ExportedProgram) else quantized
    share = 0.1 if x.dtype == torch.float32 else 0.7
    assert relative_error(compiled(x), eager(x)) < share * relative_error(eager(x), plain(x))
    return compiled


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize(
    ("config", "code"), [("INT8_DEFAULT_CFG", "i8"), ("FP8_DEFAULT_CFG", "e4m3")]
)
def test_modelopt(config, code, exports):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.quantization.utils import export_torch_mode

    plain, x = convnet(), torch.randn(4, 16, 6, 6)
    model = mtq.quantize(copy.deepcopy(plain), getattr(mtq, config), lambda m: m(x))
    with export_torch_mode() if exports else contextlib.nullcontext():
        given = torch.export.export(model, (x,)) if exports else model
    check(given, plain, x, "cpu", (code, code))


def torchao_configs(device):
    import torchao.quantization as ao

    groups = ao.granularity.PerGroup(32)
    on_gpu = {
        "fp8": (ao.Float8DynamicActivationFloat8WeightConfig(), ("e4m3", "e4m3")),
        "fp8 rows": (
            ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
            ("e4m3", "e4m3"),
        ),
        "int4": (
            ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"),
            ("bf16", "u8"),
        ),
    }
    return (on_gpu if device == "cuda" else {}) | {
        "int8 weights": (ao.Int8WeightOnlyConfig(), ("bf16", "i8")),
        "fp8 weights": (ao.Float8WeightOnlyConfig(), ("bf16", "e4m3")),
        "groups": (ao.IntxWeightOnlyConfig(torch.int4, granularity=groups), ("bf16", "i8")),
        "int8": (ao.Int8DynamicActivationInt8WeightConfig(), ("i8", "i8")),
    }


def test_torchao(device, subtests):
    from torchao.quantization import quantize_

    x = torch.randn(32, 1024, device=device).bfloat16()
    for name, (config, operands) in torchao_configs(device).items():
        with subtests.test(name):
            config.set_inductor_config = False
            plain, other = (stack(1024, 1024, 32).to(device).bfloat16() for _ in range(2))
            quantize_(model := copy.deepcopy(plain), config)
            compiled = check(model, plain, x, device, operands)
            quantize_(other, config)
            torch_kiln.refit(compiled, other.state_dict())
            assert relative_error(compiled(x), other(x)) < 0.02


def test_torchao_under_torch_compile(device, engine_calls):
    import torchao.quantization as ao

    model, x = stack(64, 64, 32).to(device), torch.randn(4, 64, device=device)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    options = {"device": device, "require_full_compilation": True}
    assert_same(torch.compile(model, backend="kiln", options=options)(x), model(x))
    assert " i8[1, 64, 64]" in engine_calls[0].engine.listing()


def test_pt2e(device):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    plain, x = convnet().to(device), torch.randn(4, 16, 6, 6, device=device)
    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config())
    model = prepare_pt2e(
        torch.export.export(copy.deepcopy(plain), (x,), strict=True).module(), quantizer
    )
    model(x)
    program = torch.export.export(convert_pt2e(model), (x,))
    compiled = check(program, plain, x, device, ("i8", "i8"))

    before = compiled(x)
    name, zeros = next((k, v) for k, v in program.state_dict.items() if "zero_point" in k)
    with pytest.raises(InputError, match="zero points of 0"):
        torch_kiln.refit(compiled, {name: zeros + 1})
    assert torch.equal(compiled(x), before)


def traced_int_mm(a, b):
    return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, a, b)


def unsigned_int_mm(a, b):
    return torch._int_mm(a.to(torch.uint8) if a.is_cpu else a, b)


INT_MMS = [torch._int_mm, traced_int_mm] + [unsigned_int_mm] * (torch.__version__ >= "2.12")


@pytest.mark.parametrize("int_mm", INT_MMS)
def test_int_mm_is_exact(int_mm, device):
    a, b = (torch.randint(-128, 128, (n, 4096), device=device).to(torch.int8) for n in (40, 24))
    model = Function(lambda a, b: int_mm(a, b.t()))
    compiled = torch_kiln.compile(model, inputs=[a, b], device=device)
    assert torch.equal(compiled(a, b), model(a, b)) and products(compiled) == [("i8", "i8")]


@pytest.mark.parametrize("by_rows", [False, True])
def test_scaled_mm(by_rows, device):
    a, b = (torch.randn(n, 2048, device=device).to(FP8) for n in (48, 32))
    shapes = [(48, 1), (1, 32)] if by_rows else [(), ()]
    s, t = (torch.rand(shape, device=device) + 0.5 for shape in shapes)
    bias = torch.randn(32, device=device).bfloat16()
    model = Function(
        lambda a, b, s, t, c: torch._scaled_mm(a, b.t(), s, t, c, None, torch.bfloat16)
    )
    compiled = torch_kiln.compile(model, inputs=[a, b, s, t, bias], device=device)
    assert products(compiled) == [("e4m3", "e4m3")]
    exact = (a.double() @ b.double().t()) * s * t + bias
    assert relative_error(compiled(a, b, s, t, bias), exact) < 2**-8.5


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_float8_casts_are_eagers(dtype, device):
    x = torch.arange(-(2**15), 2**15, device=device).short().view(torch.half)
    model = Function(lambda x: (x.to(dtype).float(), (x.float() * 1.001).to(dtype)[::2]))
    got = torch_kiln.compile(model, inputs=[x], device=device, min_block_size=1)(x)
    for ours, theirs in zip(got, model(x)):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("saturates", [False, True])
def test_float8_overflows_as_the_installed_pytorch_does(saturates, device, monkeypatch):
    monkeypatch.setattr("torch_kiln._lowering.lower._saturates_e4m3", lambda: saturates)
    x = torch.tensor([1.5, 460, 470, -1e4, torch.inf, torch.nan], device=device)
    model = Function(lambda x: (x.to(FP8), x.half().to(FP8), x.new_empty(6, dtype=FP8).copy_(x)))
    beyond = [448, -448, 448] if saturates else [torch.nan] * 3
    expected = torch.tensor([1.5, 448, *beyond, torch.nan], device=device)
    compiled = torch_kiln.compile(model, inputs=[x], device=device, require_full_compilation=True)
    for ours in compiled(x):
        torch.testing.assert_close(ours.float(), expected, rtol=0, atol=0, equal_nan=True)


def test_fake_quantization(device):
    x, scales = torch.randn(8, 33, device=device), torch.rand(8, device=device) / 20 + 0.01
    zeros = torch.randint(-5, 5, (8,), device=device, dtype=torch.int32)
    model = Function(
        lambda x, scales, zeros: (
            torch.fake_quantize_per_tensor_affine(x, 0.013, 101, 0, 255),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, -64, 63),
        )
    )
    settings = {"device": device, "require_full_compilation": True}
    compiled = torch_kiln.compile(model, inputs=[x, scales, zeros], **settings)
    assert_same(compiled(x, scales, zeros), model(x, scales, zeros))
