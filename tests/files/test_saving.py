"""Saving, loading and refitting."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
import torchscript
from comparing import Function, assert_same
from small_models import ROWS, Counter, sandwich
from torch_kiln import Input, InputError, MutableTorchTensorRTModule
from torch_kiln._compat.mutable_module import RefitFlag

FORMATS = pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])


def make_model(device):
    layers = nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3)
    return nn.Sequential(*layers).eval().to(device)


@pytest.fixture
def model(device):
    return make_model(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


def round_trip(compiled, output_format):
    file = io.BytesIO()
    torch_kiln.save(compiled, file, output_format=output_format)
    loaded = torch_kiln.load(io.BytesIO(file.getvalue()))
    return loaded.module() if output_format == "exported_program" else loaded


@FORMATS
def test_a_file_keeps_ranges_segments_and_state(output_format, model, x, device):
    function = lambda x, model, counter: (sandwich(model(x)), counter(x))
    source = Function(function, model=model, counter=Counter().to(device))
    compiled = torch_kiln.compile(source, inputs=[Input(**ROWS)], device=device, min_block_size=1)
    compiled(x)
    loaded = round_trip(compiled, output_format)
    for rows in (1, 16, 3):
        x = torch.randn(rows, 8, device=device)
        assert_same(loaded(x), source(x))
    with pytest.raises(RuntimeError, match=r"1\.\.16"):
        loaded(torch.ones(17, 8, device=device))


def test_keywords_survive(x, device):
    keywords = {"extras": {"gain": [x]}, "scale": 2.0}
    model = Function(lambda x, extras, scale: x * extras["gain"][0] * scale)
    model.forward = model.function
    compiled = torch_kiln.compile(model, inputs=[x], kwarg_inputs=keywords, device=device)
    assert_same(round_trip(compiled, "exported_program")(-x, **keywords), -2 * x * x)


@FORMATS
def test_extra_files(output_format, model, x, device, tmp_path):
    compiled, found = torch_kiln.compile(model, inputs=[x], device=device), {"note": ""}
    path = tmp_path / "model.ep"
    torch_kiln.save(compiled, path, extra_files={"note": "hi"}, output_format=output_format)
    torch_kiln.load(path, found)
    assert found["note"] in ("hi", b"hi")


def test_a_failed_save_keeps_the_old_file(model, x, device, tmp_path, monkeypatch):
    def fail(_, file, **__):
        file.write(b"half")
        raise OSError("disk full")

    path = tmp_path / "model"
    path.write_text("old")
    monkeypatch.setattr(torch.export, "save", fail)
    with pytest.raises(OSError, match="disk full"):
        torch_kiln.save(torch_kiln.compile(model, inputs=[x], device=device), path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_what_cannot_be_saved_or_loaded(tmp_path):
    script, path = torchscript.script(nn.ReLU()), tmp_path / "file"
    for module, settings in [
        (nn.ReLU(), {}),
        (script, {}),
        (script, {"output_format": "onnx"}),
        (script, {"output_format": "torchscript", "file_path": ""}),
    ]:
        with pytest.raises(ValueError):
            torch_kiln.save(module, **{"file_path": path} | settings)
    path.write_bytes(b"ftrt" + bytes(100))
    with pytest.raises(ValueError, match="compile the model again"):
        torch_kiln.load(path)


@pytest.mark.parametrize(
    "settings", [{}, {"ir": "ts"}, {"torch_executed_ops": {"aten.batch_norm"}}], ids=str
)
def test_refit_from_a_state_dict(settings, model, x, device):
    compiled = torch_kiln.compile(model, inputs=[x], device=device, min_block_size=1, **settings)
    other = make_model(device)
    other[1].running_mean.normal_()
    torch_kiln.refit(compiled, other.state_dict())
    assert_same(compiled(x), other(x))
    for wrong in ({"3.bias": torch.ones(4)}, {"4.bias": torch.ones(3)}, {"3.bias": None}):
        with pytest.raises(InputError, match="bias"):
            torch_kiln.refit(compiled, model.state_dict() | wrong)
        assert_same(compiled(x), other(x))


def test_refit_of_tied_weights(x, device):
    def tied():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
        model[2].weight = model[0].weight
        return model

    compiled, other = torch_kiln.compile(tied(), inputs=[x], device=device), tied()
    torch_kiln.refit(compiled, dict(other.named_parameters()))
    assert_same(compiled(x), other(x))


def test_refit_module_weights(model, x, device):
    compiled, other = torch_kiln.compile(model, inputs=[x], device=device), make_model(device)
    program = torch.export.export(other, (x,))
    refitted = torch_kiln.dynamo.refit_module_weights(compiled, program, [x], verify_output=True)
    assert_same([refitted(x), compiled(x)], [other(x), model(x)])
    assert torch_kiln.dynamo.refit_module_weights(compiled, program, in_place=True) is compiled
    assert_same(compiled(x), other(x))
    other[2] = nn.Tanh()
    with pytest.raises(AssertionError, match="differs"):
        torch_kiln.dynamo.refit_module_weights(compiled, torch.export.export(other, (x,)))


@torch.no_grad()
def test_a_mutable_module_follows_its_model(model, x, device, tmp_path):
    mutable = MutableTorchTensorRTModule(model, device=device)
    assert isinstance(mutable, nn.Sequential)
    assert_same(mutable(x), model(x))
    first = mutable.gm
    for change in (
        lambda: mutable.load_state_dict(make_model(device).state_dict()),
        lambda: next(mutable.parameters()).data.mul_(2),
        lambda: model[3].bias.add_(1),
    ):
        change()
        assert_same(mutable(x), model(x))
        assert mutable.gm is first and mutable.refit_state.get_state() is RefitFlag.LIVE
    assert_same(mutable(x[:2]), model(x[:2]))
    model[3] = nn.Linear(6, 5).to(device)
    assert_same(mutable(x[:2]), model(x[:2]))

    mutable.set_expected_dynamic_shape_range(({0: Dim("rows", max=8)},), {})
    mutable(x)
    dynamic = mutable.gm
    assert_same(mutable(x[:3]), model(x[:3]))
    assert mutable.gm is dynamic
    MutableTorchTensorRTModule.save(mutable, tmp_path / "mutable")
    for each in (MutableTorchTensorRTModule.load(tmp_path / "mutable"), copy.deepcopy(mutable)):
        assert_same(each(x), model(x))


class Collecting(nn.Module):
    def forward(self, a, c=None, **others):
        return a.sum(1), others["b"] * others["gain"], c + 1


@FORMATS
def test_keywords_keep_their_own_ranges(output_format, device):
    def rows(most, width):
        return Input(min_shape=(1, width), opt_shape=(2, width), max_shape=(most, width))

    keywords = dict(b=rows(6, 5), c=rows(9, 4))
    model = Collecting()
    compiled = torch_kiln.compile(
        model, inputs=[rows(4, 7)], kwarg_inputs=dict(gain=2, **keywords), device=device
    )
    a, b, c = (torch.randn(shape, device=device) for shape in [(4, 7), (6, 5), (9, 4)])
    for each in compiled, round_trip(compiled, output_format):
        assert_same(each(a, gain=2, b=b, c=c), model(a, gain=2, b=b, c=c))
    with pytest.raises(InputError, match=r"accepts \(1..6, 5\)"):
        compiled(a, gain=2, b=torch.randn(7, 5, device=device), c=c)


def test_the_tools_take_a_loaded_program(model, x, device, tmp_path):
    torch_kiln.save(torch_kiln.compile(model, inputs=[x], device=device), tmp_path / "a.pt2")
    program, other = torch_kiln.load(tmp_path / "a.pt2"), make_model(device)
    torch_kiln.refit(program, other.state_dict())
    assert torch_kiln.verify(program, other, [x])
    for name in "b.pt2", "b.kiln":
        torch_kiln.save(program, tmp_path / name)
        assert torch_kiln.verify(torch_kiln.load(tmp_path / name), other, [x])
