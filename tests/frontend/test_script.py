"""Traced and scripted modules."""

import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_kiln
import torchscript
from comparing import Function, NoArithmetic, assert_same, randomise_norms
from small_models import Counter, batches, sandwich
from torch_kiln import Input, InputError
from torchscript import reloaded


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = F.interpolate(F.max_pool2d(self.body(x), 2), scale_factor=2.0)
        return self.head(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.layer(x.flatten(1, 2))


class Arithmetic(nn.Module):
    def forward(self, x):
        n, c, h, w = x.shape
        rows = x.reshape(n * c, h * w)[:, : h * w // 3] / (w**0.5) + n
        return torch.cat([rows, torch.ones(n * c, 1, device=x.device)], 1), x.sum() * (h / 4)


class Result(NamedTuple):
    total: Tensor
    parts: list[Tensor]


class Structured(nn.Module):
    def forward(self, x, pair: tuple[Tensor, Tensor], bias: Tensor | None = None, times: int = 2):
        parts = [x * pair[0]]
        for step in range(times):
            parts.append(parts[-1] + pair[1] * step)
        if bias is not None:
            parts.append(bias)
        return Result(torch.stack(parts).sum(0), parts)


@pytest.mark.parametrize("kind", [Convolutional, Attending, Arithmetic])
@pytest.mark.parametrize("how", ["trace", "script", "freeze"])
def test_other_batches_than_the_traced_one(kind, how, device):
    model = randomise_norms(kind()).eval().to(device)
    x = torch.randn(3, 3, 8, 8, device=device)
    source = (
        torchscript.script(model)
        if how == "script"
        else torchscript.trace(model, x, check_trace=False)
    )
    source = torchscript.freeze(source) if how == "freeze" else reloaded(source)
    compiled = torch_kiln.compile(
        source, inputs=[batches(3, 8, 8)], device=device, require_full_compilation=True
    )
    assert isinstance(compiled, torch.jit.ScriptModule)
    for batch, call in ((1, compiled), (8, compiled), (5, reloaded(compiled))):
        x = torch.randn(batch, 3, 8, 8, device=device)
        with NoArithmetic():
            actual = call(x)
        assert_same(actual, model(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            8, 2, 16, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, x, padding, causal):
        x = self.layer(x, src_key_padding_mask=padding)
        x = self.layer(x, causal) + self.layer(x, causal, padding)
        return self.layer.self_attn(x, x, x, key_padding_mask=padding)


@pytest.mark.parametrize("how", ["trace", "torch_compile"])
@torch.no_grad()
def test_the_fast_path_of_transformer_layers(how, device):
    model = randomise_norms(Masked()).eval().to(device)
    padding = torch.arange(5) >= torch.tensor([[2], [5]])
    args = [
        each.to(device) for each in (torch.randn(2, 5, 8), padding, torch.ones(5, 5).triu(1) > 0)
    ]
    source, ir = (torchscript.trace(model, args), "ts") if how == "trace" else (model, how)
    compiled = torch_kiln.compile(source, ir, args, device=device, require_full_compilation=True)
    actual = [each.cpu() for each in compiled(*args)]
    # On a GPU, PyTorch's fast path takes the tanh form of GELU, which the model did not ask for.
    assert_same(actual, list(model.cpu()(*(each.cpu() for each in args))))


def test_nested_arguments_and_named_tuples(device):
    model, spec, x = Structured(), Input((3,)), torch.randn(3, device=device)
    compiled = torch_kiln.ts.compile(
        torchscript.script(model), input_signature=(spec, (spec, spec)), device=device
    )
    expected = model(x, (x + 1, x + 2))
    actual = compiled(x, (x + 1, x + 2))
    assert_same((actual.total, actual.parts), tuple(expected))
    assert_same(tuple(reloaded(compiled)(x, (x + 1, x + 2))), tuple(expected))


def test_a_saved_module_runs_in_another_process(device, tmp_path):
    model, x = Convolutional().eval().to(device), torch.randn(2, 3, 8, 8, device=device)
    torch_kiln.compile(model, "ts", [x], device=device).save(tmp_path / "model")
    torch.save((x, model(x).detach()), tmp_path / "data")
    program = """if True:
        import torch, torch_kiln
        x, y = torch.load("data")
        torch.testing.assert_close(torch_kiln.load("model")(x), y, rtol=1e-4, atol=1e-4)
    """
    subprocess.run([sys.executable, "-c", program], check=True, cwd=tmp_path)


def test_state(device):
    x = torch.randn(4, 8, device=device)
    compiled = torch_kiln.compile(
        torchscript.script(Counter().to(device)), inputs=[x], device=device
    )
    compiled(x)
    copy = reloaded(compiled)
    assert_same([compiled(x), copy(x), copy(x)], [k * x.sum(0) for k in (4, 4, 6)])


def test_a_partitioned_module(device, warnings):
    x = torch.randn(4, 8, device=device)
    traced = torchscript.trace(Function(sandwich), x)
    compiled = torch_kiln.compile(traced, inputs=[batches(8)], device=device, min_block_size=1)
    assert str(compiled.graph).count("kiln::run") == 2
    assert_same([compiled(x[:3]), reloaded(compiled)(x[:3])], [sandwich(x[:3])] * 2)
    assert "small_models.py" in warnings()[0]


def test_an_input_without_a_dtype_takes_the_weights(device):
    model, x = nn.Linear(8, 2).half().to(device), torch.randn(4, 8, device=device).half()
    compiled = torch_kiln.compile(torchscript.script(model), inputs=[Input((4, 8))], device=device)
    assert_same(compiled(x), model(x))


def test_half_inputs_to_float_weights(device):
    model, x = nn.Linear(8, 2).to(device), torch.randn(4, 8, device=device).half()
    compiled = torch_kiln.compile(torchscript.script(model), inputs=[x], device=device)
    assert_same(compiled(x), model(x.float()))


def test_a_module_traced_on_the_cpu_and_then_moved(device):
    model = Function(
        lambda x, linear: linear(x) + torch.arange(2, device=x.device), linear=nn.Linear(8, 2)
    )
    traced, x = torchscript.trace(model, torch.ones(4, 8)).to(device), torch.randn(4, 8).to(device)
    compiled = torch_kiln.compile(traced, inputs=[x], device=device, require_full_compilation=True)
    assert_same(compiled(x), model.to(device)(x))


def test_the_wrong_number_of_inputs():
    with pytest.raises(InputError, match=r"2 inputs are given, but the module takes \(x\)"):
        torch_kiln.compile(torchscript.script(Arithmetic()), inputs=[Input((2,))] * 2, device="cpu")
