"""What Kiln tries when a module does not export: Dynamo, and then TorchScript."""

from __future__ import annotations

import contextlib
import re
import traceback
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._common.input import Input
from .._common.source_files import is_the_models
from .._core import InputError, InternalError, PlatformError, Unsupported
from .._model_state.snapshot import Snapshot
from .._pytorch import jit
from .._pytorch.export_internals import FIXED_AT, UserError, is_constraint_violation
from .._pytorch.internals import HOOK_TABLES, pytree
from .._pytorch.quiet import quietly
from .._runtime.compare import are_alike, call_apart, cloned, same_draws
from .._tracing.checked_tracer import keeping_attributes
from .._tracing.export_module import export_module
from .._tracing.later_calls import differences
from .._tracing.untraceable import Untraceable
from ..logging import _logger
from .torchscript.reader import export_script

_MIN, _OPT, _MAX = range(3)


class NoSingleGraph(Unsupported):
    """No tracer makes one graph of the model. The message is a clause that says why, and where."""


def export_in_any_way(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], strict: bool | None
) -> ExportedProgram:
    """As `export_module`, for callers that have no use for graph breaks."""
    try:
        return export_module(module, args, kwargs, strict=strict)
    except Exception as error:
        try:
            return export_otherwise(module, args, kwargs, error, may_refuse_calls=True)
        except NoSingleGraph as reason:
            raise Unsupported(f"the model cannot be one graph, because {reason}") from None


def export_otherwise(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    error: Exception,
    *,
    may_refuse_calls: bool,
) -> ExportedProgram:
    """Follows an `export_module` that raised `error`.

    `may_refuse_calls` accepts a program that lacks one side of a branch on data.

    Raises:
        NoSingleGraph: The other ways fail too.
        Exception: The model's own error, if it does not take these inputs in eager either.
    """
    if isinstance(error, InputError | InternalError | PlatformError | torch.OutOfMemoryError):
        raise error
    _logger.debug("The model does not export", exc_info=error)
    failure = NoSingleGraph(_reason(module, error))
    if isinstance(error, Untraceable):
        raise failure from None

    given = examples_for(module, (args, kwargs))
    is_about_data = isinstance(error, GuardOnDataDependentSymNode)
    try:
        is_pure = _call_eagerly(module, given)
    except Exception as own_error:
        if is_about_data and has_random_integers((args, kwargs)):
            raise failure from None  # They may be no valid lengths or indices.
        raise own_error from None
    if is_constraint_violation(error):
        require_other_sizes(module, (args, kwargs))

    if not (is_about_data or isinstance(error, UserError)):  # Otherwise Dynamo has been tried.
        with contextlib.suppress(Exception):
            return export_module(module, args, kwargs, strict=True)
    has_hooks = any(getattr(x, name) for x in module.modules() for name in HOOK_TABLES)
    if is_pure and not has_hooks and not Snapshot(module).is_named("is_scripting"):
        try:
            with Snapshot(module).restoring(), quietly():
                script: Any = jit.script(module)
            program = export_script(script, args, kwargs, may_refuse_calls=may_refuse_calls)
            if _agrees(program, module, given):
                return program
        except Exception as script_error:
            _logger.debug("The model does not export as TorchScript", exc_info=script_error)
    raise failure from None


def why_no_trace(module: torch.nn.Module, given: Any, error: Exception) -> str | None:
    """Why an export raised `error`, as a clause. None if the model fails in eager too."""
    if not isinstance(error, GuardOnDataDependentSymNode):
        try:
            _call_eagerly(module, examples_for(module, given))
        except Exception:
            return None
    return _reason(module, error)


def examples_for(module: torch.nn.Module, given: Any, bound: int = _OPT) -> Any:
    """Copies of the inputs, with a random tensor for each `Input`, beside the model's weights."""
    tensors = *module.parameters(), *module.buffers(), *pytree.tree_leaves(given)
    devices = [x.device for x in tensors if torch.is_tensor(x) and x.dim()]
    device = min(devices, key=lambda each: each.type == "cpu", default=None)
    is_held = any(torch.is_tensor(x) and x.device == device for x in pytree.tree_leaves(given))

    def example(leaf: Any) -> Any:
        if isinstance(leaf, Input):
            return leaf._random(leaf._bounds()[bound]).to(device)
        return leaf.to(device) if torch.is_tensor(leaf) and not is_held else leaf

    return cloned(pytree.tree_map(example, given))


def has_random_integers(given: Any) -> bool:
    dtypes = (x._torch_dtype() for x in pytree.tree_leaves(given) if isinstance(x, Input))
    return any(each and not each.is_floating_point for each in dtypes)


@torch.no_grad()
def _call_eagerly(module: torch.nn.Module, given: Any) -> bool:
    """Returns whether the call left the Python objects as they were. It is undone in any case."""
    args, kwargs = cloned(given)
    roots = dict(args=args, kwargs=kwargs)
    with same_draws(), keeping_attributes(module, roots=roots):
        before = Snapshot(module, roots)
        module(*args, **kwargs)
        return not differences(before, Snapshot(module, roots), lambda a, b: a is b)


def require_other_sizes(module: torch.nn.Module, given: Any) -> None:
    """Raises if the model takes neither end of the range. The range is then the mistake."""
    specs = [x._bounds() for x in pytree.tree_leaves(given) if isinstance(x, Input)]
    problem = None
    for bound in (k for k in (_MIN, _MAX) if any(x[k] != x[_OPT] for x in specs)):
        try:
            _call_eagerly(module, examples_for(module, given, bound))
            return
        except torch.OutOfMemoryError:
            return
        except Exception as error:
            shapes = ", ".join(str(x[bound]) for x in specs)
            problem = f"For {shapes} it fails at {_line_of(module, error)}: {_summary(error)}"
    if problem:
        raise InputError(
            f"the model does not take the ends of its inputs' ranges. {problem}"
        ) from None


@torch.no_grad()
def _agrees(program: ExportedProgram, module: torch.nn.Module, given: Any) -> bool:
    """A model may do something else when it is scripted, as torchvision's detectors do."""
    results = []
    for each in module, program.module(check_guards=False):
        with same_draws(), keeping_attributes(module):
            results.append(call_apart(each, *given))
    is_nested_alike = pytree.tree_structure(results[0]) == pytree.tree_structure(results[1])
    return is_nested_alike and are_alike(results[1], results[0], module)


def _reason(module: torch.nn.Module, error: Exception) -> str:
    if isinstance(error, Untraceable):
        return str(error)
    line = _line_of(module, error)
    if isinstance(error, GuardOnDataDependentSymNode):
        return f"its Python code needs a value that depends on tensor data at {line}."
    if is_constraint_violation(error):
        return f"it fixes or bounds a size that is to vary at {line}."
    return f"it cannot be traced at {line}: {_summary(error)}"


def _line_of(module: torch.nn.Module, error: Exception) -> str:
    """The model's innermost line that led to the error, or else the start of its `forward`."""
    if line := getattr(error, FIXED_AT, None):
        return str(line)
    in_dynamo: Any = getattr(error, "real_stack", None) or ()
    frames = [*traceback.extract_tb(error.__traceback__), *in_dynamo]
    # The first frames may be those of the caller of `compile`.
    while frames and is_the_models(frames[0].filename):
        del frames[0]
    if own := [each for each in frames if is_the_models(each.filename)]:
        return f"{own[-1].filename}:{own[-1].lineno}"
    code = getattr(module.forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown line"


def _summary(error: Exception) -> str:
    """The first sentence. What follows is advice for those who call `torch.export` themselves."""
    first = re.split(r"\n|(?<=[a-z)])\. ", str(error).strip(), maxsplit=1)[0]
    return f"{first[:200].rstrip('.') or type(error).__name__}."
