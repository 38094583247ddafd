"""Programs written for Torch-TensorRT."""

import subprocess
import sys

import pytest
import torch

import torch_kiln
import torchscript
from comparing import Function, assert_same, relative_error, segments
from small_models import sandwich
from torch_kiln.dynamo.utils import cosine_similarity, prepare_inputs

PROGRAM = """
import importlib.util, multiprocessing, subprocess, sys

def version(_):
    import torch_tensorrt
    return torch_tensorrt.__version__

if __name__ == "__main__":
    assert importlib.util.find_spec("torch_tensorrt") and sys.argv[1:] == ["--flag"]
    import tensorrt, torch_tensorrt, torch_kiln
    import torch_tensorrt.dynamo.conversion
    from torch_tensorrt import compile, logging
    from torch_tensorrt._Input import Input
    from torch_tensorrt.dynamo._settings import CompilationSettings
    from torch_tensorrt.ts.logging import Level
    from torch_tensorrt.dynamo._defaults import TIMING_CACHE_PATH
    from torch_tensorrt.dynamo._refit import refit_module_weights
    from torch_tensorrt.dynamo.runtime import TorchTensorRTModule
    from torch_tensorrt.dynamo.runtime._MutableTorchTensorRTModule import RefitFlag
    from torch_tensorrt.ts.ptq import DataLoaderCalibrator
    import logging as standard
    standard.getLogger("torch_tensorrt").setLevel(standard.ERROR)
    assert logging.get_reportable_log_level() is Level.Error
    assert Input is torch_kiln.Input and torch_tensorrt.dynamo is torch_kiln.dynamo
    assert compile is torch_kiln.compile and torch_kiln.dynamo.__name__ == "torch_kiln.dynamo"
    assert importlib.util.find_spec("torch_tensorrt.fx") is None
    assert "kiln" not in tensorrt.__version__ or not hasattr(tensorrt, "Builder")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(version, [0])[0].startswith("2.14.")
    sys.exit(7)
"""


def test_an_unchanged_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "torch_kiln", tmp_path / "program.py", "--flag"]
    assert subprocess.run(command).returncode == 7


def test_importing_is_light_and_takes_no_other_name():
    program = """if True:
        import importlib.util, sys, torch
        before = set(sys.modules)
        import torch_kiln
        assert not {"sympy", "torch._dynamo"} & (set(sys.modules) - before)
        assert not torch.cuda.is_initialized()
        for name in ("torch_tensorrt", "tensorrt"):
            spec = importlib.util.find_spec(name)
            assert spec is None or "torch_kiln" not in spec.origin
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_runtime_switches_leave_results_alone(device):
    model, x = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    compiled, runtime = torch_kiln.compile(model, inputs=[x], device=device), torch_kiln.runtime
    with runtime.set_multi_device_safe_mode(True), torch_kiln.enable_cudagraphs(compiled) as same:
        assert runtime.get_cudagraphs_mode() and same is compiled
    assert not runtime.get_cudagraphs_mode()
    for context in (
        runtime.enable_pre_allocated_outputs(compiled),
        runtime.enable_output_allocator(compiled),
        runtime.optimization_profile(compiled, "auto"),
    ):
        with context as module:
            assert_same([module(x), module(-x)], [model(x), model(-x)])


def test_old_spellings_and_hints_are_silent_and_exact(device, warnings):
    model = torch.nn.Linear(3, 2).to(device, torch.double)
    x = 2e9 + torch.rand(4, 3, device=device, dtype=torch.double)
    old = dict(truncate_long_and_double=True, calibrator=None, refit=False, strict_types=False)
    hints = dict(workspace_size=1 << 30, use_python_runtime=True, immutable_weights=False)
    compiled = torch_kiln.compile(model, inputs=[x], device=device, **old, **hints)
    assert_same(compiled(x), model(x))
    assert not warnings()


def test_offload_module_to_cpu(device):
    model, x = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    expected = model(x)
    compiled = torch_kiln.compile(model, inputs=[x], device=device, offload_module_to_cpu=True)
    assert model.weight.is_cpu
    assert_same(compiled(x), expected)


def test_a_calibrator_without_int8_warns_and_leaves_the_model_exact(warnings):
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    calibrator = torch_kiln.ptq.DataLoaderCalibrator([x])
    assert_same(
        torch_kiln.compile(model, "ts", [x], device="cpu", calibrator=calibrator)(x), model(x)
    )
    assert len(warnings()) == 1 and "has to hold torch.int8" in warnings()[0]


def test_an_embedded_engine_logs_its_steps_while_profiling(warnings):
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    engine = torch_kiln.convert_method_to_trt_engine(model, inputs=[x], device="cpu")
    settings = torch_kiln.CompilationSettings(device="cpu")
    module = torch_kiln.TorchTensorRTModule(engine, settings=settings)
    for switch in module.enable_profiling, module.disable_profiling:
        switch()
        assert_same(module(x), model(x))
        assert len(warnings()) == 1 and "aten.linear" in warnings()[0]


def test_cosine_similarity():
    x = torch.tensor([3e4, 4e4]).half()
    assert cosine_similarity(x, x) == pytest.approx(1)
    assert cosine_similarity(x, x.flip(0)) == pytest.approx(0.96)
    assert (cosine_similarity(x * 0, x * 0), cosine_similarity(x, x * 0)) == (1, 0)


def test_log_levels_of_the_torchscript_api(caplog):
    old = torch_kiln.ts.logging
    with torch_kiln.logging.warnings():
        old.set_reportable_log_level(old.Level.Error)
        old.log(old.Level.Warning, "hidden")
        old.log(old.Level.Error, "shown")
        assert old.get_reportable_log_level() is old.Level.Error
    assert caplog.messages == ["shown"]


def test_the_prefix_of_messages(caplog):
    old = torch_kiln.logging
    old.set_logging_prefix("[100%] ")
    try:
        old.log(old.Level.Error, "shown")
        assert old.get_logging_prefix() == "[100%] "
    finally:
        old.set_logging_prefix("")
    assert caplog.messages == ["[100%] shown"]


@pytest.mark.parametrize(
    "settings, kind",
    [
        (dict(ir="fx"), torch.fx.GraphModule),
        (dict(ir="torchscript"), torch.jit.ScriptModule),
        (dict(output_format="torchscript"), torch.jit.ScriptModule),
        (dict(output_format="exported_program"), torch.export.ExportedProgram),
        (dict(strict=True), torch.fx.GraphModule),
    ],
)
def test_what_compile_returns(settings, kind, device):
    model, x = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    compiled = torch_kiln.compile(model, inputs=prepare_inputs([x]), device=device, **settings)
    assert isinstance(compiled, kind)
    assert_same((compiled.module() if hasattr(compiled, "module") else compiled)(x), model(x))


@pytest.mark.parametrize(
    "settings, is_lowered",
    [
        (dict(enabled_precisions=torch.half), True),
        (dict(enabled_precisions=[torch_kiln.dtype.f32, torch_kiln.dtype.f16], ir="ts"), True),
        (dict(enabled_precisions={torch.half}, use_explicit_typing=True), False),
        (dict(enable_autocast=True, autocast_low_precision_type=torch.half), True),
        (dict(autocast_low_precision_type=torch.half, disable_tf32=True), False),
    ],
)
def test_settings_that_lower_the_precision(settings, is_lowered, device):
    model, x = torch.nn.Linear(32, 8).to(device), torch.randn(4, 32, device=device)
    error = relative_error(
        torch_kiln.compile(model, inputs=[x], device=device, **settings)(x), model(x)
    )
    assert (1e-5 < error < 2e-3) if is_lowered else error < 1e-6


def test_float16_sums_are_float32_without_being_asked(device):
    x = torch.ones(1, 4096, device=device).half()
    compiled = torch_kiln.compile(
        Function(lambda x: x @ x.t()), inputs=[x], device=device, use_fp32_acc=False
    )
    assert compiled(x) == 4096  # Float16 counts no further than 2048 by ones.


def test_attn_bias_is_causal_changes_nothing(device):
    model = Function(
        lambda q, bias: torch.nn.functional.scaled_dot_product_attention(q, q, q, bias)
    )
    args = [torch.randn(1, 2, 8, 8, device=device) for _ in range(2)]
    compiled = torch_kiln.compile(model, inputs=args, device=device, attn_bias_is_causal=True)
    assert_same(compiled(*args), model(*args))


def test_fallback_data_dependent_ops(device):
    model, x = Function(lambda x: (x * 2).nonzero() + 1), torch.randn(9, device=device).relu()
    for falls_back, count in ((False, 1), (True, 3)):
        compiled = torch_kiln.compile(
            model,
            inputs=[x],
            device=device,
            min_block_size=1,
            fallback_data_dependent_ops=falls_back,
        )
        assert len(segments(compiled)) == count
        assert_same(compiled(x), model(x))


def test_a_device_dict_with_extra_keys_on_any_frontend(device):
    spec = {
        "device_type": "cpu" if device == "cpu" else torch_kiln.DeviceType.GPU,
        "disable_tf32": False,
    }
    model, x = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    for ir in ("dynamo", "ts", "torch_compile"):
        assert_same(
            torch_kiln.compile(model, ir, [x], device=spec, require_full_compilation=True)(x),
            model(x),
        )


def test_offloading_under_torch_compile_only_warns(device, warnings):
    model, x = torch.nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    options = {"offload_module_to_cpu": True, "device": device}
    assert_same(
        torch.compile(model, backend="aot_torch_tensorrt_aten", options=options)(x), model(x)
    )
    assert model.weight.device.type == device and "offloaded" in warnings()[0]


def test_check_method_op_support(warnings):
    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.BatchNorm2d(2), torch.nn.ReLU(inplace=True)
    assert torch_kiln.ts.check_method_op_support(torchscript.script(torch.nn.Sequential(*layers)))
    traced = torchscript.trace(Function(sandwich), torch.ones(4, 8))
    assert not torch_kiln.ts.check_method_op_support(traced)
    assert "kiln_tests::foreign" in warnings()[0]


def test_enumerations():
    dtype, formats = torch_kiln.dtype, torch_kiln.TensorFormat
    assert dtype.half is dtype.fp16 is dtype._from(torch.float16) and dtype.try_from("x") is None
    assert dtype.long.to(torch.dtype) is torch.int64 and dtype.unknown.try_to(torch.dtype) is None
    assert torch_kiln.Input((1, 2, 3, 4), format=formats.hwc).example_tensor().stride(1) == 1
    with pytest.raises(ValueError, match="chw4"):
        torch_kiln.Input((1, 2, 3, 4), format=formats.chw4)
    assert (
        torch_kiln.ENABLED_FEATURES.dynamo_frontend and not torch_kiln.ENABLED_FEATURES.tensorrt_rtx
    )
