"""Writes down what the compiler makes of a model."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Callable, Collection, Mapping
from logging import FileHandler
from pathlib import Path
from typing import Any

from torch import fx

from .. import _core, logging
from .._graph.signature import Example
from .._runtime.debug_hooks import active_observer
from .profile import profile

_LEVELS = ("graphs", "debug", "info", "warning", "error", "internal_errors")


class Debugger(contextlib.ExitStack):
    """A context that logs in detail, and writes down what the compiler makes of a model.

    Each engine that is built inside it gets a folder. That has the IR as lowered and after each
    pass, the engine's steps, and on a GPU its kernels and the times of the other candidates.

    Args:
        log_level: "graphs", "debug", "info", "warning", "error" or "internal_errors". The log also
            goes to `kiln.log`.
        capture_fx_graph_before: Names of your own graph passes. The graph before each is saved.
        capture_fx_graph_after: The same, for the graph after each.
        save_engine_profile: Profiles each compiled module on zeros, and saves a trace and a page.
        profile_format: Has no effect.
        engine_builder_monitor: Has no effect.
        logging_dir: Where to write. The default is a new temporary folder. The attribute of this
            name has the path.
        save_layer_info: Has no effect: the steps are always saved.
    """

    def __init__(
        self,
        log_level: str = "debug",
        capture_fx_graph_before: Collection[str] | None = None,
        capture_fx_graph_after: Collection[str] | None = None,
        save_engine_profile: bool = False,
        profile_format: str = "perfetto",
        engine_builder_monitor: bool = True,
        logging_dir: str | os.PathLike[str] | None = None,
        save_layer_info: bool = False,
    ) -> None:
        super().__init__()
        if log_level not in _LEVELS:
            raise ValueError(f"log_level must be one of {_LEVELS}, not {log_level!r}")
        self._level = getattr(logging, log_level + "s" * (log_level in ("warning", "error")))
        self._captures = {"before": capture_fx_graph_before, "after": capture_fx_graph_after}
        self._saves_profiles = save_engine_profile
        self.logging_dir = Path(logging_dir or tempfile.mkdtemp(prefix="kiln-debug-"))

    def __enter__(self) -> Debugger:
        self.logging_dir.mkdir(parents=True, exist_ok=True)
        self.enter_context(self._level())
        log = self.enter_context(
            contextlib.closing(FileHandler(self.logging_dir / "kiln.log", encoding="utf-8"))
        )
        logging._logger.addHandler(log)
        recorder = _Recorder(self.logging_dir, self._captures, self._saves_profiles, self)
        self.callback(active_observer.reset, active_observer.set(recorder))
        logging._logger.info("Writing to %s", self.logging_dir)
        return self


@dataclasses.dataclass
class _Recorder:
    """Writes the files of an active `Debugger`."""

    folder: Path
    # The names of the passes whose graphs are wanted, by "before" and "after".
    captures: Mapping[str, Collection[str] | None]
    saves_profiles: bool
    at_exit: contextlib.ExitStack

    def note_pass(self, moment: str, name: str, gm: fx.GraphModule) -> None:
        if name in (self.captures[moment] or ()):
            _write(self._new_path(f"{moment}_{name}_#.txt"), str(gm.graph))

    def note_module(self, module: Any) -> None:
        if self.saves_profiles:
            interface = module._interface
            examples = map(Example.make, interface.examples, interface.input_devices)
            measured = profile(module, *interface.signature.arrange(list(examples)))
            measured.save_trace(self._new_path("profile_#.json"))
            measured.save_html(self._new_path("profile_#.html"))

    def note_build(
        self, graph: _core.Graph, options: dict[str, Any]
    ) -> Callable[[_core.Engine], Any]:
        folder = self._new_path("engine_#")
        _write_passes(folder, graph, options)
        options["cache_reads"] = False  # So that there are times to show.
        # Kernels are tuned only when the weights are loaded, so the engine is described at exit.
        return lambda engine: self.at_exit.callback(_write_engine, folder, engine)

    def _new_path(self, pattern: str) -> Path:
        paths = (self.folder / pattern.replace("#", str(k)) for k in itertools.count())
        return next(each for each in paths if not each.exists())


def _write_engine(folder: Path, engine: _core.Engine) -> None:
    files = {"steps.txt": engine.describe(), "plan.txt": engine.listing()}
    code = engine.code()
    for name, text in (files | (code.notes if code else {})).items():
        _write(folder / name, text)


def _write_passes(folder: Path, graph: _core.Graph, options: Mapping[str, Any]) -> None:
    """Runs the passes apart from the build, so without their choices for one model of GPU."""
    _write(folder / "00-lowered.txt", graph.text())
    steps = itertools.count(1)
    with contextlib.suppress(_core.InternalError):  # The build reports it.
        _core.text.optimize(
            graph.text(),
            fused_attention=options["target"] == "cuda",
            lower_precision={"float16": "f16", "bfloat16": "bf16"}.get(options["precision"]),
            dump=lambda name, text: _write(folder / f"{next(steps):02}-{name}.txt", text),
        )


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
