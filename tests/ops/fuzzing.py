"""Compiles random programs, several to an engine, and compares them with eager."""

import collections
import dataclasses
import random

import torch
from torch.export import Dim

import torch_kiln
from comparing import TOLERANCE

from .packing import Pack, compile_pack, first_line, quietly
from .programs import evaluate, generate, memory_of, names_in, simpler

PROGRAMS_PER_ENGINE = 10


@dataclasses.dataclass
class Tally:
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    failures: list = dataclasses.field(default_factory=list)  # (program, what went wrong)


def _with_tolerances(program, tensors):
    """Eager's outputs and inputs, each with the error allowed in it.

    That is the tolerance of the coarsest dtype that it came through, times the largest value.
    """
    values, history = program.bind(tensors), {}

    def record(x, sources):
        own = (TOLERANCE.get(x.dtype, 0), x.double().abs().max().item() if x.numel() else 0)
        earlier = [history.get(memory_of(source), own) for source in (x, *sources)]
        history[memory_of(x)] = tuple(map(max, zip(own, *earlier)))

    for x in tensors:
        record(x, [])
    for name, expression in program.lines:
        values[name] = evaluate(expression, values)
        record(values[name], [values[source] for source in names_in(expression)])
    for x in [values[name] for name in program.outputs] + tensors:
        tolerance, scale = history[memory_of(x)]
        yield x, tolerance * scale if x.is_floating_point() else 0


def assert_matches(program, call, device, results):
    """Where terms cancel, eager's rounding can exceed the tolerance. Float64 then decides."""
    expected = _with_tolerances(program, program.tensors(call, device))
    for k, (actual, (x, allowed)) in enumerate(zip(results, expected, strict=True)):
        if allowed and actual.shape == x.shape and (differs := (actual - x).abs() > allowed).any():
            wide = [
                t.double() if t.is_floating_point() else t for t in program.tensors(call, device)
            ]
            x = torch.where(differs, (program(*wide) + wide)[k].to(x.dtype), x)
        torch.testing.assert_close(actual, x, rtol=0, atol=allowed)


def _some_ops(exported, seed):
    """A quarter of its kinds of op, and the same ones as the program shrinks."""
    ops = {n.target for n in exported.graph.nodes if isinstance(n.target, torch._ops.OpOverload)}
    return {op for op in ops if random.Random(f"{seed} {op}").random() < 0.25}


def _check(programs, device, tally, falls_back):
    """Raises if a program is not compiled, or differs from eager."""
    shapes = [
        [
            {k: Dim.AUTO for k, n in enumerate(sizes) if n in ("a", "b")}
            for _, _, sizes, _ in p.inputs
        ]
        for p in programs
    ]

    def inputs(calls):
        return [program.tensors(calls.get(k, 0), device) for k, program in enumerate(programs)]

    try:
        exported = torch.export.export(Pack(programs), (inputs({}),), dynamic_shapes=(shapes,))
    except Exception:
        if len(programs) > 1:
            raise
        tally.counts["graphs that PyTorch does not export"] += 1
        return
    left = _some_ops(exported, programs[0].seed) if falls_back else set()
    compiled = compile_pack(exported, device, not left, torch_executed_ops=left)
    # One program at a time takes other sizes, since the engine refuses a call as a whole.
    rounds = [dict.fromkeys(range(len(programs)), 0)]
    rounds += [{k: call} for k, p in enumerate(programs) for call in range(1, len(p.calls))]
    counts = collections.Counter(graphs=len(programs))
    for calls in rounds:
        given = inputs(calls)
        try:
            results = compiled(given)
        except (torch_kiln.InputError, RuntimeError) as error:
            # Where export's assertions run in PyTorch, they raise its error.
            if not (
                isinstance(error, torch_kiln.InputError) or (left and "assertion" in str(error))
            ):
                raise
            if calls is rounds[0] and _accepts(exported, inputs(calls)):
                raise
            counts["calls refused for their sizes"] += 1
            continue
        for k, call in calls.items():
            assert_matches(programs[k], call, device, results[k] + given[k])
            counts["calls"] += 1
    tally.counts += counts


def _accepts(exported, inputs):
    """Export takes a size from data not to be a 1 that broadcasts, and asserts that."""
    try:
        exported.module()(inputs)
    except RuntimeError:
        return False
    return True


def _runs_in_eager(program, device):
    try:
        for call in range(len(program.calls)):
            program(*program.tensors(call, device))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    return True


def _failure_of(program, device, falls_back):
    if not _runs_in_eager(program, device):
        return None
    try:
        _check([program], device, Tally(), falls_back)
    except Exception as error:
        return error
    return None


def shrink(program, fails):
    """A program that `fails` too, and from which nothing more can be taken."""
    while smaller := next(filter(fails, simpler(program)), None):
        program = smaller
    return program


def _search(programs, device, tally, falls_back):
    try:
        _check(programs, device, tally, falls_back)
    except Exception as error:
        if len(programs) == 1:
            kind, failure_of = type(error), lambda p: _failure_of(p, device, falls_back)
            small = shrink(programs[0], lambda p: type(failure_of(p)) is kind)
            tally.failures.append((small, first_line(failure_of(small) or error)))
            return
        before = len(tally.failures), tally.counts["graphs that PyTorch does not export"]
        _search(programs[: len(programs) // 2], device, tally, falls_back)
        _search(programs[len(programs) // 2 :], device, tally, falls_back)
        if before == (len(tally.failures), tally.counts["graphs that PyTorch does not export"]):
            seeds = [program.seed for program in programs]
            tally.failures.append((f"# seeds {seeds}, only together", first_line(error)))


def fuzz(seeds, device, from_data=False, falls_back=False):
    tally = Tally()
    with quietly():
        programs = [p for seed in seeds if _runs_in_eager(p := generate(seed, from_data), device)]
        # PyTorch fails to export many of those whose sizes come from data.
        count = 1 if from_data or falls_back else PROGRAMS_PER_ENGINE
        for start in range(0, len(programs), count):
            _search(programs[start : start + count], device, tally, falls_back)
    return tally
