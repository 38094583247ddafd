"""What can be read from a TorchScript module without running it."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..._common.source_files import is_pytorchs
from ..._core import Lowering
from ..._pytorch import jit
from ..._pytorch.internals import decomposition_of, identity_of, pytree
from ..._pytorch.jit import Block, Graph, Node
from ..extensions import CONVERTERS, DECOMPOSITIONS
from ..fused_layers import FUSED_LAYERS
from .values import BUILTINS, Instance, Number

_LOCATION = re.compile(r'File "([^"]+)", line (\d+)|^(\S+\.py)\((\d+)\):', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Module:
    handle: Any
    path: str  # With a dot at its end, except for the root.


class Buffer(str):
    """The path of one of a script's tensors."""


class Script:
    """The graph of `forward`, and the values of its constants and attributes.

    Their tensors become buffers of `holder`.
    """

    def __init__(self, module: torch.jit.ScriptModule, holder: torch.nn.Module) -> None:
        self.graph: Graph = module.inlined_graph
        _stop_carrying_lists(self.graph)
        # The path and the value of each constant and attribute, by the number of its graph value.
        self.known: dict[int, tuple[str, Any]] = {}
        # By path: the object and the name of each attribute that the graph sets.
        self.assigned: dict[str, tuple[Any, str]] = {}
        self.leaves_cpu = self.has_stayed_on_cpu = False
        self.may_refuse_calls = True
        self.current: Node = self.graph.return_node()
        # By tensor: its first path, and the buffer there.
        self._held: dict[int, tuple[str, torch.Tensor]] = {}
        self._state_dict = module.state_dict(keep_vars=True)

        self.known[next(self.graph.inputs()).unique()] = "", Module(jit.handle_of(module), "")
        weights = []
        for node in all_nodes(self.graph):
            owner = self.module_of(node)
            if node.kind() == "prim::Constant":
                value, path = _constant(node), f"constant_{len(self.known)}"
            elif owner is None:
                continue
            elif node.kind() == "prim::SetAttr":
                self.assigned[owner.path + node.s("name")] = owner.handle, node.s("name")
                continue
            else:
                value, path = getattr(owner.handle, node.s("name")), owner.path + node.s("name")
            weights += [x for x in pytree.tree_leaves(value) if torch.is_tensor(x) and x.dim()]
            self.known[node.output().unique()] = path, self._keep(value, path, holder)
        # A refit brings the whole state dict: tied weights by each name, and unused ones too.
        for path, tensor in self._state_dict.items():
            self._register(tensor, path, holder)
        floats = (weight.dtype for weight in weights if weight.is_floating_point())
        self.dtype = next(floats, torch.float32)

    def module_of(self, node: Node) -> Module | None:
        """The module whose attribute `node` gets or sets, if it does."""
        if node.kind() not in ("prim::GetAttr", "prim::SetAttr"):
            return None
        _, owner = self.known.get(node.inputsAt(0).unique(), ("", None))
        return owner if isinstance(owner, Module) else None

    def place(self) -> str:
        return f"at {':'.join(location(self.current)) or 'an unknown line'}"

    def _keep(self, value: Any, path: str, holder: torch.nn.Module) -> Any:
        """Registers the tensors in an attribute, and leaves their paths in their place."""
        if jit.is_handle(value):
            return Module(value, path + ".")
        if isinstance(value, torch.Tensor):
            return self._register(value, path, holder)
        if isinstance(value, list | tuple):
            items = (self._keep(item, f"{path}_{k}", holder) for k, item in enumerate(value))
            return getattr(value, "_make", type(value))(items)
        is_object = hasattr(value, "__dict__") and not isinstance(value, Number | enum.Enum)
        if isinstance(value, dict) or (
            is_object and not isinstance(value, torch.jit.ScriptFunction)
        ):
            kind, entries = (dict, value) if isinstance(value, dict) else (Instance, vars(value))
            pairs = enumerate(entries.items())
            return kind({key: self._keep(x, f"{path}_{k}", holder) for k, (key, x) in pairs})
        return value

    def _register(self, tensor: torch.Tensor, path: str, holder: torch.nn.Module) -> Buffer:
        first, buffer = self._held.setdefault(identity_of(tensor), (path, tensor.detach()))
        if path == first or path in self._state_dict:
            *parents, name = path.split(".")
            for parent in parents:
                holder = holder._modules.setdefault(parent, torch.nn.Module())  # type: ignore[assignment]
            holder._buffers[name] = buffer
            # A frozen module has no state dict. Its weights are the constants.
            if self._state_dict and path not in self._state_dict:
                holder._non_persistent_buffers_set.add(name)
        return Buffer(first)


def _stop_carrying_lists(graph: Any) -> None:
    """Stops loops from carrying a list that they extend with `+=`, since it stays the same list."""
    nodes: Any = list(all_nodes(graph))
    for node in nodes:
        if node.kind() == "aten::add_" and isinstance(node.output().type(), torch.ListType):
            node.output().replaceAllUsesWith(node.inputsAt(0))
    for loop in (node for node in reversed(nodes) if node.kind() == "prim::Loop"):
        (body,) = loop.blocks()
        for k, (before, after) in enumerate(list(zip(body.inputs(), body.outputs(), strict=True))):
            if isinstance(before.type(), torch.ListType) and before.unique() == after.unique():
                before.replaceAllUsesWith(loop.inputsAt(k + 1))
                loop.outputsAt(k - 1).replaceAllUsesWith(loop.inputsAt(k + 1))
                nothing = graph.create("prim::TupleConstruct", []).insertBefore(loop)
                loop.replaceInput(k + 1, nothing.output())
                body.returnNode().replaceInput(k, before)


def _constant(node: Node) -> Any:
    if node.output().type().kind() == "FunctionType":
        return None
    value = node.output().toIValue()
    if isinstance(value, torch.Tensor) and value.dim() == 0 and not value.is_complex():
        return Number(value.item(), value.dtype)
    return value


def all_nodes(block: Block | Graph) -> Iterator[Node]:
    for node in block.nodes():
        yield node
        for inner in [node.g("Subgraph")] if node.hasAttribute("Subgraph") else node.blocks():
            yield from all_nodes(inner)


def lacking_ops(graph: Graph) -> set[str]:
    """The ops that make tensors, and that Kiln can neither lower nor take apart."""
    lacking = set()
    for node in all_nodes(graph):
        space, name = node.kind().split("::")
        if space == "prim" or not any("Tensor" in str(y.type()) for y in node.outputs()):
            continue
        packet = getattr(getattr(torch.ops, space), name)
        op = getattr(packet, jit.parse_schema(node.schema()).overload_name or "default")
        rule = name if space == "aten" else f"{space}.{name}"
        is_read = space == "aten" and name in (*BUILTINS, *FUSED_LAYERS, "tensor", "as_tensor")
        is_taught = any(
            key in each for key in (op, packet) for each in (CONVERTERS, DECOMPOSITIONS)
        )
        has_rule = any(map(Lowering.has_rule, (rule, rule.removesuffix("_"))))
        if not (is_read or is_taught or has_rule or decomposition_of(op)):
            lacking.add(node.kind())
    return lacking


def uses_from_outside(node: Node) -> dict[int, list[tuple[str, int]]]:
    """For each value that the blocks of `node` take from outside: the ops and positions of uses."""
    inner = [each for block in node.blocks() for each in all_nodes(block)]
    blocks = [block for each in (node, *inner) for block in each.blocks()]
    made = {value.unique() for each in inner for value in each.outputs()}
    made |= {value.unique() for block in blocks for value in block.inputs()}
    uses: dict[int, list[tuple[str, int]]] = {}
    for user in (*inner, *(block.returnNode() for block in blocks)):
        for position, value in enumerate(user.inputs()):
            if value.unique() not in made:
                uses.setdefault(value.unique(), []).append((user.kind(), position))
    return uses


def location(node: Node) -> tuple[str, ...]:
    """The file and line that `node` came from, outside PyTorch if they are known."""
    places = [tuple(filter(None, each)) for each in _LOCATION.findall(str(node.sourceRange()))]
    own = (place for place in places if not is_pytorchs(place[0]))
    return next(own, places[0] if places else ())
