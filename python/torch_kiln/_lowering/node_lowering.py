"""Hands the nodes of an ATen graph to the C++ lowering, one at a time."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import sympy
import torch
from torch import fx

from .. import _core
from .._graph.nodes import KEEP_FLOAT32, SPARSE, describe_tensor, function_name, origin_of
from .._pytorch import flex_attention as flex
from .._pytorch.internals import HigherOrderOperator, OpOverload, pytree, schema_of
from .._pytorch.meta_fixes import is_mistaken_assertion
from .._pytorch.sizes import is_static, traced_value
from .decompose import decompose, operands_of, trace_in_place_of
from .sizes import Sizes, bounds_of

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A decomposition may bring a small table with it, which becomes part of the program.
_LARGEST_LITERAL = 256
# The rules for Python's numbers, by the class that stands for each in PyTorch's expressions.
_NUMBER_RULES = {
    **dict(Add="add", Mul="mul", Min="min", Max="max", FloorDiv="floordiv", PythonMod="mod"),
    **dict(Mod="mod", IntTrueDiv="truediv", FloatTrueDiv="truediv", ToFloat="sym_float"),
    **dict(Pow="pow", FloatPow="pow", PowByNatural="pow", OpaqueUnaryFn_sqrt="sqrt", Abs="abs"),
    **dict(TruncToInt="trunc", FloorToInt="floor", CeilToInt="ceil", RoundToInt="round"),
    **dict(Equality="eq", Unequality="ne", LessThan="le", StrictLessThan="lt", GreaterThan="ge"),
    **dict(StrictGreaterThan="gt", And="and_", Or="or_", Not="not_", OpaqueUnaryFn_log2="log2"),
    **dict(BitwiseFn_bitwise_and="and_", BitwiseFn_bitwise_or="or_", BitwiseFn_bitwise_xor="xor"),
}


@functools.cache
def _signature(op: OpOverload) -> tuple[str, tuple[str, ...], tuple[Any, ...], tuple[str, ...]]:
    """The op's name, its arguments' names and defaults, and the arguments that take its results."""
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::").replace("::", ".")
    targets = tuple(a.name for a in schema.arguments if a.is_out)
    if not targets and schema.arguments and schema.arguments[0].is_write:
        if name.startswith("__i"):
            name, targets = "__" + name[3:], (schema.arguments[0].name,)
        elif name.endswith("_") and not _core.Lowering.has_rule(name):
            name, targets = name[:-1], (schema.arguments[0].name,)
    arguments = schema.arguments
    return (
        name,
        tuple(a.name for a in arguments),
        tuple(a.default_value for a in arguments),
        targets,
    )


class NodeLowering:
    """Lowers nodes. An op that has no rule goes through PyTorch's decomposition of it."""

    def __init__(self, lowering: _core.Lowering, sizes: Sizes) -> None:
        self._lowering = lowering
        self._sizes = sizes
        self._decomposing: list[Any] = []
        self._read_later: dict[fx.Node, Set[Any]] = {}
        self.has_decomposed = False

    def lower_graph(self, graph: fx.Graph, arguments: Sequence[Any]) -> Any:
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        if self._sizes.traced and not self._decomposing:
            self.note_reads(graph)
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = self.lower_node(node, values)
        return fx.node.map_arg(graph.output_node().args[0], values.__getitem__)

    def note_reads(self, graph: fx.Graph) -> None:
        """Records for each node the size symbols that branches or later nodes read."""
        read = {s for guard in self._sizes.guards(of_rules=False) for s in guard.free_symbols}
        for node in reversed(graph.nodes):
            self._read_later[node] = read
            read = read.union(*(_symbols_of(x.meta.get("val")) for x in node.all_input_nodes))

    def lower_node(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """`values` holds what earlier nodes gave, or the error that makes one unusable."""
        if node.op == "get_attr":
            return self._attribute(node)
        if node.op != "call_function":
            raise _core.Unsupported(f"a {node.op} node is no ATen op")
        if node.target is operator.getitem:
            source, position = fx.node.map_arg(node.args, values.__getitem__)
            return _usable(_usable(source)[position]) if node.users else None
        if is_mistaken_assertion(node):
            return None
        for operand in node.all_input_nodes:
            _usable(values[operand])
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if not self._decomposing:
            self._lowering.set_origin(*origin_of(node))
            self._lowering.set_sparse(SPARSE in node.meta)
        if KEEP_FLOAT32 in node.meta:  # The nodes of its decomposition or its bodies have none.
            self._lowering.set_wide(node.meta[KEEP_FLOAT32])
        try:
            if isinstance(node.target, OpOverload):
                return self._operator(node, node.target, args, kwargs, values)
            if isinstance(node.target, HigherOrderOperator):
                if node.target.name() == "flex_attention":
                    return self._flex_attention(node, args, values)
                return self._control(node.target.name(), args, node.meta.get("val"))
            return self._function(node, args)
        except _core.Unsupported:
            example = node.meta.get("val")
            if isinstance(example, torch.SymInt):
                return self._sizes.convert(example.node.expr)
            raise

    def assume(self, guard: sympy.Basic) -> None:
        """Makes each call check `guard`, unless it concerns the sizes of another segment."""
        reason = f"the model was traced assuming {self._sizes.describe(guard)}"
        try:
            self._lowering.require(self._sizes.convert_condition(guard), reason)
        except _core.Unsupported:
            try:
                arguments = [self._number(guard), reason]
                self._lowering.call("_assert_scalar", ["self", "message"], arguments, (), [])
            except _core.Unsupported:
                if (fixed := self._sizes.fixing(guard)) is not None:
                    self._lowering.require(self._sizes.convert(fixed), reason)

    def _number(self, expr: sympy.Basic) -> Any:
        """An expression that goes through floats, such as that of `int(size * 0.7)`."""
        if expr.is_number and not expr.is_Integer:
            return float(expr)
        if not expr.args:
            return self._sizes.convert(expr)
        name = f"number.{_NUMBER_RULES.get(type(expr).__name__)}"
        first, *others = map(self._number, expr.args)
        hint = 1 if getattr(expr, "is_integer", False) else None
        for other in others or [None]:
            first = self._lowering.call(name, ["", "", "hint"], [first, other, hint], (), [])
        return first

    def _operator(
        self,
        node: fx.Node,
        op: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        values: Mapping[fx.Node, Any],
    ) -> Any:
        name, names, defaults, targets = _signature(op)
        example = node.meta.get("val")
        leaves = _leaves(example)
        if "attention" in name and isinstance(example, (list, tuple)):
            # The others are for the backward pass, and some have dtypes that engines lack.
            leaves = leaves[: max(_results_used(node), 1)]
        metas = _describe_all(leaves)
        if leaves and all(map(_is_always_empty, leaves)) and not schema_of(op).is_mutable:
            return pytree.tree_map(self._zeros, example)

        refusal = _core.Unsupported(f"{op} has no lowering")
        if _core.Lowering.has_rule(name):
            rest = zip(names[len(args) :], defaults[len(args) :], strict=True)
            arguments = [*args, *(kwargs.get(key, default) for key, default in rest)]
            if isinstance(example, torch.SymInt):
                names, arguments = (*names, "least", "most"), [*arguments, *bounds_of(example)]
            try:
                result = self._lowering.call(name, names, arguments, targets, metas)
                if isinstance(result, list) and _results_used(node) > len(result):
                    raise _core.Unsupported(f"only {len(result)} of its results are supported")
                if node in self._read_later:
                    self._require_traced_shapes(result, leaves, self._read_later[node])
                return result
            except _core.Unsupported as error:
                refusal = error

        parts = None if op in self._decomposing else decompose(node)
        if parts is None:
            raise refusal
        self._decomposing.append(op)
        try:
            result = self.lower_graph(parts.graph, [values[n] for n in node.all_input_nodes])
        except _core.Unsupported as error:
            if _core.Lowering.has_rule(name):
                raise refusal from error
            raise
        finally:
            self._decomposing.pop()
        self.has_decomposed = True
        return self._lowering.check(result, metas)

    def _require_traced_shapes(self, result: Any, examples: Sequence[Any], read: Set[Any]) -> None:
        """Requires the sizes that the model has read from a result to be as they were traced.

        Kiln's shape rules hold for more sizes than PyTorch's, but the model's later code may not. A
        symbolic size counts if its symbols are in `read`. Reading a constant size leaves no record,
        so each of those counts.
        """
        for own, example in zip(_leaves(result), examples, strict=False):
            if own is None or not isinstance(example, torch.Tensor):
                continue
            shape: Any = example.shape
            for axis, size in enumerate(shape):
                if is_static(size) or (size.node.hint is not None and read & _symbols_of(size)):
                    with contextlib.suppress(_core.Unsupported):
                        expr = sympy.Integer(size) if isinstance(size, int) else size.node.expr
                        self._lowering.require_traced_size(own, axis, self._sizes.convert(expr))

    def _function(self, node: fx.Node, args: Sequence[Any]) -> Any:
        """Python's own arithmetic, on sizes and other numbers."""
        name = "number." + function_name(node.target)
        example = node.meta.get("val")
        is_number = isinstance(example, (*_NUMBERS, int, float))
        if not is_number or node.kwargs or not _core.Lowering.has_rule(name):
            raise _core.Unsupported(f"{function_name(node.target)} has no lowering")
        if node.target is operator.le and _is_bound_beyond_sizes(*node.args):
            return True
        hint = traced_value(example) if isinstance(example, (int, torch.SymInt)) else None
        return self._lowering.call(name, [""] * len(args) + ["hint"], [*args, hint], (), [])

    def _control(self, name: str, args: Sequence[Any], example: Any) -> Any:
        """Lowers the ops whose arguments are graphs: branches and loops."""
        leaves = _leaves(example)
        metas = _describe_all(leaves)
        if name == "cond":
            predicate, yes, no, operands = args
            branches = self._subgraph(yes, operands), self._subgraph(no, operands)
            return self._lowering.cond(predicate, *branches, metas)
        if name == "while_loop":
            holds, body, carried, operands = args
            parts = self._subgraph(holds, operands), self._subgraph(body, operands)
            return self._lowering.while_loop(carried, *parts, metas)
        if name in ("scan", "map_impl"):
            body, *carried, sequences, operands = args
            carried = carried[0] if carried else []
            blanks = list(map(self._zeros, leaves[len(carried) :]))
            step = self._subgraph(body, operands)
            return self._lowering.scan(carried, sequences, blanks, step, metas)
        raise _core.Unsupported(f"{name} has no lowering")

    def _flex_attention(
        self, node: fx.Node, args: Sequence[Any], values: Mapping[fx.Node, Any]
    ) -> Any:
        """One attention op if the scores are only added to and masked, and else spelled out."""
        output = node.meta["val"][0]

        def lowered(function: Callable[..., Any]) -> Any:
            try:
                graph = trace_in_place_of(node, function).graph
            except Exception as error:  # As with decompositions.
                raise _core.Unsupported(f"its functions cannot be traced: {error}") from error
            self._decomposing.append(node.target)
            try:
                return self.lower_graph(graph, [values[n] for n in operands_of(node)])
            finally:
                self._decomposing.pop()

        self.has_decomposed = True
        if _results_used(node) > 1 or output.dtype == torch.float64 or not flex.only_adds(args[3]):
            results = lowered(functools.partial(flex.spelled_out, output.dtype))
            return [self._lowering.check(results[0], [describe_tensor(output)]), *results[1:]]
        names = "query", "key", "value", "bias", "mask", "scale"
        arguments = [*args[:3], *lowered(flex.bias_and_mask), args[5]]
        return [
            self._lowering.call("flex_attention", names, arguments, (), _describe_all([output]))
        ]

    def _subgraph(self, gm: fx.GraphModule, operands: Sequence[Any]) -> Callable[[Any], Any]:
        """A function that lowers `gm` on the values that it is given, and then `operands`."""
        examples = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]

        def lower(first: Sequence[Any]) -> Any:
            arguments, copies = [*first, *operands], []
            for k, example in enumerate(examples):
                if isinstance(example, torch.Tensor):
                    meta = [describe_tensor(example)]
                    arguments[k] = self._lowering.call("clone", ["self"], [arguments[k]], (), meta)
                    copies.append(arguments[k])
            results = self.lower_graph(gm.graph, arguments)
            if any(copy.is_written for copy in copies):
                raise _core.Unsupported("a branch or a loop's body writes to its operand")
            return results

        return lower

    def _zeros(self, example: torch.Tensor) -> Any:
        size = [
            n if isinstance(n, int) else self._sizes.convert(n.node.expr) for n in example.shape
        ]
        return self._lowering.call("zeros", ["size"], [size], (), [describe_tensor(example)])

    def _attribute(self, node: fx.Node) -> Any:
        value = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if not isinstance(value, torch.Tensor):
            return value
        if value.numel() > _LARGEST_LITERAL:
            raise _core.Unsupported("a decomposition holds a large constant")
        arguments = [value.flatten().tolist(), list(value.shape)]
        return self._lowering.call(
            "literal", ["data", "size"], arguments, (), [describe_tensor(value)]
        )


def _symbols_of(example: Any) -> Any:
    return example.node.expr.free_symbols if isinstance(example, _NUMBERS) else set()


def _is_bound_beyond_sizes(size: Any, bound: Any) -> bool:
    """Export bounds a multiple of a size from data by that multiple of the largest int64."""
    is_size = isinstance(size, fx.Node) and isinstance(size.meta.get("val"), torch.SymInt)
    return is_size and isinstance(bound, int) and bound > torch.iinfo(torch.int64).max


def _leaves(example: Any) -> Sequence[Any]:
    return pytree.tree_leaves(example) if isinstance(example, (list, tuple)) else (example,)


def _describe_all(leaves: Sequence[Any]) -> list[_core.Meta]:
    return [describe_tensor(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _is_always_empty(example: Any) -> bool:
    if not isinstance(example, torch.Tensor) or not all(map(is_static, example.shape)):
        return False
    return 0 in map(traced_value, example.shape)


def _results_used(node: fx.Node) -> int:
    """One more than the position of the last result that matters."""
    count = len(node.meta["val"])
    used = [
        user.args[1] if user.target is operator.getitem else count - 1
        for user in node.users
        if user.users or user.target is not operator.getitem
    ]
    return max((position % count + 1 for position in used if isinstance(position, int)), default=0)


def _usable(value: Any) -> Any:
    if isinstance(value, _core.Unsupported):
        raise value
    return value
