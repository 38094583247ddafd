"""Writes down what the compiler makes of a model."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import json
import os
import tempfile
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from logging import FileHandler
from pathlib import Path
from typing import Any

from torch import fx

from .. import _core, logging

_LEVELS = ("graphs", "debug", "info", "warning", "error", "internal_errors")
_active: contextvars.ContextVar[Debugger | None] = contextvars.ContextVar("debugger", default=None)


class Debugger(contextlib.ExitStack):
    """A context that logs at `log_level`, and gives each engine built in it a folder.

    The folder has the IR as lowered and after each pass, the steps, and on a GPU the kernels and
    the times of their rivals. The captures name your own graph passes. `save_engine_profile` times
    each compiled module on zeros. Torch-TensorRT's other arguments are accepted.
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
        self.callback(_active.reset, _active.set(self))
        logging._logger.info("Writing to %s", self.logging_dir)
        return self

    def _new_path(self, pattern: str) -> Path:
        paths = (self.logging_dir / pattern.replace("#", str(k)) for k in itertools.count())
        return next(each for each in paths if not each.exists())


def note_pass(moment: str, name: str, gm: fx.GraphModule) -> None:
    """`moment` is "before" or "after"."""
    if (debugger := _active.get()) and name in (debugger._captures[moment] or ()):
        _write(debugger._new_path(f"{moment}_{name}_#.txt"), str(gm.graph))


def note_module(module: Any) -> None:
    if (debugger := _active.get()) and debugger._saves_profiles:
        from .._graph.signature import Example
        from .profile import profile

        interface = module._interface
        examples = map(Example.make, interface.examples, interface.input_devices)
        measured = profile(module, *interface.signature.arrange(list(examples)))
        measured.save_trace(debugger._new_path("profile_#.json"))
        measured.save_html(debugger._new_path("profile_#.html"))


def build_observed(graph: _core.Graph, **options: Any) -> _core.Engine:
    """Builds an engine, and leaves a record for the active `Debugger` or of an internal error."""
    if debugger := _active.get():
        folder = debugger._new_path("engine_#")
        _write_passes(folder, graph, options)
        options["cache_reads"] = False  # So that there are times to show.
    with leaving_reproducer(lambda: _building_script(graph, options)):
        engine = _core.Engine(graph, **options)
    if debugger:
        # Kernels are tuned when the weights come.
        debugger.callback(_write_engine, folder, engine)
    return engine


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


@contextlib.contextmanager
def leaving_reproducer(make_script: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except _core.InternalError as error:
        handle, path = tempfile.mkstemp(prefix="kiln-fault-", suffix=".py")
        os.close(handle)
        _write(Path(path), make_script())
        raise _core.InternalError(
            f"{error}\n  This is a fault in Kiln. Please report it with {path}, which repeats it "
            "and holds the model's structure but none of its weights."
        ) from None


def _building_script(graph: _core.Graph, options: Mapping[str, Any]) -> str:
    local = ("cache_dir", "library_dirs", "code")
    portable = {key: value for key, value in options.items() if key not in local}
    lines = "".join(f"    {json.dumps(line)},\n" for line in graph.text(False).splitlines())
    return (
        "from torch_kiln import _core, _engine\n\n"
        f"graph = _core.parse('\\n'.join([\n{lines}]))\n"
        f"_core.Engine(graph, library_dirs=_engine.library_dirs(), **{portable!r})\n"
    )


def lowering_script(gm: fx.GraphModule) -> str:
    """A program that compiles the same calls, with every weight as an input."""
    from .._graph.signature import Example  # Imports sympy, which loading an engine does not need.

    inputs = []
    for node in gm.graph.find_nodes(op="placeholder"):
        example = Example.of(node.meta["val"])
        most = tuple(n * (1 + (axis in example.varying)) for axis, n in enumerate(example.sizes))
        shapes = f"min_shape={example.sizes}, opt_shape={example.sizes}, max_shape={most}"
        described = f"Input({shapes}, dtype={example.dtype})" if example.dtype else example.sizes[0]
        inputs.append(f"    {described},\n")
    forward = textwrap.indent(gm.graph.python_code("self").src, "    ")
    return (
        "from math import inf, nan\nimport math, torch\nfrom torch import device\n"
        "from torch_kiln import Input, compile\n\n"
        f"class Model(torch.nn.Module):\n{forward}\n"
        f"compile(Model(), device='cpu', inputs=[\n{''.join(inputs)}])\n"
    )
