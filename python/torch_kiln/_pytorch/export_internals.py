"""Private parts of `torch.export` and Dynamo. They take seconds to import."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.exc import Unsupported as TracerUnsupported
from torch._dynamo.exc import UserError, UserErrorType
from torch._guards import TracingContext
from torch._subclasses import fake_tensor
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.numbers import int_oo

from .quick_views import quick_views

__all__ = ["UserError", "int_oo"]


def is_constraint_violation(error: Exception) -> bool:
    """Whether export failed because the model fixes or bounds a size that was to vary."""
    if isinstance(error, UserError):
        return error.error_type is UserErrorType.CONSTRAINT_VIOLATION
    return "conflicts between user-specified ranges" in str(error)


def is_tracers_failure(error: Exception) -> bool:
    """Whether export failed for a limit of its own, and not because the model raised."""
    if str(error).startswith("Observed exception"):  # How Dynamo reports the model's.
        return False
    return isinstance(error, UserError | TracerUnsupported | GuardOnDataDependentSymNode)


@contextlib.contextmanager
def without_logs() -> Iterator[None]:
    """Keeps the shape rules from logging the errors that they also raise."""
    with mock.patch.object(fake_tensor.log, "disabled", True):
        yield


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

    with mock.patch.object(_trace, "make_constraints", with_each_once), quick_views():
        return torch.export.export(
            module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict
        )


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
