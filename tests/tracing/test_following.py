"""A model and its compiled module have one state, however either is reset."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import assert_same


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Recurrent(nn.Module):
    def __init__(self, kind, device):
        super().__init__()
        self.cell, self.kind = nn.GRUCell(4, 4, device=device), kind
        zeros = torch.zeros(2, 4, device=device)
        if kind == "helper":
            self.memory = types.SimpleNamespace(hidden=zeros)
        elif kind == "attribute":
            self.hidden = zeros
        else:
            self.register_buffer("hidden", zeros)

    @property
    def holder(self):
        return self.memory if self.kind == "helper" else self

    def forward(self, x):
        new = self.cell(x, self.holder.hidden)
        if self.kind == "written":
            self.hidden.copy_(new)
        else:
            self.holder.hidden = new
        return new * 1


def by_assignment(layer, call):
    call()
    layer.holder.hidden = torch.ones_like(layer.holder.hidden)


def in_place(layer, call):
    call()
    layer.holder.hidden.fill_(1)


def rolled_back(layer, call):
    saved = layer.holder.hidden
    call()
    layer.holder.hidden = saved


def by_an_eager_call(layer, call):
    call()
    layer(torch.ones_like(layer.holder.hidden))


def by_a_new_helper(layer, call):
    call()
    layer.memory = types.SimpleNamespace(hidden=torch.ones_like(layer.holder.hidden))


@pytest.mark.parametrize("kind", ["buffer", "attribute", "helper", "written"])
@pytest.mark.parametrize("way", ["module", "partitioned", "mutable"])
def test_every_reset_is_followed(kind, way, device):
    model, x = nn.Sequential(Recurrent(kind, device)).eval(), torch.randn(2, 4, device=device)
    eager = copy.deepcopy(model)
    if way == "mutable":
        fast = torch_kiln.MutableTorchTensorRTModule(model, device=device)
    else:
        left = {"aten.mul"} if way == "partitioned" else set()
        fast = torch_kiln.compile(
            model, inputs=[x], device=device, torch_executed_ops=left, min_block_size=1
        )
        assert torch_kiln.verify(fast, model, [x])
    built = set()
    for reset in by_assignment, in_place, rolled_back, by_an_eager_call, by_a_new_helper:
        reset(model[0], lambda: fast(x))
        reset(eager[0], lambda: eager(x))
        assert_same([fast(x), model[0].holder.hidden], [eager(x), eager[0].holder.hidden])
        built |= {getattr(fast, "gm", None)} if reset is not by_a_new_helper else set()
    assert len(built) == 1


def test_a_mutable_module_follows_a_model_on_the_cpu(device):
    model, x = Recurrent("buffer", "cpu").eval(), torch.randn(2, 4)
    eager, fast = copy.deepcopy(model), torch_kiln.MutableTorchTensorRTModule(model, device=device)
    for reset in by_assignment, in_place, rolled_back:
        reset(model, lambda: fast(x))
        reset(eager, lambda: eager(x))
        assert_same([fast(x).cpu(), model.hidden], [eager(x), eager.hidden])


@pytest.mark.parametrize("kind", ["attribute", "written"])
def test_the_module_outlives_its_model(kind, device):
    model, x = Recurrent(kind, device).eval(), torch.randn(2, 4, device=device)
    eager, fast = copy.deepcopy(model), torch_kiln.compile(model, inputs=[x], device=device)
    assert_same(fast(x), eager(x))
    model.double()
    assert_same(fast(x), eager(x))
    layer = weakref.ref(model.cell)
    del model
    gc.collect()
    assert layer() is None
    assert_same(fast(x), eager(x))
