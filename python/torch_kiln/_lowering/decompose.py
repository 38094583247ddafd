"""Traces PyTorch's decomposition of a single node."""

from __future__ import annotations

import contextlib
import logging
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from .._pytorch.internals import (
    DisableAutocast,
    FakeTensorMode,
    OpOverload,
    decomposition_of,
    detect_fake_mode,
    enable_python_dispatcher,
    pytree,
)
from .._pytorch.meta_fixes import dtypes_of

_CACHE_KEY = "kiln_decomposition"
_log = logging.getLogger(__name__)


def decompose(node: fx.Node) -> fx.GraphModule | None:
    """A graph of simpler ops whose placeholders are `node.all_input_nodes`, if there is one."""
    if _CACHE_KEY not in node.meta:
        node.meta[_CACHE_KEY] = _decompose(node)
    parts: fx.GraphModule | None = node.meta[_CACHE_KEY]
    return parts


def _decompose(node: fx.Node) -> fx.GraphModule | None:
    assert isinstance(node.target, OpOverload)
    function = decomposition_of(node.target)
    if function is None:
        return None
    expected = dtypes_of(node.meta.get("val"))
    # Autocast leaves no casts in the graph, only a result of another dtype.
    casts = [None, *(dtype for dtype in expected[:1] if dtype.is_floating_point)]
    for dtype in casts:
        try:
            parts = trace_in_place_of(node, function, dtype)
        except Exception as error:  # Decompositions fail in many ways on symbolic sizes.
            _log.debug("%s does not decompose: %s", node.target, error)
            continue
        results = fx.node.map_arg(parts.graph.output_node().args[0], lambda n: n.meta.get("val"))
        if dtypes_of(results) == expected:
            return parts
    return None


def operands_of(node: fx.Node) -> list[fx.Node]:
    """Its inputs, but for the subgraphs of a higher-order op."""
    return [each for each in node.all_input_nodes if _subgraph_of(each) is None]


def _subgraph_of(node: fx.Node) -> Any:
    """The graph module that the node stands for, or None."""
    if node.op != "get_attr":
        return None
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return value if isinstance(value, fx.GraphModule) else None


def trace_in_place_of(
    node: fx.Node, function: Callable[..., Any], float_dtype: torch.dtype | None = None
) -> fx.GraphModule:
    """Traces `function` on the node's arguments. The placeholders are `operands_of(node)`."""
    operands = operands_of(node)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(float_dtype) if float_dtype and tensor.is_floating_point() else tensor

    def run(*values: Any) -> Any:
        lookup = dict(zip(operands, pytree.tree_map_only(torch.Tensor, cast, values), strict=True))
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), lambda n: lookup[n] if n in lookup else _subgraph_of(n)
        )
        # Some decompositions edit their lists, and some give named tuples, which tracing builds.
        result = function(*(list(x) if isinstance(x, list) else x for x in args), **kwargs)
        return tuple(result) if isinstance(result, tuple) else result

    examples = [operand.meta["val"] for operand in operands]
    mode = detect_fake_mode([examples, node.meta.get("val")]) or FakeTensorMode()
    env = mode.shape_env
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        DisableAutocast(),
        enable_python_dispatcher(),
        mode,
        env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext(),
    ):
        parts: fx.GraphModule = make_fx(run)(
            *pytree.tree_map_only(torch.Tensor, _blank_like, examples)
        )
    # Some decompositions compute more than they return.
    parts.graph.eliminate_dead_code()
    return parts


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
