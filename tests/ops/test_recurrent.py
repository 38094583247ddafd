"""Recurrent layers: as one op, spelled out, and on each way into and out of an engine."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import torch_kiln
from comparing import Function, assert_as_accurate_as_eager, assert_same
from torch_kiln import _core
from torch_kiln._runtime.engine import open_program

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:LSTM with proj")

LAYERS = {
    "lstm": lambda: nn.LSTM(5, 7, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 9, 2, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(5, 6, 2, bidirectional=True),
    "tanh": lambda: nn.RNN(5, 1, bias=False),
    "relu": lambda: nn.RNN(5, 6, nonlinearity="relu", bidirectional=True),
}


def with_initial_state(kind, steps, device="cpu", dtype=torch.float32):
    model = LAYERS[kind]().eval().requires_grad_(False).to(device, dtype)
    x = torch.randn(steps, 3, 5, device=device, dtype=dtype)
    return model, (x, tree_map(torch.randn_like, model(x)[1]))


def build(model, args, device="cpu", **settings):
    settings = {"require_full_compilation": True, "optimization_level": 0, **settings}
    return torch_kiln.compile(copy.deepcopy(model), inputs=args, device=device, **settings)


def lowered(module):
    return open_program(module._run_on_acc_0.program).graph.text()


@pytest.mark.parametrize("kind", ["lstm", "gru", "tanh", "relu"])
def test_each_layer_is_one_step(kind, device):
    model, args = with_initial_state(kind, 70, device)
    module = build(model, args, device)
    assert_same(module(*args), model(*args))
    listing = module._run_on_acc_0.engine.listing()
    assert listing.count("run recurrence") == model.num_layers and "while" not in listing


@pytest.mark.parametrize("steps", [1, 4, 70])
@pytest.mark.parametrize("kind", ["lstm", "gru", "relu"])
def test_a_target_without_the_kernel_gets_plain_ops(kind, steps):
    model, args = with_initial_state(kind, steps)
    # With its weights as inputs, the graph can be run without knowing their order.
    names, weights = zip(*model.named_parameters())
    call = lambda args, weights: torch.func.functional_call(model, dict(zip(names, weights)), args)
    weights = [w.data for w in weights]
    text = _core.text.optimize(lowered(build(Function(call), (args, weights))))
    assert "recurrence(" not in text and ("loop(" in text) == (steps > 64)
    engine = _core.Engine(_core.parse(text))
    engine.load([])
    assert_same(list(engine(*tree_leaves((args, weights)))), tree_leaves(model(*args)))


def test_float64(device):
    model, args = with_initial_state("gru", 5, device, torch.float64)
    assert_same(build(model, args, device)(*args), model(*args))


@pytest.mark.parametrize("has_state", [False, True])
def test_a_projection_is_folded_into_the_weights(has_state):
    make = lambda: nn.LSTM(128, 9, bidirectional=True, proj_size=4).eval().requires_grad_(False)
    model, other, x = make(), make(), torch.randn(7, 3, 128)
    args = (x, tree_map(torch.randn_like, model(x)[1]))[: 1 + has_state]
    module = build(model, args, disable_tf32=False)  # The host computes in float32 all the same.
    assert "recurrence(" in lowered(module) and lowered(module).count("= matmul(") == 3 + has_state
    assert_same(module(*args), model(*args))
    torch_kiln.refit(module, other.state_dict())
    assert_same(module(*args), other(*args))


@pytest.mark.parametrize(("units", "disable_tf32"), [(9, True), (730, False)])
def test_a_projection_is_not_folded_in_true_float32_or_if_it_is_large(units, disable_tf32):
    model, x = nn.LSTM(128, units, proj_size=2, bidirectional=True).eval(), torch.randn(3, 6, 128)
    module = build(model, [x], disable_tf32=disable_tf32)
    assert "recurrence(" not in lowered(module)
    assert_same(module(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["lstm", "projected", "gru"])
def test_16_bits_are_as_accurate_as_eager(kind, dtype, device):
    layer, (x, _) = with_initial_state(kind, 40, device, dtype)
    model = Function(lambda x, layer: layer(x)[0], layer=layer).eval()
    assert_as_accurate_as_eager(build(model, [x], device), model, x)


def test_a_lower_precision_narrows_only_the_weights(device):
    model, args = with_initial_state("lstm", 20, device)
    module = build(model, args, device, enabled_precisions={torch.float16})
    torch.testing.assert_close(module(*args), model(*args), rtol=0, atol=3e-3)
    assert "f16[2, 28, 7]" in module._run_on_acc_0.engine.listing()


def test_tf32_follows_cudnn(monkeypatch):
    def uses_tf32(batch, units):
        return "cell=gru tf32" in lowered(
            build(nn.GRU(4, units).eval(), [torch.randn(3, batch, 4)])
        )

    assert not uses_tf32(32, 256)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert uses_tf32(32, 256) and not uses_tf32(1, 256) and not uses_tf32(32, 50)


@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_refit_and_save(kind, device, tmp_path):
    model, args = with_initial_state(kind, 9, device)
    module, other = build(model, args, device), LAYERS[kind]().eval().to(device)
    torch_kiln.refit(module, other.state_dict())
    assert_same(module(*args), other(*args))
    torch_kiln.save(module, tmp_path / "layer.kiln")
    assert_same(torch_kiln.load(tmp_path / "layer.kiln")(*args), other(*args))


@torch._dynamo.config.patch(allow_rnn=True)
def test_live_weights(device):
    model, args = with_initial_state("gru", 9, device)
    compiled = torch.compile(model, backend="kiln", options={"optimization_level": 0})
    for _ in range(2):
        assert_same(compiled(*args), model(*args))
        model.weight_hh_l1_reverse.mul_(-2)


if torch.cuda.is_available():

    @pytest.mark.cuda
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # One step, or counted loops.
    def test_a_long_sequence_can_be_captured(dtype):
        model, args = with_initial_state("lstm", 70, "cuda", dtype)
        module, graph = build(model, args, "cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = module(*args)
        for _ in range(2):
            args[0].normal_()
            graph.replay()
            assert_same(results, model(*args))

    @pytest.mark.cuda
    def test_a_loop_that_reads_its_condition_cannot_be_captured():
        def halve(x):
            return torch.while_loop(lambda x: x.sum() > 1, lambda x: (x / 2,), (x,))

        x = torch.rand(9, device="cuda")
        module = build(Function(halve), [x], "cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(torch_kiln.Unsupported, match="needs the host"):
                module(x)
            x.add_(1)


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_gives_eagers_dtypes(kind, device):
    def run(x, layer):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(x)

    layer, (x, _) = with_initial_state(kind, 6, device)
    model = Function(run, layer=layer)
    for actual, expected in zip(*map(tree_leaves, (build(model, [x], device)(x), model(x)))):
        assert actual.dtype == expected.dtype
        assert_same(actual.bfloat16(), expected.bfloat16())
