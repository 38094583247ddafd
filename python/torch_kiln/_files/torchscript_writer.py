"""Writes a compiled module as TorchScript, in which each engine is a call of `kiln::run`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._core import Unsupported
from .._pytorch import jit
from .._pytorch.internals import OpOverload, pytree, schema_of
from .._runtime.engine import EngineModule, is_being_traced, sort_by_kind
from .._runtime.module import CompiledModule

_INFIX = {
    **{operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/"},
    **{operator.floordiv: "//", operator.mod: "%", operator.pow: "**"},
    **{operator.eq: "==", operator.ne: "!=", operator.and_: "&", operator.or_: "|"},
    **{operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="},
}
_FUNCTIONS = {
    **{torch.sym_max: "max", torch.sym_min: "min", torch.sym_float: "float", math.trunc: "int"},
    **{torch.sym_not: "not ", operator.neg: "-", math.floor: "math.floor", math.ceil: "math.ceil"},
}
# These only tell `torch.export` what it may assume.
_ASSUMPTIONS = ("aten::_assert_scalar", "aten::sym_constrain_range_for_size")


class _Code(str):
    """An expression, as opposed to a string."""

    def __repr__(self) -> str:
        return str(self)


def to_script(compiled: CompiledModule) -> torch.jit.ScriptModule:
    # TorchScript compiles a class once, so each module needs its own.
    holder = type("CompiledModule", (torch.nn.Module,), {})().eval()
    writer = _Writer(holder)
    signature = compiled._interface.signature
    leaves: list[_Code] = []
    parameters = []
    for name, structure in signature.arguments.items():
        examples = structure.unflatten(
            signature.fixed.get(len(leaves) + k, torch.empty(0))
            for k in range(structure.num_leaves)
        )
        parameters.append(f"{name}: {_annotation(examples)}")
        leaves += _accessors(examples, name)
    for position, value in signature.fixed.items():
        test = f"{leaves[position]} {'is' if value is None else '=='} {_literal(value)}"
        message = f"input '{signature.leaves[position]}' must be {value!r}, as at compile time"
        writer.lines.append(f"assert {test}, {message!r}")
    inputs = [leaf for position, leaf in enumerate(leaves) if position not in signature.fixed]
    result = signature.unflatten(writer.inline(compiled, inputs))
    writer.lines.append(f"return {_literal(result)}")

    script: torch.jit.ScriptModule = jit.script(holder)
    body = "".join(f"    {line}\n" for line in writer.lines)
    script.define(f"def forward({', '.join(['self', *parameters])}):\n{body}")
    vars(script)["_kiln_module"] = compiled
    vars(script)["_apply"] = functools.partial(_apply, script)
    _call_directly(script, compiled, writer.has_state)
    return script


def _apply(script: Any, fn: Any, recurse: bool = True) -> Any:
    """Moves or casts the script. Its code names the device, so a move generates it again."""
    compiled = script._kiln_module
    device = compiled._interface.device
    if compiled._apply(fn)._interface.device != device:
        jit.replace_contents(script, to_script(compiled))
    return script


def _call_directly(
    script: torch.jit.ScriptModule, compiled: CompiledModule, has_state: bool
) -> None:
    """A call from Python skips the interpreter and the dispatcher, and keeps its errors' types."""
    state = vars(script)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            return script._call_impl(*args, **kwargs)
        if has_state or state["_forward_hooks"] or state["_forward_pre_hooks"]:
            with compiled._gate:
                return script._call_impl(*args, **kwargs)
        return compiled(*args, **kwargs)

    state["_compiled_call_impl"] = call


class _Writer:
    def __init__(self, holder: torch.nn.Module) -> None:
        self.lines: list[str] = []
        self.has_state = False
        self._holder = holder

    def inline(self, gm: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values = dict(zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in gm.graph.nodes:
            if node.op != "placeholder":
                args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._write(gm, node, args, kwargs)
        return values[gm.graph.output_node()]

    def _write(self, gm: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "output":
            return args[0]
        if node.op == "get_attr":
            self.has_state |= not target.startswith("_frozen_")
            return self._attribute(operator.attrgetter(target)(gm))
        if node.op == "call_module":
            child: Any = gm.get_submodule(target)
            is_engine = isinstance(child, EngineModule)
            return self._engine(child, args) if is_engine else self.inline(child, args)
        if node.op == "call_method":
            return self._assign(f"{args[0]}.{target}({', '.join(map(_literal, args[1:]))})")
        if target is operator.getitem:
            source, position = args
            return (
                self._assign(f"{source}[{position}]")
                if isinstance(source, _Code)
                else source[position]
            )
        if target in _INFIX:
            return self._assign(f" {_INFIX[target]} ".join(f"({_literal(x)})" for x in args))
        if target in _FUNCTIONS:
            return self._assign(f"{_FUNCTIONS[target]}({', '.join(map(_literal, args))})")
        if not isinstance(target, OpOverload):
            raise Unsupported(f"{target} cannot be written as TorchScript")
        return None if target.name() in _ASSUMPTIONS else self._operator(target, args, kwargs)

    def _operator(self, op: OpOverload, args: Any, kwargs: Any) -> _Code:
        types = {argument.name: argument.type for argument in schema_of(op).arguments}
        listed = [_typed(value, kind) for value, kind in zip(args, types.values(), strict=False)]
        listed += [f"{name}={_typed(value, types[name])}" for name, value in kwargs.items()]
        name = str(op.overloadpacket).replace("aten.sym_", "aten.")
        return self._assign(f"torch.ops.{name}({', '.join(listed)})")

    def _engine(self, engine: EngineModule, inputs: Sequence[_Code]) -> Any:
        state, tensors, sizes = sort_by_kind(inputs, engine.kinds)
        weights = self._attribute(engine.weights()) if engine.weight_names else "[]"
        results = self._assign(
            f"torch.ops.kiln.run({self._attribute(engine.program)}, {weights}, {state}, {tensors}, "
            f"torch.jit.annotate(List[int], {sizes}), {self._attribute(engine.spec)})"
        )
        outputs = [
            self._assign(f"int({results}[{k}])" if is_size else f"{results}[{k}]")
            for k, is_size in enumerate(engine.returns_size)
        ]
        return outputs[0] if len(outputs) == 1 else outputs

    def _attribute(self, value: Any) -> _Code:
        name = f"value_{len(vars(self._holder))}"
        vars(self._holder)[name] = value.detach() if isinstance(value, torch.Tensor) else value
        return _Code(f"self.{name}")

    def _assign(self, expression: str) -> _Code:
        name = _Code(f"_{len(self.lines)}")
        self.lines.append(f"{name} = {expression}")
        return name


def _typed(value: Any, kind: Any) -> str:
    """The literal for an argument. TorchScript would take an untyped `[]` for a list of tensors."""
    if isinstance(value, list | tuple):
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        return f"torch.jit.annotate({kind.annotation_str}, {_literal(list(value))})"
    return _literal(value)


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(item)}, ' for item in value)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value)


def _annotation(example: Any) -> str:
    if isinstance(example, tuple):
        return f"Tuple[{', '.join(map(_annotation, example)) or '()'}]"
    if isinstance(example, list | dict):
        items = example.values() if isinstance(example, dict) else example
        item = _annotation(next(iter(items), torch.empty(0)))
        if isinstance(example, list):
            return f"List[{item}]"
        return f"Dict[{_annotation(next(iter(example), ''))}, {item}]"
    return "Optional[Tensor]" if example is None else type(example).__name__


def _accessors(example: Any, name: str) -> list[_Code]:
    """An expression for each leaf of the argument `name`."""
    paths = (path for path, _ in pytree.tree_leaves_with_path(example))
    return [_Code(name + pytree.keystr(path)) for path in paths]
