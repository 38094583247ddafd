"""Settings, names and keyword inputs, as programs written for Torch-TensorRT use them."""

import inspect
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import Input, _core


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def rows(**more):
    return Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(8, 4), **more)


class Named(nn.Module):
    def forward(self, x, mask=None, *, shift=None):
        return x * mask + shift


class Collecting(nn.Module):
    def forward(self, x, **others):
        return x * others["mask"] + others["shift"]


def test_the_class_takes_every_setting(warnings):
    settings = torch_kiln.CompilationSettings(
        workspace_size=7, truncate_double=True, min_block_size=2, capability=None
    )
    assert (settings.workspace_size, settings.min_block_size) == (7, 2) and not warnings()
    torch_kiln.CompilationSettings(min_blok_size=1)
    assert "Did you mean 'min_block_size'" in warnings()[0]
    with pytest.raises(torch_kiln.Unsupported):
        torch_kiln.CompilationSettings(enable_cross_compile_for_windows=True)


@pytest.mark.parametrize("kind", [Named, Collecting])
def test_dynamic_keyword_inputs_are_traced_and_saved(kind, device):
    model, given = kind(), dict(arg_inputs=[rows()], kwarg_inputs=dict(shift=rows(), mask=rows()))
    x, mask, shift = torch.randn(3, 5, 4)
    program = torch_kiln.dynamo.trace(model, **given)
    assert_same(program.module()(x, mask=mask, shift=shift), x * mask + shift)
    x, mask, shift = torch.randn(3, 7, 4, device=device)
    torch_kiln.save(
        torch_kiln.dynamo.compile(program, device=device), file := io.BytesIO(), **given
    )
    loaded = torch_kiln.load(io.BytesIO(file.getvalue())).module()
    assert_same(loaded(x, mask=mask, shift=shift), x * mask + shift)


def test_trace_takes_dynamic_shapes():
    x, shapes = torch.randn(2, 4), dict.fromkeys(["x", "mask", "shift"], {0: Dim("n", max=9)})
    program = torch_kiln.dynamo.trace(
        Named(), [x], kwarg_inputs=dict(mask=x, shift=x), dynamic_shapes=shapes
    )
    assert_same(program.module()(y := torch.randn(9, 4), mask=y, shift=y), y * y + y)


def test_a_compiled_module_exports_again_by_name_and_in_any_order(device):
    keywords = dict(mask=rows(), shift=rows())
    fast = torch_kiln.compile(Named(), inputs=[rows()], kwarg_inputs=keywords, device=device)
    assert str(inspect.signature(fast.forward)) == "(x, *, mask, shift)"
    x, mask, shift = (torch.randn(3, 4, device=device) for _ in range(3))
    shapes = dict.fromkeys(["x", "mask", "shift"], {0: Dim("n", max=8)})
    program = torch.export.export(fast, (x,), dict(shift=shift, mask=mask), dynamic_shapes=shapes)
    x, mask, shift = torch.randn(3, 6, 4, device=device)
    assert_same(program.module()(x, mask=mask, shift=shift), x * mask + shift)


def test_an_input_has_its_name_in_errors_and_files(device, tmp_path):
    def compiled(*names):
        inputs = [rows(name=name) for name in names]
        return torch_kiln.compile(Function(torch.sub), inputs=inputs, device=device)

    torch_kiln.save(compiled("left image", ""), path := tmp_path / "model.kiln")
    ports = _core.Signature(_core.File.open(bytes(path)).graph).inputs
    assert [port.name for port in ports] == ["left image", "args_1"]
    x, y = torch.randn(2, 3, 4, device=device)
    swapped = torch_kiln.ts.embed_engine_in_new_module(
        path.read_bytes(), ["args_1", "left image"], device=device
    )
    assert_same(swapped(y, x), x - y)
    with pytest.raises(torch_kiln.InputError, match="'left image'"):
        torch_kiln.load(path, device=device)(x.double(), y)
    with pytest.raises(ValueError, match="named 'args_1'"):
        compiled("args_1", "")


@pytest.mark.parametrize("sizes", [[1] * 12, [5, 7], [12], [3, 4, 1, 4]])
def test_calibration_batches_may_have_any_size(sizes, device):
    model = Function(lambda x, layer: layer(x.view(4, 2, 16)), layer=nn.Linear(16, 16)).to(device)
    data = torch.randn(12, 32, device=device)
    data[-1] *= 9  # Only the last row shows the range.

    def results(batches):
        settings = dict(quantize="int8", calibration=batches, calibration_method="max")
        return torch_kiln.compile(model, inputs=[data[:4]], device=device, **settings)(data[-4:])

    assert torch.equal(results(data.split(sizes)), results(data.split(4)))
