"""Adds programs for other sizes to a compiled module that is one engine.

Each is traced and lowered by itself. It finds the weights that the engine holds by their names.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import _core
from .._core import Unsupported
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._graph.nodes import device_of
from .._lowering.lower import number_holder
from .._precision.autocast import mark_float32_ops
from .._pytorch.sizes import is_static, traced_value
from .._runtime.cache import Cache
from .._runtime.compare import have_same_bits
from .._runtime.engine import WRITTEN, EngineModule, open_program
from .._runtime.module import WHOLE_ENGINE, CompiledModule
from .._runtime.output_shapes import common_outputs, describe_outputs
from .assemble import Assembler
from .partition import excluded_nodes
from .pipeline import Prepared


@dataclasses.dataclass(frozen=True)
class Results:
    """How a module makes the model's flat results of its engine's outputs."""

    # For each result: a list with the position of its output, or else a constant.
    sources: Sequence[Any]
    # For each output, what decides how the module passes it on.
    kinds: Sequence[Any]

    @classmethod
    def of(cls, capture: Capture) -> Results:
        output: Any = capture.gm.graph.output_node()
        nodes = output.all_input_nodes
        sources = [[nodes.index(x)] if isinstance(x, fx.Node) else x for x in output.args[0]]
        return cls(sources, [_kind_of(node, capture) for node in nodes])

    def outputs_of(self, capture: Capture) -> list[fx.Node | int]:
        """The outputs from which the module makes the results of another capture."""
        results: Any = capture.gm.graph.output_node().args[0]
        outputs: dict[int, Any] = {}
        for source, result in zip(self.sources, results, strict=True):
            wanted = outputs.setdefault(source[0], result) if isinstance(source, list) else source
            if result is not wanted and (type(result), result) != (type(wanted), wanted):
                raise Unsupported("the model returns other constants or aliases for them")
        if [_kind_of(each, capture) for each in outputs.values()] != self.kinds:
            raise Unsupported("the model returns other types for them")
        return list(outputs.values())


def _kind_of(result: Any, capture: Capture) -> Any:
    if not isinstance(result, fx.Node):
        return type(result)
    if (device := device_of(result)) is not None:
        return device.type == capture.device.type
    return int if isinstance(result.meta["val"], torch.SymInt) else type(result.meta["val"])


class Extension:
    """Gathers programs, and then builds the module's engine again with them."""

    def __init__(self, module: CompiledModule, results: Results) -> None:
        self._module, self._results = module, results
        self._engine = module.engines()[0]
        self._file = open_program(self._engine.program)
        self._graph: _core.Graph = self._file.graph
        self._spec = json.loads(self._engine.spec)
        self._interface = module._interface
        self._weights = self._engine.weights()
        self._shapes = self._engine.engine.weight_shapes()

    def program_count(self) -> int:
        return self._graph.program_count()

    def accepts(self, sizes: Sequence[int]) -> bool:
        return not refusal_of(self._graph, sizes)

    def add(
        self, prepared: Prepared, sizes: Sequence[int], why_no_weights: str = ""
    ) -> _core.Graph:
        """Returns the program that was traced at `sizes`. After `Unsupported` nothing has changed.

        With `why_no_weights` the program may take no tensor from the model.
        """
        capture, settings, interface = prepared.capture, prepared.settings, self._interface
        if prepared.signature != interface.signature:
            raise Unsupported("the model's results are structured differently for them")
        if excluded_nodes(capture.gm.graph, settings):
            raise Unsupported("some of their ops are to run in PyTorch")
        renamed = self._give_engines_names(capture, prepared.constants)
        mark_float32_ops(capture, settings)
        outputs = self._results.outputs_of(capture)
        assembler = Assembler(capture, Aliasing(capture.gm.graph), settings, interface.device)
        program, nodes = assembler.lower_whole(outputs)
        if refusal := refusal_of(program, sizes):  # Kiln's rule for an op may be the stricter.
            raise Unsupported(refusal)
        graph = self._graph.with_program(program, len(capture.inputs))

        names = [port.name for port in _core.Signature(graph).weights[len(self._weights) :]]
        if names and why_no_weights:
            raise Unsupported(f"they need '{names[0]}', but {why_no_weights}")
        tensors = {capture.names.get(x.name, x.name): capture.owned[x.name] for x in nodes}
        self._graph = graph
        self._describe(capture, outputs)
        self._keep({name: tensors[name] for name in names})
        self._note(prepared, renamed)
        return program

    def finish(self) -> None:
        """Builds the engine, and puts it into the module."""
        interface = self._interface
        is_written = [port.is_written for port in _core.Signature(self._graph).inputs]
        kinds = zip(self._spec["inputs"], is_written, strict=True)
        self._spec["inputs"] = "".join(WRITTEN if writes else kind for kind, writes in kinds)
        engine = EngineModule(
            self._graph,
            lambda _: self._weights,
            json.dumps(self._spec, separators=(",", ":")),
            interface.device,
            Cache.of(interface.settings),
            self._file,
        )
        if (budget := self._engine.engine.budget) not in (None, engine.engine.budget):
            engine.engine.budget = min(budget, engine.engine.weight_bytes())
            engine.reload()
        written = {
            *interface.written,
            *filter(is_written.__getitem__, range(len(interface.examples))),
        }
        self._module._modules[WHOLE_ENGINE] = engine
        vars(self._module)["_interface"] = dataclasses.replace(interface, written=sorted(written))
        self._module.recompile()

    def _give_engines_names(self, capture: Capture, constants: Sequence[str]) -> dict[str, str]:
        """Renames the tensors that the engine has under another name, or whose name is taken.

        Export numbers the constants of each trace afresh. Returns those that got a new name.
        """
        titles = [port.name for port in _core.Signature(self._graph).weights]
        positions = {_path_of(k): k for k in range(len(titles))}
        renamed = {}
        for key, tensor in capture.owned.items():
            name = capture.names.get(key, key)
            places = self._interface.weights.get(name, ())
            k = next((positions[path] for path in places if path in positions), None)
            if k is None:
                continue
            if name in constants and not _is_same(self._weights[k], self._shapes[k], tensor):
                capture.names[key] = renamed[name] = f"{name}@{self.program_count()}"
            else:
                capture.names[key] = titles[k]
        return renamed

    def _describe(self, capture: Capture, outputs: Sequence[fx.Node | int]) -> None:
        def example_of(output: fx.Node | int) -> Any:
            if not isinstance(output, fx.Node):
                return output
            return output.meta["val"] if (held := number_holder(output)) is None else held

        takes, gives = [x.meta["val"] for x in capture.inputs], list(map(example_of, outputs))
        if (common := common_outputs(self._spec["outputs"], takes, gives)) is not None:
            self._spec["outputs"] = common
            return
        static = [
            [k, axis, traced_value(size)]
            for k, example in enumerate(self._interface.examples)
            for axis in example.varying
            if example.dtype and is_static(size := takes[k].shape[axis])
        ]
        described = describe_outputs(takes, gives, False)
        self._spec.setdefault("other_ranks", []).append([static, described])

    def _keep(self, tensors: dict[str, torch.Tensor]) -> None:
        """Takes copies of the weights that the engine lacks."""
        interface = self._interface
        home = "cpu" if interface.settings.enable_weight_streaming else interface.device
        places = dict(interface.weights)
        for name, tensor in tensors.items():
            # Names that are tied share one list of places.
            shared = interface.weights.get(name)
            tied = [each for each, paths in interface.weights.items() if paths is shared]
            places |= dict.fromkeys([name, *tied], [*(shared or ()), _path_of(len(self._weights))])
            with torch.inference_mode(False):
                self._weights.append(tensor.detach().to(home, copy=True))
            self._shapes.append(list(tensor.shape))
        self._interface = dataclasses.replace(interface, weights=places)

    def _note(self, prepared: Prepared, renamed: dict[str, str]) -> None:
        """Records what a refit must know of the program's weights."""
        interface = self._interface
        constants = [renamed.get(name, name) for name in prepared.constants]
        dependents = [
            dataclasses.replace(each, name=renamed.get(each.name, each.name))
            for each in prepared.dependents
        ]
        self._interface = dataclasses.replace(
            interface,
            constants=_union(interface.constants, [x for x in constants if x in interface.weights]),
            codings=_union(interface.codings, prepared.codings),
            sparse=_union(interface.sparse, prepared.sparse),
            dependents=_union(interface.dependents, dependents),
        )


def refusal_of(graph: _core.Graph, sizes: Sequence[int]) -> str:
    """Why an engine would refuse arguments of these sizes, or nothing."""
    signature = _core.Signature(graph)
    least = [size for port in signature.inputs for size in ([0] if port.is_int else port.min)]
    try:
        signature.check([*sizes, *least[len(sizes) :]])  # The rest is state, of fixed shapes.
    except _core.InputError as error:
        return str(error)
    return ""


def _path_of(weight: int) -> str:
    return f"{WHOLE_ENGINE}.weight_{weight}"


def _is_same(held: torch.Tensor, shape: list[int], tensor: torch.Tensor) -> bool:
    is_alike = (held.dtype, shape) == (tensor.dtype, list(tensor.shape))
    return is_alike and have_same_bits(held, tensor)


def _union(known: Sequence[Any], more: Sequence[Any]) -> list[Any]:
    return [*known, *(each for each in more if each not in known)]
