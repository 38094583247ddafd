"""Exports a TorchScript module, by interpreting its graph under `torch.export`."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..._common.input import Input
from ..._core import InputError, Unsupported
from ..._pytorch import jit
from ..._pytorch.export_internals import UserError, is_constraint_violation
from ..._pytorch.internals import UnsupportedOperatorException, pytree
from ..._tracing.export_module import export_module
from .first_call import after_first_call
from .graph import Script
from .interpreter import Interpreter


def export_script(
    module: torch.jit.ScriptModule,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    may_refuse_calls: bool = True,
) -> ExportedProgram:
    """`may_refuse_calls` allows keeping only one side of a branch on a size from data."""
    if not jit.has_method(module, "forward"):
        raise TypeError("this TorchScript module has no `forward` method")
    with after_first_call(module, (args, kwargs)):
        reader = _Reader(module, _Ranges(args, kwargs), may_refuse_calls)
        try:
            return _export(module, reader, args, kwargs)
        except Exception:
            if not reader.ranges.has_varied:
                raise
        # A side may fail at the traced sizes, or give a size that later code has to know.
        return _export(module, _Reader(module, _Ranges((), {}), may_refuse_calls), args, kwargs)


def _export(
    module: torch.jit.ScriptModule, reader: _Reader, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExportedProgram:
    script = reader.script
    names = [argument.name for argument in reader.schema]
    reader.bind(args, kwargs)
    export = functools.partial(
        export_module, reader, args, kwargs, default_dtype=script.dtype, eager=module
    )
    try:
        program = export()
    except GuardOnDataDependentSymNode as error:
        raise Unsupported(f"the branch or size {script.place()} depends on tensor data") from error
    except UnsupportedOperatorException as error:
        raise Unsupported(f"{error.func} {script.place()} cannot be traced") from error
    except UserError as error:
        if not is_constraint_violation(error):
            raise
        raise Unsupported("a loop or a constant in it fixes a size that is to vary") from error
    except (RuntimeError, TypeError) as error:
        if re.match(r"unhashable type|\S+ Expected a value of type", str(error)):
            raise Unsupported(f"the call {script.place()} cannot be traced: {error}") from error
        if isinstance(error, Unsupported) or not script.has_stayed_on_cpu:
            raise
        # The module was traced on the CPU and moved since.
        script.leaves_cpu = True
        program = export()
    call: Any = program.module_call_graph[0].signature
    call.forward_arg_names = names[: len(args)] + list(kwargs)
    _attribute_to_source(program.graph_module, module)
    for spec in program.graph_signature.input_specs:
        for tensors in program.state_dict, program.constants:
            if spec.target in tensors:
                tensor = tensors.pop(spec.target)
                spec.target = spec.target.removeprefix("tensors.")
                tensors[spec.target] = tensor
    return program


class _Ranges:
    """Finds whether a condition is true for some sizes of the `Input`s, and false for others."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._given = pytree.tree_leaves((args, kwargs))
        self._trials: list[dict[Any, int]] = []
        self.has_varied = False

    def note(self, examples: Sequence[Any]) -> None:
        """Takes the flat inputs of a trace. Sizes are tried at and beside both ends."""
        spans = {
            size.node.expr: (low, size.node.hint, high)
            for spec, x in zip(self._given, examples, strict=False)
            if isinstance(spec, Input)
            for size, low, _, high in zip(x.shape, *spec._bounds(), strict=True)
            if isinstance(size, torch.SymInt)
        }
        self._trials = [{s: span[k] for s, span in spans.items()} for k in range(3)]
        for symbol, (low, traced, high) in spans.items():
            near = {n + step for n in (low, traced, high) for step in (-1, 0, 1)}
            self._trials += [self._trials[1] | {symbol: n} for n in near if low <= n <= high]

    def varies(self, condition: torch.SymBool) -> bool:
        answers = set()
        for sizes in self._trials:
            with contextlib.suppress(ZeroDivisionError):
                answers.add(condition.node.expr.xreplace(sizes))
        self.has_varied |= (found := answers == {sympy.true, sympy.false})
        return found


class _Reader(torch.nn.Module):
    """Computes what the module's `forward` does, with its tensors as buffers."""

    def __init__(
        self, module: torch.jit.ScriptModule, ranges: _Ranges, may_refuse_calls: bool
    ) -> None:
        super().__init__()
        self.ranges = ranges
        self.tensors = torch.nn.Module()
        # Export restores a module's attributes after tracing, but not those of this object.
        self.script = Script(module, self.tensors)
        self.script.may_refuse_calls = may_refuse_calls
        self.schema = jit.method_of(module, "forward").schema.arguments[1:]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        names = [argument.name for argument in self.schema]
        given = {each.name: each.default_value for each in self.schema if each.has_default_value()}
        given |= dict(zip(names, args, strict=False)) | kwargs
        if len(args) > len(names) or given.keys() != set(names):
            came = f"{len(args)} inputs" + (f" and {', '.join(kwargs)}" if kwargs else "")
            raise InputError(f"{came} are given, but the module takes ({', '.join(names)})")
        return [given[name] for name in names]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.ranges.note(inputs := pytree.tree_leaves((args, kwargs)))
        devices = (x.device for x in (*self.buffers(), *inputs) if torch.is_tensor(x) and x.dim())
        device = next(devices, torch.device("cpu"))
        interpreter = Interpreter(self.script, self.tensors, device, self.ranges.varies)
        with fx.traceback.preserve_node_meta():
            return interpreter.call(self.bind(args, kwargs))


def _attribute_to_source(gm: fx.GraphModule, module: torch.jit.ScriptModule) -> None:
    """Makes the nodes point at the model's lines and modules, not at the interpreter's."""
    modules: Iterator[Any] = module.modules()
    qualified = (jit.class_name_of(each) for each in modules)
    classes = {
        name.rpartition(".")[2]: re.sub(r"^__torch__\.|___torch_mangle_\d+\.", "", name)
        for name in qualified
    }
    graphs = (each.graph for each in gm.modules() if isinstance(each, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        location, hierarchy = node.meta.get("custom", {}).get("origin", ((), ""))
        node.meta["stack_trace"] = 'File "{}", line {}'.format(*location) if location else ""
        path, node.meta["nn_module_stack"] = "", {}
        for name, kind in re.findall(r"(\w+)\((\w+)\)", hierarchy):
            path = f"{path}.{name}".lstrip(".")
            node.meta["nn_module_stack"][path] = (path, classes.get(kind, kind))
