"""Finds out, within one trace, whether what a call of a model has changed affects later calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from .._common.source_files import is_the_models, line_of
from .._graph.argument_edits import Editing
from .._model_state.places import MISSING, Place
from .._model_state.snapshot import Snapshot, is_users_hook
from .._pytorch.internals import GLOBAL_HOOKS, HOOK_TABLES, pytree, untraced
from .._runtime.compare import cloned
from ..logging import _warn_once
from .ignored_draws import extreme_draws, withholding_draws
from .seeds import python_generators
from .untraceable import STATE_ADVICE, refusal
from .value_numbering import Trace, Values, layout_of

Run = Callable[..., Any]

# If a model looks at the numbers that it draws in Python, this many calls show whether they matter.
_CALLS_WITH_PYTHON_DRAWS = 8
_RECORD_ADVICE = "An engine runs no Python. Return the value from `forward` instead."


class Unread:
    """Replaces a value such as a log, which the model may add to but must not read."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _grow(self, *_: Any) -> Unread:
        return self

    def _take(self, *_: Any) -> None:
        pass

    def _refuse(self, *_: Any) -> NoReturn:
        raise refusal(
            f"the model's result depends on its earlier calls, which change {self._path}. "
            f"It is read at {line_of(sys._getframe())}."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    __add__ = __radd__ = __sub__ = _grow
    __setitem__ = add = append = extend = _take
    __bool__ = __eq__ = __ne__ = __hash__ = __next__ = __iter__ = _refuse  # type: ignore[assignment]


def differences(before: Snapshot, after: Snapshot, is_same: Callable[..., bool]) -> list[str]:
    """The paths of the places that differ. `is_same` compares two tensors."""
    old, new = before.descriptions, after.descriptions
    return [
        path
        for path in old | new
        if old.get(path, MISSING) != new.get(path, MISSING)
        or (path in before.tensors and not is_same(before.tensors[path], after.tensors[path]))
    ]


class Call:
    """One call of a model within a trace. Create it before the call, and `end` it afterwards."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.model, self._trace = model, Trace()
        self._start = len(self._trace.graph.nodes)
        self._inputs, self._structure = pytree.tree_flatten((args, kwargs))
        self.given, self._editing = (args, kwargs), Editing(args, kwargs)
        names = [*_positional_names(model), *map("args[{}]".format, range(len(args)))]
        named = dict(zip(names, args, strict=False)) | kwargs
        self._roots = {f"its argument {name}": value for name, value in named.items()}
        with untraced():
            self.before = Snapshot(model, self._roots)

    def arguments(self) -> Any:
        """The arguments as they were passed, in new containers."""
        return self._structure.unflatten(self._inputs)

    def is_argument(self, path: str) -> bool:
        return path.startswith("its argument ")

    def end(self, result: Any, state: Collection[str] | None = None) -> Any:
        """Turns assignments to state into writes, and gives the result that goes with them.

        `state` has the paths of the state, if an earlier call has shown them.
        """
        result, self.edits = self._editing.undo(result)
        with untraced():
            self.after = Snapshot(self.model, self._roots)
            self.changed = differences(self.before, self.after, self._trace.is_same)
            alike = list(filter(self._could_be_state, self.changed))
            if state is None:
                state = self._find_state(alike, result) if alike else []
            self.assigned = [path for path in alike if path in state]
        if self.assigned:
            # The result, or a new value, may be a view of an old one.
            result = cloned(result)
            news = [self.after.tensors[path].clone() for path in self.assigned]
            for path, new in zip(self.assigned, news, strict=True):
                self.before.tensors[path].copy_(new)
                self.after.places[path].set(self.before.tensors[path])
            self.changed = [path for path in self.changed if path not in self.assigned]
        self._result = result
        return result

    def _could_be_state(self, path: str) -> bool:
        old, new = self.before.tensors.get(path), self.after.tensors.get(path)
        if old is None or new is None or self.is_argument(path):
            return False
        place = self.before.places[path]
        is_parameter = place.holder is getattr(place.owner, "_parameters", None)
        return layout_of(old) == layout_of(new) and not is_parameter

    def _find_state(self, alike: Sequence[str], result: Any) -> list[str]:
        trace, olds, news = self._trace, self.before.tensors, self.after.tensors
        values = Values(trace, self._start, self._inputs)
        kept = [*pytree.tree_leaves(result), *(news[path] for path in alike)]
        read = trace.memory_read() | set(map(trace.memory, kept))
        state = [
            path
            for path in alike
            if trace.memory(olds[path]) in read
            or (id(olds[path]) in self.before.weights and values.varies(news[path]))
        ]
        # The last item of a queue is never read, but is state since it takes over a state tensor.
        moved = {trace.memory(olds[path]) for path in state}
        return [path for path in alike if path in state or trace.memory(news[path]) in moved]

    def measure(self, inputs: Sequence[Any] | None = None) -> None:
        """Records what the call computed and left in the model, before another begins."""
        with untraced():
            values = Values(self._trace, self._start, inputs or self._inputs)
            self.outcome = _numbered(self._result, values), values.effects
            left = Snapshot(self.model)
            self.places = left.places
            numbers = {path: values.of(x) for path, x in left.tensors.items()}
            self.state = left.descriptions | numbers
            self.varying = [
                path
                for path in self.changed
                if path in left.places and values.varies(left.places[path].value)
            ]

    def again(self, run: Run, reorder: bool = False) -> Call:
        """Calls the model again, with copies of the inputs."""
        inputs = cloned(self._inputs)
        args, kwargs = self._structure.unflatten(inputs)
        if reorder:
            args, kwargs = _reordered((args, kwargs))
        call = Call(self.model, args, kwargs)
        call.end(run(*args, **kwargs), self.assigned)
        call.measure(inputs)
        return call


def _numbered(value: Any, values: Values) -> Any:
    """A value that is equal for equal results, whatever the order of the keys in their dicts."""
    if type(value) is dict:
        return {key: _numbered(item, values) for key, item in value.items()}
    leaves, structure = pytree.tree_flatten(value, is_leaf=lambda x: type(x) is dict)
    return structure, [_numbered(x, values) if type(x) is dict else values.of(x) for x in leaves]


def examine(first: Call, run: Run, stands_in: bool, has_drawn: bool, is_keyed: bool) -> bool:
    """Raises `Untraceable` unless later calls compute what `first` did.

    Returns whether the result depends on the order of the keys in the arguments.
    """
    first.measure()

    def refuse(problem: str, paths: Sequence[str], advice: str) -> NoReturn:
        known = first.before.places | first.after.places
        paths = _outermost(first, [path for path in paths if path in known] or paths)
        listed, line = ", ".join(paths[:5]), _find_write(first, run, paths[0])
        raise refusal(f"{problem} {listed} at {line}.", advice) from None

    if arguments := list(filter(first.is_argument, first.changed)):
        refuse("the model changes", arguments, "Return the new values, or write into the tensors.")
    if first.changed or has_drawn or not is_keyed:
        depends = "the model's result depends on its earlier calls, which set"
        last = _repeat_without_draws(first, run) if has_drawn and not first.changed else None
        last = last or (_repeat_with_draws(first, run) if has_drawn else _repeat(first, run, 1))
        if last is None and (has_drawn or not first.changed):
            raise refusal(
                "the model draws other random numbers in each call, with `random`, `numpy.random` "
                "or a generator that a trace cannot follow.",
                "Draw them with PyTorch's default generator, or pass them in.",
            )
        if last is None:
            refuse(depends, first.changed, STATE_ADVICE)
        unsettled = _unequal(first.state, last.state)
        if unsettled and not _is_unread(first, last, run, unsettled):
            refuse(depends, unsettled, STATE_ADVICE)
        records = [*first.varying, *unsettled]
        outside = [x for x in first.varying if first.places[x].is_outside]
        hooked, is_scratch = _left_by_hooks(first, run, records)
        if hooked and not is_scratch:
            refuse("a hook sets", hooked, _RECORD_ADVICE)
        if lost := records if stands_in else [x for x in outside if not is_scratch]:
            refuse("each call of the model sets", lost, _RECORD_ADVICE)
        if first.varying and not is_scratch:
            _warn_once(f"Each call of the model sets {first.varying[0]}. An engine does not.")
    if not is_keyed:
        return False
    with contextlib.suppress(Exception):
        return first.again(run, reorder=True).outcome != first.outcome
    return True


def _repeat(first: Call, run: Run, count: int) -> Call | None:
    """Makes `count` more calls. Returns the last, or None if one differs from the first."""
    with contextlib.suppress(Exception):
        calls = [first.again(run) for _ in range(count)]
        if all(call.outcome == first.outcome for call in calls):
            return calls[-1]
    return None


def _repeat_with_draws(first: Call, run: Run) -> Call | None:
    for is_high in False, True:
        with extreme_draws(is_high):
            if _repeat(first, run, 1) is None:
                return None
    return _repeat(first, run, _CALLS_WITH_PYTHON_DRAWS - 2)


def _repeat_without_draws(first: Call, run: Run) -> Call | None:
    """Makes one more call, and returns it if it does the same without any random number."""
    generators = python_generators()
    with Snapshot(first.model).restoring(), withholding_draws() as uses:
        call = _repeat(first, run, 1)
    is_same = call is not None and not call.changed and python_generators() == generators
    return call if is_same and not uses else None


def _unequal(a: dict[str, Any], b: dict[str, Any]) -> list[str]:
    return [path for path in a | b if a.get(path, MISSING) != b.get(path, MISSING)]


def _outermost(call: Call, paths: Sequence[str], places: Any = None) -> list[str]:
    known = places or call.before.places | call.after.places

    def is_inside(path: str) -> bool:
        return any(x.path != path and x.path in paths for x in known[path].chain())

    return [path for path in paths if path not in known or not is_inside(path)]


def _is_unread(first: Call, last: Call, run: Run, unsettled: Sequence[str]) -> bool:
    """Whether the model never reads the places that change in every call, as with a log."""
    places = first.places | last.places
    hidden = _outermost(first, unsettled, places)
    if not places.keys() >= set(hidden):
        return False
    with Snapshot(first.model).restoring():
        for path in hidden:
            places[path].set(Unread(path))
        call = _repeat(first, run, 1)
    if call is None:
        return False
    others = _outermost(first, [*hidden, *_unequal(last.state, call.state)], places | call.places)
    return set(others) <= set(hidden)


def _left_by_hooks(first: Call, run: Run, records: Collection[str]) -> tuple[list[str], bool]:
    """Returns the paths that the user's hooks set, and whether the same call reads them."""
    tables = [*GLOBAL_HOOKS, *(vars(x)[k] for x in first.model.modules() for k in HOOK_TABLES)]
    if not any(map(is_users_hook, (hook for table in tables for hook in table.values()))):
        return [], False
    found: list[str] = []
    with Snapshot(first.model).restoring() as now:
        changed = (now.places[path] for path in first.changed if path in now.places)
        chosen = (x for x in changed if x.is_outside or x.path in records)
        watched = {each.path: each for place in chosen for each in place.chain()}.values()

        def hiding(hook: Run, *args: Any) -> Any:
            before = list(map(_glance, watched))
            result = hook(*args)
            for place, old in zip(watched, before, strict=True):
                if _glance(place)[1:] != old[1:]:
                    found.append(place.path)
                    place.set(Unread(place.path))
            return result

        if not watched:
            return [], False
        for table in tables:
            table.update({key: functools.partial(hiding, hook) for key, hook in table.items()})
        is_read = _repeat(first, run, 1) is None
    return list(dict.fromkeys(found)), is_read


def _glance(place: Place) -> tuple[Any, int, int]:
    """The value in a place, its id and its length. The last two show an assignment or an append."""
    value = place.get()
    is_container = isinstance(value, Collection) and not isinstance(value, torch.Tensor)
    return value, id(value), len(value) if is_container else 0


def _find_write(first: Call, run: Run, path: str) -> str:
    """Finds the source line at which the first call changes a place, or a container around it."""
    place = (first.before.places | first.after.places).get(path)
    places = list(place.chain()) if place else []
    first.before.restore()
    before, lines = list(map(_glance, places)), ["an unknown line"]

    class Found(BaseException):
        pass

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        if not is_the_models(frame.f_code.co_filename):
            return None
        if any(_glance(x)[1:] != old[1:] for x, old in zip(places, before, strict=True)):
            raise Found
        lines[0] = line_of(frame.f_back if event == "return" else frame)
        return watch

    debugger = sys.gettrace()
    sys.settrace(watch)
    try:
        with contextlib.suppress(Exception):
            run(*first.given[0], **first.given[1])
    except Found:
        return lines[0]
    finally:
        sys.settrace(debugger)
    return "an unknown line"


def _positional_names(model: nn.Module) -> Iterator[str]:
    with contextlib.suppress(ValueError, TypeError):
        parameters: Iterable[Any] = inspect.signature(model.forward).parameters.values()
        yield from (x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD)


def _reordered(value: Any) -> Any:
    """Reverses the keys of each dict and moves the middle one, so that none keeps its place."""
    if type(value) in (list, tuple):
        return type(value)(map(_reordered, value))
    if type(value) is not dict:
        return value
    keys = list(value)[::-1]
    if len(keys) % 2:
        keys.append(keys.pop(len(keys) // 2))
    return {key: _reordered(value[key]) for key in keys}
