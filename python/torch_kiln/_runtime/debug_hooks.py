"""Lets a `Debugger` observe the compiler, and leaves a reproducer after an internal error."""

from __future__ import annotations

import contextlib
import contextvars
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import fx

from .. import _core


class Observer(Protocol):
    def note_pass(self, moment: str, name: str, gm: fx.GraphModule) -> None:
        """Is called "before" and "after" each of the user's graph passes."""

    def note_module(self, module: Any) -> None:
        """Is called with each compiled module."""

    def note_build(
        self, graph: _core.Graph, options: dict[str, Any]
    ) -> Callable[[_core.Engine], Any]:
        """Is called before a build, and may change its options. The result is given the engine."""


active_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar(
    "observer", default=None
)


def note_pass(moment: str, name: str, gm: fx.GraphModule) -> None:
    if observer := active_observer.get():
        observer.note_pass(moment, name, gm)


def note_module(module: Any) -> None:
    if observer := active_observer.get():
        observer.note_module(module)


def build_observed(graph: _core.Graph, **options: Any) -> _core.Engine:
    """Builds an engine, and tells the active observer."""
    observer = active_observer.get()
    note_engine = observer.note_build(graph, options) if observer else None
    with leaving_reproducer(lambda: _building_script(graph, options)):
        engine = _core.Engine(graph, **options)
    if note_engine:
        note_engine(engine)
    return engine


@contextlib.contextmanager
def leaving_reproducer(make_script: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except _core.InternalError as error:
        handle, path = tempfile.mkstemp(prefix="kiln-fault-", suffix=".py")
        os.close(handle)
        Path(path).write_text(make_script(), encoding="utf-8")
        raise _core.InternalError(
            f"{error}\n  This is a fault in Kiln. Please report it with {path}, which repeats it "
            "and holds the model's structure but none of its weights."
        ) from None


def _building_script(graph: _core.Graph, options: Mapping[str, Any]) -> str:
    local = ("cache_dir", "library_dirs", "code")
    portable = {key: value for key, value in options.items() if key not in local}
    lines = "".join(f"    {json.dumps(line)},\n" for line in graph.text(False).splitlines())
    return (
        "from torch_kiln import _core\nfrom torch_kiln._runtime.engine import library_dirs\n\n"
        f"graph = _core.parse('\\n'.join([\n{lines}]))\n"
        f"_core.Engine(graph, library_dirs=library_dirs(), **{portable!r})\n"
    )
