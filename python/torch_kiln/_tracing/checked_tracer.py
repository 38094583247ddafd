"""Checks a trace for side effects: `torch.export` records tensor ops, and drops all else.

Snapshots from before and after the traced call show what it changed. A tensor that it reads and
then replaces becomes state of the engine. If anything else differs, the model is called again
within the same trace. That shows whether the change is harmless: a table filled on first use, or a
log that nothing reads. Other changes are refused. The model is always restored afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import io
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils.weak import WeakIdKeyDictionary

from .._graph.argument_edits import EDITS, Edit
from .._graph.signature import KEY_ORDER, has_keys
from .._model_state.places import Place
from .._model_state.snapshot import Snapshot
from .._pytorch.export_internals import (
    UserError,
    is_constraint_violation,
    replacing_interpreter_run,
    without_assignment_tracking,
)
from .._pytorch.internals import GLOBAL_HOOKS, HOOK_TABLES, memory_of, pytree
from .._pytorch.sizes_as_ints import sizes_as_ints
from .._pytorch.symbolic_builtins import SymbolicBuiltins
from .._runtime.compare import cloned
from .._runtime.derived_tensors import NUMBERS, numbers_of_layers
from .._runtime.module import CompiledModule
from .._runtime.objects import opened
from .later_calls import Call, Unread, differences, examine
from .seeds import SeededDraws, python_generators
from .untraceable import Untraceable, refusal
from .value_numbering import layout_of

# In a program's metadata: the paths of the tensors that the model replaces and an engine writes.
ASSIGNED = "kiln_assigned"
# And whether a first call leaves something in the model that the trace has not.
FILLS_TABLES = "kiln_fills_tables"

Export = Callable[[], ExportedProgram]

# The tensors that were made to hold a model's state, and that nothing else refers to.
_state_tensors = WeakIdKeyDictionary()


class _TraceAgain(BaseException):
    """Ends a trace that has served its purpose. The model's handlers must not catch it."""


class CheckedTracer:
    """Exports a model, and raises `Untraceable` if the program would not do what the model does.

    `stands_in` means that the engine takes the model's place, so that users still read the model's
    attributes. A call may then leave no record in them.
    """

    def __init__(self, model: nn.Module, given: Any, stands_in: bool) -> None:
        self._model, self._given, self._stands_in = model, given, stands_in
        # The paths of the state tensors, and of those that have been cloned for the engine.
        self._assigned: list[str] = []
        self._owned: list[str] = []
        self._edits: list[Edit] = []
        self._is_examined = self._has_key_order = self._has_seeds = self._fills_tables = False
        # Whether the model is being called again, only to be examined.
        self.is_repeating = False
        self._call: Call | None = None
        self._builtins = SymbolicBuiltins(model, _TraceAgain)

    def plain(self, export: Export) -> ExportedProgram:
        """Traces without Dynamo."""
        while True:
            with Snapshot(self._model).restoring() as outer, contextlib.suppress(_TraceAgain):
                with self._builtins.standing_in(_is_final), self._watching(outer):
                    return self._with_findings(export())
            self._give_state_own_tensors()

    def strict(self, export: Export) -> ExportedProgram:
        """Traces with Dynamo, after `plain` has been tried."""
        program = None
        if not self._is_examined:
            program = self._with_dynamo(export)  # If this fails too, the model need not run.
            self._examine_in_eager()
        if self._has_seeds:
            raise Untraceable("the model sets a seed, which Dynamo's trace would forget")
        if self._edits:
            raise Untraceable(
                "the model changes a list or a dict among its arguments, which Dynamo's trace "
                "would forget"
            )
        if program is None or self._assigned:
            program = self._with_dynamo(export)
        return self._with_findings(program)

    def _with_dynamo(self, export: Export) -> ExportedProgram:
        with Snapshot(self._model).restoring() as outer:
            places = [outer.places[path] for path in self._assigned]
            if outside := [each.path for each in places if each.is_outside]:
                raise Untraceable(f"the model assigns to {outside[0]}, which Dynamo would forget")
            if places:
                self._model.register_forward_hook(_writing_back(places))
            return export()

    def _with_findings(self, program: ExportedProgram) -> ExportedProgram:
        program.graph_module.meta |= {
            ASSIGNED: self._assigned,
            EDITS: self._edits,
            FILLS_TABLES: self._fills_tables,
            KEY_ORDER: self._has_key_order,
            NUMBERS: numbers_of_layers(self._model),
        }
        return program

    @contextlib.contextmanager
    def _watching(self, outer: Snapshot) -> Iterator[None]:
        """Prepares the model for a checked trace. Restoring the snapshot `outer` undoes that."""
        for place in outer.places.values():
            if _has_hidden_state(place.value):
                place.set(Unread(place.path))
        for table in GLOBAL_HOOKS:
            table.update({key: functools.partial(_on_layers, x) for key, x in table.items()})
        generators = (x.value for x in outer.places.values() if type(x.value) is torch.Generator)
        self._draws, self._call = SeededDraws(generators), None
        with (
            self._draws.watching(),
            _around_call(self._model, self._begin, self._end) as self._run,
            without_assignment_tracking(),
            sizes_as_ints(place.value for place in outer.places.values()),
        ):
            yield

    def _begin(self, args: Any, kwargs: Any) -> None:
        if self._call is None:
            self._generators = python_generators()
            self._call = Call(self._model, args, kwargs)
            self._is_first = True

    def _end(self, result: Any) -> Any:
        if (call := self._call) is None:
            return result
        # An object that was there before the call has an identity that a copy would lose.
        result = opened(result, [id(place.value) for place in call.before.places.values()])
        if not self._is_first:
            return result
        self._is_first = False
        self._has_seeds = self._draws.count > 0
        result = call.end(result)
        self._assigned, self._edits = list(call.assigned), call.edits
        self._fills_tables = bool(call.changed)
        if self._is_examined:
            return result
        if self._assigned != self._owned:
            raise _TraceAgain
        has_drawn = python_generators() != self._generators
        is_keyed = has_keys(self._model, *call.arguments())
        if call.changed or has_drawn or is_keyed or self._has_seeds:
            self.is_repeating = True
            try:
                self._has_key_order = examine(call, self._run, self._stands_in, has_drawn, is_keyed)
            finally:
                self.is_repeating = False
            self._is_examined = True
            raise _TraceAgain
        self._is_examined = True
        return result

    def _give_state_own_tensors(self) -> None:
        """Clones the state, which an engine writes in place but may be an earlier input."""
        self._owned = self._assigned
        if not self._assigned:
            return
        snapshot = Snapshot(self._model)
        uses = [memory_of(x) for x in snapshot.tensors.values() if x.layout == torch.strided]
        for path in self._assigned:
            tensor = snapshot.tensors[path]
            if tensor not in _state_tensors or uses.count(memory_of(tensor)) > 1:
                with torch.inference_mode(False):
                    snapshot.places[path].set(own := tensor.detach().clone())
                _state_tensors[own] = None

    def _examine_in_eager(self) -> None:
        """Checks a model that only Dynamo can trace by calling it, which allows fewer changes."""
        args, kwargs = cloned(self._given)
        roots = dict(args=args, kwargs=kwargs)
        with keeping_attributes(self._model), SeededDraws([]).watching():
            seed, before = torch.initial_seed(), Snapshot(self._model, roots)
            with contextlib.suppress(Exception):  # The examples may be random.
                self._model(*args, **kwargs)
            self._has_seeds, after = torch.initial_seed() != seed, Snapshot(self._model, roots)
        self._assigned = []
        for path in differences(before, after, lambda a, b: a is b):
            old, new = before.tensors.get(path), after.tensors.get(path)
            is_alike = old is not None and new is not None and layout_of(old) == layout_of(new)
            if not is_alike or next(reversed([*before.places[path].chain()])).holder is roots:
                raise refusal(f"the model sets {path}, which Dynamo's trace would forget.")
            self._assigned.append(path)
        self._is_examined = True
        self._has_key_order = has_keys(self._model, *self._given)
        self._give_state_own_tensors()


def _is_final(error: Exception) -> bool:
    """Whether plain numbers in the place of symbols would not help."""
    return isinstance(error, Untraceable) or (
        isinstance(error, UserError) and is_constraint_violation(error)
    )


def paths_of_state(
    model: nn.Module, program: ExportedProgram, module: CompiledModule
) -> dict[str, tuple[str, bool]]:
    """Finds the module's state in the model, in the form that `CompiledModule._follow` takes."""
    if not (state := module._state()):
        return {}
    held = {**program.constants, **program.state_dict}
    assigned, paths = program.graph_module.meta[ASSIGNED], {}
    for path, tensor in reversed(Snapshot(model).tensors.items()):
        paths[id(tensor)] = path, path in assigned
    return {own: paths[id(held[x])] for x, own in state.items() if id(held.get(x)) in paths}


@contextlib.contextmanager
def keeping_attributes(
    model: nn.Module, only: Sequence[str] | None = None, roots: Any = None
) -> Iterator[None]:
    """Undoes all that real calls do to the model, but for writes to its parameters.

    With `only`, it undoes the writes to tensors and the assignments at those paths. `roots` are
    further objects to restore, by name.
    """
    snapshot = Snapshot(model, roots)
    with snapshot.restoring() if only is None else contextlib.nullcontext():
        tensors = (x for x in snapshot.tensors.values() if type(x) is torch.Tensor)
        saved = [(x, x.clone()) for x in tensors if x.layout == torch.strided and not x.is_meta]
        try:
            yield
        finally:
            for path in only or ():
                snapshot.places[path].set(snapshot.tensors[path])
            for tensor, before in saved:
                if not torch.equal(tensor, before):
                    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                        tensor.copy_(before)


@contextlib.contextmanager
def _around_call(
    model: nn.Module, begin: Callable[[Any, Any], None], end: Callable[[Any], Any]
) -> Iterator[Callable[..., Any]]:
    """Calls `begin` and `end` around export's call of the model. Yields a way to call it again."""
    if not isinstance(model, fx.GraphModule):
        with (
            model.register_forward_pre_hook(
                lambda _, *given: begin(*given), prepend=True, with_kwargs=True
            ),
            model.register_forward_hook(lambda _, __, result: end(result)),
        ):
            yield model
        return

    # Export interprets a graph module instead of calling it.
    for hook in (x for name in HOOK_TABLES for x in getattr(model, name).values()):
        if not getattr(hook, "__module__", "").startswith("torch."):
            raise Untraceable(
                "torch.export skips the hooks of a GraphModule. Put it inside another module."
            )
    interpret = fx.Interpreter.run

    def run(interpreter: fx.Interpreter, *args: Any, **options: Any) -> Any:
        if interpreter.module is not model:
            return interpret(interpreter, *args, **options)
        begin(args, {})
        return end(interpret(interpreter, *args, **options))

    with replacing_interpreter_run(run):
        yield lambda *args: fx.Interpreter(model).run(*args)


def _on_layers(hook: Callable[..., Any], module: nn.Module, *rest: Any) -> Any:
    """Calls a global hook, except for the wrappers that export and Kiln put around the model."""
    is_wrapper = type(module).__module__.startswith(("torch.export.", "torch_kiln."))
    return None if is_wrapper else hook(module, *rest)


def _has_hidden_state(value: Any) -> bool:
    """Whether it is an iterator or a random generator, whose state a snapshot cannot restore."""
    kind = type(value)
    is_iterator = hasattr(kind, "__next__") and not (
        kind.__dictoffset__ or issubclass(kind, io.IOBase)
    )
    is_generator = issubclass(kind, random.Random) or str(kind.__module__).startswith(
        "numpy.random"
    )
    return is_iterator or is_generator


def _writing_back(places: Sequence[Place]) -> Callable[..., Any]:
    """A hook that Dynamo can trace, which copies each assigned tensor into the one it replaced."""
    olds = [place.value for place in places]
    chains = [list(place.chain())[::-1] for place in places]
    routes = [(x[0].owner, [(step.owner is not None, step.key) for step in x]) for x in chains]

    def hook(module: nn.Module, args: Any, result: Any) -> Any:
        news = []
        for value, steps in routes:
            for is_attribute, key in steps:
                value = getattr(value, key) if is_attribute else value[key]
            news.append(value.clone())
        result = pytree.tree_map_only(torch.Tensor, torch.clone, result)
        for old, new in zip(olds, news, strict=True):
            old.copy_(new)
        return result

    return hook
