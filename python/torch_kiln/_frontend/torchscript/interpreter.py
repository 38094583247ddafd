"""Runs a TorchScript graph on the fake tensors of a trace."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..._core import InputError, Unsupported
from ..._pytorch.internals import assume
from ..._pytorch.jit import Block, Graph, Node
from ..._pytorch.sizes_from_data import TYPICAL_SIZE
from ...logging import _warn_once
from . import blocks
from . import control_flow as control
from .calls import Caller, as_tensors
from .graph import Buffer, Module, Script, all_nodes, location, uses_from_outside
from .memory import Memory
from .values import SYMBOLIC, Instance, Number, Rows

_TYPES: dict[str, Any] = {
    "Tensor": Tensor | Number,
    "bool": bool | torch.SymBool,
    "int": int | torch.SymInt,
    "float": float | torch.SymFloat,
    "str": str,
    "NoneType": type(None),
}
_APPENDS = {("aten::append", 0), ("aten::extend", 0), ("aten::add_", 0)}


class Interpreter:
    """Interprets one call. `varies` says if a condition on input sizes needs both its branches."""

    def __init__(
        self,
        script: Script,
        tensors: torch.nn.Module,
        device: torch.device,
        varies: Callable[[torch.SymBool], bool],
    ) -> None:
        self._script, self._tensors, self._device = script, tensors, device
        self._varies = varies
        self._memory = Memory()
        self._caller = Caller(script, self._memory)
        self._values: dict[int, Any] = {}
        # By path: each attribute as it was found, and as it is now.
        self._found: dict[str, Any] = {}
        self._attributes: dict[str, Any] = {}
        self._depth = 0  # Of the blocks that are being traced as subgraphs.

    def call(self, arguments: Sequence[Any]) -> Any:
        with self._memory.guarding([arguments, *self._tensors.buffers()]):
            (result,) = self._run(self._script.graph, [None, *arguments])
        self._memory.read(result)
        for path, found in self._found.items():
            self._keep_state(path, found, self._attributes[path])
        if any(isinstance(x, Rows) for each in blocks.containers(result) for x in each):
            raise Unsupported("it returns a list whose length is known only at run time")
        return as_tensors(result)

    def _run(self, block: Block | Graph, arguments: Sequence[Any]) -> list[Any]:
        self._store(block.inputs(), arguments)
        for node in block.nodes():
            self._script.current = node
            with fx.traceback.annotate({"origin": (location(node), node.getModuleHierarchy())}):
                self._store(node.outputs(), self._evaluate(node, self._load(node.inputs())))
        return self._load(block.outputs())

    def _load(self, values: Any) -> list[Any]:
        return [self._values[value.unique()] for value in values]

    def _store(self, values: Any, results: Sequence[Any]) -> None:
        self._values.update(zip((value.unique() for value in values), results, strict=True))

    def _evaluate(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        match node.kind():
            case "prim::Constant" | "prim::GetAttr" if node.output().unique() in self._script.known:
                key = node.output().unique()
                return [self._values[key] if self._depth else self._known(node)]
            case "prim::GetAttr":
                return [operands[0][node.s("name")]]
            case "prim::SetAttr":
                self._assign(node, *operands)
                return []
            case "prim::CreateObject":
                return [Instance()]
            case "prim::Enter" | "prim::Exit" if "grad_mode" in str(node.inputsAt(0).type()):
                return [None] * node.outputsSize()
            case "prim::isinstance":
                return [_is_instance(node, operands[0])]
            case "prim::If":
                return self._branch(node, operands[0])
            case "prim::Loop":
                return self._loop(node, *operands)
            case "prim::TupleConstruct":
                return [_tuple_type(node.output().type())(operands)]
            case "prim::ListUnpack" | "prim::TupleUnpack" if not Caller.has_rows(operands[0]):
                return list(operands[0])
            case "prim::ConstantChunk":
                return list(operands[0].chunk(node.i("chunks"), node.i("dim")))
            case "prim::RaiseException":
                place = self._script.place()
                raise InputError(f"the model refuses such inputs {place}: {operands[0]}")
            case "prim::PythonOp" | "prim::fork" if node.hasAttribute("Subgraph"):
                return self._run(node.g("Subgraph"), operands)
        result = self._caller.call(node, operands)
        return [result] * node.outputsSize() if node.outputsSize() < 2 else list(result)

    def _known(self, node: Node) -> Any:
        path, value = self._script.known[node.output().unique()]
        if node.kind() == "prim::Constant":
            return blocks.rebuilt(value, self._resolve, {})
        if path not in self._attributes:
            found = self._found[path] = blocks.rebuilt(value, self._resolve, {})
            # The module's own tensor is overwritten at the end, when the old value may be in use.
            is_state = torch.is_tensor(found) and path in self._script.assigned
            own = found.clone() if is_state else blocks.rebuilt(found, lambda x: x, {})
            self._attributes[path] = own
        return self._attributes[path]

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            return self._tensors.get_buffer(value)
        if isinstance(value, torch.device):
            # A trace records the devices that it ran on.
            if value.type != "cpu" or self._script.leaves_cpu:
                return self._device
            self._script.has_stayed_on_cpu |= self._device.type != "cpu"
        return value

    def _assign(self, node: Node, owner: Any, value: Any) -> None:
        module: Module | None = self._script.module_of(node)
        if module is None:
            owner[node.s("name")] = value
        elif self._depth:
            raise Unsupported(f"sets the attribute '{node.s('name')}'")
        elif not _only_warns(node.owningBlock()):
            self._attributes[module.path + node.s("name")] = value

    def _keep_state(self, path: str, found: Any, left: Any) -> None:
        """Gives the next call the attribute as this one left it, or refuses the module."""
        if torch.is_tensor(found) and torch.is_tensor(left) and found is not left:
            if (found.dtype, str(found.shape)) == (left.dtype, str(left.shape)):
                found.copy_(left)
                return
        elif found is None:
            # A cache that the first call fills from static sizes is filled anew by each.
            if not any(isinstance(x, (Tensor, *SYMBOLIC)) for x in blocks.leaves(left)):
                return
        elif blocks.outline(found) == blocks.outline(left):
            pairs = zip(blocks.leaves(found), blocks.leaves(left), strict=True)
            if all(self._caller.is_same(old, new) for old, new in pairs):
                return
        raise Unsupported(f"its attribute '{path}' changes from call to call")

    def _branch(self, node: Node, condition: Any) -> list[Any]:
        yes, no = node.blocks()
        is_check = any(
            each.kind() == "prim::RaiseException" for x in (yes, no) for each in x.nodes()
        )
        if not (_is_open(condition) or (not is_check and self._is_open_size(condition))):
            return self._run(yes if condition else no, [])
        keys, outside = self._closure(node)
        sides = [functools.partial(self._run_apart, block, keys) for block in (yes, no)]
        try:
            return control.branch(condition, sides, outside, self._memory, self._device)
        except control.OnlyBranch as only:
            taken = only.taken
        except Unsupported as error:
            if not _is_open(condition):
                return self._run(yes if condition else no, [])
            self._script.current = node
            reason = f"the branch {self._script.place()} depends on tensor data, and {error}"
            symbols = free_unbacked_symbols(condition)
            may_choose = isinstance(error, control.Unjoinable) and self._script.may_refuse_calls
            if not may_choose or symbols & self._caller.read_symbols:
                raise Unsupported(reason) from error
            # It asks of a size, as a rule whether something is empty.
            taken = bool(condition.node.expr.subs(dict.fromkeys(symbols, TYPICAL_SIZE)))
            _warn_once(
                f"The engine refuses calls for which the condition is {not taken}: {reason}."
            )
        assume(condition if taken else torch.sym_not(condition))
        return self._run(yes if taken else no, [])

    def _loop(self, node: Node, count: Any, goes_on: Any, *carried: Any) -> Sequence[Any]:
        (body,), step = node.blocks(), 0
        while True:
            varies = isinstance(count, torch.SymInt) and not count.node.expr.is_number
            may_stop = _is_open(goes_on) or self._is_open_size(goes_on)
            if goes_on is not False and (varies or may_stop and step < count):
                keys, outside = self._closure(node)
                uses = uses_from_outside(node)
                lists = [
                    k
                    for k, key in enumerate(keys)
                    if isinstance(outside[k], list) and key in uses and {*uses[key]} <= _APPENDS
                ]
                run = functools.partial(self._run_apart, body, keys)
                try:
                    loop = control.Loop(run, outside, lists, self._memory, self._device)
                    return loop.run(step, count if varies else int(count), goes_on, list(carried))
                except Unsupported as error:
                    self._script.current = node
                    place = self._script.place()
                    raise Unsupported(
                        f"the loop {place} has no fixed length, and {error}"
                    ) from error
            if not (goes_on and step < count):
                return carried
            goes_on, *carried = self._run(body, [step, *carried])  # type: ignore[assignment]
            step += 1

    def _is_open_size(self, condition: Any) -> bool:
        return isinstance(condition, torch.SymBool) and self._varies(condition)

    def _closure(self, node: Node) -> tuple[list[int], list[Any]]:
        """The graph values that the blocks of `node` do not compute, and what they hold."""
        taken = {key: self._values[key] for key in uses_from_outside(node)}
        for inner in (each for block in node.blocks() for each in all_nodes(block)):
            if inner.outputsSize() == 1 and (key := inner.output().unique()) in self._script.known:
                taken[key] = self._values[key] if self._depth else self._known(inner)
        return list(taken), list(taken.values())

    def _run_apart(
        self, block: Block, keys: Sequence[int], outside: list[Any], arguments: list[Any]
    ) -> list[Any]:
        around, self._values = self._values, dict(zip(keys, outside, strict=True))
        self._depth += 1
        try:
            return self._run(block, arguments)
        finally:
            self._values = around
            self._depth -= 1


def _is_open(condition: Any) -> bool:
    """Whether the condition depends on tensor data, so that it is known only at run time."""
    return (
        isinstance(condition, torch.SymBool)
        and bool(free_unbacked_symbols(condition))
        and not statically_known_true(condition)
        and not statically_known_true(torch.sym_not(condition))
    )


def _is_instance(node: Node, value: Any) -> bool:
    # Only the node's text has the types: "prim::isinstance[types=[Tensor, int[]]](%x)".
    types = re.findall(r"\[types=\[(.*?)\]\]\(%", str(node))[0]
    return _type_name(value) in types.split(", ")


def _type_name(value: Any) -> str:
    if isinstance(value, list):
        return f"{_type_name(value[0]) if value else 'Tensor'}[]"
    for name, kinds in _TYPES.items():
        if isinstance(value, kinds):
            return name
    raise Unsupported(f"it asks for the type of a {type(value).__name__}")


def _only_warns(block: Any) -> bool:
    """Whether the block only sets a flag in order to warn once."""
    kinds = {node.kind() for node in block.nodes()} - {"prim::Constant"}
    return kinds == {"aten::warn", "prim::SetAttr"}


def _tuple_type(kind: Any) -> Any:
    # Only the type's text has the fields: "NamedTuple(a : Tensor, b : (int, int))".
    name, _, fields = kind.str().partition("(")
    if name != "NamedTuple":
        return tuple
    while "(" in fields:
        fields = re.sub(r"\([^()]*\)", "", fields)
    names = tuple(re.findall(r"(\w+) : ", fields))
    name = kind.annotation_str.rpartition(".")[2]  # That of an op's results is no class.
    return _named_tuple(name, names)._make if name.isidentifier() else tuple


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)
