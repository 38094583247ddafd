"""Writes docs/api.md from the signatures and docstrings of Kiln's public names.

Signatures are read from the source, so that the page is the same with every Python and PyTorch.
"""

from __future__ import annotations

import ast
import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
# Each module, with the names that it offers besides those in its `__all__`.
MODULES = {
    "torch_kiln": "dump_build_info get_build_info",
    "torch_kiln.dynamo": "",
    "torch_kiln.dynamo.conversion": "",
    "torch_kiln.dynamo.conversion.plugins": "",
    "torch_kiln.dynamo.lowering": "",
    "torch_kiln.dynamo.lowering.passes._aten_lowering_pass": "",
    "torch_kiln.dynamo._engine_cache": "BaseEngineCache DiskEngineCache",
    "torch_kiln.dynamo.utils": "",
    "torch_kiln.ts": "",
    "torch_kiln.hf": "",
    "torch_kiln.kernels": "",
    "torch_kiln.runtime": "",
    "torch_kiln.distributed": "",
    "torch_kiln.ptq": "",
    "torch_kiln.logging": "",
    "torch_kiln.serving": "",
}
# Users get these as results, and never import them.
RESULTS = {
    "torch_kiln._tools.profile_report": "Profile Segment Step",
    "torch_kiln._tools.verify": "Verification",
    "torch_kiln._runtime.records": "Record",
}
# Values cannot have docstrings.
VALUES = {
    "ENABLED_FEATURES": "A named tuple that says which optional parts of Torch-TensorRT Kiln has.",
    "cmake_prefix_path": "The folder for `CMAKE_PREFIX_PATH`, in which CMake finds libkiln.",
    "DYNAMO_CONVERTERS": "The converters that have been registered, by op.",
    "ATOL": "The absolute tolerance of Torch-TensorRT's tests.",
    "RTOL": "The relative tolerance of Torch-TensorRT's tests.",
    "COSINE_THRESHOLD": "The least `cosine_similarity` that Torch-TensorRT's tests accept.",
}
_HEAD = """# Python API

<!-- `python scripts/api_page.py` writes this page. Edit the docstrings instead. -->

Start with [`compile`](#torch_kilncompile), [`Input`](#torch_kilninput),
[`save`](#torch_kilnsave) and [`load`](#torch_kilnload). [Usage](usage.md) shows them at work.

In the signatures, a `CompiledModule` is the `torch.fx.GraphModule` that `compile` returns. A `File`
is a path or a binary file object. `Weights` is a state dict or the path of a checkpoint. A `Pass`
is a function from a `GraphModule` and the settings to a `GraphModule`. `_Model` and `_Module` stand
for the argument's own type. The classes under [Results](#results) are returned, never imported."""


def _definition(value: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def _parameter(name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    typed = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{typed} = {ast.unparse(default)}" if default else typed


def _parameters(function: ast.FunctionDef) -> Iterator[str]:
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + list(given.defaults)
    for each, default in zip(given.args, defaults, strict=True):
        if each.arg not in ("self", "cls"):
            yield _parameter(each.arg, each.annotation, default)
    if given.vararg or given.kwonlyargs:
        yield f"*{given.vararg.arg if given.vararg else ''}"
    for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        yield _parameter(each.arg, each.annotation, default)
    if given.kwarg:
        yield f"**{given.kwarg.arg}"


def _constructor_parameters(kind: ast.ClassDef) -> Iterator[str]:
    for node in kind.body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            yield from _parameters(node)
            return
    for node in kind.body:  # The fields of a dataclass.
        if isinstance(node, ast.AnnAssign) and (name := ast.unparse(node.target)) == "_":
            yield "*"
        elif isinstance(node, ast.AnnAssign) and not name.startswith("_"):
            yield _parameter(name, node.annotation, node.value)


def _signature(name: str, value: Any) -> str:
    node = _definition(value)
    if isinstance(node, ast.ClassDef):
        start, parameters, end = f"class {name}(", list(_constructor_parameters(node)), ")"
    else:
        start, parameters = f"{name}(", list(_parameters(node))
        end = f") -> {ast.unparse(node.returns)}"
    text = start + ", ".join(parameters) + end
    if len(text) > 100:
        text = "\n".join([start, *(f"    {each}," for each in parameters), end])
    return f"```python\n{text}\n```"


def _markdown(name: str, value: Any) -> Iterator[str]:
    """The docstring, with a list for each section such as "Args:"."""
    # A dataclass without a docstring gets its signature as one.
    if not value.__doc__ or value.__doc__.startswith(f"{name.rpartition('.')[2]}("):
        raise ValueError(f"{name} has no docstring")
    for paragraph in inspect.cleandoc(value.__doc__).split("\n\n"):
        title, _, body = paragraph.partition(":\n")
        if title == "Returns":
            yield "**Returns:** " + "\n".join(map(str.strip, body.splitlines()))
        elif title in ("Args", "Attributes", "Raises"):
            yield f"**{title.replace('Args', 'Arguments')}:**"
            items = re.sub(r"^    (\w+):", r"- `\1`:", body, flags=re.MULTILINE)
            yield re.sub(r"^ +", "  ", items, flags=re.MULTILINE)
        else:
            yield paragraph


def _members(name: str, kind: type) -> Iterator[str]:
    if issubclass(kind, enum.Enum):
        yield textwrap.fill("Members: " + ", ".join(f"`{x}`" for x in kind.__members__) + ".", 100)
    own = [each for each in kind.__mro__ if each.__module__.startswith("torch_kiln")]
    # A method that overrides one of Kiln's own is documented there.
    documented = {key for each in own[1:] if each.__name__[0] != "_" for key in vars(each)}
    for key, member in (pair for each in own for pair in vars(each).items()):
        is_static = isinstance(member, staticmethod | classmethod)
        member = getattr(member, "__func__", member)
        if key.startswith("_") or key in documented:
            continue
        if isinstance(member, property):
            yield f"#### `{name}.{key}`"
            yield from _markdown(f"{name}.{key}", member)
        elif inspect.isfunction(member):
            yield from (
                f"#### `{name}.{key}`",
                _signature(f"{name}.{key}" if is_static else key, member),
            )
            yield from _markdown(f"{name}.{key}", member)


def _entry(name: str, value: Any, has_signature: bool = True) -> Iterator[str]:
    if has_signature and not (
        isinstance(value, type) and issubclass(value, enum.Enum | BaseException)
    ):
        yield _signature(name, value)
    yield from _markdown(name, value)
    if isinstance(value, type):
        yield from _members(name, value)


def _link(title: str) -> str:
    return f"[`{title}`](#{title.replace('.', '').lower()})"


def _blocks() -> Iterator[str]:
    yield _HEAD
    modules = {path: importlib.import_module(path) for path in MODULES}
    summaries = (f"| {_link(k)} | {str(x.__doc__).splitlines()[0]} |" for k, x in modules.items())
    yield "\n".join(["| Module | Purpose |", "|---|---|", *summaries])
    first_titles: dict[int, str] = {}
    for path, module in modules.items():
        yield f"## `{path}`"
        yield from _markdown(path, module)
        names = [*getattr(module, "__all__", ()), *MODULES[path].split()]
        # An object is described under its own name, if it has several.
        names.sort(key=lambda name: (name.lower(), name))
        values = {name: getattr(module, name) for name in names}
        for name, value in values.items():
            if getattr(value, "__name__", name) == name:
                first_titles.setdefault(id(value), f"{path}.{name}")
        for name, value in values.items():
            if inspect.ismodule(value):
                continue
            yield f"### `{path}.{name}`"
            if name in VALUES:
                yield VALUES[name]
            elif (
                first := first_titles.setdefault(id(value), f"{path}.{name}")
            ) != f"{path}.{name}":
                yield f"The same as {_link(first)}."
            else:
                yield from _entry(name, value)
    yield "## Results"
    for path, listed in RESULTS.items():
        for name in listed.split():
            yield f"### `{name}`"
            yield from _entry(name, getattr(importlib.import_module(path), name), False)


def page() -> str:
    return "\n\n".join(_blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
