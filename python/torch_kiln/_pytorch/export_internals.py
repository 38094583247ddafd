"""Private parts of `torch.export` and Dynamo. They take seconds to import."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.exc import UserError, UserErrorType
from torch._dynamo.source import TensorProperty
from torch._guards import TracingContext
from torch.export import _trace
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import uninteresting_files
from torch.utils._sympy.numbers import int_oo

from .._common.source_files import is_the_models, line_of
from .detection import traceable_detectors
from .packed_sequences import without_batch_checks
from .quick_views import quick_views
from .quiet import quietly
from .sizes_from_data import answering_shape_rules, with_traceable_checks

__all__ = ["UserError", "int_oo"]

# An attribute of the error for a constraint violation: the model's line that caused it, or None.
FIXED_AT = "kiln_fixed_at"


def is_constraint_violation(error: Exception) -> bool:
    """Whether export failed because the model fixes or bounds a size that was to vary."""
    if isinstance(error, UserError):
        return error.error_type is UserErrorType.CONSTRAINT_VIOLATION
    return "conflicts between user-specified ranges" in str(error)


def export(
    module: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, strict: bool = False
) -> torch.export.ExportedProgram:
    """`torch.export.export`, also for dynamic shapes with keywords that go to `**kwargs`.

    PyTorch lists such a keyword twice among the arguments, by itself and in its dict, and then
    fails to match them with their shapes.
    """
    parameters = inspect.signature(module.forward).parameters.values()
    collector = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
    make_constraints = _trace.make_constraints

    def with_each_once(mode: Any, gm: Any, arguments: Any, shapes: Any, *rest: Any) -> Any:
        if isinstance(shapes, dict) and collector in shapes and arguments.keys() - shapes.keys():
            arguments = {name: each for name, each in arguments.items() if name != collector}
            by_name = shapes | shapes[collector]
            shapes = {name: by_name[name] for name in arguments}
        return make_constraints(mode, gm, arguments, shapes, *rest)

    with (
        mock.patch.object(_trace, "make_constraints", with_each_once),
        quietly(),
        quick_views(),
        _naming_the_fixing_line(),
        _without_guards_on_contiguity(),
        _without_guards_on_overlap(),
        answering_shape_rules(),
        with_traceable_checks(),
        without_batch_checks(),
        traceable_detectors(),
    ):
        program = torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict
        )
    # Its guards name such a keyword within the dict, where `program.module()` cannot find it.
    for name in kwargs.keys() - {each.name for each in parameters} if collector else ():
        inside, alone = f"L[{collector!r}][{name!r}]", f"L[{name!r}]"
        program._guards_code = [each.replace(inside, alone) for each in program._guards_code]
    return program


@contextlib.contextmanager
def _naming_the_fixing_line() -> Iterator[None]:
    """Export finds that a size was fixed only after the trace, when the model's line is gone."""
    lines: dict[bool, str] = {}
    evaluate = SymNode.evaluate

    def noting(node: SymNode, *args: Any, **kwargs: Any) -> Any:
        guards = node.shape_env.guards
        count = len(guards)
        value = evaluate(node, *args, **kwargs)
        if len(guards) > count:
            symbols = guards[-1].expr.free_symbols
            is_fixed = any(node.shape_env.replace(each).is_number for each in symbols)
            if is_fixed or is_the_models(node.shape_env._get_user_frame().f_code.co_filename):
                lines.setdefault(is_fixed, line_of(sys._getframe()))
        return value

    uninteresting_files().add(__file__)  # So guards are attributed to our caller.
    try:
        with mock.patch.object(SymNode, "evaluate", noting):
            yield
    except UserError as error:
        if is_constraint_violation(error):
            setattr(error, FIXED_AT, lines.get(True) or lines.get(False))
        raise


@contextlib.contextmanager
def stopping_at_fixed_sizes(is_on: Callable[[], bool]) -> Iterator[None]:
    """Raises as soon as an input's size is fixed. Export would first finish the whole trace."""
    evaluate = SymNode.evaluate

    def is_fixed_size(env: Any, symbol: Any) -> bool:
        source = next(iter(env.var_to_sources.get(symbol, ())), None)
        is_size = getattr(source, "prop", None) is TensorProperty.SIZE
        return is_size and bool(env.replace(symbol).is_number)

    def checked(node: SymNode, *args: Any, **kwargs: Any) -> Any:
        env: Any = node.shape_env
        count = len(env.guards)
        value = evaluate(node, *args, **kwargs)
        symbols = (symbol for guard in env.guards[count:] for symbol in guard.expr.free_symbols)
        if any(is_fixed_size(env, each) for each in symbols) and is_on():
            raise UserError(UserErrorType.CONSTRAINT_VIOLATION, "a size that is to vary is fixed")
        return value

    uninteresting_files().add(__file__)  # So guards are attributed to our caller.
    with mock.patch.object(SymNode, "evaluate", checked):
        yield


def _without_guards_on_contiguity() -> contextlib.AbstractContextManager[Any]:
    """Whether a slice such as `x[:h, :w]` is contiguous decides only the strides of examples."""
    check = torch._prims_common.check_contiguous_sizes_strides

    def unguarded(sizes: Any, strides: Any, *args: Any, **kwargs: Any) -> Any:
        envs = (n.node.shape_env for n in (*sizes, *strides) if isinstance(n, torch.SymInt))
        env = next(envs, None)
        with env.suppress_guards() if env else contextlib.nullcontext():
            return check(sizes, strides, *args, **kwargs)

    return mock.patch.object(torch._prims_common, "check_contiguous_sizes_strides", unguarded)


def _without_guards_on_overlap() -> contextlib.AbstractContextManager[Any]:
    """`copy_` asks whether its target is dense, only to refuse one that overlaps itself."""
    check = torch._debug_has_internal_overlap

    def unguarded(target: torch.Tensor) -> Any:
        env = getattr(getattr(target, "fake_mode", None), "shape_env", None)
        with env.suppress_guards() if env else contextlib.nullcontext():
            return check(target)

    return mock.patch.object(torch, "_debug_has_internal_overlap", unguarded)


def leaving_failed_frames_to_python(is_on: bool) -> contextlib.AbstractContextManager[Any]:
    """Under `torch.compile`, a function on which Dynamo itself fails then runs as it is."""
    patch: contextlib.AbstractContextManager[Any] = torch._dynamo.config.patch(
        suppress_errors=is_on
    )
    return patch


def without_guard_log() -> contextlib.AbstractContextManager[Any]:
    """Keeps Dynamo from logging the errors that it also raises."""
    return mock.patch.object(torch._guards.log, "disabled", True)


@contextlib.contextmanager
def without_assignment_tracking() -> Iterator[None]:
    """Turns off export's own handling of `self.x = y`.

    It covers only the root module's buffers, and overwrites a result that is such a buffer.
    """
    with (
        mock.patch("torch.export._trace.register_buffer_assignment_hook"),
        mock.patch("torch.export._trace._detect_attribute_assignment", contextlib.nullcontext),
    ):
        yield


def replacing_interpreter_run(run: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Puts `run` in the place of `fx.Interpreter.run`, by which export calls a graph module."""
    return mock.patch.object(fx.Interpreter, "run", run)


def through_aot_autograd(
    gm: fx.GraphModule,
    examples: Sequence[Any],
    forward: Callable[[fx.GraphModule, Sequence[Any], Sequence[int]], Callable[..., Any]],
    backward: Callable[[fx.GraphModule], Callable[..., Any]],
) -> Callable[..., Any]:
    """Has AOTAutograd split a graph, and compiles the two parts with these functions.

    `forward` is given its graph, example inputs, and the positions of the weights among them.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def compile_forward(plain: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        metadata = TracingContext.get().fw_metadata
        weights = metadata.static_input_indices if metadata else ()
        return make_boxed_func(forward(plain, inputs, weights))

    def compile_backward(plain: fx.GraphModule, _: Any) -> Any:
        return make_boxed_func(backward(plain))

    return aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward)(gm, examples)
