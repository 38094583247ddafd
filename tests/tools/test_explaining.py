"""`verify`, `profile`, `Debugger` and logging."""

import json
import logging
import re
import runpy
import tempfile

import pytest
import torch
from torch import nn

import torch_kiln
import torchscript
from comparing import Function, segments
from small_models import ROWS, Counter, sandwich
from torch_kiln import _core
from torch_kiln._compiler import assemble
from torch_kiln.dynamo.lowering.passes._aten_lowering_pass import _aten_lowering_pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(8, 32), nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 4))

    def forward(self, x):
        hidden = self.first(x).relu()
        return self.rest(hidden.tanh() + hidden * hidden)


@pytest.fixture
def model(device):
    return Model().to(device)


@pytest.fixture
def x(device):
    return torch.randn(4, 8, device=device)


@pytest.mark.parametrize("ir", ["dynamo", "ts"])
def test_verify_passes_and_changes_nothing(ir, x, device):
    model = Function(lambda x, counter: counter(x.mul_(2)), counter=Counter().to(device))
    model = torchscript.script(model.counter) if ir == "ts" else model
    before = x.clone()
    result = torch_kiln.verify(torch_kiln.compile(model, inputs=[x], device=device), model, [x])
    assert result and result.error < 1e-6
    assert torch.equal(x, before) and not next(model.buffers()).any()


def test_verify_finds_a_planted_fault(model, x, device, monkeypatch):
    def faulty(gm, lower=assemble.lower, **options):
        for node in gm.graph.nodes:
            if node.target is torch.ops.aten.tanh.default:
                node.target = torch.ops.aten.sin.default
        return lower(gm, **options)

    monkeypatch.setattr(assemble, "lower", faulty)
    compiled = torch_kiln.compile(model, inputs=[x], device=device, disable_tf32=True)
    result = torch_kiln.verify(compiled, model, [x])
    assert not result and (result.cause, result.op) == ("fault", "aten.tanh.default")
    assert result.source.startswith(__file__) and result.source in str(result)


def test_verify_finds_an_overflow(model, x, device):
    compiled = torch_kiln.compile(model, inputs=[x], device=device, enabled_precisions={torch.half})
    assert torch_kiln.verify(compiled, model, [x])
    result = torch_kiln.verify(compiled, model, [x * 3000])
    assert (result.cause, result.module) == ("overflow", "rest.0")


def test_verify_blames_rounding(x, device):
    cancelling = lambda x, linear: linear(x + 300) - linear(x * 0 + 300)
    model = Function(cancelling, linear=nn.Linear(8, 8).to(device))
    compiled = torch_kiln.compile(model, inputs=[x], device=device, enabled_precisions={torch.half})
    result = torch_kiln.verify(compiled, model, [x])
    assert (result.cause, result.op) == ("rounding", "aten.sub.Tensor")


def test_verify_notices_other_weights(model, x, device):
    compiled = torch_kiln.compile(model, inputs=[x], device=device)
    assert torch_kiln.verify(compiled, Model().to(device), [x]).cause == "weights"


def test_profile(model, x, device, tmp_path):
    source = Function(
        lambda x, counter, **named: sandwich(named["<b>"](x)).sum() + counter(x),
        counter=Counter().to(device),
        **{"<b>": model},
    )
    compiled = torch_kiln.compile(source, inputs=[x], device=device, min_block_size=1)
    profile = torch_kiln.profile(compiled, [x])
    assert list(dict.fromkeys(step.segment for step in profile.steps)) == segments(compiled)
    assert all(step.floor > 0 for step in profile.steps if step.tactic != "PyTorch")
    first = profile.segments[0]
    assert first.weight_bytes >= sum(p.nbytes for p in model.parameters()) and first.scratch_bytes
    assert profile.microseconds > 0 and not source.counter.total.any()
    assert "_run_on_gpu_1: PyTorch" in str(profile) and "kiln_tests.foreign" in str(profile)

    profile.save_trace(tmp_path / "trace")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(profile.microseconds)
    profile.save_html(tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert "&lt;b&gt;.first" in page and "<b>.first" not in page
    assert "kiln_tests.foreign.default has no lowering" in page and "http" not in page


def test_debugger(model, x, device, tmp_path, empty_registries):
    @_aten_lowering_pass
    def tanh_to_sin(gm, settings):
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            node.target = torch.ops.aten.sin.default
        return gm

    names = ["tanh_to_sin", "remove_detach"]
    with torch_kiln.dynamo.Debugger("debug", names, names, True, logging_dir=tmp_path):
        torch_kiln.compile(model, inputs=[x], device=device)
    torch_kiln.compile(model, inputs=[x], device=device)
    (folder,) = tmp_path.glob("engine_*")
    assert __file__ in (folder / "00-lowered.txt").read_text()
    assert "rest.1" in (folder / "steps.txt").read_text()
    assert list(folder.glob("*-simplify.txt"))
    assert "aten.tanh" in (tmp_path / "before_tanh_to_sin_0.txt").read_text()
    assert "aten.tanh" not in (tmp_path / "after_tanh_to_sin_0.txt").read_text()
    assert json.loads((tmp_path / "profile_0.json").read_text())["traceEvents"]
    assert (tmp_path / "kiln.log").read_text().count("Captured") == 1
    if device == "cuda":
        tactics = (folder / "tactics.txt").read_text()
        assert "estimate" in tactics
        assert "KERNEL" in (folder / re.search(r"kernels/\S+", tactics)[0]).read_text()


def test_a_fault_in_lowering_leaves_a_reproducer(model, device, monkeypatch, tmp_path):
    calls = []

    def fail(gm, **_):
        calls.append([node.target for node in gm.graph.nodes if node.op == "call_function"])
        raise torch_kiln.InternalError("planted")

    monkeypatch.setattr(assemble, "lower", fail)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(torch_kiln.InternalError, match="planted") as caught:
        torch_kiln.compile(model, inputs=[torch_kiln.Input(**ROWS)], device=device)
    with pytest.raises(torch_kiln.InternalError, match="planted"):
        runpy.run_path(re.search(r"\S+\.py", str(caught.value))[0])
    assert calls[0] == calls[1]


def test_an_internal_error_leaves_a_reproducer(model, x, device, monkeypatch, tmp_path):
    graphs = []

    def fail(graph, **_):
        graphs.append(graph.text(False))
        raise torch_kiln.InternalError("planted")

    monkeypatch.setattr(_core, "Engine", fail)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(torch_kiln.InternalError, match="planted") as caught:
        torch_kiln.compile(model, inputs=[x], device=device)
    with pytest.raises(torch_kiln.InternalError, match="planted"):
        runpy.run_path(re.search(r"\S+\.py", str(caught.value))[0])
    assert graphs[0] == graphs[1]


def test_logging_is_quiet_unless_asked(model, x, device, caplog):
    said = lambda: [record for record in caplog.records if record.name == "torch_kiln"]
    torch_kiln.compile(model, inputs=[x], device=device)
    with torch_kiln.logging.errors():
        torch_kiln.compile(model, inputs=[x], device=device, misspelt=True)
    assert not said()
    with torch_kiln.logging.debug():
        torch_kiln.compile(model, inputs=[x], device=device)
    assert said() and logging.getLogger("torch_kiln").level == logging.NOTSET
