"""Weights that an engine rearranges exist only in their new form."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_kiln
import torchscript
from comparing import assert_same

from .models import saved


class Packed(nn.Module):
    """Has siblings that are merged, a gate that is interleaved, and filters that are permuted."""

    def __init__(self):
        super().__init__()
        self.siblings = nn.ModuleList(nn.Linear(64, n, bias=False) for n in (64, 32, 32))
        self.gate, self.up = nn.Linear(64, 128, bias=False), nn.Linear(64, 128, bias=False)
        self.stem, self.conv = (
            nn.Conv2d(3, 16, 7, 2, 3, bias=False),
            nn.Conv2d(16, 32, 3, bias=False),
        )
        self.transposed = nn.Parameter(torch.randn(64, 48) / 8)

    def forward(self, x, image):
        sums = [layer(x).amax(-1) for layer in [*self.siblings, lambda x: x @ self.transposed]]
        return *sums, F.silu(self.gate(x)) * self.up(x), self.conv(self.stem(image))


def make(device):
    return Packed().to(device, torch.half)


@pytest.fixture
def inputs(device):
    return [torch.randn(shape, device=device).half() for shape in [(40, 64), (2, 3, 20, 20)]]


def held_bytes(compiled):
    """The engine's constants, and those of the module's weights that lie elsewhere."""
    (child,) = compiled.engines()
    packed = child.engine.packed()
    assert all(child.weights()[k] is view for k, view in zip(packed, child.engine.views()))
    return child.engine.weight_bytes() + sum(
        x.nbytes for k, x in enumerate(child.weights()) if k not in packed
    )


def test_packed_weights_exist_once_and_can_be_read_and_refitted(inputs, device):
    model, other = make(device), make(device)
    compiled = torch_kiln.compile(model, inputs=inputs, device=device)
    assert held_bytes(compiled) <= 1.02 * sum(x.nbytes for x in model.parameters())
    for name, weight in model.named_parameters():
        (place,) = compiled._interface.weights[name]
        assert torch.equal(compiled.get_buffer(place).reshape(weight.shape), weight)
    expected = model(*inputs)
    for name, weight in other.named_parameters():
        model.get_parameter(name).copy_(weight)
        assert_same(compiled(*inputs), expected)
        torch_kiln.refit(compiled, {name: weight.cpu()})
        assert_same(compiled(*inputs), expected := model(*inputs))
    with pytest.raises(torch_kiln.InputError, match=r"must have \(128, 64\)"):
        torch_kiln.refit(compiled, {"up.weight": torch.ones(16, 8, 64)})


def test_each_view_is_exported_with_all_of_its_memory(inputs, device):
    compiled = torch_kiln.compile(make(device), inputs=inputs, device=device)
    tensors = torch_kiln.dynamo.export(compiled).state_dict.values()
    whole = [x for x in tensors if x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()]
    assert {x.untyped_storage() for x in whole} == {x.untyped_storage() for x in tensors}


@pytest.mark.parametrize(
    "form", ["copy", "pickle", "moved", "kiln", "exported_program", "torchscript"]
)
def test_a_stored_module_packs_its_weights_again(form, inputs, device):
    model, other = make(device), make(device)
    compiled = torch_kiln.compile(model, inputs=inputs, device=device)
    if form in ("copy", "pickle"):
        loaded = copy.deepcopy(compiled) if form == "copy" else pickle.loads(pickle.dumps(compiled))
    elif form == "moved":
        torch_kiln._runtime.moving.move(loaded := copy.copy(compiled), inputs[0].device)
    else:
        content = saved(compiled, output_format=form)
        loaded = torch_kiln.load(io.BytesIO(content), device=device)
        if form == "exported_program":
            assert_same(torch.export.load(io.BytesIO(content)).module()(*inputs), model(*inputs))
            loaded = loaded.module()
        elif form == "torchscript":
            assert_same(torchscript.load(io.BytesIO(content))(*inputs), model(*inputs))
    assert_same(loaded(*inputs), model(*inputs))
    assert held_bytes(torch_kiln._runtime.module.compiled_module_of(loaded)) == held_bytes(compiled)
    torch_kiln.refit(loaded, other.state_dict())
    assert_same([loaded(*inputs), compiled(*inputs)], [other(*inputs), model(*inputs)])


def test_the_op_with_other_weights_leaves_the_modules_alone(inputs, device):
    model = make(device)
    compiled = torch_kiln.compile(model, inputs=inputs, device=device)
    traced = torch_kiln.dynamo.export(compiled).module()
    assert_same(traced(*inputs), model(*inputs))
    traced.load_state_dict({name: x * 0 for name, x in traced.state_dict().items()}, assign=True)
    assert not any(y.any() for y in traced(*inputs))
    assert_same(compiled(*inputs), model(*inputs))


def test_a_state_dict_goes_from_one_compiled_module_to_another(inputs, device):
    models = make(device), make(device)
    with torch.inference_mode():
        first, second = (torch_kiln.compile(each, inputs=inputs, device=device) for each in models)
    first.load_state_dict(second.state_dict())
    assert_same(first(*inputs), models[1](*inputs))
