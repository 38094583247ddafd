"""Turns the Triton launches in traced code into launches of their PTX."""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .._core import Unsupported, driver_version
from .._pytorch.internals import FakeTensor
from .._runtime.engine import library_dirs
from .._runtime.user_kernel import Kernel

_ALIGNED = [["tt.divisibility", 16]]
# What to compile for where there is no GPU to ask.
_PORTABLE_CAPABILITY, _OLDEST_CUDA = 80, 12000


@contextlib.contextmanager
def tracing_triton(may_write: Callable[[Tensor], bool]) -> Iterator[None]:
    """Launches on fake tensors are traced. They are taken to write to all that they may."""
    if "triton" not in sys.modules:
        yield
        return
    runtime: Any = importlib.import_module("triton.runtime")

    def when_fake(traced: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            is_fake = any(isinstance(x, FakeTensor) for x in (*args, *kwargs.values()))
            return (traced if is_fake else real)(kernel, *args, **kwargs)

        return run

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        _launch(kernel, grid, args, kwargs, may_write)

    def first_config(tuner: Any, *args: Any, **kwargs: Any) -> None:
        if tuner.configs[0].pre_hook:
            raise Unsupported("its autotuned Triton kernel has a pre_hook")
        tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    with (
        mock.patch.object(runtime.JITFunction, "run", when_fake(launch, runtime.JITFunction.run)),
        mock.patch.object(runtime.Autotuner, "run", when_fake(first_config, runtime.Autotuner.run)),
    ):
        yield


def _launch(
    kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any], may_write: Callable[[Tensor], bool]
) -> None:
    triton: Any = sys.modules["triton"]
    options = {key: kwargs.pop(key) for key in list(kwargs) if key not in kernel.arg_names}
    bound = kernel.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    signature, constants, facts, arguments = {}, {}, {}, []
    for k, (parameter, value) in enumerate(
        zip(kernel.params, bound.arguments.values(), strict=True)
    ):
        if parameter.is_constexpr or value is None:
            signature[parameter.name] = "constexpr"
            constants[parameter.name] = int(value) if isinstance(value, torch.SymInt) else value
            continue
        signature[parameter.name] = parameter.annotation_type or _type_of(value, triton)
        if signature[parameter.name] in ("fp16", "bf16", "fp64"):
            raise Unsupported(f"the Triton parameter '{parameter.name}' is no float32")
        start = value.storage_offset() * value.element_size() if torch.is_tensor(value) else value
        if type(start) is int and start % 16 == 0:
            facts[k,] = _ALIGNED
        arguments.append(value)

    tensors = [x for x in arguments if isinstance(x, Tensor)]
    capability = _PORTABLE_CAPABILITY
    if torch.cuda.is_available():
        # A model may be traced on the CPU and built for the current GPU.
        gpu = next((x.device for x in tensors if x.is_cuda), None)
        major, minor = torch.cuda.get_device_capability(gpu)
        capability = 10 * major + minor
    source = triton.compiler.ASTSource(kernel, signature, constants, facts)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    compiled = triton.compile(source, target=target, options=options)
    # Eager loads a cubin. Here the driver compiles the PTX, and refuses a version after its own.
    if _version_of(compiled.asm["ptx"]) > (newest := _newest_ptx()):
        compiled = triton.compile(source, target=target, options=options | {"ptx_version": newest})
    needs = compiled.metadata
    if needs.num_ctas > 1 or needs.global_scratch_size or needs.launch_cooperative_grid:
        raise Unsupported("its Triton kernel needs clusters, scratch or a cooperative launch")
    ptx = _without_debugging(compiled.asm["ptx"])
    # Triton appends pointers to scratch memory, which such a kernel does not use.
    count = len(set(re.findall(rf"\b{needs.name}_param_\d+", ptx)))
    Kernel(ptx, needs.name).launch(
        grid(bound.arguments) if callable(grid) else grid,
        32 * needs.num_warps,
        arguments + [0] * (count - len(arguments)),
        writes=list(filter(may_write, tensors)),
        shared_bytes=needs.shared,
    )


def _version_of(ptx: str) -> int:
    major, minor = re.findall(r"^\.version (\d+)\.(\d+)", ptx, flags=re.MULTILINE)[0]
    return 10 * int(major) + int(minor)


def _newest_ptx() -> int:
    """The version that the driver takes, such as 82 for 8.2. Without a GPU, that which all take."""
    cuda = driver_version(library_dirs()) if torch.cuda.is_available() else _OLDEST_CUDA
    major, minor = cuda // 1000, cuda % 1000 // 10
    # CUDA 12.0 has PTX 8.0, and each release since has had the next, except 12.6.
    return 10 * (major - 4) + minor - (major == 12 and minor >= 6)


def _type_of(value: Any, triton: Any) -> str:
    if isinstance(value, torch.SymInt):
        bounds = value.node.shape_env.bound_sympy(value.node.expr)
        return "i32" if -(2**31) <= bounds.lower and bounds.upper < 2**31 else "i64"
    if isinstance(value, Tensor):
        value = triton.runtime.jit.MockTensor(value.dtype)
    return "fp32" if isinstance(value, torch.SymFloat) else triton.runtime.jit.mangle_type(value)


def _without_debugging(ptx: str) -> str:
    """Line tables are most of the text, and name the files of the machine that compiled it."""
    code = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    return re.sub(r"^\s*\.(loc|file)\s.*\n|//.*|, debug\b", "", code, flags=re.MULTILINE)
