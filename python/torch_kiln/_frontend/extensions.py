"""What users add to the compiler: graph passes, and ops rewritten in terms of other ops."""

from __future__ import annotations

import copy
import dataclasses
import enum
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from .._common.settings import CompilationSettings
from .._core import Unsupported
from .._pytorch.internals import FakeTensorMode, detect_fake_mode, pytree
from .._pytorch.sizes import traced_value
from .._runtime.debug_hooks import note_pass
from ..logging import _warn_once
from .fused_layers import FUSED_LAYERS

_Function = TypeVar("_Function", bound=Callable[..., Any])
Pass = Callable[[fx.GraphModule, CompilationSettings], fx.GraphModule]


class ConverterPriority(enum.Enum):
    """`HIGH` tries a converter before those already registered, and `STANDARD` after them."""

    STANDARD = enum.auto()
    HIGH = enum.auto()


@dataclasses.dataclass(frozen=True)
class ConversionContext:
    """The first argument of a converter.

    Attributes:
        compilation_settings: The settings that the model is being compiled with.
    """

    compilation_settings: CompilationSettings

    @property
    def net(self) -> NoReturn:
        """Raises `Unsupported`, so that a converter written for TensorRT's API is skipped."""
        raise Unsupported("it calls TensorRT's network API. Write it with PyTorch ops.")


@dataclasses.dataclass(frozen=True)
class _Converter:
    function: Callable[..., Any]
    validator: Callable[[fx.Node, CompilationSettings], bool] | None
    supports_dynamic_shapes: bool


CONVERTERS: dict[Any, list[_Converter]] = defaultdict(list)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
PASSES: list[Pass] = []


def dynamo_tensorrt_converter(
    key: Any,
    *,
    enabled: bool = True,
    capability_validator: Callable[[fx.Node, CompilationSettings], bool] | None = None,
    priority: ConverterPriority = ConverterPriority.STANDARD,
    supports_dynamic_shapes: bool = False,
    requires_output_allocator: bool = False,
) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a converter: a way to compute an op with other ops.

    The converter is `f(ctx, target, args, kwargs, name)`. It is traced with the op's arguments, and
    must return tensors of the op's dtypes and shapes, or compiling raises `ValueError`. The first
    converter that applies is used, in preference to Kiln's own rule.

    Args:
        key: The op, such as `torch.ops.example.squash.default`. Without the overload it stands for
            all of them.
        enabled: False registers nothing.
        capability_validator: `f(node, settings)` returns whether the converter applies to that
            call.
        priority: Whether it is tried before or after the op's other converters.
        supports_dynamic_shapes: Without it, the converter is skipped where a size varies.
        requires_output_allocator: Has no effect.
    """

    def register(function: _Function) -> _Function:
        if enabled:
            converter = _Converter(function, capability_validator, supports_dynamic_shapes)
            known = CONVERTERS[key]
            known.insert(0 if priority is ConverterPriority.HIGH else len(known), converter)
        return function

    return register


def register_torch_trt_decomposition(
    aten_op: Any, registry: dict[Any, Callable[..., Any]] = DECOMPOSITIONS
) -> Callable[[_Function], _Function]:
    """Returns a decorator that registers a decomposition: a converter that always applies.

    The function takes the op's own arguments, and computes its result with other ops.

    Args:
        aten_op: An op, or a list of ops.
        registry: The table to add it to. Kiln reads only the default one.
    """

    def register(function: _Function) -> _Function:
        registry.update(dict.fromkeys(pytree.tree_leaves(aten_op), function))
        return function

    return register


def _aten_lowering_pass(function: Pass | None = None, *, index: int | None = None) -> Any:
    """Registers a graph pass. Use it as a decorator, with or without arguments.

    Args:
        function: `f(gm, settings)`, which returns the rewritten `torch.fx.GraphModule`. It is given
            each captured graph of ATen calls, and must keep its placeholders and its number of
            outputs.
        index: Its position among your passes. By default it runs last.
    """

    def register(function: Pass) -> Pass:
        PASSES.insert(len(PASSES) if index is None else index, function)
        return function

    return register if function is None else register(function)


def _remove_lowering_pass(*, index: int) -> None:
    """Removes the graph pass at position `index`. Raises `IndexError` if there is none."""
    del PASSES[index]


def run_passes(gm: fx.GraphModule, settings: CompilationSettings) -> fx.GraphModule:
    if not PASSES:
        return gm
    gm = fx.GraphModule(gm, copy.deepcopy(gm.graph))
    mode = _fake_mode([node.meta.get("val") for node in gm.graph.nodes])
    for rewrite in PASSES:
        before = {node: (node.target, node.args, node.kwargs) for node in gm.graph.nodes}
        name = getattr(rewrite, "__name__", "")
        note_pass("before", name, gm)
        gm = rewrite(gm, settings)
        note_pass("after", name, gm)
        # What a pass adds or changes has no example, or a wrong one.
        stale: set[fx.Node] = set()
        for node in gm.graph.nodes:
            is_same = before.get(node) == (node.target, node.args, node.kwargs)
            if (
                node.op in ("placeholder", "output")
                or is_same
                and stale.isdisjoint(node.all_input_nodes)
            ):
                continue
            stale.add(node)
            args, kwargs = _examples(node)
            with mode, torch.no_grad():
                value = getattr(fx.Interpreter(gm), node.op)(node.target, args, kwargs)
            is_real = node.op == "get_attr" and isinstance(value, torch.Tensor)
            node.meta["val"] = mode.from_tensor(value, static_shapes=True) if is_real else value
    return gm


def replacement(node: fx.Node, settings: CompilationSettings) -> fx.GraphModule | None:
    """Traces the converter or decomposition for `node`, if there is one.

    The graph's placeholders are `node.all_input_nodes`.
    """
    keys = node.target, getattr(node.target, "overloadpacket", None)
    for converter in (each for key in keys for each in CONVERTERS.get(key, ())):
        if _accepts(converter, node, settings):
            context, function = ConversionContext(settings), converter.function
            try:
                return _trace(
                    node, lambda *a, f=function, c=context, **k: f(c, node.target, a, k, node.name)
                )
            except Unsupported as error:
                _warn_once(f"The converter for {node.target} is not used, because {error}")
    decomposition = DECOMPOSITIONS.get(keys[0]) or DECOMPOSITIONS.get(keys[1])
    decomposition = decomposition or FUSED_LAYERS.get(getattr(keys[1], "__name__", ""))
    return _trace(node, decomposition) if decomposition else None


def _accepts(converter: _Converter, node: fx.Node, settings: CompilationSettings) -> bool:
    sizes = (
        size
        for value in pytree.tree_leaves((_examples(node), node.meta.get("val")))
        for size in (value.shape if isinstance(value, torch.Tensor) else [value])
    )
    if not converter.supports_dynamic_shapes and any(isinstance(n, torch.SymInt) for n in sizes):
        return False
    return converter.validator is None or converter.validator(node, settings)


def _trace(node: fx.Node, function: Callable[..., Any]) -> fx.GraphModule:
    operands = node.all_input_nodes

    def run(*values: Any) -> Any:
        given = dict(zip(operands, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*args, **kwargs)

    # Distinct objects, since tracing tells its inputs apart by identity.
    examples = [operand.meta["val"] for operand in operands]
    with _fake_mode([examples, node.meta.get("val")]), torch.no_grad():
        examples = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, examples)
        traced: fx.GraphModule = make_fx(run, pre_dispatch=True)(*examples)
    results = fx.map_arg(traced.graph.output_node().args[0], lambda n: n.meta["val"])
    if (came := _describe(results)) != (wanted := _describe(node.meta.get("val"))):
        raise ValueError(f"the replacement for {node.target} returns {came}, not {wanted}")
    return traced


def _describe(values: Any) -> list[str]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(values))
    return [f"{x.dtype}{list(map(traced_value, x.shape))}" for x in tensors]


def _examples(node: fx.Node) -> Any:
    return fx.map_arg((node.args, node.kwargs), lambda n: n.meta.get("val"))


def _fake_mode(examples: Any) -> FakeTensorMode:
    return detect_fake_mode(examples) or FakeTensorMode()
