"""What a release has stored opens in every later one, and gives the answers that it gave then."""

import dataclasses
import importlib
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import _pickles
from torch_kiln._files import migration
from torch_kiln._runtime.module import compiled_module_of

from .models import classifier, partly_compiled, saved

RELEASES = Path(__file__).with_name("released")
FILES = sorted(x for x in RELEASES.glob("*/*") if x.name != "answers.safetensors")
WRITTEN_WITH = "2.11.0+cu130"


def opened(path, device):
    if path.name == "mutable.pkl":
        return torch_kiln.MutableTorchTensorRTModule.load(path).to(device)
    if path.suffix == ".pkl":
        return pickle.loads(path.read_bytes()).to(device)
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False).to(device)
    loaded = torch_kiln.load(path, device=device)
    return loaded.module() if path.suffix == ".ep" else loaded


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("path", FILES, ids=lambda x: f"{x.parent.name}/{x.name}")
@torch.no_grad()
def test_a_released_file_gives_its_answer(path, device):
    answers = load_file(path.with_name("answers.safetensors"))
    result = opened(path, device)(answers["x"].to(device))
    torch.testing.assert_close(result.cpu(), answers[path.name], rtol=1e-3, atol=1e-3)


def test_a_quantized_file_of_the_first_release_can_be_refitted(device):
    module = torch_kiln.load(RELEASES / "0.1.0" / "int4.kiln", device=device)
    x = load_file(RELEASES / "0.1.0" / "answers.safetensors", device=device)["x"]
    before, coding = module(x), module._interface.codings[0]
    torch_kiln.refit(module, {coding.weight: torch.randn(coding.shape)})
    assert not torch.allclose(module(x), before)


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("name", ["partitioned.ep", "partitioned.ts", "saved.pt"])
@torch.no_grad()
def test_a_saved_program_of_the_first_release_is_still_a_compiled_module(name):
    path = RELEASES / "0.1.0" / name
    if name != "saved.pt" and str(torch.__version__) != WRITTEN_WITH:
        pytest.skip("with another PyTorch, `load` gives the file's own graph")
    module, x = opened(path, "cpu"), load_file(path.with_name("answers.safetensors"))["x"]
    before = module(x)
    with pytest.raises(torch_kiln.InputError, match="accepts"):
        module(x.repeat(1000, 1))
    weight = next(key for key in compiled_module_of(module)._interface.weights if "bias" in key)
    held = compiled_module_of(module)._interface.weights[weight][0]
    torch_kiln.refit(module, {weight: compiled_module_of(module).get_buffer(held) + 1})
    assert not torch.allclose(module(x), before)
    again = torch_kiln.load(io.BytesIO(saved(module, output_format="exported_program")))
    assert_same(again.module()(x), module(x))


def test_other_objects_that_the_first_release_pickled_load():
    first = pickle.loads((RELEASES / "objects-0.1.0.pkl").read_bytes())
    assert names_in(again := pickle.dumps(first, 2)) == {"torch_kiln._pickles unpickle"}
    for found in first, pickle.loads(again):
        assert found["input"].example_tensor("max_shape").shape == (16, 8)
        assert found["input"].dtype is torch_kiln.dtype.half
        assert found["settings"] == torch_kiln.CompilationSettings(
            device=torch_kiln.Device("cuda:1"), enabled_precisions={torch.half}
        )
        assert found["enums"][1] is torch_kiln.DeviceType.GPU
        assert found["features"] == torch_kiln.ENABLED_FEATURES
        assert found["kernel"] == torch_kiln.kernels.Kernel("void twice()", "twice")
        assert found["spec"].geometry == torch_kiln.kernels.Elementwise()
        assert "add" in str(found["profile"]) and not found["verification"]


def test_every_stored_name_leads_somewhere():
    for path in _pickles.PATHS.values():
        assert callable(_pickles.find(path))
    for module, names in migration._OLD_MODULES.items():
        assert all(callable(getattr(importlib.import_module(module), x)) for x in names.split())


def names_in(pickled):
    """Those of Kiln's, and PyTorch's for structures, in a pickle of protocol 2."""
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    return {name for name in names if name.startswith("torch_kiln") or "pytree" in name}


@dataclasses.dataclass
class Result:
    values: torch.Tensor


class OwnInput(torch_kiln.Input):
    pass


@torch.no_grad()
def test_a_pickle_names_one_function_of_kilns():
    torch.export.register_dataclass(Result, serialized_type_name="released.Result")
    x, model = torch.ones(4, 8), classifier()
    engine = saved(torch_kiln.compile(model, inputs=[x], device="cpu"))
    wrapping = torch_kiln.compile(Function(lambda x: Result(x + 1)), inputs=[x], device="cpu")
    with_record = torch_kiln.load(io.BytesIO(saved(wrapping)), device="cpu")
    settings = torch_kiln.CompilationSettings(device="cpu")
    for module in (
        partly_compiled(model, "cpu"),
        opened(RELEASES / "0.1.0" / "int4.kiln", "cpu"),
        with_record,
        torch_kiln.TorchTensorRTModule(engine, settings=settings),
        torch_kiln.MutableTorchTensorRTModule(model, device="cpu"),
    ):
        interface = vars(module).get("_interface")
        given = torch.ones(interface.examples[0].sizes) if interface else x
        expected = module(given)
        pickled = pickle.dumps((module, expected), 2)
        assert names_in(pickled) == {"torch_kiln._pickles unpickle"}
        loaded, result = pickle.loads(pickled)
        assert_same([loaded(given), result], [expected, expected])


def test_a_subclass_keeps_its_class_in_a_pickle():
    assert type(pickle.loads(pickle.dumps(OwnInput((2,))))) is OwnInput


def test_a_pickle_of_a_later_release_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_pickles, "VERSION", _pickles.VERSION + 1)
        pickled = pickle.dumps(torch_kiln.Input((2,)))
    with pytest.raises(torch_kiln.Unsupported, match="newer Kiln"):
        pickle.loads(pickled)
