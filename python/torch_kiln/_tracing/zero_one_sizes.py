"""Finds the models that behave differently where a dynamic size is 0 or 1.

Tracing assumes that every dynamic size is at least 2, and decides `if len(x) == 1` without a guard.
Many such branches change nothing. So the model is called at that size: it must go the same way as
at the traced size, and give what its trace gives. Equal results alone may be luck, as with zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from .._graph.argument_edits import EDITS, apply_edits
from .._pytorch.guards import bind
from .._pytorch.sizes import is_static
from .._runtime.compare import are_alike, cloned, keeping_state, same_draws
from .call_records import CallRecord, Recording
from .checked_tracer import keeping_attributes

# In a program's metadata: the least value, by symbol, at which it computes what the model does.
LEAST_SIZES = "kiln_least_sizes"


def exclude_tiny_sizes(
    program: ExportedProgram,
    model: torch.nn.Module,
    asked: Sequence[Any] | None,
    least: Sequence[Sequence[int]],
    make_inputs: Callable[[list[Any]], tuple[Any, Any]],
    allows_shortcuts: bool,
) -> None:
    """Notes in `program` the sizes at which it differs from `model`.

    `asked` are the conditions that the model decided, if they are known. `least` has the smallest
    shape of each flat input, and `make_inputs` takes a shape for each. With `allows_shortcuts` the
    model may run other functions, on the same tensors of its own.
    """
    names = program.graph_signature.user_inputs
    nodes = program.graph.find_nodes(op="placeholder")[-len(names) :]
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in nodes]
    traced, lowest = {}, {}
    for shape, smallest in zip(shapes, least, strict=False):
        for size, low in zip(shape, smallest, strict=False):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                traced[size.node.expr], lowest[size.node.expr] = size.node.hint, low
    conditions = {each for each in asked or () if each.free_symbols <= traced.keys()}
    slices = [pair for pair in _slices(program) if sympy.Tuple(*pair).free_symbols <= traced.keys()]

    def inputs_at(sizes: dict[Any, int]) -> tuple[Any, Any]:
        return make_inputs(
            [[n if type(n) is int else int(n.node.expr.subs(sizes)) for n in s] for s in shapes]
        )

    @functools.cache
    def typical_record() -> CallRecord | None:
        return _run(model, model, *inputs_at(traced))[1]

    def differs(tiny: dict[Any, int]) -> bool:
        sizes = traced | tiny
        is_clamped = any(not 0 <= part.subs(sizes) <= whole.subs(sizes) for whole, part in slices)
        is_asked = asked is None or any(x.subs(sizes) != x.subs(traced) for x in conditions)
        if not (is_clamped or is_asked):
            return False
        expected, record = _run(model, model, *inputs_at(sizes))
        if record is None or not _goes_alike(record, typical_record(), allows_shortcuts):
            return True
        actual, is_run = _run(_as_module(program), model, *inputs_at(sizes))
        return not (is_run and are_alike(expected, actual, model))

    excluded = program.graph_module.meta.setdefault(LEAST_SIZES, {})
    for symbol, tiny in [(each, n) for each, low in lowest.items() for n in range(low, 2)]:
        if differs({symbol: tiny}):
            excluded[str(symbol)] = tiny + 1
    # It may also ask whether several are 1 at once.
    ones = {each: 1 for each, low in lowest.items() if max(low, excluded.get(str(each), 0)) < 2}
    if len(ones) > 1 and differs(ones):
        for symbol in list(ones):
            fewer = {each: 1 for each in ones if each != symbol}
            ones = fewer if len(fewer) > 1 and differs(fewer) else ones
        env = next(n.node.shape_env for s in shapes for n in s if type(n) is not int)
        bind(env, [sympy.Or(*(sympy.Ne(each, 1) for each in ones))])


def _slices(program: ExportedProgram) -> Iterator[tuple[Any, Any]]:
    """Each symbolic size that a slice cuts, and what tracing took to be left of it."""
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        for whole, part in zip(node.args[0].meta["val"].shape, node.meta["val"].shape, strict=True):
            if not is_static(whole):
                yield whole.node.expr, sympy.sympify(part)


def _as_module(program: ExportedProgram) -> torch.nn.Module:
    """The program as a module that also repeats the model's edits to its arguments."""
    module = program.module(check_guards=False)

    def finish(_: Any, args: Any, kwargs: Any, result: Any) -> Any:
        apply_edits(edits, result[1], dict(enumerate(args)) | kwargs)
        return result[0]

    if edits := program.graph_module.meta[EDITS]:
        module.register_forward_hook(finish, with_kwargs=True)
    return module


def _goes_alike(record: CallRecord, typical: CallRecord | None, allows_shortcuts: bool) -> bool:
    if typical is None:
        return allows_shortcuts  # Random inputs of the traced size may be invalid.
    return record.tensors_read == typical.tensors_read if allows_shortcuts else record == typical


@torch.no_grad()
def _run(
    module: torch.nn.Module, model: torch.nn.Module, args: Any, kwargs: Any
) -> tuple[Any, CallRecord | None]:
    """Calls the model or its trace, and undoes that. There is no record if the call fails."""
    recording = Recording(model)

    try:
        with same_draws(), keeping_attributes(model):
            args, kwargs = cloned((args, kwargs))
            with keeping_state(module):
                with recording:
                    result = module(*args, **kwargs)
                return (cloned(result), args, kwargs), recording.record
    except Exception:  # Whatever the model's own way is to refuse that size.
        return None, None
