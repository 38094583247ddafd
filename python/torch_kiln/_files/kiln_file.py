"""A module that is one engine, as a .kiln file and back."""

from __future__ import annotations

import dataclasses
import json
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .. import _core
from .._common.device import resolve_device
from .._common.settings import CompilationSettings
from .._graph.argument_edits import Edit
from .._graph.signature import Example, Signature
from .._pytorch.internals import pytree
from .._runtime.cache import Cache, manifest_of
from .._runtime.derived_tensors import Dependent
from .._runtime.engine import WRITTEN, EngineModule, library_dirs, open_program, read_spec
from .._runtime.interface import Interface
from .._runtime.module import WHOLE_ENGINE, CompiledModule
from .._runtime.weight_encoding import WeightEncoding
from .migration import MISSING_FROM_DESCRIPTION, MISSING_FROM_REFIT_RULES
from .structures import LoadedSignature, dump, leaf_paths, restore


def write_engine(
    module: CompiledModule,
    sink: Callable[[bytes], object],
    *,
    targets: Sequence[str] = (),
    weights: bool | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Writes the file to `sink`. Compiles kernels for those of `targets` that the engine lacks."""
    interface = module._interface
    engine, state, results = _only_engine(module)
    file = open_program(engine.program)
    code = file.manifest().code
    for arch in dict.fromkeys([targets] if isinstance(targets, str) else targets):
        arch = "sm_90a" if arch == "sm_90" else arch  # Every such GPU has wgmma.
        if all(each.arch != arch for each in code):
            cache = Cache.of(interface.settings).arguments()
            code.append(_core.code_for(file, arch, library_dirs(), **cache))

    paths = [f"{WHOLE_ENGINE}.{name}" for name in engine.weight_names] + state
    positions = {path: position for position, path in enumerate(paths)}
    manifest = manifest_of(file.graph, read_spec(engine.spec)["options"], code)
    manifest.state = range(len(interface.examples), len(engine.kinds))
    manifest.names = names = {
        name: [positions[path] for path in places] for name, places in interface.weights.items()
    }
    if output_names is not None and len(set(output_names)) != len(engine.returns_size):
        raise ValueError(f"{len(engine.returns_size)} distinct output names are needed")
    manifest.outputs = output_names or _output_names(interface.signature.result, results)
    manifest.python = _describe(interface, engine.spec, state, results)
    rules = {"codings": interface.codings, "dependents": interface.dependents}
    manifest.refit = json.dumps(rules, default=vars)

    tensors = {k: operator.attrgetter(path)(module) for path, k in positions.items()}
    left_out = {*engine.missing, *map(positions.get, interface.missing_state)}
    if interface.settings.strip_engine_weights if weights is None else not weights:
        # No state dict brings the constants back.
        left_out.update(k for name in names if name not in interface.constants for k in names[name])
        # State holds what earlier calls left there.
        left_out.update(map(positions.get, state))
        for k in map(positions.__getitem__, interface.zeroed_state):
            tensors[k] = torch.zeros_like(tensors[k], device="cpu")
            left_out.remove(k)
    manifest.write(file.graph, {k: x for k, x in tensors.items() if k not in left_out}, sink)


def _only_engine(module: CompiledModule) -> tuple[EngineModule, list[str], list[Any]]:
    """Returns the module's one engine, the names of its state, and its results.

    A result is `[k]` for the engine's output k, or else a constant.
    """

    def unmoved(node: Any) -> Any:
        return node.args[0] if isinstance(node, fx.Node) and node.target == "to" else node

    def result(node: Any) -> Any:
        return [node.args[1] if node.args[0:1] == (call,) else 0] if type(node) is fx.Node else node

    graph = module.graph
    calls = graph.find_nodes(op="call_module")
    others = [n for n in graph.nodes if n.op == "call_function" and n.target != operator.getitem]
    placeholders = graph.find_nodes(op="placeholder")
    is_one = not others and [each.target for each in calls] == [WHOLE_ENGINE]
    if not is_one or list(map(unmoved, calls[0].args[: len(placeholders)])) != placeholders:
        raise _core.Unsupported(
            "a .kiln file holds one engine, but part of this module runs in PyTorch. Save it as "
            f"'exported_program'.\n{module._interface.fallbacks}".rstrip()
        )
    call = calls[0]
    state = [str(unmoved(node).target) for node in call.args[len(placeholders) :]]
    results = [result(unmoved(each)) for each in graph.output_node().args[0]]  # type: ignore[union-attr]
    return module.engines()[0], state, results


def _output_names(structure: pytree.TreeSpec, results: Sequence[Any]) -> list[str]:
    names: dict[int, str] = {}
    for path, result in zip(leaf_paths(structure), results, strict=True):
        name = ".".join(path) or "0"
        name = f"output{name}" if name[0].isdigit() else name
        if isinstance(result, list):
            names.setdefault(result[0], name + "_" * list(names.values()).count(name))
    return [names[k] for k in range(len(names))]


def _describe(interface: Interface, spec: str, state: list[str], results: list[Any]) -> str:
    signature = interface.signature
    described = {
        "spec": spec,
        "state": state,
        "results": results,
        "positional": signature.positional,
        "arguments": {name: dump(each) for name, each in signature.arguments.items()},
        "leaves": signature.leaves,
        "has_key_order": signature.has_key_order,
        "edits": signature.edits,
        "offsets": signature.offsets,
        "fixed": list(signature.fixed.items()),
        "result": dump(signature.result),
        "examples": [
            [x.dtype and str(x.dtype).removeprefix("torch."), x.sizes, x.varying]
            for x in interface.examples
        ],
        "fingerprint": interface.fingerprint,
        "constants": list(interface.constants),
        "sparse": interface.sparse,
        "zeroed_state": list(interface.zeroed_state),
    }
    try:
        return json.dumps(described)
    except TypeError as error:
        raise _core.Unsupported(f"a .kiln file cannot hold this signature: {error}") from None


def read_engine(
    file: _core.File,
    settings: CompilationSettings,
    ports: tuple[Sequence[int], Sequence[int]] | None = None,
) -> CompiledModule:
    """Makes a module from a file. With `ports` its inputs and outputs are flat, in that order."""
    manifest, device = file.manifest(), resolve_device(settings.device)
    described, rules = _described(manifest), MISSING_FROM_REFIT_RULES | json.loads(manifest.refit)
    spec = _with_settings(described["spec"], settings)
    precision = read_spec(spec)["options"].get("precision")
    settings = dataclasses.replace(
        settings, enabled_precisions=precision and getattr(torch, precision)
    )

    state: list[str] = described["state"]
    if any(re.search(r'["\\\r\n]', name) for name in state):  # FX writes them into Python code.
        raise _core.InputError(f"the file is damaged: its state has the names {state}")
    count = file.weight_count()
    buffers: list[torch.Tensor] = []

    def weights(packed: Collection[int]) -> list[Any]:
        file.require_unchanged()  # Building the kernels may have taken long.
        home = None if settings.enable_weight_streaming else device.index
        with torch.inference_mode(False):
            tensors = file.tensors(home, device.index, list(packed))
        buffers.extend(tensors[count:])
        return [file if x is None else x for x in tensors[:count]]

    cache = Cache.of(settings)
    missing = [k for k in file.missing() if k < count]
    engine = EngineModule(file.graph, weights, spec, device, cache, file, missing)
    file.require_unchanged()
    paths = [f"{WHOLE_ENGINE}.{name}" for name in engine.weight_names] + state
    examples = [
        Example(dtype and getattr(torch, dtype), tuple(sizes), tuple(varying))
        for dtype, sizes, varying in described["examples"]
    ]
    signature, results = _signature(described), described["results"]
    order: Sequence[int] = range(len(examples))
    if ports:
        order, results = ports[0], [[k] for k in ports[1]]
        signature = _flat_signature(len(order), len(results))
    examples = [examples[k] for k in order]
    interface = Interface(
        signature,
        device,
        input_devices=[device if each.dtype else None for each in examples],
        written=[position for position, k in enumerate(order) if engine.kinds[k] == WRITTEN],
        examples=examples,
        settings=settings.without_custom_cache(),
        weights={name: [paths[k] for k in each] for name, each in manifest.names.items()},
        fingerprint=described["fingerprint"],
        fallbacks="",
        constants=described["constants"],
        codings=[WeightEncoding(**each) for each in rules["codings"]],
        dependents=[Dependent(**each) for each in rules["dependents"]],
        sparse=[(name, axis) for name, axis in described["sparse"]],
        zeroed_state=described["zeroed_state"],
        missing_state=[paths[k] for k in file.missing() if k >= count],
    )
    graph = _graph(order, state, len(manifest.outputs), results)
    attributes = {WHOLE_ENGINE: engine, **dict(zip(state, buffers, strict=True))}
    return CompiledModule(attributes, graph, interface)


def _with_settings(spec: str, settings: CompilationSettings) -> str:
    read = json.loads(spec)
    options = read["options"]
    options.pop("streams_weights", None)
    if settings.enable_weight_streaming:
        options["streams_weights"] = True
    if settings.optimization_level is not None:
        options["optimization_level"] = settings.optimization_level
    return json.dumps(read, separators=(",", ":"))


def _signature(described: Mapping[str, Any]) -> Signature:
    return LoadedSignature(
        tuple(described["positional"]),
        {name: restore(*each) for name, each in described["arguments"].items()},
        tuple(described["leaves"]),
        dict(described["fixed"]),
        restore(*described["result"]),
        described["has_key_order"],
        [Edit(*each) for each in described["edits"]],
        described["offsets"],
    )


def _described(manifest: _core.Manifest) -> Any:
    if not manifest.python:
        raise _core.InputError("this is a cache's entry, which lacks the model's signature")
    return MISSING_FROM_DESCRIPTION | json.loads(manifest.python)


def input_names(file: _core.File) -> list[str]:
    count = len(_described(file.manifest())["examples"])
    return [port.name for port in _core.Signature(file.graph).inputs[:count]]


def _flat_signature(inputs: int, outputs: int) -> Signature:
    names = tuple(f"input{k}" for k in range(inputs))
    result = pytree.tree_structure(0 if outputs == 1 else (0,) * outputs)
    return Signature(names, dict.fromkeys(names, pytree.tree_structure(0)), names, {}, result)


def _graph(
    order: Sequence[int], state: Sequence[str], outputs: int, results: Sequence[Any]
) -> fx.Graph:
    graph = fx.Graph()
    inputs = {k: graph.placeholder(f"input_{k}") for k in order}
    operands = [inputs[k] for k in sorted(inputs)]
    operands += [graph.create_node("get_attr", name) for name in state]
    made = [call := graph.call_module(WHOLE_ENGINE, tuple(operands))]
    if outputs != 1:
        made = [graph.call_function(operator.getitem, (call, k)) for k in range(outputs)]
    graph.output(tuple(made[each[0]] if isinstance(each, list) else each for each in results))
    return graph
