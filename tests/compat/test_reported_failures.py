"""The five founding failures, each in the form in which it was met."""

import copy
import io
import subprocess
import sys

import pytest
import torch

import torch_kiln
import torchscript
from comparing import (
    NoArithmetic,
    assert_as_accurate_as_eager,
    assert_same,
    relative_error,
    segments,
)
from frontend.cases import founding
from torch_kiln import DeviceType, Input

from . import clip_archive


def on(device, case):
    return case.model.to(device), case.args[0].to(device)


def unless_default(device):
    """The CPU has to be asked for where there is a GPU."""
    return {"device": "cpu"} if device == "cpu" and torch.cuda.is_available() else {}


@pytest.mark.parametrize("backend", ["kiln", "torch_tensorrt", "tensorrt"])
def test_bfloat16_linear_through_torch_compile(backend, device, engine_calls):
    model, x = on(device, founding.bf16_linear())
    options = {"enabled_precisions": {torch.bfloat16}, "min_block_size": 1}
    options |= unless_default(device)
    compiled = torch.compile(model, backend=backend, options=options)
    assert_same(compiled(x), model(x))
    assert len(engine_calls) == 1


def test_bfloat16_times_a_scalar_in_inference_mode(device):
    model, x = on(device, founding.bf16_times_python_scalar())
    with torch.inference_mode():
        program = torch.export.export(model, (x,))
        compiled = torch_kiln.dynamo.compile(
            program,
            [x],
            device=torch.device("cuda", 0) if device == "cuda" else torch.device("cpu"),
            enabled_precisions={torch.bfloat16},
            debug=True,
            min_block_size=1,
        )
        assert torch.equal(compiled(x), model(x))
    assert segments(compiled) == ["_run_on_acc_0"]


def test_traced_int_lists(device):
    model, x = on(device, founding.traced_int_list_from_sizes())
    gpu = {"device_type": DeviceType.GPU, "gpu_id": 0, "dla_core": 0, "allow_gpu_fallback": True}
    compiled = torch_kiln.ts.compile(
        torchscript.trace(model, x, strict=False),
        inputs=[Input(x.shape)],
        device=gpu if device == "cuda" else "cpu",
        truncate_long_and_double=True,
    )
    with NoArithmetic():
        actual = compiled(x)
    assert_same(actual, model(x))


def test_convolutions_with_no_settings(device, monkeypatch):
    monkeypatch.undo()  # PyTorch's default allows TF32 in convolutions.
    model, x = on(device, founding.seven_convolutions())
    program = torch.export.export(model, (x,))
    compiled = torch_kiln.dynamo.compile(program, [x], **unless_default(device))
    assert segments(compiled) == ["_run_on_acc_0"]
    if device == "cuda":
        assert_as_accurate_as_eager(compiled, model, x)
    else:
        assert_same(compiled(x), model(x))


def test_visual_tower_of_a_clip_archive(device):
    model, file = clip_archive.Clip().eval().to(device), io.BytesIO()
    clip_archive.save(model, file)
    file.seek(0)
    visual = torchscript.load(file).visual
    assert visual._c._has_method("forward1")
    compiled = torch_kiln.compile(
        visual,
        inputs=[Input(shape=[4, 3, 224, 224], dtype=torch.half)],
        **unless_default(device),
    )
    images = torch.randn(4, 3, 224, 224, device=device).half()
    with torch.no_grad():
        with NoArithmetic():
            actual = compiled(images)
        exact = copy.deepcopy(model.visual).double()(images.double())
        eager = model.visual(images)
    assert (actual.dtype, actual.shape) == (torch.half, (4, 512))
    assert relative_error(actual, exact) <= 1.5 * relative_error(eager, exact)


def test_backend_names_give_way_to_another_package():
    program = """if True:
        import torch, torch_kiln
        from torch._dynamo import lookup_backend, register_backend
        theirs = register_backend(lambda gm, inputs: gm, name="tensorrt")
        assert lookup_backend("tensorrt") is theirs
        assert lookup_backend("torch_tensorrt") is lookup_backend("kiln")
    """
    subprocess.run([sys.executable, "-c", program], check=True)
