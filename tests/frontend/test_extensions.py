"""Converters, decompositions and graph passes."""

import pytest
import torch

import torch_kiln
from comparing import Function, assert_same, segments
from small_models import ROWS, sandwich
from torch_kiln import Input
from torch_kiln.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter
from torch_kiln.dynamo.lowering._decompositions import register_torch_trt_decomposition
from torch_kiln.dynamo.lowering.passes._aten_lowering_pass import (
    _aten_lowering_pass,
    _remove_lowering_pass,
)

aten, FOREIGN = torch.ops.aten, torch.ops.kiln_tests.foreign.default
pytestmark = pytest.mark.usefixtures("empty_registries")


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


def build(function, x, **settings):
    settings = {"inputs": [x], "device": x.device, "min_block_size": 1} | settings
    return torch_kiln.compile(Function(function), **settings)


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_a_converter_keeps_an_op_in_the_engine(ir, x):
    @dynamo_tensorrt_converter(FOREIGN)
    def convert(ctx, target, args, kwargs, name):
        assert ctx.compilation_settings.require_full_compilation and target is FOREIGN
        return torch.sin(args[0]) * torch.tensor([1.0] * 8, device=args[0].device)

    assert_same(build(sandwich, x, ir=ir, require_full_compilation=True)(x), sandwich(x))


def test_which_converter_applies(x):
    def adding(amount, **options):
        dynamo_tensorrt_converter(aten.relu.default, **options)(
            lambda c, t, a, k, n: t(*a) + amount
        )

    high = ConverterPriority.HIGH
    adding(1, supports_dynamic_shapes=True)
    adding(2, priority=high)
    adding(3, priority=high, capability_validator=lambda node, settings: settings.debug)
    adding(4, priority=high, enabled=False)
    assert_same(build(torch.relu, x)(x), x.relu() + 2)
    assert_same(build(torch.relu, x, debug=True)(x), x.relu() + 3)
    assert_same(build(torch.relu, x, inputs=[Input(**ROWS)])(x), x.relu() + 1)


def test_a_converter_for_tensorrt_is_skipped(x, warnings):
    dynamo_tensorrt_converter(FOREIGN)(lambda ctx, *_: ctx.net.add_unary())
    assert len(segments(build(sandwich, x))) == 3
    assert "TensorRT's network API" in warnings()[0]


def test_a_converter_must_keep_dtype_and_shape(x):
    dynamo_tensorrt_converter(FOREIGN)(lambda ctx, target, args, *_: args[0].half())
    with pytest.raises(ValueError, match=r"float16\[4, 8\].*float32\[4, 8\]"):
        build(sandwich, x)


def test_a_decomposition_with_several_results(x):
    @register_torch_trt_decomposition(aten.aminmax)
    def spread(x, *, dim=None, keepdim=False):
        return x.amin(dim) - 1, x.amax(dim) + 1

    compiled = build(lambda x: tuple(x.aminmax(dim=1)), x, inputs=[Input(**ROWS)])
    assert_same(compiled(x[:3]), spread(x[:3], dim=1))


@pytest.mark.parametrize("ir", ["dynamo", "torch_compile"])
def test_a_pass_that_changes_dtypes(ir, x):
    @_aten_lowering_pass
    def compute_in_double(gm, settings):
        (exp,) = gm.graph.find_nodes(op="call_function", target=aten.exp.default)
        with gm.graph.inserting_before(exp):
            exp.args = (gm.graph.call_function(aten.to.dtype, (exp.args[0], torch.double)),)
        return gm

    function = lambda x: x.exp() + 1
    assert_same(build(function, x, ir=ir)(x), function(x.double()))
    _remove_lowering_pass(index=0)
    assert_same(build(function, x)(x), function(x))
