"""Turns a module into an exported program."""

from __future__ import annotations

import contextlib
import enum
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._common.input import Input
from .._pytorch import export_internals
from .._pytorch.export_internals import (
    UserError,
    is_constraint_violation,
    stopping_at_fixed_sizes,
    without_guard_log,
)
from .._pytorch.guards import Questions, guards_of, noting_questions
from .._pytorch.internals import pytree
from .._pytorch.meta_fixes import whole_recurrent_layers
from .._pytorch.padded_encoder import encoders_as_in_inference
from .._pytorch.symbolic_ops import keeping_sizes_symbolic, replace_stand_ins
from .checked_tracer import CheckedTracer
from .contiguous_calls import NotingContiguous
from .data_assignment import set_data
from .remembered_sizes import refuse_memory_of_sizes
from .training_mode import note_training
from .untraceable import Untraceable
from .zero_one_sizes import exclude_tiny_sizes

# A program, and the conditions that the model decided, if they are known.
_Trace = tuple[ExportedProgram, Sequence[Any] | None]

# In a program's metadata: whether other programs may serve the rest of the declared range.
IS_ONE_CASE = "kiln_is_one_case"
# And whether the model asked a question about several sizes.
COMPARES_SIZES = "kiln_compares_sizes"

# Export keeps its state in globals, so threads take turns. Take it before `refitting`.
tracing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=tracing.acquire, after_in_parent=tracing.release, after_in_child=tracing.release
    )


class Case(enum.Enum):
    """Which part of the declared range a program is for."""

    ONLY = enum.auto()  # All of it, so no size that is to vary may become static.
    AROUND = enum.auto()  # The same, but other programs may serve what it refuses.
    AT = enum.auto()  # Exactly the typical shapes, and whatever else that trace holds for.


def export_module(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    strict: bool | None = False,
    default_dtype: torch.dtype = torch.float32,
    eager: torch.nn.Module | None = None,
    stands_in: bool = False,
    case: Case = Case.ONLY,
) -> ExportedProgram:
    """Exports `module` for inputs that are tensors or `Input`s, nested in any way.

    With a `strict` of None, Dynamo traces it if plain tracing would fix a size that is to vary.
    `eager` is the model that `module` stands for while it is traced, if it does.
    `stands_in` is that of `CheckedTracer`.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))
    device = _device_of(module, leaves)
    is_dynamic = any(isinstance(x, Input) and isinstance(x.shape, dict) for x in leaves)

    def examples_of(shapes: Sequence[Any]) -> list[Any]:
        return [_example(*pair, default_dtype, device) for pair in zip(leaves, shapes, strict=True)]

    def trace(shapes: Sequence[Any], kind: Any = Dim.DYNAMIC) -> _Trace:
        examples, dynamic = examples_of(shapes), ShapesCollection()
        for leaf, example in zip(leaves, examples, strict=True):
            if isinstance(leaf, Input):
                dynamic[example] = {
                    axis: kind(min=low, max=max(high, 3))
                    for axis, (low, _, high) in enumerate(zip(*leaf._bounds(), strict=True))
                    if low != high and example.shape[axis] > 1
                }
        given = structure.unflatten(examples)
        varying = dynamic.dynamic_shapes(module, *given) if is_dynamic else None
        return _trace(module, given, varying, strict, stands_in, case is Case.AROUND)

    with _for_inference(module):
        if case is Case.AT:
            typical = [x._bounds()[1] if isinstance(x, Input) else () for x in leaves]
            program, asked = trace(typical, Dim.AUTO)
        else:
            program, asked = _trace_for_typical_sizes(trace, leaves)
        program.graph_module.meta[IS_ONE_CASE] = is_dynamic and case is not Case.ONLY
        if is_dynamic:
            exclude_tiny_sizes(
                program,
                module if eager is None else eager,
                asked,
                [leaf._bounds()[0] if isinstance(leaf, Input) else () for leaf in leaves],
                lambda shapes: structure.unflatten(examples_of(shapes)),
                allows_shortcuts=case is Case.ONLY,  # There a size that differs is refused.
            )
    return program


def export_examples(
    module: torch.nn.Module, given: Any, shapes: Any, strict: bool
) -> ExportedProgram:
    """Exports a model whose engine will take its place. `shapes` are export's `dynamic_shapes`."""
    with _for_inference(module):
        return _trace(module, given, shapes, strict, stands_in=True)[0]


@contextlib.contextmanager
def _for_inference(module: torch.nn.Module) -> Iterator[None]:
    # Outside inference mode, export fails on parameters that were made in it.
    tensors = *module.parameters(), *module.buffers()
    is_inference = torch.is_inference_mode_enabled() or any(x.is_inference() for x in tensors)
    with tracing, torch.inference_mode(is_inference), torch.no_grad():
        with whole_recurrent_layers(), encoders_as_in_inference():
            yield


def _device_of(module: torch.nn.Module, leaves: Sequence[Any]) -> torch.device | None:
    """Where the model runs. It may have tensors elsewhere that it never uses, or moves itself."""
    given = [x.device for x in leaves if isinstance(x, torch.Tensor) and x.dim()]
    held = [x.device for x in (*module.parameters(), *module.buffers()) if x.dim() or x.is_cuda]
    choices = [each for each in given if each in held] + held or given
    return min(choices, key=lambda each: (each.type == "meta", each.type == "cpu"), default=None)


def _example(leaf: Any, shape: Any, dtype: torch.dtype, device: torch.device | None) -> Any:
    if isinstance(leaf, Input):
        return leaf._random(shape, dtype).to(device)
    # A copy, because export takes a tensor that is passed twice for one input.
    return leaf.detach().to(device, copy=True) if isinstance(leaf, torch.Tensor) else leaf


def _shapes(leaves: Sequence[Any], pick: Callable[[int, int, int], int]) -> list[list[int]]:
    """The shape of each `Input`, with the sizes that `pick` makes of its min, opt and max."""
    bounds = (leaf._bounds() if isinstance(leaf, Input) else () for leaf in leaves)
    # Export fixes any size that is 0 or 1 in the example.
    return [
        [
            opt if low == high else max(pick(low, opt, high), 2)
            for low, opt, high in zip(*each, strict=True)
        ]
        for each in bounds
    ]


def _trace_for_typical_sizes(trace: Callable[[Any], _Trace], leaves: Sequence[Any]) -> _Trace:
    """Traces at `opt_shape`, or at a smaller shape if export would fix a size there.

    That happens when a slice such as `mask[:n, :n]` is all of its tensor, which is possible only at
    the largest size. The smaller trace is used if it is also valid for `opt_shape`.
    """
    typical = _shapes(leaves, lambda _, opt, __: opt)
    try:
        return trace(typical)
    except (UserError, ValueError) as error:
        if not is_constraint_violation(error):
            raise
        nearest = _shapes(leaves, lambda _, opt, high: min(opt, high - 1))
        # The model may take only multiples of some number.
        least = _shapes(leaves, lambda low, opt, high: low if opt == high else opt)
        for shapes in [] if nearest == typical else [nearest] + [least] * (least != nearest):
            with contextlib.suppress(Exception):
                found = trace(shapes)
                if _holds_for(found[0], typical):
                    return found
        raise


def _holds_for(program: ExportedProgram, shapes: Sequence[Sequence[int]]) -> bool:
    nodes = program.graph.find_nodes(op="placeholder")[-len(shapes) :]
    sizes = [
        (size.node, wanted)
        for node, shape in zip(nodes, shapes, strict=True)
        for size, wanted in zip(getattr(node.meta.get("val"), "shape", ()), shape, strict=False)
        if isinstance(size, torch.SymInt)
    ]
    values = {size.expr: wanted for size, wanted in sizes if size.expr.is_Symbol}
    conditions = [
        *(sympy.Eq(size.expr, wanted) for size, wanted in sizes),
        *(symbol <= program.range_constraints[symbol].upper for symbol in values),
        *guards_of(sizes[0][0].shape_env, of_rules=True),
    ]
    return all(each.subs(values) is not sympy.false for each in conditions)


def _trace(
    module: torch.nn.Module,
    given: Any,
    shapes: Any,
    strict: bool | None,
    stands_in: bool,
    stops_early: bool = False,
) -> _Trace:
    """With `stops_early`, the error for a size that the model fixes does not say which it is."""
    args, kwargs = given
    tracer, asked = CheckedTracer(module, given, stands_in), Questions()

    def export(strict: bool) -> ExportedProgram:
        with stopping_at_fixed_sizes(lambda: stops_early and not tracer.is_repeating):
            return export_internals.export(module, args, kwargs, shapes, strict)

    def plainly() -> ExportedProgram:
        nonlocal asked
        with (
            noting_questions() as asked,
            keeping_sizes_symbolic(set_data),
            NotingContiguous() as noted,
        ):
            program = export(strict=False)
        replace_stand_ins(program.graph_module)
        noted.note_in(program)
        program.graph_module.meta[COMPARES_SIZES] = asked.compare_sizes()
        return program

    def strictly() -> ExportedProgram:
        with noting_questions() as questions:
            program = export(strict=True)
        program.graph_module.meta[COMPARES_SIZES] = questions.compare_sizes()
        return program

    def with_dynamo() -> Any:
        """Only Dynamo follows a size through `len`, `int` and `math`, and takes `x[:tensor]`."""
        with without_guard_log(), _unless_untraceable():
            return (tracer.strict(strictly), None) if strict is None else None

    found: _Trace
    if strict:
        with _unless_untraceable():
            tracer.plain(plainly)  # Dynamo's trace does not show what a call changes.
        found = tracer.strict(strictly), None
    else:
        try:
            program = tracer.plain(plainly)
        except (UserError, GuardOnDataDependentSymNode):
            if not (found := with_dynamo()):
                raise
        else:
            found = (asked.has_fixed and with_dynamo()) or (program, asked.conditions)
    note_training(found[0], module)
    refuse_memory_of_sizes(found[0], module, given)
    return found


@contextlib.contextmanager
def _unless_untraceable() -> Iterator[None]:
    """Suppresses a tracer's errors, since the other tracer may succeed, except `Untraceable`."""
    try:
        yield
    except Untraceable:
        raise
    except Exception:
        pass
