"""Engines on two GPUs in one process.

The emulator ends the process if a kernel, graph, stream, event, allocation or library handle of one
GPU is used while the other's context is current, or none.
"""

import concurrent.futures
import contextlib
import ctypes
import gc
import os
from ctypes import byref, c_int32, c_int64, c_size_t, c_void_p

import pytest
import torch
from ir_cases import EMULATED, IS_HOPPER, Case

import torch_kiln
from comparing import assert_same

STREAM_PER_THREAD = 2


@contextlib.contextmanager
def current(gpu):
    """Makes this GPU's context the caller's, and checks that it is so again afterwards."""
    driver = ctypes.CDLL(os.path.join(os.environ["KILN_LIBRARY_DIR"], "libcuda.so.1"))
    context, after = c_void_p(), c_void_p()
    if gpu is not None:
        driver.cuDevicePrimaryCtxRetain(byref(context), gpu)
        driver.cuCtxPushCurrent_v2(context)
    yield
    driver.cuCtxGetCurrent(byref(after))
    assert after.value == context.value
    if gpu is not None:
        driver.cuCtxPopCurrent_v2(byref(after))


def case_for(family):
    g = Case()
    if family == "cufft":
        x = g.input("f32", [2, 4, 2])
        return g.output(g.node("call", [x], "f32", x.shape, 'name="fft"'))
    if family == "cudnn":
        return g.output(g.conv(g.input("f32", [1, 4, 4, 8]), g.weight("f32", [8, 3, 3, 8])))
    return g.output(g.matmul(g.input("f32", [1, 4, 8]), g.weight("f32", [1, 8, 8])))


class Tensor(ctypes.Structure):
    _fields_ = [("dtype", c_int32), ("rank", c_int32)]
    _fields_ += [(name, c_void_p) for name in ("shape", "strides", "data")] + [("on_gpu", c_int32)]


class NativeEngine:
    """By the C API, which allocates on the GPU itself."""

    def __init__(self, path, gpu, budget, stream):
        self.library = ctypes.CDLL(os.path.join(torch_kiln.cmake_prefix_path, "lib/libkiln.so"))
        self.library.kiln_last_error.restype = ctypes.c_char_p
        self.engine, self.context = c_void_p(), c_void_p()
        self.do("load", bytes(path), gpu, c_int64(budget), byref(self.engine))
        self.do("context_new", self.engine, c_void_p(stream), byref(self.context))
        assert self.library.kiln_device(self.engine) == gpu

    def do(self, name, *arguments):
        assert not getattr(self.library, f"kiln_{name}")(*arguments), self.library.kiln_last_error()

    def __call__(self, x):
        shape, result, y = torch.tensor(x.shape), Tensor(), torch.empty_like(x)
        given, one = Tensor(8, x.dim(), shape.data_ptr(), None, x.data_ptr(), 0), c_size_t(1)
        self.do("run", self.context, byref(given), one, byref(result), one)
        self.do("read", self.context, byref(result), c_void_p(y.data_ptr()), c_size_t(y.nbytes))
        return y

    def free(self):
        self.library.kiln_context_free(self.context)
        self.library.kiln_engine_free(self.engine)


if EMULATED:

    @pytest.mark.parametrize("newest", ["80", "75"], ids=["cubin", "ptx"])
    def test_a_gpu_that_is_newer_than_nvrtc_gets_kernels(newest, monkeypatch, tmp_path):
        monkeypatch.setenv("KILN_EMULATOR_NEWEST", newest)
        case_for("tiled").check(family="tiled", device=1, cache_dir=str(tmp_path))  # An sm_86.

    @pytest.mark.parametrize("family", ["loops", "cublaslt", "cudnn", "cufft"])
    def test_an_engine_keeps_to_its_gpu_whichever_is_current(family):
        g, engines = case_for(family), []
        for gpu in (0, 1):
            with current(1 - gpu):
                engines.append(g.check(family=family, exact=False, device=gpu))
        assert [each.code().arch for each in engines] == [
            "sm_90a" if IS_HOPPER else "sm_80",
            "sm_86",
        ]

        def call(gpu, callers):
            arguments, expected = g.answer(0, {})
            with current(callers):
                assert_same(engines[gpu](*arguments)[0], expected[0])

        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            for callers in (None, 0, 1):
                list(thread.map(call, (0, 1), [callers] * 2))
        for callers in (0, None):
            with current(callers):
                engines.pop()
                gc.collect()

    @pytest.mark.parametrize("budget, stream", [(-2, None), (0, STREAM_PER_THREAD)])
    @torch.no_grad()
    def test_native_engines_keep_their_memory_and_streams_apart(budget, stream, tmp_path):
        model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
        compiled = torch_kiln.compile(model, inputs=[x], device="cpu", optimization_level=0)
        torch_kiln.save(compiled, tmp_path / "m.kiln")
        with current(0):
            engines = [NativeEngine(tmp_path / "m.kiln", gpu, budget, stream) for gpu in (0, 1)]
        for callers in (None, 0, 1):
            with current(callers):
                for engine in engines:
                    assert_same(engine(x := torch.randn(2, 4)), model(x))
        for engine in engines:
            engine.free()
        with pytest.raises(AssertionError, match="no GPU number 2"):
            NativeEngine(tmp_path / "m.kiln", 2, budget, stream)

else:

    def test_two_gpus_on_the_emulator(on_emulator):
        on_emulator(__file__)
