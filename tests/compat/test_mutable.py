"""The mutable module follows every change to its model that would change a trace."""

import copy
import types

import numpy
import pytest
import torch
from torch import nn

from comparing import assert_same
from torch_kiln import MutableTorchTensorRTModule, Unsupported

SHIFT = 0.0


class Layer(nn.Module):
    gain = 1.0

    def __init__(self, device):
        super().__init__()
        self.linear, self.act = nn.Linear(4, 4, device=device), torch.relu
        self.config = types.SimpleNamespace(scales={"a": 1.0, "b": 2.0}, array=numpy.ones(1))
        self.offset = torch.randn(4, device=device)

    def forward(self, x):
        scale = next(iter(self.config.scales.values())) * float(self.config.array[0])
        return self.finish(self.act(self.linear(x)) * scale) + self.offset + self.training

    def finish(self, x):
        return x * self.gain + SHIFT


CHANGES = {
    "tensor": lambda layer, _: setattr(layer, "offset", layer.offset + 1),
    "values": lambda layer, _: layer.offset.data.add_(1),
    "helper": lambda layer, _: layer.config.scales.update(a=3.0),
    "order": lambda layer, _: layer.config.scales.update(a=layer.config.scales.pop("a")),
    "array": lambda layer, _: layer.config.array.fill(2),
    "function": lambda layer, _: setattr(layer, "act", torch.tanh),
    "hook": lambda layer, _: layer.register_forward_hook(lambda _, __, y: y + 1),
    "forward": lambda layer, _: setattr(layer, "forward", torch.sin),
    "mode": lambda layer, _: layer.train(),
    "class": lambda _, patch: patch.setattr(Layer, "gain", 2.0),
    "global": lambda _, patch: patch.setitem(globals(), "SHIFT", 1.0),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_in_a_layer_is_followed(change, device, monkeypatch):
    model, x = nn.Sequential(Layer(device)).eval(), torch.randn(8, 4, device=device)
    fast = MutableTorchTensorRTModule(model, device=device, require_full_compilation=True)
    before = fast(x)
    CHANGES[change](model[0], monkeypatch)
    saved = copy.deepcopy(fast)
    assert_same([fast(x), saved(x)], [model(x)] * 2)
    assert not torch.allclose(model(x), before)


@torch.no_grad()
def test_what_changes_no_trace_builds_nothing(device):
    model, x = nn.Sequential(Layer(device)).eval(), torch.randn(8, 4, device=device)
    fast = MutableTorchTensorRTModule(model, device=device)
    fast(x)
    built = fast.gm
    model[0].config.scales = dict(model[0].config.scales)
    model[0].linear = nn.Linear(4, 4, device=device).eval()
    model[0].register_forward_hook(print).remove()
    assert_same(fast(x), model(x))
    assert fast.gm is built


@torch.no_grad()
def test_it_runs_in_pytorch_while_a_hook_records(device, warnings):
    model, seen = nn.Sequential(Layer(device)).eval(), []
    fast = MutableTorchTensorRTModule(model, device=device)
    inputs = torch.randn(2, 8, 4, device=device)
    with nn.modules.module.register_module_forward_hook(lambda _, __, y: seen.append(y)):
        assert_same([fast(x) for x in inputs], seen[2::3])
        with pytest.raises(Unsupported, match="a hook sets"):
            MutableTorchTensorRTModule(model, require_full_compilation=True)(inputs[0])
    assert fast.gm is None and sum("a hook sets" in each for each in warnings()) == 1
    assert_same(fast(inputs[0]), model(inputs[0]))
    assert fast.gm is not None


def test_none_is_passed_where_it_is_not_the_default(device):
    class Clamping(nn.Module):
        def forward(self, x, limit=0.5, mask=None):
            return x * 2 if limit is None else x.clamp(max=limit)

    fast, x = MutableTorchTensorRTModule(Clamping(), device=device), torch.ones(4, device=device)
    assert_same([fast(x, limit=None), fast(x)], [x * 2, x / 2])
    built = fast.gm
    assert_same(fast(x, mask=None), x / 2)
    assert fast.gm is built


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return self.total.add_(self.layer(x)) * 1


@torch.no_grad()
def test_state_stays_the_models_when_its_tensor_is_replaced(device):
    model, x = Summing().to(device), torch.randn(4, device=device)
    eager, fast = copy.deepcopy(model), MutableTorchTensorRTModule(model, device=device)
    assert_same(fast(x), eager(x))
    for each in model, eager:
        each.total = torch.zeros_like(each.total)
    for _ in range(2):
        assert_same([fast(x), model.total], [eager(x), eager.total])
        model.total.zero_(), eager.total.zero_()


@torch.no_grad()
def test_to_casts_the_model(device):
    model, x = Summing().to(device), torch.randn(4, device=device)
    eager, fast = copy.deepcopy(model), MutableTorchTensorRTModule(model, device=device)
    assert_same(fast(x), eager(x))
    assert fast.to(torch.float64) is fast
    assert_same(fast(x.double()), eager.double()(x.double()))
