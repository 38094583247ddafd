"""`torch.compile(model, backend="kiln")`."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_kiln
from comparing import Function, assert_same, randomise_norms
from small_models import sandwich
from torch_kiln._compiler import dynamo_backend


@pytest.fixture
def kiln(device):
    def compile(model, dynamic=None, **options):
        options = {"require_full_compilation": True, "device": device} | options
        return torch.compile(model, backend="kiln", dynamic=dynamic, options=options)

    return compile


def make_model(device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 5)
    return randomise_norms(nn.Sequential(*layers)).eval().to(device)


@pytest.fixture
def model(device):
    return make_model(device)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 6, 6, device=device)


@torch.no_grad()
def test_graph_breaks(x, engine_calls, kiln):
    def function(x):
        y = x.exp()
        if y.sum() > 0:
            y = y * 2
        torch._dynamo.graph_break()
        return y - x

    assert_same(kiln(function)(x), function(x))
    assert len(engine_calls) == 3


@torch.no_grad()
def test_views_stay_views_across_a_graph_break(x, kiln):
    def function(x):
        y = x * 2
        row, corner = y[0], x[1, 1]
        torch._dynamo.graph_break()
        row.add_(1)
        corner.zero_()
        return y + x

    ours, theirs = x.clone(), x.clone()
    assert_same((kiln(function)(ours), ours), (function(theirs), theirs))


@pytest.mark.parametrize("dynamic, engines", [(None, 3), (True, 2), (False, 4)])
@torch.no_grad()
def test_recompiles(dynamic, engines, model, device, engine_calls, kiln):
    compiled = kiln(model, dynamic)
    for batch in (2, 4, 7, 1, 2):
        x = torch.randn(batch, 3, 6, 6, device=device)
        assert_same(compiled(x), model(x))
    assert (len(engine_calls), len(set(engine_calls))) == (5, engines)


@torch.no_grad()
def test_mark_dynamic(model, x, engine_calls, kiln):
    compiled = kiln(model)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8)
    for each in (x, x.repeat(4, 1, 1, 1)):
        assert_same(compiled(each), model(each))
    assert len(set(engine_calls)) == 1


@pytest.mark.parametrize("dynamic", [None, True])
@torch.no_grad()
def test_python_numbers_that_change(dynamic, x, engine_calls, kiln):
    def function(x, scale, count):
        return nn.functional.leaky_relu(x[..., :count] * scale + count, scale / 4), count ^ 6

    compiled = kiln(function, dynamic)
    for scale, count in ((0.5, 2), (1.5, 3), (2.5, 5), (0.5, 4)):
        assert_same(compiled(x, scale, count), function(x, scale, count))
    assert len(engine_calls) == 4


@torch.no_grad()
def test_instances_of_one_class(x, device, kiln):
    models = [make_model(device) for _ in range(3)]
    compiled = list(map(kiln, models))
    for k in (0, 1, 2, 1, 0):
        assert_same(compiled[k](x), models[k](x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(lambda row: row.flatten() @ row.flatten().sin())(x),
        lambda x: checkpoint(lambda y: y.sin() * 2, x, use_reentrant=False),
        lambda x: torch.cond(x.sum() > 0, torch.sin, lambda y: y.cos() * 2, (x,)),
    ],
    ids=["vmap", "checkpoint", "cond"],
)
@pytest.mark.parametrize("ir", ["torch_compile", "dynamo"])
@torch.no_grad()
def test_functions_of_functions(function, ir, x, device):
    settings = dict(device=device, require_full_compilation=True)
    compiled = torch_kiln.compile(Function(function), ir, [x], **settings)
    assert_same([compiled(x), compiled(-x)], [function(x), function(-x)])


@torch.no_grad()
def test_outputs_have_eagers_strides(x, kiln):
    function = lambda x: (x.permute(0, 2, 3, 1) * 2, x.transpose(2, 3).exp())
    for actual, expected in zip(kiln(function)(x), function(x)):
        assert_same(actual, expected)
        assert actual.stride() == expected.stride()


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
@torch.no_grad()
def test_autocast_around_and_inside(dtype, model, x, device, engine_calls, kiln):
    def inside(x):
        with torch.autocast(device, dtype):
            y = model(x)
            with torch.autocast(device, enabled=False):
                wide = y.float() @ y.float().t()
        return y, wide.to(dtype), model(x)

    assert_same(kiln(inside)(x), inside(x))
    compiled = kiln(model)
    with torch.autocast(device, dtype):
        assert_same(compiled(x), model(x))
    assert_same(compiled(x), model(x))
    assert len(engine_calls) == 3


def test_gradients_come_from_pytorch(model, x, warnings, engine_calls, kiln):
    twin, compiled = copy.deepcopy(model), kiln(model)
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    compiled(x)
    assert len(engine_calls) == 1 and not warnings()
    for _ in range(2):
        compiled(ours).square().sum().backward()
        twin(theirs).square().sum().backward()
    assert_same(ours.grad, theirs.grad)
    assert_same([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert len(warnings()) == 1


def test_training(model, x, warnings, kiln):
    twin = copy.deepcopy(model.train())
    for each, call in ((model, kiln(model)), (twin, twin)):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
    assert_same(model.state_dict(), twin.state_dict())
    assert len(warnings()) == 1


@torch.no_grad()
def test_a_region_that_enables_gradients(x, kiln):
    def function(x):
        before = x * 3
        with torch.enable_grad():
            return x.sin() + before

    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    results = kiln(function)(ours), function(theirs)
    assert not torch.is_grad_enabled()
    for each in results:
        each.backward(x)
    assert_same((results[0], ours.grad), (results[1], theirs.grad))


def test_a_no_grad_region(model, x, kiln):
    def function(x):
        with torch.no_grad():
            y = model(x)
        return y, x * 2

    y, doubled = kiln(function)(x.requires_grad_())
    assert torch.is_grad_enabled() and doubled.requires_grad and not y.requires_grad
    assert_same(y, model(x))


@torch.no_grad()
def test_written_buffers_and_inputs(x, device, kiln):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), device=device))

        def forward(self, x):
            self.calls += 1
            return x.mul_(self.calls) + 1

    model, twin, ours, theirs = Model(), Model(), x.clone(), x.clone()
    compiled = kiln(model)
    for _ in range(3):
        assert_same((compiled(ours), ours, model.calls), (twin(theirs), theirs, twin.calls))


@torch.no_grad()
def test_inputs_that_overlap(device, kiln):
    def function(a, b):
        a.add_(1)
        return a * b

    compiled = kiln(function, require_full_compilation=False)
    for split in (lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6])) * 2:
        ours, theirs = (torch.arange(8.0, device=device) for _ in range(2))
        assert_same((compiled(*split(ours)), ours), (function(*split(theirs)), theirs))


@torch.no_grad()
def test_an_op_that_kiln_lacks(x, warnings, engine_calls, kiln):
    assert_same(kiln(sandwich, require_full_compilation=False, min_block_size=1)(x), sandwich(x))
    assert len(engine_calls) == 2 and len(warnings()) == 1


@torch.no_grad()
def test_a_failed_build(x, monkeypatch, warnings, kiln):
    def fail(*_):
        raise torch_kiln.InternalError("planted")

    monkeypatch.setattr(dynamo_backend, "assemble", fail)
    assert_same(kiln(lambda x: x + 1, require_full_compilation=False)(x), x + 1)
    assert "planted" in warnings()[0]
    with pytest.raises(Exception, match="planted"):
        kiln(lambda x: x + 2, require_full_compilation=False, pass_through_build_failures=True)(x)


def test_a_graph_without_tensors_on_the_gpu_stays_in_pytorch(monkeypatch, warnings, engine_calls):
    monkeypatch.setattr(dynamo_backend, "resolve_device", lambda _: torch.device("cuda", 0))
    assert torch.compile(lambda x: x + 1, backend="kiln")(torch.ones(1)) == 2
    assert not engine_calls and "cuda:0" in warnings()[0]
