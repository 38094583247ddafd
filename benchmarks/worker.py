"""Measures one workload, in a process of its own. `benchmarks.run` starts these.

Building, exporting and compiling kernels share a lock, so they run side by side. All that
times something on the GPU, tuning included, holds the lock alone.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import faulthandler
import fcntl
import functools
import json
import math
import shutil
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import torch_kiln
from benchmarks import timing, workloads
from benchmarks.large_workloads import LARGE

# Inductor's settings for each peer. The second is what mode="reduce-overhead" sets.
_INDUCTORS = {"inductor": {}, "reduce_overhead": {"triton.cudagraphs": True}}
_LIBRARIES = "cublaslt", "cudnn"
_REPLAYS, _LARGE_REPLAYS = 1000, 50
_QUERIES_AT_ONCE = 1024


class _Compiled(Exception):
    """Ends a first call before it runs, because that run tunes kernels and so must be alone."""


class _AttentionInParts(TorchFunctionMode):
    """Float64 attention stores all its scores, which for a video would not fit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is not torch.nn.functional.scaled_dot_product_attention or len(args) > 4:
            return func(*args, **kwargs)
        kwargs |= dict(zip(("query", "key", "value", "attn_mask"), args, strict=False))
        if kwargs.get("attn_mask") is not None or kwargs.get("is_causal"):
            return func(**kwargs)
        parts = kwargs.pop("query").split(_QUERIES_AT_ONCE, -2)
        return torch.cat([func(part, **kwargs) for part in parts], -2)


class Worker:
    def __init__(self, name: str, folder: Path, options: argparse.Namespace) -> None:
        self.name, self.folder, self.options = name, folder, options
        self.result: dict[str, Any] = {"torch": torch.__version__, "runners": {}}
        self.is_alone = False
        self.cache = folder / f"{name}.cache"
        # The models to time, by runner, and whether a CUDA graph may capture each.
        self.contenders: dict[str, tuple[Callable[..., Any], bool]] = {}

    def run(self) -> None:
        options = self.options
        targets = {"kiln": {}} | {arch: {"arch": arch} for arch in options.portable}
        has_backend = not (options.large or options.no_backend)
        inductors = [] if options.kiln_only else ["inductor"] if options.large else list(_INDUCTORS)
        with self.locked(fcntl.LOCK_SH):
            self.make_model()
            program, peers = None, {}
            with self.attempt("kiln"):
                program = torch_kiln.dynamo.trace(self.model, self.args)
            for name, target in targets.items() if program else ():
                with self.attempt(name):
                    self.build(program, target)
            if has_backend:
                with self.attempt("backend"):
                    self.backend()(*self.args)
            # The kernels stay. What was timed beside other work does not.
            shutil.rmtree(self.cache / "tactics", ignore_errors=True)
            for name in inductors:
                with self.attempt(name):
                    peers[name] = self.inductor(_INDUCTORS[name])
            torch.cuda.empty_cache()

        with self.locked(fcntl.LOCK_EX):
            self.is_alone = True
            with self.attempt("eager") as record:
                record["error"] = self.error_of(self.model)
                if not options.kiln_only:
                    self.time("eager", self.model)
            for name, peer in peers.items():
                with self.attempt(name) as record:
                    record["error"] = self.error_of(peer)
                    self.time(name, peer, can_capture=name == "inductor")
            # Last, since a fault on the GPU spoils all that follows it.
            for name, target in targets.items() if program else ():
                with self.attempt(name) as record:
                    self.kiln(name, record, self.build(program, target))
            for name, contender in list(self.contenders.items()) * (options.rounds - 1):
                with self.attempt(name):
                    self.time(name, *contender)
            if has_backend:
                with self.attempt("backend") as record:
                    self.kiln_as_backend(record)

    def make_model(self) -> None:
        options = self.options
        known = LARGE if options.large else workloads.WORKLOADS
        self.model, self.args = workloads.build(self.name, options.device, known)
        self.state = [(each, each.clone()) for each in self.model.buffers()]
        # A reference takes several times its model's memory, so the workers take turns.
        with open(self.folder / "float64.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.reference = self.in_float64()
            torch.cuda.empty_cache()
        self.result["is_float32"] = known[self.name][0] == torch.float32
        self.result["device"] = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
        torch.backends.cudnn.benchmark = not options.kiln_only

    def in_float64(self) -> torch.Tensor:
        args = (each.double() if each.is_floating_point() else each for each in self.args)
        model = copy.deepcopy(self.model).double()
        for each in model.modules():
            if hasattr(each, "set_experts_implementation"):  # Grouped matmuls lack float64.
                each.set_experts_implementation("eager")
        with _AttentionInParts():
            return model(*args)

    def inductor(self, settings: dict[str, Any]) -> Callable[..., Any]:
        from torch._inductor import config
        from torch._inductor.compile_fx import compile_fx

        config.freezing = True

        def backend(gm: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
            compiled: Any = compile_fx(gm, examples, config_patches=settings)

            def call(*inputs: Any) -> Any:
                if not self.is_alone:
                    raise _Compiled
                return compiled(*inputs)

            return call

        peer = torch.compile(self.model, backend=backend, dynamic=False)
        with contextlib.suppress(_Compiled):
            peer(*self.args)
        return peer

    def build(self, program: Any, target: dict[str, Any]) -> torch.fx.GraphModule:
        options = self.options
        return torch_kiln.dynamo.compile(
            program,
            device=options.device,
            optimization_level=options.level,
            engine_cache_dir=self.cache,
            require_full_compilation=True,
            _engine_options=target | ({"tactics": options.tactics} if options.tactics else {}),
        )

    def backend(self) -> Callable[..., Any]:
        """Kiln under torch.compile, with nothing frozen. It forgets the peers' compiled code."""
        from torch._inductor import config

        config.freezing = False  # Dynamo reads this too.
        torch.compiler.reset()
        options = self.options
        settings = {
            "device": options.device,
            "optimization_level": options.level,
            "engine_cache_dir": self.cache,
            "require_full_compilation": True,
        }
        return torch.compile(self.model, backend="kiln", dynamic=False, options=settings)

    def kiln_as_backend(self, record: dict[str, Any]) -> None:
        compiled = self.backend()
        record["error"] = self.error_of(compiled)
        for _ in range(self.options.rounds):
            self.time("backend", compiled)
        record["error"] = max(self.error_of(compiled), record["error"], key=_nan_last)

    def kiln(self, name: str, record: dict[str, Any], compiled: torch.fx.GraphModule) -> None:
        engine = compiled._run_on_acc_0.engine
        record["error"] = self.error_of(compiled)
        engine.check()
        self.time(name, compiled)
        # A fault that takes many calls to appear must count too.
        record["error"] = max(self.error_of(compiled), record["error"], key=_nan_last)
        state = map(compiled.get_buffer, _attributes(compiled))
        record["profile"] = engine.profile(*self.args, *state)
        if name != "kiln":
            if any(step["tactic"].startswith(_LIBRARIES) for step in record["profile"]):
                raise AssertionError("a library ran, with the instructions of the real GPU")
        elif self.options.device == "cuda" and not self.options.kiln_only:
            self.check_replays(compiled)

    def check_replays(self, compiled: Callable[..., torch.Tensor]) -> None:
        def bits() -> torch.Tensor:
            return compiled(*self.args).view(torch.int16)

        first = bits()
        replays = _LARGE_REPLAYS if self.options.large else _REPLAYS
        differing = int(sum((bits() != first).any() for _ in range(replays)))
        if differing:
            raise AssertionError(f"{differing} of {replays} replays gave other bits")

    def error_of(self, model: Callable[..., torch.Tensor]) -> float:
        """The relative L2 error against float64, from the state that the model was built with."""
        for buffer, initial in self.state:
            if not torch.equal(buffer, initial):
                buffer.copy_(initial)
        difference = model(*self.args).double() - self.reference
        return (difference.norm() / self.reference.norm()).item()

    def time(self, runner: str, model: Any, can_capture: bool = True) -> None:
        """Times one more round. The runner's record holds the medians of its rounds."""
        record, call = self.result["runners"][runner], functools.partial(model, *self.args)

        def note(key: str, microseconds: float) -> None:
            record.setdefault(f"{key} rounds", []).append(microseconds)
            record[key] = statistics.median(record[f"{key} rounds"])

        call_time = math.inf
        if runner not in self.options.portable:  # Only their time on the GPU is shown.
            note("call", call_time := timing.call_time(call, self.options.device))
        self.save()
        if can_capture and self.options.device == "cuda":
            large = self.options.large
            note("gpu", min(_replay_time(call), call_time) if large else timing.gpu_time(call))
        self.contenders[runner] = model, can_capture

    @contextlib.contextmanager
    def attempt(self, runner: str) -> Iterator[dict[str, Any]]:
        """One runner's record. Its failure is noted there, and does not stop the others."""
        record = self.result["runners"].setdefault(runner, {})
        try:
            yield record
        except Exception as error:
            traceback.print_exc()
            record["failure"] = f"{type(error).__name__}: {error}"
        self.save()

    @contextlib.contextmanager
    def locked(self, mode: int) -> Iterator[None]:
        """Waiting is free; holding the lock for too long ends the process with a traceback."""
        with open(self.folder / "lock", "w") as file:
            fcntl.flock(file, mode)
            faulthandler.dump_traceback_later(self.options.timeout, exit=True)
            yield
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(file, fcntl.LOCK_UN)

    def save(self) -> None:
        (self.folder / f"{self.name}.json").write_text(json.dumps(self.result))


def _replay_time(call: Callable[[], Any]) -> float:
    """Infinite for a call that a CUDA graph cannot capture, since it waits for the GPU."""
    # A capture that fails leaves its own stream current.
    with torch.cuda.stream(torch.cuda.current_stream()), contextlib.suppress(RuntimeError):
        return timing.gpu_time(call)
    return float("inf")


def _nan_last(error: float) -> float:
    return error if error == error else float("inf")


def _attributes(compiled: torch.fx.GraphModule) -> list[str]:
    return [str(node.target) for node in compiled.graph.find_nodes(op="get_attr")]


if __name__ == "__main__":
    faulthandler.enable()
    with torch.no_grad():
        Worker(sys.argv[1], Path(sys.argv[2]), argparse.Namespace(**json.loads(sys.argv[3]))).run()
