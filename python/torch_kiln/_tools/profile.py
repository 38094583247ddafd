"""Times the steps of a compiled module."""

from __future__ import annotations

import dataclasses
import functools
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._common.input import gather_inputs
from .._common.settings import engine_options
from .._pytorch.internals import pytree
from .._runtime.compare import cloned, keeping_state
from .._runtime.engine import EngineModule
from .._runtime.module import compiled_module_of
from .profile_report import Profile, Segment, Step


def time_engine(segment: str, engine: Any, operands: Sequence[Any]) -> tuple[list[Step], int]:
    """The steps of a call on copies of `operands`, and the most scratch memory that it holds."""
    engine.profile(*cloned(operands))  # The first run is cold.
    timed = engine.profile(*cloned(operands))
    scratch = max((each["scratch_bytes"] for each in timed), default=0)
    fields = operator.itemgetter("name", "tactic", "microseconds", "flops", "bytes")
    return [Step(segment, *fields(x)) for x in timed if x["tactic"] != "no kernel"], scratch


def profile(
    compiled: torch.nn.Module,
    inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
) -> Profile:
    """Times each step of one call of a compiled module.

    The inputs and the module's state are left as they were.

    Args:
        compiled: A compiled or loaded module.
        inputs: Real positional arguments, not `Input`s.
        kwarg_inputs: Real keyword arguments.

    Returns:
        A `Profile`. Print it for a table, or save it as a trace or an HTML page.
    """
    module = compiled_module_of(compiled)
    device = module._interface.device
    names = {child: name for name, child in module.named_children() if name.startswith("_run_on_")}
    steps: list[Step] = []
    segments: list[Segment] = []

    def record(child: Any, operands: tuple[Any, ...]) -> None:
        name = names[child]
        if isinstance(child, EngineModule):
            timed, scratch = time_engine(name, child.engine, operands)
            steps.extend(timed)
            segments.append(Segment(name, True, child.engine.weight_bytes(), scratch))
            return
        ops = (str(node.target) for node in child.graph.nodes if node.op == "call_function")
        copies = cloned(operands)
        taken = _least_time(lambda: child.forward(*copies), device, runs=2)
        steps.append(Step(name, ", ".join(dict.fromkeys(ops)), "PyTorch", taken))
        segments.append(Segment(name, False, 0, 0))

    args, kwargs = cloned(gather_inputs(inputs, None, kwarg_inputs))
    hooks = [child.register_forward_pre_hook(record) for child in names]
    try:
        with keeping_state(module):
            module.forward(*args, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()

    tensors = pytree.tree_leaves((args, kwargs, [each.weights() for each in module.engines()]))
    dtypes = {x.dtype for x in tensors if torch.is_tensor(x)}
    is_narrow = (
        dtypes & {torch.half, torch.bfloat16}
        or engine_options(module._interface.settings)["precision"]
    )
    dtype = torch.half if is_narrow and device.type == "cuda" else torch.float32
    flops, bandwidth = _peak_rates(device, dtype)
    steps = [dataclasses.replace(s, floor=max(s.flops / flops, s.bytes / bandwidth)) for s in steps]
    title = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    peaks = f"{title}: {flops / 1e6:.3g} TFLOP/s in {dtype}, {bandwidth / 1e3:.0f} GB/s"
    return Profile(steps, segments, module._interface.fallbacks, peaks, module._interface.kept_wide)


@functools.cache
def _peak_rates(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """The operations and the bytes in a microsecond, of a large matmul and a large copy."""
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=device)
    source, target = torch.zeros(2, 32768 * size, dtype=torch.uint8, device=device)
    return (
        2 * size**3 / _least_time(lambda: matrix @ matrix, device),
        2 * source.numel() / _least_time(lambda: target.copy_(source), device),
    )


def _least_time(call: Callable[[], Any], device: torch.device, runs: int = 4) -> float:
    wait, times = functools.partial(torch.get_device_module(device).synchronize, device), []
    for _ in range(runs):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(1e6 * (time.perf_counter() - start))
    return min(times)
