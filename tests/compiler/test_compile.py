"""Compiling modules and exported programs, and calling the result."""

import collections
import concurrent.futures
import copy
import io
import pickle
import re

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_kiln
import torchscript
from comparing import Function, NoArithmetic, assert_same, relative_error, segments
from small_models import ROWS, Counter
from torch_kiln import Input, InputError, _core
from torch_kiln._runtime.engine import library_dirs, open_program


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 3)).eval().to(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


@pytest.mark.parametrize("spelling", ["inputs", "arg_inputs", "kwarg_inputs", "exported", "traced"])
def test_ways_to_give_inputs(spelling, model, x, device):
    if spelling == "kwarg_inputs":
        compiled = torch_kiln.compile(model, kwarg_inputs={"input": Input((4, 8))}, device=device)
    elif spelling == "exported":
        compiled = torch_kiln.compile(torch.export.export(model, (x,)), device=device)
    elif spelling == "traced":
        program = torch_kiln.dynamo.trace(model, [Input(**ROWS)])
        compiled = torch_kiln.dynamo.compile(program, device=device)
    else:
        compiled = torch_kiln.compile(model, **{spelling: [x]}, device=device)
    assert isinstance(compiled, torch.fx.GraphModule)
    assert segments(compiled) == ["_run_on_acc_0"]
    with NoArithmetic():
        y = compiled(input=x)
    assert_same(y, model(x))
    assert not y.requires_grad


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda m, x: torch_kiln.compile(m), AssertionError, "needs `inputs`"),
        (lambda m, x: torch_kiln.compile(m, inputs=[x], arg_inputs=[x]), AssertionError, "both"),
        (lambda m, x: torch_kiln.compile(m, "onnx", [x]), ValueError, "'onnx'"),
        (lambda m, x: torch_kiln.compile(torch.relu, inputs=[x]), TypeError, "takes a module"),
        (lambda m, x: torch_kiln.dynamo.compile(m, [x]), TypeError, "ExportedProgram"),
        (lambda m, x: torch_kiln.ts.compile(m, [x]), TypeError, "TorchScript"),
    ],
)
def test_bad_calls_of_compile(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Linear(8, 2), torch.ones(1, 8))


@pytest.mark.parametrize("ir", ["dynamo", "ts", "torch_compile"])
@pytest.mark.parametrize("made", [False, True], ids=["made outside", "made inside"])
@pytest.mark.parametrize("built", [False, True], ids=["built outside", "built inside"])
def test_inference_mode_in_every_combination(ir, made, built, device):
    with torch.inference_mode(made):
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).eval().to(device)
        x = torch.randn(4, 8, device=device)
    with torch.inference_mode(built):
        compiled = torch_kiln.compile(model, ir, [x], device=device, require_full_compilation=True)
    with torch.no_grad():
        expected = model(x)
    for called in (built, not built, built):
        # Outside both modes eager itself refuses tensors that were made in inference mode.
        with torch.inference_mode(called), torch.set_grad_enabled(not made and not called):
            assert_same(compiled(x), expected)


@pytest.mark.parametrize("built", [False, True])
def test_state_in_and_out_of_inference_mode(built, x, device):
    model = Counter().to(device)
    with torch.inference_mode(built):
        compiled = torch_kiln.compile(model, inputs=[x], device=device)
    for count, called in enumerate((False, True, False), 1):
        with torch.inference_mode(called):
            assert_same(compiled(x), 2 * count * x.sum(0))


def test_a_range_of_shapes(model, device):
    compiled = torch_kiln.compile(model, inputs=[Input(**ROWS)], device=device)
    for rows in (4, 1, 16, 7):
        x = torch.randn(rows, 8, device=device)
        assert_same(compiled(x), model(x))


@pytest.mark.parametrize("low, opt, high", [(1, 1, 2), (1, 1, 9), (0, 3, 5), (2, 2, 3), (3, 9, 9)])
def test_ends_of_a_range(low, opt, high, device):
    model = Function(lambda x: x.softmax(1) * 2)
    spec = Input(min_shape=(low, 3), opt_shape=(opt, 3), max_shape=(high, 3))
    compiled = torch_kiln.compile(model, inputs=[spec], device=device)
    for rows in range(high + 2):
        x = torch.randn(rows, 3, device=device)
        if low <= rows <= high:
            assert_same(compiled(x), model(x))
        else:
            with pytest.raises(InputError, match=rf"\({low}\.\.{high}, 3\)"):
                compiled(x)


class Alone(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * self.gain if x.size(0) == 1 else x * 2.0


def test_a_scripts_branch_on_size_one_has_both_sides(x, device, warnings):
    compiled = torch_kiln.compile(Alone(3.0), "ts", [Input(**ROWS)], device=device)
    assert_same(compiled(x[:1]), 3 * x[:1])
    assert_same(compiled(x), 2 * x)
    assert not warnings()


def test_a_branch_on_size_one(x, device, warnings):
    shortcut = torch_kiln.compile(Alone(2.0), inputs=[Input(**ROWS)], device=device)
    assert_same(shortcut(x[:1]), 2 * x[:1])
    assert not warnings()
    different = torch_kiln.compile(Alone(3.0), inputs=[Input(**ROWS)], device=device)
    assert_same(different(x[:1]), 3 * x[:1])
    assert_same(different(x), 2 * x)
    assert [
        each.engines()[0].engine.describe().count("program") for each in (shortcut, different)
    ] == [0, 2]

    program = torch_kiln.dynamo.trace(Alone(3.0), [Input(**ROWS)])
    alone = torch_kiln.dynamo.compile(program, [Input(**ROWS)], device=device)
    assert "holds for 2 to 16 only" in warnings()[0]
    with pytest.raises(InputError, match=r"2\.\.16"):
        alone(x[:1])


def test_a_slice_whose_length_the_model_reads_may_be_shorter(device):
    spec, row = Input(**ROWS), torch.randn(1, 8, device=device)
    reading, plain = (
        torch_kiln.compile(Function(each), inputs=[spec], device=device)
        for each in (lambda x: x[:2].sum(0) / x[:2].shape[0], lambda x: x[:2].mean(0))
    )
    assert_same(plain(row), row[0])
    assert_same(reading(row), row[0])


def test_each_profile_is_served_and_tuned_for(device, tmp_path):
    fields = "min_shape", "opt_shape", "max_shape"
    prefill = dict(zip(fields, [(1, 8, 8), (2, 40, 8), (2, 64, 8)]))
    decode = dict(zip(fields, [(1, 1, 8), (23, 1, 8), (32, 1, 8)]))
    model, spec = nn.Linear(8, 3).to(device), Input(profiles=[prefill, decode])
    with torch_kiln.dynamo.Debugger("error", logging_dir=tmp_path):
        compiled = torch_kiln.compile(model, inputs=[spec], device=device)
    for index, profile in enumerate(spec.profiles):
        with torch_kiln.runtime.optimization_profile(compiled, index):
            for x in (torch.randn(shape, device=device) for shape in profile.values()):
                assert_same(compiled(x), model(x))
    if compiled.engines()[0].engine.code():
        assert re.search(r"\[(23, 1|1, 23)\]", (tmp_path / "engine_0/tactics.txt").read_text())
    with pytest.raises(ValueError, match="below 2"):
        torch_kiln.runtime.optimization_profile(compiled, 2)
    with pytest.raises(ValueError, match="same number of profiles"):
        torch_kiln.compile(
            Function(torch.add), inputs=[spec, Input(profiles=[prefill] * 3)], device=device
        )


def test_sizes_that_inputs_have_alike_are_tuned_as_one():
    spec = Input(min_shape=(1, 1), opt_shape=(8, 128), max_shape=(32, 512))
    model = Function(lambda ids, mask: ids.exp().sum() + mask.sum())
    compiled = torch_kiln.compile(model, inputs=[spec, spec], device="cpu")
    file = open_program(compiled.engines()[0].program)
    code = _core.code_for(file, "sm_80", library_dirs(), None, 0, False, False)
    tuned = re.findall(r"\] = \[(.*?)\]:", code.notes["tactics.txt"])
    assert {(1, 128), (32, 128), (1, 8), (8, 512)} <= {
        tuple(sorted(set(map(int, re.findall(r"\d+", each))))) for each in tuned
    }


def test_axes_that_the_model_or_the_user_ties(device):
    short, long = (torch.randn(rows, 8, device=device) for rows in (3, 5))
    tied = Input(**ROWS, shared_dims={0: "rows"})
    for model, spec in (
        (Function(lambda a, b: a + b), Input(**ROWS)),
        (Function(lambda a, b: (a.exp(), b.exp())), tied),
    ):
        compiled = torch_kiln.compile(model, inputs=[spec, spec], device=device)
        assert_same(compiled(long, -long), model(long, -long))
        with pytest.raises(InputError, match="axis 0"):
            compiled(short, long)


def test_an_input_narrows_an_exported_range(model, x, device):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: Dim("rows", max=64)},))
    compiled = torch_kiln.dynamo.compile(program, [Input(**ROWS)], device=device)
    with pytest.raises(InputError, match=r"1\.\.16"):
        compiled(torch.ones(17, 8, device=device))
    with pytest.raises(ValueError, match="exported for 4 only"):
        torch_kiln.dynamo.compile(torch.export.export(model, (x,)), [Input(**ROWS)], device=device)


Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, x, limits, *, extras, scale=1.0, mask=None):
        y = torch.clamp(x * extras["gain"][0] * scale, limits.low, limits.high)
        return {"y": y, "more": [Pair(y.amin(), None), 3, "text"]}


def test_nested_and_keyword_arguments(x, device):
    spec, model = Input((4, 8)), Nested()
    keywords = {"extras": {"gain": [spec]}, "scale": 2.5, "mask": None}
    compiled = torch_kiln.compile(
        model, inputs=[spec, Pair(spec, spec)], kwarg_inputs=keywords, device=device
    )
    limits, extras = Pair(-x.abs(), x.abs() * 2), {"gain": [x + 1]}
    expected = model(x, limits, extras=extras, scale=2.5)
    assert_same(compiled(x, limits, extras=extras, scale=2.5, mask=None), expected)
    assert_same(compiled(mask=None, scale=2.5, extras=extras, limits=limits, x=x), expected)
    for changed, message in [
        (dict(scale=3.0), "input 'scale' is 3.0, but this module was compiled for 2.5"),
        (dict(mask=x), "input 'mask' is a tensor"),
        (dict(extras={"loss": [x]}), "input 'extras' is not structured"),
        (dict(extras={"gain": [x.double()]}), r"extras\['gain'\]\[0\]' has dtype torch.float64"),
    ]:
        with pytest.raises(InputError, match=message):
            compiled(x, limits, **dict(extras=extras, scale=2.5, mask=None) | changed)


@pytest.mark.parametrize("kind", ["whole", "partitioned", "ts"])
def test_bad_input_is_named_and_does_no_harm(kind, model, x, device):
    compiled = torch_kiln.compile(
        model,
        "ts" if kind == "ts" else "dynamo",
        [Input(**ROWS)],
        device=device,
        min_block_size=1,
        torch_executed_ops={"aten.linear"} if kind == "partitioned" else None,
    )
    for args, message in [
        ((x.half(),), "input 'input' has dtype torch.float16, .* accepts torch.float32"),
        ((x[0],), r"input 'input' has shape \(8\), of rank 1, .* accepts \(1..16, 8\)"),
        ((x[:, :5],), r"input 'input' has shape \(4, 5\), .* accepts \(1..16, 8\)"),
        ((x.repeat(5, 1),), r"input 'input' has shape \(20, 8\)"),
        ((x.tolist(),), "input 'input' is of type list"),
        ((x.to_sparse(),), "input 'input' has layout torch.sparse_coo"),
        ((x.to("meta"),), "input 'input' is on meta"),
        ((), r"0 positional arguments, but this module takes \(input\)"),
        ((x, x), "2 positional arguments"),
    ]:
        with pytest.raises(InputError, match=message):
            compiled(*args)
        assert_same(compiled(x), model(x))


def test_any_strides(model, device):
    compiled = torch_kiln.compile(model, inputs=[Input((4, 8))], device=device)
    big = torch.randn(9, 33, device=device)
    views = big[:8, :4].t(), big[1:9:2, 1:33:4], big[0, :8].expand(4, 8), big.view(-1)[1:33]
    for x in (*views, torch._neg_view(big[:4, :8].clone())):
        assert_same(compiled(x.reshape(4, 8)), model(x.reshape(4, 8)))


def test_outputs_are_contiguous_and_the_callers(x, device):
    compiled = torch_kiln.compile(Function(lambda x: (x * 2).t()), inputs=[x], device=device)
    first, second = compiled(x), compiled(-x)
    assert first.is_contiguous() and torch.equal(first, 2 * x.t()) and torch.equal(second, -first)


def test_a_model_and_inputs_on_the_cpu(device, warnings):
    model, x = nn.Linear(8, 3), torch.randn(4, 8)
    y = torch_kiln.compile(model, inputs=[x], device=device)(x)
    assert (y.device.type, model.weight.device.type) == (device, "cpu")
    assert_same(y.cpu(), model(x))
    assert len(warnings()) == (device == "cuda")


def test_weights_are_a_snapshot(model, x, device):
    compiled, expected = torch_kiln.compile(model, inputs=[x], device=device), model(x)
    with torch.no_grad():
        model[0].weight.zero_()
    assert_same(compiled(x), expected)


def test_compiling_leaves_the_model_and_the_random_state_alone(device):
    model, before = Counter().to(device), torch.get_rng_state()
    torch_kiln.compile(model, inputs=[Input((4, 8))], device=device)
    assert not model.total.any() and torch.equal(torch.get_rng_state(), before)


def test_state_can_be_reset(x, device):
    model = Counter().to(device)
    compiled = torch_kiln.compile(model, inputs=[x], device=device)
    compiled(x)
    assert_same(model.total, x.sum(0))
    model.total.zero_()
    assert_same(compiled(x), 2 * x.sum(0))
    compiled.total = torch.ones(8, device=device)
    assert_same(compiled(x), 2 + 2 * x.sum(0))


@pytest.mark.parametrize("dtype, limit", [(torch.half, 2e-3), (torch.bfloat16, 2e-2)])
def test_enabled_precisions_keep_the_interface(dtype, limit, model, x, device):
    compiled = torch_kiln.compile(model, inputs=[x], device=device, enabled_precisions={dtype})
    y = compiled(x)
    assert y.dtype == torch.float32
    assert 1e-5 < relative_error(y, model(x)) < limit


def through_export(compiled, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(compiled, (x,)), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize(
    "convert",
    [
        lambda compiled, x: copy.deepcopy(compiled),
        lambda compiled, x: pickle.loads(pickle.dumps(compiled)),
        lambda compiled, x: compiled.eval().half().to(x.device),
        lambda compiled, x: torchscript.trace(compiled, x),
        lambda compiled, x: torch.compile(compiled, backend="eager", fullgraph=True),
        through_export,
    ],
    ids=["deepcopy", "pickle", "cast", "trace", "torch.compile", "export"],
)
def test_a_compiled_module_is_a_module(convert, model, x, device):
    converted = convert(torch_kiln.compile(model, inputs=[x], device=device), x)
    assert_same(converted(-x), model(-x))


def test_hooks_run(model, x, device):
    compiled = torch_kiln.compile(model, inputs=[x], device=device)
    compiled.register_forward_hook(lambda module, args, y: y + 1)
    assert_same(compiled(x), model(x) + 1)


def test_calls_from_many_threads(model, device):
    compiled = torch_kiln.compile(model, inputs=[Input(**ROWS)], device=device)
    inputs = [torch.randn(1 + k % 16, 8, device=device) for k in range(200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(compiled, inputs)), list(map(model, inputs)))
