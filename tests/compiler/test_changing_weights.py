"""`torch.compile` and the mutable module give eager's answer after any write to a weight."""

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import assert_same, randomise_norms
from torch_kiln import MutableTorchTensorRTModule


def make_model(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ELU(), nn.Flatten(), nn.Linear(128, 128)
    return randomise_norms(nn.Sequential(*layers)).eval().to(device)


def lazy(model, device, **options):
    options = {"require_full_compilation": True, "device": device} | options
    return torch.compile(model, backend="kiln", options=options)


def mutable(model, device, **settings):
    return MutableTorchTensorRTModule(model, device=device, **settings)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 6, 6, device=device)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def step_fused(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def gather_statistics(model):
    model.train()(torch.randn(4, 3, 6, 6, device=model[0].weight.device) * 9)
    model.eval()


def load_other(model, **keywords):
    model.load_state_dict(make_model(model[0].weight.device).state_dict(), **keywords)


RECORDED = {
    "in place": lambda m: m[0].weight.mul_(2),
    "buffer": lambda m: m[1].running_mean.add_(1),
    "replaced": lambda m: setattr(m[4], "bias", nn.Parameter(m[4].bias + 1)),
    "loaded": load_other,
    "assigned": lambda m: load_other(m, assign=True),
    "new data": lambda m: setattr(m[0].weight, "data", m[0].weight.data / 2),
}
UNRECORDED = {
    "through data": lambda m: m[0].weight.data.mul_(2),
    "one element": lambda m: m[4].weight.data[127, 5:6].add_(100),
    "two rows swapped": lambda m: m[0].weight.data[:2].copy_(m[0].weight.data[[1, 0]]),
    "fused optimizer": step_fused,
    "batch norm": gather_statistics,
}


@pytest.mark.parametrize("way", [lazy, mutable])
@pytest.mark.parametrize("in_inference_mode", [False, True], ids=["no_grad", "inference_mode"])
def test_every_write_is_followed(way, in_inference_mode, x, device, engine_calls):
    with torch.inference_mode(in_inference_mode), torch.no_grad():
        model = make_model(device)
        compiled = way(model, device)
        before = compiled(x)
        for name, change in (UNRECORDED | RECORDED).items():
            change(model)
            assert not torch.allclose(before, model(x)), name
            assert_same(before := compiled(x), model(x))
    assert len(set(engine_calls)) <= 1


@pytest.mark.parametrize("way", [lazy, mutable])
def test_a_weight_that_is_turned_where_it_lies(way, x, device):
    model = make_model(device)
    compiled = way(model, device)
    compiled(x)
    model[4].weight.data = model[4].weight.data.t()
    assert_same(compiled(x), model(x))


@pytest.mark.parametrize("way", [lazy, mutable])
def test_frozen_weights_follow_records_and_refreshes(way, x, device):
    model = make_model(device)
    compiled = way(model, device, freeze_weights=True)
    compiled(x)
    for change in RECORDED.values():
        change(model)
        assert_same(compiled(x), model(x))
    for change in UNRECORDED.values():
        change(model)
        torch_kiln.refresh_weights()
        assert_same(compiled(x), model(x))


def test_inductors_freezing_freezes_nothing(x, device):
    """With it, Dynamo puts the parameters into its graph as attributes."""
    from torch._inductor import config

    model = make_model(device)
    with config.patch(freezing=True):
        compiled = lazy(model, device)
        compiled(x)
        for change in UNRECORDED.values():
            change(model)
            assert_same(compiled(x), model(x))


@pytest.mark.parametrize("freezes", [False, True])
@torch.inference_mode()
def test_attributes_and_static_inputs_are_no_weights(freezes, device):
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.context = nn.Linear(8, 8), torch.randn(4, 8, device=device)

        def forward(self, x):
            return self.layer(self.context).tanh() + self.layer(x).exp()

    model, x = Conditioned().to(device), torch.randn(4, 8, device=device)
    torch._dynamo.mark_static_address(x)
    compiled = lazy(model, device, freeze_weights=freezes)
    for written in x, model.context, x:
        written.normal_()
        assert_same(compiled(x), model(x))


@torch.inference_mode()
def test_a_buffer_that_another_graph_writes(device):
    class Summing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4, device=device))

        def forward(self, x):
            self.total.add_(x)
            torch._dynamo.graph_break()
            return self.total.square() + x

    compiled, model = lazy(Summing(), device), Summing()
    for x in torch.randn(3, 4, device=device):
        assert_same(compiled(x), model(x))


def test_weights_in_any_layout(device):
    """Channels last, transposed, tied, unaligned and with gaps."""
    model, x = make_model(device), torch.randn(2, 3, 6, 6, device=device)
    model.to(memory_format=torch.channels_last).extend([nn.Linear(128, 128), nn.Linear(128, 128)])
    model.to(device)
    model[5].weight = nn.Parameter(model[4].weight.t())
    model[6].weight = nn.Parameter(torch.randn(128, 257, device=device)[:, 1::2] / 9)
    model[6].bias = nn.Parameter(torch.randn(129, device=device)[1:])
    compiled = lazy(model, device)
    for _ in range(3):
        for parameter in model.parameters():
            parameter.data.mul_(1.25)
        assert_same(compiled(x), model(x))


def test_a_mutable_module_does_not_refit_for_its_own_state(device, monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), device=device))

        def forward(self, x):
            return x * self.calls.add_(1)

    compiled, x = mutable(Counting(), device), torch.ones(2, device=device)
    monkeypatch.delattr("torch_kiln._compat.mutable_module.refit")
    assert [compiled(x)[0].item() for _ in range(3)] == [1, 2, 3]


if torch.cuda.is_available():

    @pytest.mark.cuda
    @pytest.mark.parametrize("way", [lazy, mutable])
    def test_a_write_by_a_replayed_graph(way):
        model, x = make_model("cuda"), torch.randn(2, 3, 6, 6, device="cuda")
        compiled, graph = way(model, "cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model[0].weight.mul_(1.5)
        for _ in range(4):
            graph.replay()
            assert_same(compiled(x), model(x))

    @pytest.mark.cuda
    def test_a_captured_call_reads_the_weights_at_each_replay():
        model, x = make_model("cuda"), torch.randn(2, 3, 6, 6, device="cuda")
        compiled, graph = lazy(model, "cuda"), torch.cuda.CUDAGraph()
        compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
        load_other(model)
        graph.replay()
        assert_same(y, model(x))

    @pytest.mark.cuda
    def test_a_mutable_module_is_captured_only_if_frozen():
        model, x = make_model("cuda"), torch.randn(2, 3, 6, 6, device="cuda")
        checking, frozen = mutable(model, "cuda"), mutable(model, "cuda", freeze_weights=True)
        graph = torch.cuda.CUDAGraph()
        checking(x), frozen(x)
        with torch.cuda.graph(graph):
            with pytest.raises(torch_kiln.Unsupported, match="freeze_weights=True"):
                checking(x)
            y = frozen(x)
        graph.replay()
        assert_same(y, model(x))
