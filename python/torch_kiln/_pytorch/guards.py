"""Finds the guards that a graph depends on.

A guard is a condition on sizes that tracing assumed. Those from the model's own branches must be
checked in each call. Most of those from PyTorch's shape rules need not be, since Kiln has its own
rules.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.functions import Mod, PythonMod

from .._common.source_files import is_pytorchs, is_the_models, line_of
from .._core import portable_source
from .size_expressions import as_python

# Where in PyTorch a guard is made. These files hold shape rules and decompositions.
_RULES = re.compile(
    r"/(_refs|_prims|_prims_common|_decomp|_subclasses|_dispatch)/|/_meta_registrations\.py"
)
# These call into C++, which has more such rules, but also makes plain numbers of arguments.
_CALLERS = re.compile(r"/(_ops|proxy_tensor|non_strict_utils|safeguard)\.py")
# What export puts in place of Python's `min` and `max`, which compare floats as the model would.
_EXTREME = ":_tensor_min_max"
# Here Dynamo follows the model's own branches.
_BRANCHES = re.compile(r"/_dynamo/(variables/|symbolic_convert\.py)")

# Conditions that the model depends on, although their guards were made in a shape rule.
_binding: weakref.WeakKeyDictionary[ShapeEnv, dict[Any, None]] = weakref.WeakKeyDictionary()
# The model's line that evaluated each condition.
_lines: weakref.WeakKeyDictionary[ShapeEnv, dict[Any, str]] = weakref.WeakKeyDictionary()


def guards_of(env: ShapeEnv, of_rules: bool) -> Iterator[sympy.Basic]:
    """Yields the guards that an engine must check.

    With `of_rules` they include those of PyTorch's shape rules, as is needed if Kiln used one of
    PyTorch's decompositions.
    """

    def counts(guard: sympy.Basic, path: str) -> bool:
        if _is_models(path):
            return True
        if _CALLERS.search(path) and isinstance(guard, sympy.Eq) and guard.rhs.is_number:
            # Rules for a GPU ask whether sizes are aligned.
            return of_rules or not ("/_ops.py" in path and _is_of_remainder(guard))
        if _RULES.search(path) or _CALLERS.search(path):
            return of_rules and not _only_excludes_tiny_sizes(guard)
        return not isinstance(guard, sympy.Ne) or guard.rhs not in (0, 1) or _is_of_remainder(guard)

    made = (x.expr for x in env.guards if counts(env.replace(x.expr), _path_of(x)))
    return (x for x in map(env.replace, [*made, *_binding.get(env, ())]) if x is not sympy.true)


def bind(env: ShapeEnv, conditions: Iterable[sympy.Basic]) -> None:
    """Adds conditions that engines must check, wherever they came from."""
    _binding.setdefault(env, {}).update(dict.fromkeys(conditions))


def describe_guard(env: ShapeEnv, guard: sympy.Basic, names: Mapping[Any, str]) -> str:
    """The guard as Python, with the symbols under these names, and the line that made it."""
    text = str(guard)
    with contextlib.suppress(Exception):  # PyTorch prints only some functions.
        text = as_python(guard, names).replace("torch.sym_", "")
    lines = (line for asked, line in _lines.get(env, {}).items() if env.replace(asked) == guard)
    return f"{text}, at {portable_source(line)}" if (line := next(lines, None)) else text


def _path_of(guard: Any) -> str:
    place = guard.sloc.framework_loc
    return f"{place.filename}:{place.name}" if hasattr(place, "filename") else str(place)


def _is_models(path: str) -> bool:
    return not is_pytorchs(path) or path.endswith(_EXTREME) or bool(_BRANCHES.search(path))


def _is_of_remainder(guard: sympy.Basic) -> bool:
    return any(isinstance(side, (Mod, PythonMod)) for side in guard.args)


def _only_excludes_tiny_sizes(guard: sympy.Basic) -> bool:
    """Whether it is one of the guards by which PyTorch sets sizes 0 and 1 aside."""
    if isinstance(guard, (sympy.And, sympy.Or)):
        return any(map(_only_excludes_tiny_sizes, guard.args))
    if isinstance(guard, (sympy.Ge, sympy.Gt, sympy.Le, sympy.Lt)) and not _is_of_remainder(guard):
        return bool(guard.lts in (0, 1, 2) or not guard.lts.is_number and not guard.gts.is_number)
    return isinstance(guard, sympy.Ne)


class TracingMode(TorchFunctionMode):
    """A mode that passes calls on. What an op asks of sizes below it is not the model's question.

    PyTorch places a guard at the innermost Python frame, which for a rule in C++ is the mode's.
    """

    def __enter__(self) -> Any:
        uninteresting_files().add(inspect.getfile(type(self)))
        return super().__enter__()


@dataclasses.dataclass
class Questions:
    """The conditions on sizes that the model's own code has evaluated during a trace."""

    conditions: list[sympy.Basic] = dataclasses.field(default_factory=list)
    # Whether it turned a size into a plain number, as `int` and `min` of floats do.
    has_fixed: bool = False

    def compare_sizes(self) -> bool:
        return any(len(each.free_symbols) > 1 for each in self.conditions)


@contextlib.contextmanager
def noting_questions() -> Iterator[Questions]:
    """Records the conditions on sizes that the model evaluates, and makes engines check them.

    PyTorch adds no guard for a condition that an earlier guard implies. That earlier one may be a
    shape rule's, which Kiln drops.
    """
    asked = Questions()
    decide, narrow = SymNode.guard_bool, ShapeEnv._refine_ranges

    def noted(condition: SymNode, *place: Any) -> bool:
        env, expr = condition.shape_env, condition.expr
        if _only_chooses_layout(env._get_user_frame(), condition):
            return bool(condition.hint)
        answer = bool(decide(condition, *place))
        if _is_models(path := _asker(env)):
            asked.has_fixed |= path.endswith(_EXTREME)
            asked.conditions.append(expr)
            if condition.hint is not None and env._maybe_evaluate_static(expr, axioms=()) is None:
                bind(env, [held := expr if answer else sympy.Not(expr)])
                _lines.setdefault(env, {}).setdefault(held, _models_line())
        return answer

    def noting_fixed(fix: Callable[..., Any]) -> Callable[..., Any]:
        def fixed(number: SymNode, *place: Any) -> Any:
            value = fix(number, *place)
            if number.hint is not None and not number.expr.is_number:
                path = _asker(number.shape_env)
                asked.has_fixed |= not is_pytorchs(path)
                if not (is_pytorchs(path) and _RULES.search(path)):
                    bind(number.shape_env, [sympy.Eq(number.expr, value)])
            return value

        return fixed

    def narrowed(env: Any, expr: Any) -> None:
        """A rule that wants `n - 1` to be 2 or more would have the program refuse an `n` of 2."""
        path = _asker(env)
        if not (is_pytorchs(path) and _RULES.search(path) and _only_excludes_tiny_sizes(expr)):
            narrow(env, expr)

    uninteresting_files().add(__file__)  # So guards are attributed to our caller.
    with (
        mock.patch.object(SymNode, "guard_bool", noted),
        mock.patch.object(SymNode, "guard_int", noting_fixed(SymNode.guard_int)),
        mock.patch.object(SymNode, "guard_float", noting_fixed(SymNode.guard_float)),
        mock.patch.object(ShapeEnv, "_refine_ranges", narrowed),
    ):
        yield asked


def _models_line() -> str:
    """Dynamo interprets the model, whose frames are then not on Python's stack."""
    frames = [x for x in TracingContext.extract_stack() if is_the_models(x.filename)]
    return (
        f"{frames[-1].filename}:{frames[-1].lineno}" if frames else line_of(inspect.currentframe())
    )


def _asker(env: Any) -> str:
    code = env._get_user_frame().f_code
    return f"{code.co_filename}:{code.co_name}"


def _only_chooses_layout(asker: FrameType, condition: SymNode) -> bool:
    """On a GPU, a resize lays few channels out differently. A guard would bound their number."""
    if "upsample" not in asker.f_code.co_name or condition.hint is None:
        return False
    channels, asked = asker.f_locals.get("n_channels"), condition.expr
    is_bound = getattr(asked, "rel_op", None) == "<"
    return is_bound and isinstance(channels, torch.SymInt) and asked.lhs == channels.node.expr


def recover_guards(program: ExportedProgram) -> None:
    """Completes what `guards_of` gives for a program that has been saved, or decomposed."""
    mode = detect_fake_mode(_examples(program.graph))
    if mode is None or (env := mode.shape_env) is None:
        return
    # A loaded program has its guards as text alone. Those that no rule makes again are the model's.
    if program._guards_code and not env.var_to_sources:
        with mode, enable_python_dispatcher(), env.ignore_fresh_unbacked_symbols():
            _apply_rules(program.graph)
        count, remade = len(env.guards), {x.expr.expand() for x in env.guards}
        _check_saved_guards(program)
        env.guards[count:] = [x for x in env.guards[count:] if x.expr.expand() not in remade]
    if program.dialect != "TRAINING":  # The graph holds the paths that its decompositions took.
        taken = (x.expr for x in env.guards if "_meta_registrations" not in _path_of(x))
        bind(env, (x for x in taken if not _only_excludes_tiny_sizes(x)))


def _examples(graph: fx.Graph) -> list[Any]:
    return [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]


def _apply_rules(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if isinstance(op := node.target, OpOverload) and torch.Tag.inplace_view not in op.tags:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta.get("val"))
            with contextlib.suppress(Exception):  # Its guards then count as the model's.
                tree_map_only(torch.Tensor, _extract_tensor_metadata, op(*args, **kwargs))


def _check_saved_guards(program: ExportedProgram) -> None:
    program = copy.copy(program)  # PyTorch checks guards only for a program that has examples.
    structure: Any = program.call_spec.in_spec
    program._example_inputs = structure.unflatten([0] * structure.num_leaves)
    module: Any = program.module()
    check = inspect.unwrap(module._guards_fn.forward)
    for name, pick in ("min", torch.sym_min), ("max", torch.sym_max):
        check.__globals__[name] = lambda *sizes, pick=pick: functools.reduce(pick, sizes)
    check(*_examples(module.graph))
