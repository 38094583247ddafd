"""Checks the rules on imports that docs/architecture.md states. `make lint` runs it.

1. A file of the package imports only from its own layer and from those below it.
2. No files of the package form a cycle.
3. Only `_pytorch/` uses PyTorch's private names, or patches PyTorch.
4. No file among the tests imports a test module.

Imports inside functions and under `TYPE_CHECKING` count like any other.
"""

from __future__ import annotations

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "torch_kiln"
# From the top. The parts that share a row may import each other.
LAYERS = [
    "__main__ _build_command",
    "__init__",
    "dynamo ts hf kernels serving runtime distributed",
    "_compat",
    "_compile",
    "_tools",
    "_files",
    "_compiler",
    "_precision",
    "_frontend",
    "_tracing",
    "_lowering",
    "_runtime",
    "_model_state",
    "_graph",
    "_pytorch",
    "_common",
    "_core _pickles _version logging ptq",
]
_DEPTHS = {part: depth for depth, row in enumerate(LAYERS) for part in row.split()}
# These patch Triton and Ray.
_MAY_PATCH = {"kernels/_triton.py", "serving/_cluster.py"}
# Of tensors, ops and TorchScript. Those of `nn.Module`, such as `_buffers`, may be used anywhere.
_PRIVATE_ATTRIBUTES = {"_c", "_cdata", "_schema", "_version"}


class Source:
    def __init__(self, path: Path, root: Path) -> None:
        """`root` is the folder on `sys.path` in which the file lies."""
        self.path = path
        parts = path.relative_to(root).with_suffix("").parts
        self.package = parts[:-1]
        self.module = ".".join(self.package if parts[-1] == "__init__" else parts)
        self.tree = ast.parse(path.read_text(encoding="utf-8"))

    def imports(self) -> Iterator[tuple[int, str, str]]:
        """For each imported thing: its line, its full name, and the name that it is bound to."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                for each in node.names:
                    yield node.lineno, each.name, each.asname or each.name
            elif isinstance(node, ast.ImportFrom):
                base = self.package[: len(self.package) + 1 - node.level] if node.level else ()
                for each in node.names:
                    name = ".".join(filter(None, (*base, node.module, each.name)))
                    yield node.lineno, name, each.asname or each.name


def _part_of(module: str) -> str:
    return [*module.split("."), "__init__"][1]


def _check_layers(sources: list[Source]) -> Iterator[str]:
    modules = {each.module for each in sources} | {f"{PACKAGE}._core"}
    graph: dict[str, set[str]] = {}
    for source in sources:
        if (part := _part_of(source.module)) not in _DEPTHS:
            yield f"{source.path}: '{part}' is in no layer. Add it to LAYERS."
            continue
        for line, name, _ in source.imports():
            if name.partition(".")[0] != PACKAGE:
                continue
            while name not in modules:
                name = name.rpartition(".")[0]
            graph.setdefault(source.module, set()).add(name)
            if _DEPTHS.get(_part_of(name), len(LAYERS)) < _DEPTHS[part]:
                yield f"{source.path}:{line}: imports {name}, which is in a higher layer"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"an import cycle: {' -> '.join(reversed(error.args[1]))}"


def _is_private_to_pytorch(name: str) -> bool:
    """An op such as `torch.ops.aten._softmax` is part of the graphs that Kiln has to read."""
    first, *rest = name.split(".")
    is_private = any(part.startswith("_") and not part.endswith("__") for part in rest)
    return first == "torch" and rest[:1] != ["ops"] and is_private


def _check_use_of_pytorch(source: Source) -> Iterator[str]:
    bound = {alias: name for _, name, alias in source.imports()}
    may_patch = "/".join(source.path.parts[-2:]) in _MAY_PATCH

    def full_name(node: ast.AST) -> str:
        """What an expression such as `fx.node` or `vars(fx)["node"]` names, if it is imported."""
        match node:
            case ast.Name(id=name):
                return bound.get(name, "torch" if name == "torch" else "")
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "delattr"),
                    args=[owner, ast.Constant(value=str(name)), *_],
                )
            ):
                return f"{full_name(owner)}.{name}"
            case ast.Subscript(value=ast.Call(func=ast.Name(id="vars"), args=[owner])):
                return f"{full_name(owner)}.{getattr(node.slice, 'value', '')}"
            case ast.Call(func=function, args=[ast.Constant(value=str(name))]):
                return name if full_name(function) == "importlib.import_module" else ""
        return ""

    found: dict[int, str] = {}
    for line, name, _ in source.imports():
        if _is_private_to_pytorch(name) or (name.startswith("unittest") and not may_patch):
            found[line] = f"imports {name}"
    for node in ast.walk(source.tree):
        if not isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
            continue
        name = full_name(node)
        if isinstance(node, ast.Call):
            is_assigned = getattr(node.func, "id", "") in ("setattr", "delattr")
        else:
            is_assigned = not isinstance(node.ctx, ast.Load)
        if is_assigned and name.startswith("torch."):
            found.setdefault(node.lineno, f"patches {name}")
        elif _is_private_to_pytorch(name) or getattr(node, "attr", "") in _PRIVATE_ATTRIBUTES:
            found.setdefault(node.lineno, f"uses {ast.unparse(node)}")
    for line, what in sorted(found.items()):
        yield f"{source.path}:{line}: {what}, which belongs in {PACKAGE}/_pytorch"


def _check_test(source: Source) -> Iterator[str]:
    for line, name, _ in source.imports():
        if any(part.startswith("test_") for part in name.split(".")):
            yield f"{source.path}:{line}: imports {name}. Move what tests share to a helper module."


def violations(repository: Path) -> list[str]:
    python, tests = repository / "python", repository / "tests"
    # The alias puts the folders named `*_path` on `sys.path`. Their files are not in the package.
    files = (x for x in sorted(python.rglob("*.py")) if not x.parent.name.endswith("_path"))
    sources = [Source(path, python) for path in files]
    found = list(_check_layers(sources))
    for source in sources:
        if _part_of(source.module) != "_pytorch":
            found += _check_use_of_pytorch(source)
    for path in sorted(tests.rglob("*.py")):
        found += _check_test(Source(path, tests))
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parents[1])) or 0)
