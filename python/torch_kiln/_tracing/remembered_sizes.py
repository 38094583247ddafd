"""Refuses a model that caches something made from one input's size, and uses it for another size.

All calls within a trace have the same sizes, so only eager calls can show that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram

from .._pytorch.internals import pytree
from .._pytorch.sizes import traced_value
from .._runtime.compare import are_alike, cloned, same_draws
from .checked_tracer import ASSIGNED, FILLS_TABLES, keeping_attributes
from .untraceable import refusal


def refuse_memory_of_sizes(program: ExportedProgram, model: torch.nn.Module, given: Any) -> None:
    """`given` are the arguments and the keywords that `program` was traced with."""
    if not program.graph_module.meta[FILLS_TABLES] or not (other := _resized(program, given)):
        return
    state = program.graph_module.meta[ASSIGNED]

    def answer(arguments: Any, earlier: Any) -> Any:
        with keeping_attributes(model):
            # The state that an engine keeps too starts afresh.
            with keeping_attributes(model, only=state), same_draws():
                model(*cloned(earlier[0]), **cloned(earlier[1]))
            with same_draws():
                return cloned(model(*cloned(arguments[0]), **cloned(arguments[1])))

    for a, b in (given, other), (other, given):
        try:
            results = answer(a, earlier=a), answer(a, earlier=b)
        except Exception:  # The model does not take those sizes.
            continue
        if not are_alike(*results, model):
            raise refusal("the model's result depends on the sizes of its earlier inputs.")


def _resized(program: ExportedProgram, given: Any) -> Any:
    """The same arguments, at other sizes in their ranges. None if no size varies."""
    leaves, structure = pytree.tree_flatten(given)
    nodes = program.graph.find_nodes(op="placeholder")[-len(leaves) :]
    shapes = [getattr(node.meta.get("val"), "shape", ()) for node in nodes]
    values = {}
    for size in (n for shape in shapes for n in shape if isinstance(n, torch.SymInt)):
        if size.node.expr.is_Symbol and size.node.expr in program.range_constraints:
            bounds, now = program.range_constraints[size.node.expr], traced_value(size)
            least = max(int(bounds.lower), 2)
            values[size.node.expr] = least if least < now else int(min(bounds.upper, 2 * now))
    for k, shape in enumerate(shapes):
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt) and (n := size.node.expr.subs(values)).is_number:
                positions = torch.arange(int(n), device=leaves[k].device) % traced_value(size)
                leaves[k] = leaves[k].index_select(axis, positions)
    return structure.unflatten(leaves) if values else None
