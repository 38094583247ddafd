"""What `compile` does when a model does not export."""

import copy
import dataclasses
import io
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same, segments
from torch_kiln import Input, InputError, Unsupported

ROWS = Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(6, 4))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def line_of(function, offset):
    return f"test_graph_breaks.py:{function.__code__.co_firstlineno + offset}"


def by_a_table(x, layer):
    y = layer(x)
    return {True: y.sin, False: y.cos}[bool(y.sum() > 0)]()


def in_numpy(x, layer):
    text = str(layer(x).cpu().numpy().argmax())
    return x * int(text)


def model_of(function, device):
    return Function(function, layer=nn.Linear(4, 4)).eval().to(device)


@pytest.mark.parametrize(("function", "offset"), [(by_a_table, 2), (in_numpy, 1)])
def test_graph_breaks_with_one_warning(function, offset, device, warnings, engine_calls):
    model = model_of(function, device)
    fast = torch_kiln.compile(model, inputs=[ROWS], device=device)
    for rows, shift in (2, 9), (1, -9), (5, 0):
        engine_calls.clear()
        assert_same(fast(x := torch.randn(rows, 4, device=device) + shift), model(x))
        assert engine_calls
    (warning,) = warnings()
    assert "graph breaks" in warning and line_of(function, offset) in warning

    with pytest.raises(Unsupported, match=line_of(function, offset)) as refusal:
        torch_kiln.compile(model, inputs=[ROWS], device=device, require_full_compilation=True)
    assert refusal.value.__suppress_context__ and isinstance(refusal.value, AssertionError)


def test_the_tools_work_or_say_why_not(device, tmp_path):
    model, x = model_of(by_a_table, device), torch.randn(2, 4, device=device)
    fast = torch_kiln.compile(model, inputs=[x], device=device)
    assert torch_kiln.verify(fast, model, [x])
    assert torch_kiln.verify(fast, model_of(by_a_table, device), [x]).cause == "unknown"
    assert_same(copy.deepcopy(fast)(x), model(x))
    for refused in (
        lambda: torch_kiln.save(fast, tmp_path / "model.kiln"),
        lambda: torch_kiln.save(fast, tmp_path / "model.ep"),
        lambda: torch_kiln.profile(fast, [x]),
        lambda: torch_kiln.refit(fast, model.state_dict()),
        lambda: torch_kiln.dynamo.trace(model, [x]),
        lambda: torch_kiln.compile(model, inputs=[x], device=device, output_format="ep"),
        lambda: torch_kiln.compile(model, inputs=[x], quantize="int8", calibration=[x]),
    ):
        with pytest.raises(Unsupported, match=f"one graph.*{line_of(by_a_table, 2)}"):
            refused()
    assert not list(tmp_path.iterdir())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.calls += 1
        return self.total.add_(x) * self.calls


def test_compiling_leaves_the_state_as_it_was(device):
    model, twin = (Counting().eval().to(device) for _ in range(2))
    x = torch.randn(4, device=device)
    fast = torch_kiln.compile(model, inputs=[x], device=device)
    for _ in range(3):
        assert_same(fast(x), twin(x))


def test_an_argument_may_be_any_object_and_the_example_is_left_as_it_was(device):
    def step(x, cache):
        cache.steps.append(cache.total.add_(x) * 2)
        return torch.stack(cache.steps)

    ours, theirs = (
        types.SimpleNamespace(steps=[], total=torch.zeros(4, device=device)) for _ in "ab"
    )
    x = torch.randn(4, device=device)
    fast = torch_kiln.compile(Function(step), inputs=[x, ours], device=device)
    for _ in range(2):
        assert_same(fast(x, ours), step(x, theirs))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        y = self.layer(x)
        return y.relu() if x.sum() > 0 else -y


def test_torchscript_keeps_a_branch_in_the_engine(device, warnings):
    model = Gated().eval().to(device)
    fast = torch_kiln.compile(model, inputs=[ROWS], device=device)
    for x in torch.rand(3, 4, device=device), -torch.rand(1, 4, device=device):
        assert_same(fast(x), model(x))
    assert segments(fast) == ["_run_on_acc_0"] and not warnings()


def test_dynamo_is_tried_after_any_error(device, warnings):
    model = Function(lambda x: torch.from_numpy(x.numpy() * 2) + 1)
    fast = torch_kiln.compile(model, inputs=[x := torch.randn(3)], device=device)
    assert_same(fast(x).cpu(), model(x))
    assert segments(fast) == ["_run_on_acc_0"]


@pytest.mark.parametrize("is_whole", [False, True])
def test_the_models_own_errors_are_reported_as_such(is_whole, device):
    def compiled(model, spec):
        settings = dict(device=device, require_full_compilation=is_whole)
        return torch_kiln.compile(model.to(device), inputs=[spec], **settings)

    def picky(x):
        if x.sum() > -1e9:
            raise KeyError("no such input")

    with pytest.raises(RuntimeError, match=r"cannot be multiplied \(2x3 and 4x4\)") as raised:
        compiled(nn.Linear(4, 4), Input((2, 3)))
    assert not isinstance(raised.value, Unsupported)
    with pytest.raises(KeyError, match="no such input"):
        compiled(Function(picky), Input((2, 3)))
    with pytest.raises(InputError, match=r"ends of .* \(2, 9\) .* cannot be multiplied"):
        compiled(nn.Linear(4, 4), Input(min_shape=(2, 2), opt_shape=(2, 4), max_shape=(2, 9)))


def test_pytorch_prints_nothing(tmp_path):
    script = tmp_path / "model.py"
    script.write_text(
        "import torch, torch_kiln\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x * len(str(x.sum().item())) if {1: x.sum() > 0}[1] else x\n"
        "fast = torch_kiln.compile(Model(), inputs=[torch.ones(3)], device='cpu')\n"
        "fast(torch.rand(4)), fast(-torch.rand(5))\n"
    )
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert run.stdout == "" and len(run.stderr.splitlines()) == 1, run.stderr
    assert "model.py:4" in run.stderr


@dataclasses.dataclass(frozen=True)
class Boxes:
    corners: torch.Tensor
    notes: types.SimpleNamespace


def with_objects(x):
    return {"boxes": Boxes(x + 1, types.SimpleNamespace(dtype=x.dtype, count=3, parts=[x * 2]))}


def test_a_result_may_hold_plain_objects(device, tmp_path):
    model, x = Function(with_objects), torch.randn(3, 4, device=device)
    fast = torch_kiln.compile(model, inputs=[ROWS], device=device, require_full_compilation=True)
    assert torch_kiln.verify(fast, model, [x])
    for module in fast, pickle.loads(pickle.dumps(fast)):
        boxes = module(x)["boxes"]
        assert type(boxes) is Boxes and (boxes.notes.dtype, boxes.notes.count) == (x.dtype, 3)
        assert_same([boxes.corners, boxes.notes.parts], [x + 1, [x * 2]])
    for output_format in "kiln", "exported_program":
        torch_kiln.save(fast, file := io.BytesIO(), output_format=output_format)
        loaded = torch_kiln.load(io.BytesIO(file.getvalue()), device=device)
        boxes = (loaded if output_format == "kiln" else loaded.module())(x)["boxes"]
        assert_same([boxes.corners, boxes.notes.parts], [x + 1, [x * 2]])


def test_a_language_model_returns_its_cache(device, warnings):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval().to(device)
    tokens = Input(min_shape=(1, 2), opt_shape=(2, 4), max_shape=(3, 9), dtype=torch.int64)
    fast = torch_kiln.compile(model, inputs=[tokens], device=device, require_full_compilation=True)
    ids = torch.randint(32, (3, 7), device=device)
    cache = fast(ids[:, :-1]).past_key_values
    assert type(cache) is transformers.DynamicCache and not warnings()
    assert_same(model(ids[:, -1:], past_key_values=cache).logits, model(ids).logits[:, -1:])


class DiffersAsScript(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x + 1
        return x * 2 if torch.jit.is_scripting() else x * 3


def test_a_model_that_knows_when_it_is_a_script_is_not_scripted(device):
    x = torch.ones(2, device=device)
    fast = torch_kiln.compile(DiffersAsScript().eval(), inputs=[x], device=device)
    assert_same(fast(-x), -3 * x)
