"""Users' kernels inside engines. Where there is no GPU, they run on the emulated one."""

import importlib.util
import io
import os
import subprocess
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import torch_kiln
from comparing import Function, NoArithmetic, assert_same, segments
from small_models import ROWS
from torch_kiln import Input, _core, kernels
from torch_kiln._runtime.engine import library_dirs
from torch_kiln.dynamo.conversion import plugins
from torch_kiln.kernels import _triton

IS_EMULATED = "KILN_EMULATOR_COMPILE" in os.environ
SOURCE = """
extern "C" __global__ void wave(const float* x, float gain, int n, float* sines, float* squares) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) sines[i] = gain * sinf(x[i]), squares[i] = x[i] * x[i];
}
extern "C" __global__ void top(const float* x, long long width, float* most, long long* where) {
  x += blockIdx.x * width;
  int best = 0;
  for (int k = 1; k < width; k++) best = x[k] > x[best] ? k : best;
  most[blockIdx.x] = x[best], where[blockIdx.x] = best;
}
extern "C" __global__ void add_to(float* total, const float* x) {
  total[threadIdx.x] += x[threadIdx.x];
}
"""

kernels.cuda_kernel_op(
    "kiln_tests::wave",
    kernels.KernelSpec(
        SOURCE,
        "wave",
        inputs=[kernels.InputDecl("x", torch.float32), kernels.ScalarInput("gain", float)],
        outputs=[kernels.OutputDecl(name, kernels.SameAs("x")) for name in ("sines", "squares")],
        extras=[kernels.Numel("x")],
        geometry=kernels.Elementwise(block=(32,)),
    ),
)


@torch.library.custom_op("kiln_tests::top", mutates_args=())
def top(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    most, where = x.new_empty(x.shape[0]), x.new_empty(x.shape[0], dtype=torch.long)
    x = x.contiguous()
    kernels.Kernel(SOURCE, "top").launch(
        x.shape[0], 1, [x, x.shape[1], most, where], writes=[most, where]
    )
    return most, where


@torch.library.custom_op("kiln_tests::add_last_row", mutates_args=["total"])
def add_last_row(total: torch.Tensor, x: torch.Tensor) -> None:
    kernels.Kernel(SOURCE, "add_to").launch(1, 8, [total, x[-1]], writes=[total])


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=["n"])
@triton.jit
def _blend(x, y, out, weight, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * weight + tl.load(y + i, i < n), i < n)


@torch.library.custom_op("kiln_tests::blend", mutates_args=())
def blend(x: torch.Tensor, y: torch.Tensor, weight: float) -> torch.Tensor:
    x, y = x.contiguous(), y.contiguous()
    out, n = torch.empty_like(x), x.numel()
    _blend[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, weight, n)
    return out


top.register_fake(lambda x: tuple(x.max(1)))
blend.register_fake(lambda x, y, weight: x.new_empty(x.shape))


@pytest.fixture(autouse=True)
def _inlined(empty_registries):
    for name in ("wave", "top", "add_last_row"):
        kernels.inline_op(f"kiln_tests::{name}")
    plugins.generate_plugin("kiln_tests::blend")
    plugins.generate_plugin_converter("kiln_tests::blend", supports_dynamic_shapes=True)


def with_cuda_kernels(x, total):
    sines, squares = torch.ops.kiln_tests.wave(x, 0.5)
    add_last_row(total, squares)
    return sines, *top((sines + squares).t().contiguous().t()), total * 2


def in_pytorch(x, total):
    sines, squares = 0.5 * x.sin(), x * x
    return sines, *(sines + squares).max(1), total.add_(squares[-1]) * 2


def with_triton(x):
    return blend(x.exp(), x.flip(1), 0.25).relu()


def check_cuda_kernels(device):
    compiled = torch_kiln.compile(
        Function(with_cuda_kernels), inputs=[Input(**ROWS), Input((8,))], device=device
    )
    assert segments(compiled) == ["_run_on_acc_0"]
    file = io.BytesIO()
    torch_kiln.save(compiled, file)
    loaded = torch_kiln.load(io.BytesIO(file.getvalue())).module()
    ours, theirs = torch.zeros(8, device=device), torch.zeros(8, device=device)
    # The later calls of a shape replay a graph, with other addresses.
    inputs = [torch.randn(rows, 8, device=device) for rows in (4, 4, 4, 1, 16)]
    for x in inputs:
        with NoArithmetic():
            actual = compiled(x, ours)
        assert_same((actual, ours), (in_pytorch(x, theirs), theirs))
    for call in (loaded, with_cuda_kernels):
        assert_same((call(x, ours), ours), (in_pytorch(x, theirs), theirs))
    # A later launch of a kernel may ask for more shared memory than its first did.
    for shared_bytes in 1024, 4096, 0, 60_000:
        add_to = kernels.Kernel(SOURCE, "add_to")
        add_to.launch(1, 8, [ours, x[0]], writes=[ours], shared_bytes=shared_bytes)
        assert_same(ours, theirs.add_(x[0]))


if torch.cuda.is_available():

    @pytest.mark.cuda
    def test_cuda_kernels():
        check_cuda_kernels("cuda")

    @pytest.mark.cuda
    def test_a_triton_kernel():
        compiled = torch_kiln.compile(Function(with_triton), inputs=[Input(**ROWS)])
        assert segments(compiled) == ["_run_on_acc_0"]
        for x in [torch.randn(rows, 8, device="cuda") for rows in (4, 4, 4, 1, 16)]:
            assert_same(compiled(x), (x.exp() * 0.25 + x.flip(1)).relu())

    @pytest.mark.cuda
    @pytest.mark.parametrize("name", ["cuda_kernel", "triton_kernel"])
    def test_examples_that_need_a_gpu(name, run_script):
        run_script(Path(__file__).parents[2] / "examples" / f"{name}.py")

elif IS_EMULATED:

    def test_cuda_kernels():
        check_cuda_kernels("cpu")

else:

    def test_cuda_kernels_on_the_emulator(on_emulator):
        on_emulator(f"{__file__}::test_cuda_kernels")


def compiled_offline(function, monkeypatch, *inputs):
    """The kernels of the function's engine, as NVRTC compiles them for a GPU that is not there."""
    reports = []

    def build(graph, **_):
        reports.extend(_core.compile_for(graph, "sm_80", library_dirs()))
        raise StopIteration

    monkeypatch.setattr(_core, "Engine", build)
    with pytest.raises(StopIteration):
        torch_kiln.compile(Function(function), inputs=inputs, device="cpu")
    return [each for each in reports if each["source"].startswith("// kernel")]


def test_triton_gives_ptx_that_assembles(monkeypatch, tmp_path):
    (report,) = compiled_offline(with_triton, monkeypatch, Input(**ROWS))
    assert b".entry kernel(" in report["cubin"] and __file__.encode() not in report["cubin"]
    # Without a GPU it is for the oldest driver.
    assert torch.cuda.is_available() or b".version 8.0\n" in report["cubin"]
    (tmp_path / "kernel.ptx").write_bytes(report["cubin"])
    ptxas = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_90a", "kernel.ptx"], check=True, cwd=tmp_path)


@pytest.mark.parametrize(("cuda", "ptx"), [(12020, b"8.2"), (12060, b"8.5")])
def test_tritons_ptx_is_no_newer_than_the_driver(cuda, ptx, monkeypatch):
    monkeypatch.setattr(_triton, "_OLDEST_CUDA", cuda)
    monkeypatch.setattr(_triton, "driver_version", lambda _: cuda)
    (report,) = compiled_offline(with_triton, monkeypatch, Input(**ROWS))
    assert b".version " + ptx in report["cubin"]


@pytest.mark.parametrize("value", ["__float2half(2)", "undefined"])
def test_nvrtc_has_cudas_headers_and_names_mistakes(value, monkeypatch):
    source = (
        f'#include <cuda_fp16.h>\nextern "C" __global__ void two(__half* y) {{ *y = {value}; }}'
    )

    def function(x):
        kernels.Kernel(source, "two").launch(1, 1, [x], writes=[x])
        return x + 1

    x = torch.ones(1).half()
    if value == "undefined":
        with pytest.raises(torch_kiln.InputError, match=r"(?s)kernel two does not compile.*\(2\)"):
            compiled_offline(function, monkeypatch, x)
    else:
        assert compiled_offline(function, monkeypatch, x)[0]["cubin"].startswith(b"\x7fELF")


def test_the_host_target_refuses_a_gpu_kernel():
    with pytest.raises(torch_kiln.Unsupported, match="kernel wave .* only on a GPU"):
        torch.ops.kiln_tests.wave(torch.ones(3), 1.0)


def test_mistakes_in_a_description():
    with pytest.raises(ValueError, match="no kernel named 'absent'"):
        kernels.Kernel(SOURCE, "absent")
    with pytest.raises(ValueError, match="refers to 'y'"):
        kernels.KernelSpec(SOURCE, "wave", [kernels.InputDecl("x")], extras=[kernels.Numel("y")])
    with pytest.raises(ValueError, match="takes 'x' as torch.float32"):
        torch.ops.kiln_tests.wave(torch.ones(3).half(), 1.0)


def test_an_op_that_needs_tensorrt_runs_in_pytorch(device, warnings):
    def meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    kernels.ptx_op("kiln_tests::negate", b"", "negate", meta, lambda x: -x, aot_fn=print)
    x, model = torch.randn(3, device=device), Function(torch.ops.kiln_tests.negate)
    assert_same(torch_kiln.compile(model, inputs=[x], device=device)(x), -x)
    assert "TensorRT's plugin API" in warnings()[0]
