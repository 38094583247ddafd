"""libkiln, from C++, from C, and from libtorch."""

import copy
import io
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same

from .c_api import Engine
from .models import Accumulator, Tally, classifier, compile_tally, partly_compiled, saved

EXAMPLES = Path(__file__).parents[2] / "examples/cpp"


def run(environment, *command):
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def build_examples(environment, folder, *options):
    prefix = f"-DCMAKE_PREFIX_PATH={torch_kiln.cmake_prefix_path}"
    run(environment, "cmake", "-GNinja", "-S", EXAMPLES, "-B", folder, prefix, *options)
    run(environment, "cmake", "--build", folder)


def test_the_examples_need_no_python(host_engine, environment, tmp_path):
    model, path = host_engine
    build_examples(environment, tmp_path)
    score, best = model(torch.ones(4, 8))[0].max(0)
    for program in (tmp_path / "top_class", tmp_path / "top_class_c"):
        words = run(environment, program, path).split()
        assert int(words[1]) == best and float(words[3]) == pytest.approx(score.item(), rel=1e-4)
        needed = [line.split()[0] for line in run(environment, "ldd", program).splitlines()]
        assert not [name for name in needed if "python" in name or "torch" in name]


@pytest.mark.slow
def test_torchscript_runs_from_libtorch(device, environment, tmp_path):
    model, path = Accumulator(), tmp_path / "model.ts"
    torch_kiln.save(partly_compiled(model, device), path, output_format="torchscript")
    build_examples(environment, tmp_path, f"-DTORCH_DIR={Path(torch.__file__).parent}")
    sums = run(environment, tmp_path / "run_torchscript", path, device, "3", "8").split()
    expected = [model(torch.ones(3, 8)).sum().item() for _ in range(2)]
    assert list(map(float, sums)) == pytest.approx(expected, rel=1e-4)

    # PyTorch's segments of a quantized model call Kiln's ops.
    wide = torch.randn(3, 64, device=device)
    for scheme in {"quantize": "int4_weights"}, {"quantize": "int8", "calibration": [wide]}:
        settings = {"torch_executed_ops": {"aten.linear"}, "device": device, **scheme}
        coded = torch_kiln.compile(nn.Linear(64, 16).to(device), inputs=[wide], **settings)
        torch_kiln.save(coded, path, output_format="torchscript")
        sums = run(environment, tmp_path / "run_torchscript", path, device, "3", "64").split()
        assert float(sums[0]) == pytest.approx(coded(torch.ones_like(wide)).sum().item(), abs=1e-3)


@pytest.mark.slow
def test_aot_inductor_keeps_ranges_segments_and_state(device):
    model = Accumulator()
    content = saved(partly_compiled(model, device), output_format="aot_inductor")
    loaded = torch_kiln.load(io.BytesIO(content))
    for rows in (4, 16, 1):
        x = torch.randn(rows, 8)
        assert_same(loaded(x.to(device)).cpu(), model(x))


def test_each_context_has_its_own_state(device):
    model, gain = Tally(), torch.randn(8)
    eagers = [copy.deepcopy(model) for _ in range(3)]
    engine = Engine(saved(compile_tally(model, device)), device)
    stream = torch.cuda.Stream() if device == "cuda" else None
    contexts = [engine.context(), engine.context(stream and stream.cuda_stream)]
    engine.library.kiln_engine_free(engine.handle)

    def agrees(context, eager, x):
        expected = eager(x.cpu(), gain=gain, flip=True)
        assert_same(
            engine.run(context, [x, gain], 3),
            [expected["y"], expected["more"][0], torch.tensor(len(x))],
        )

    for k, x in [
        (0, torch.randn(8, 3).T),
        (0, torch.randn(17).to(device)[1:].view(2, 8)),
        (1, torch.randn(16, 8)),
    ]:
        agrees(contexts[k], eagers[k], x)
    engine.call("reset_state", contexts[0])
    agrees(contexts[0], eagers[2], x)
    for context in contexts:
        engine.library.kiln_context_free(context)


def test_errors_leave_an_engine_usable(host_engine, device):
    (model, path), x = host_engine, torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="1: .*no Kiln engine"):
        Engine(b"not an engine at all", device)
    engine = Engine(path.read_bytes(), device)
    context, other = engine.context(), classifier()
    for cause, attempt in {
        "0 inputs came": lambda: engine.run(context, []),
        "gives 1 outputs": lambda: engine.run(context, [x], 2),
        "dtype float64": lambda: engine.run(context, [x.double()]),
        r"shape \(4, 7\)": lambda: engine.run(context, [x[:, :7]]),
        "`context` is null": lambda: engine.run(None, [x]),
        "no weight named 'nine'": lambda: engine.refit({**other.state_dict(), "nine": x}),
        r"shape \(4, 8\)": lambda: engine.refit({**other.state_dict(), "3.weight": x}),
    }.items():
        with pytest.raises(RuntimeError, match=f"1: .*{cause}"):
            attempt()
        assert_same(engine.run(context, [x]), [model(x)])
    weights = copy.deepcopy(other).to(device).state_dict()
    for layers in ("01", "3"):
        engine.refit({name: w for name, w in weights.items() if name[0] in layers})
    assert_same(engine.run(context, [x]), [other(x)])


def test_an_input_that_is_written_is_written_back(device):
    model, x = Function(lambda x, y: x.add_(y).sum()), torch.randn(3, 5)
    engine = Engine(saved(torch_kiln.compile(model, inputs=[x, x], device=device)), device)
    given, context = x.clone(), engine.context()
    assert_same([*engine.run(context, [given, x]), given], [(2 * x).sum(), 2 * x])
    with pytest.raises(RuntimeError, match="shares memory"):
        engine.run(context, [given, given])
