"""The frontend for exported programs."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from .._common.input import Input
from .._common.settings import CompilationSettings
from .._core import Unsupported
from .._graph.argument_edits import EDITS
from .._graph.capture import Capture
from .._graph.signature import KEY_ORDER, Signature
from .._graph.storage_offsets import traced_offsets
from .._pytorch.guards import recover_guards
from .._pytorch.internals import assume, pytree
from .._pytorch.sizes import Range
from .._tracing.export_module import IS_ONE_CASE
from .._tracing.zero_one_sizes import LEAST_SIZES
from ..logging import _logger
from .flatten import Flattener, uses_vmap
from .prequantized import with_plain_weights, without_null_zero_points
from .sparse_matrices import without_sparse_matrices

# An input's name, its description, one of its axes, and that axis's size in the graph.
_Axis = tuple[str, Input, int, int | torch.SymInt]
_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


def capture_program(
    program: ExportedProgram,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    settings: CompilationSettings,
) -> tuple[Capture, Signature]:
    """Flattens `program`. The `Input`s among `args` and `kwargs` refine its ranges."""
    signature = _signature_of(program)
    recover_guards(program)
    if uses_vmap(program.graph_module):
        program = program.run_decompositions({})
    flattener = Flattener(settings)
    specs = program.graph_signature.input_specs
    placeholders = program.graph.find_nodes(op="placeholder")
    leaves = enumerate(signature.leaves)
    names: dict[str, str] = {}
    arguments: list[Any] = []
    by_target: dict[str, Any] = {}
    for spec, source in zip(specs, placeholders, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            position, name = next(leaves)
            if position in signature.fixed:
                arguments.append(signature.fixed[position])
                continue
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            name = str(spec.target)
        else:
            raise Unsupported(f"the program has an input of kind {spec.kind.name}: {source.name}")
        node = flattener.placeholder(source.name, source.meta["val"])
        if spec.kind != InputKind.USER_INPUT:
            holder = program.state_dict if name in program.state_dict else program.constants
            flattener.owned[node.name] = holder[name]
        names[node.name] = name
        by_target[spec.target or source.name] = node
        arguments.append(node)

    results = []
    outputs = flattener.add(program.graph_module, arguments)
    for output, value in zip(program.graph_signature.output_specs, outputs, strict=True):
        if output.kind.name in _MUTATIONS:
            target = by_target[str(output.target)]
            flattener.call(torch.ops.aten.copy_.default, (target, value), target.meta["val"], value)
        elif output.kind == OutputKind.USER_OUTPUT:
            results.append(value)
    capture = Capture(flattener.finish(results), names, flattener.owned)
    described = any(isinstance(leaf, Input) for leaf in pytree.tree_leaves((args, kwargs)))
    given = signature.flatten(args, kwargs) if described else []
    _name_inputs(capture, given)
    axes = list(_described_axes(capture, given))
    capture.ranges, capture.profiles = _ranges(program, capture, axes), _later_profiles(axes)
    offsets = traced_offsets(capture.gm.graph, capture.inputs)
    signature = dataclasses.replace(signature, offsets=offsets)
    capture = without_sparse_matrices(with_plain_weights(capture))
    return without_null_zero_points(capture), signature


def _name_inputs(capture: Capture, given: Sequence[Any]) -> None:
    """Errors and files call an input by its `Input`'s name, if that has one."""
    pairs = zip(capture.inputs, given, strict=False)
    named = {node.name: spec.name for node, spec in pairs if isinstance(spec, Input) and spec.name}
    capture.names |= named
    for name in named.values():
        if list(capture.names.values()).count(name) > 1:
            raise ValueError(f"an Input is named '{name}', as is another input or a weight")


def _signature_of(program: ExportedProgram) -> Signature:
    in_spec, out_spec = program.call_spec
    positional, keywords = in_spec.children()
    call = program.module_call_graph[0].signature
    count = positional.num_children
    names = (call and call.forward_arg_names) or [f"arg{k}" for k in range(count)]
    arguments = dict(zip(names[:count], positional.children(), strict=True))
    arguments |= zip(keywords.context, keywords.children(), strict=True)
    leaves = tuple(
        name + pytree.keystr(path)
        for name, structure in arguments.items()
        for path, _ in pytree.tree_leaves_with_path(structure.unflatten([0] * structure.num_leaves))
    )
    specs = [s for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT]
    fixed = {k: s.arg.value for k, s in enumerate(specs) if isinstance(s.arg, ConstantArgument)}
    meta = program.graph_module.meta
    findings = meta.get(KEY_ORDER, False), meta.get(EDITS, ())
    return Signature(tuple(names[:count]), arguments, leaves, fixed, out_spec, *findings)


def _ranges(program: ExportedProgram, capture: Capture, axes: Sequence[_Axis]) -> dict[str, Range]:
    _tie_shared_axes(axes)
    # Export starts a range at 2 only to avoid special cases, and itself runs such a program at 1.
    bounds = {
        symbol: (1 if each.lower == 2 else int(each.lower), int(min(each.upper, sys.maxsize)))
        for symbol, each in program.range_constraints.items()
        if symbol.is_symbol and each.lower >= 0
    }
    excluded = program.graph_module.meta.get(LEAST_SIZES, {})
    bounds = {s: (excluded.get(str(s), low), high) for s, (low, high) in bounds.items()}
    is_alone = not program.graph_module.meta.get(IS_ONE_CASE)
    hints = {}
    for node in capture.inputs:
        example = node.meta["val"]
        for size in example.shape if isinstance(example, torch.Tensor) else [example]:
            if isinstance(size, torch.SymInt) and size.node.expr in bounds:
                hints[size.node.expr] = size.node.hint
    for name, spec, axis, size in axes:
        low, opt, high = (shape[axis] for shape in spec._bounds())
        symbol = size.node.expr if isinstance(size, torch.SymInt) else None
        if is_alone and symbol is None and (low, high) != (size, size):
            raise ValueError(
                f"input '{name}' is given sizes {low} to {high} on axis {axis}, but the program "
                f"was exported for {size} only.\n  Export it with that axis in dynamic_shapes."
            )
        if symbol not in bounds:
            continue
        hints[symbol] = opt
        least, most = bounds[symbol]
        if low == high:
            continue
        bounds[symbol] = (
            max(low, least) if least > 1 or str(symbol) in excluded else low,
            min(high, most),
        )
        if is_alone and bounds[symbol] != (low, high):
            _logger.warning(
                "Input '%s' is given sizes %d to %d on axis %d, but the model as traced holds for "
                "%d to %d only, so the engine refuses the rest.",
                *(name, low, high, axis, *bounds[symbol]),
            )
    ranges: dict[str, Range] = {}
    for symbol, hint in hints.items():
        low, high = bounds[symbol]
        typical = min(max(low, 2 if hint is None else int(hint)), high)
        ranges[str(symbol)] = (low, None if high == sys.maxsize else high, typical)
    return ranges


def _later_profiles(axes: Sequence[_Axis]) -> list[dict[str, int]]:
    """The typical value of each symbol, in each profile but the first."""
    counts = {name: len(spec.profiles) for name, spec, _, _ in axes if spec.profiles}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the inputs must have the same number of profiles, but have {counts}")
    found: list[dict[str, int]] = [{} for _ in range(1, max(counts.values(), default=0))]
    for _, spec, axis, size in axes:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            for sizes, profile in zip(found, spec.profiles[1:], strict=False):
                sizes[str(size.node.expr)] = profile["opt_shape"][axis]
    return found


def _described_axes(capture: Capture, given: Sequence[Any]) -> Iterator[_Axis]:
    """Each axis that an `Input` describes, with its size in the graph."""
    for node, spec in zip(capture.inputs, given, strict=False):
        example, name = node.meta["val"], capture.names[node.name]
        if isinstance(spec, Input) and isinstance(example, torch.Tensor):
            if len(spec._bounds()[0]) != example.dim():
                raise ValueError(f"input '{name}' was exported with rank {example.dim()}: {spec}")
            for axis, size in enumerate(example.shape):
                yield name, spec, axis, size


def _tie_shared_axes(axes: Sequence[_Axis]) -> None:
    first: dict[str, tuple[list[int], int | torch.SymInt]] = {}
    for _, spec, axis, size in axes:
        if shared := spec.shared_dims.get(axis):
            sizes = [shape[axis] for shape in spec._bounds()]
            expected, other = first.setdefault(shared, (sizes, size))
            if sizes != expected:
                raise ValueError(f"the axes named '{shared}' have ranges {expected} and {sizes}")
            assume(size == other)
