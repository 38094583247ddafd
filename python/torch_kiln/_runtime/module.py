"""The module that compiling returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from .._common.device import resolve_device
from .._core import InputError, Unsupported
from .._graph.signature import Signature
from .._model_state.follower import Follower, Slot
from .._model_state.snapshot import Snapshot
from .._pickles import reduced
from .._pytorch.internals import keywords_of_export
from ..logging import _logger
from .engine import EngineModule, Run, is_being_traced
from .fx_pickle import PackedModule
from .interface import Interface
from .moving import move
from .refit_gate import Gate

# The name of the only child, in a module that is one engine.
WHOLE_ENGINE = "_run_on_acc_0"


class MissingSizes(Protocol):
    """Builds programs for the sizes in the declared range that a module has none for yet."""

    def provide(self, module: CompiledModule, inputs: Sequence[Any]) -> None:
        """Makes the module accept these flat inputs, if they are of such sizes."""

    def describe(self) -> str: ...


class _StructuredCodeGen(fx.graph.CodeGen):
    """Lets `fx.Interpreter`, and so `torch.export`, pass arguments as a caller does."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature = signature

    def process_inputs(self, *args: Any) -> Any:
        keywords = keywords_of_export()
        names = [name for name in self._signature.arguments if name not in keywords] + keywords
        return self._signature.flatten((), dict(zip(names, args, strict=True)))

    def process_outputs(self, outputs: Any) -> Any:
        return self._signature.unflatten(outputs)


class CompiledModule(fx.GraphModule):
    """Takes the arguments of the model that it was compiled from, and returns the same structure.

    Its graph is flat. The children `_run_on_acc_N` are engines, and `_run_on_gpu_N` run in PyTorch.
    """

    _interface: Interface
    _gate: Gate
    # Set if it shares state with the model that it was compiled from.
    _follower: Follower | None = None
    _missing_sizes: MissingSizes | None = None
    _is_refitted = False
    _flat_forward: Callable[..., tuple[Any, ...]]

    def __init__(self, root: Any, graph: fx.Graph, interface: Interface) -> None:
        vars(self)["_interface"] = interface
        vars(self)["_gate"] = Gate()
        super().__init__(root, graph, "CompiledModule")
        self.train(False)

    def recompile(self) -> Any:
        self.graph.set_codegen(_StructuredCodeGen(self._interface.signature))
        code = super().recompile()
        # FX gives each instance a class of its own, and has just set these two on it.
        own: Any = type(self)
        own._flat_forward, own.forward = (
            own.forward,
            self._interface.signature.naming(CompiledModule._structured_forward),
        )
        own.__call__ = CompiledModule._call
        vars(self)["_direct"] = self._direct_call()
        return code

    def engines(self) -> list[EngineModule]:
        return [child for child in self.children() if isinstance(child, EngineModule)]

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__
        direct = state["_direct"]
        is_observed = state["_forward_hooks"] or state["_forward_pre_hooks"] or is_being_traced()
        if direct and not (kwargs or is_observed) and len(args) == direct[0]:
            try:
                outputs = direct[1](*args)
            except InputError:
                if not state["_interface"].needs_moving(args):
                    raise
            else:
                return outputs[0] if direct[2] is None else direct[2](outputs)
        return torch.nn.Module.__call__(self, *args, **kwargs)

    def _structured_forward(self, *args: Any, **kwargs: Any) -> Any:
        interface = self._interface
        if interface.missing_state:
            interface.require_state()
        given = interface.signature.flatten(args, kwargs)
        inputs = interface.moved(given) if interface.needs_moving(given) else given
        if (missing := self._missing_sizes) and not is_being_traced():
            missing.provide(self, inputs)
        if interface.checker is not None and not is_being_traced():
            interface.checker.run(*(inputs[position] for position in interface.checked))
        with torch.no_grad(), contextlib.nullcontext() if is_being_traced() else self._gate:
            if self._follower and not is_being_traced():
                self._follower.before_call()
            outputs = self._flat_forward(*inputs)
            for position in interface.written:
                if inputs[position] is not given[position]:
                    given[position].copy_(inputs[position])
        return interface.signature.finish(outputs, args, kwargs)

    def _direct_call(self) -> tuple[int, Run, Callable[..., Any] | None] | None:
        """The fast path of a module that is one engine with flat arguments, or None.

        It has the number of arguments, the function to call, and one that nests the outputs.
        """
        signature = self._interface.signature
        placeholders = self.graph.find_nodes(op="placeholder")
        calls = self.graph.find_nodes(op="call_module")
        if len(calls) != 1 or not signature.is_flat or self._interface.missing_state:
            return None
        if self._missing_sizes:
            return None
        engine, count = self.get_submodule(calls[0].target), len(placeholders)
        if not isinstance(engine, EngineModule) or list(calls[0].args[:count]) != placeholders:
            return None
        attributes = calls[0].args[count:]
        outputs = calls if len(engine.returns_size) == 1 else list(calls[0].users)
        is_all = list(self.graph.output_node().args[0]) == outputs  # type: ignore[arg-type]
        if not is_all or any(node.op != "get_attr" for node in attributes):
            return None
        run = engine.run
        if attributes:
            run = _with_state(run, [self._slot(x.target) for x in attributes], self._follower)
        return count, run, None if signature.result.is_leaf() else signature.result.unflatten

    def _note_refit(self, names: Collection[str]) -> None:
        interface = self._interface
        vars(self)["_is_refitted"] = True
        if interface.missing_state:
            brought = {path for name in names for path in interface.weights[name]}
            missing = [path for path in interface.missing_state if path not in brought]
            vars(self)["_interface"] = dataclasses.replace(interface, missing_state=missing)
            self.recompile()

    def _set_missing_sizes(self, missing: MissingSizes | None) -> None:
        vars(self)["_missing_sizes"] = missing
        self.recompile()

    def _state(self) -> dict[str, str]:
        """Maps the model's name of each tensor that calls write to the attribute that holds it."""
        return {
            name: places[0]
            for name, places in self._interface.weights.items()
            if places and not places[0].startswith(("_run_on_acc", "_frozen"))
        }

    def _follow(self, model: torch.nn.Module, paths: Mapping[str, tuple[str, bool]]) -> None:
        """Shares state with `model`.

        `paths` maps each state attribute to its path in the model, and to whether calls replace it.
        """
        if paths:
            slots = {path: (self._slot(own), renews) for own, (path, renews) in paths.items()}
            vars(self)["_follower"] = Follower(model, Snapshot(model), slots)
            self.recompile()

    def _slot(self, path: str) -> Slot:
        parent, _, name = path.rpartition(".")
        owner = self.get_submodule(parent)
        return owner._buffers if name in owner._buffers else owner._parameters, name

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Casts leave a compiled module as it is. A move builds its engines for the new device."""
        device = self._interface.device
        if (wanted := fn(torch.empty(0, device=device)).device) != device:
            move(self, resolve_device(wanted))
        return self

    def _plain(self) -> fx.GraphModule:
        return fx.GraphModule(self, copy.deepcopy(self.graph))

    def __copy__(self) -> CompiledModule:
        twin = self._copied(self._plain(), self._interface)
        vars(twin)["_gate"] = self._gate  # They share their weights.
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return self._copied(*copy.deepcopy((self._plain(), self._interface), memo))

    def _copied(self, plain: fx.GraphModule, interface: Interface) -> CompiledModule:
        twin = CompiledModule(plain, plain.graph, interface)
        if self._missing_sizes:
            vars(twin)["_is_refitted"] = self._is_refitted
            twin._set_missing_sizes(copy.copy(self._missing_sizes))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        if self._missing_sizes:
            _logger.warning("The pickle will refuse some sizes: %s", self._missing_sizes.describe())
        return reduced("CompiledModule", PackedModule(self), self._interface.portable())


def is_reserved(name: str) -> bool:
    """Whether a compiled module has an attribute of its own by this name."""
    return name == "meta" or hasattr(CompiledModule, name)


def unpickle_module(packed: PackedModule, interface: Interface) -> CompiledModule:
    module = CompiledModule(*packed.unpack(), interface)
    # A loader's `map_location` moves the tensors, and nothing else.
    devices = [each.program.device for each in module.engines()] or [interface.device]
    if devices[0] != interface.device or (
        interface.checker and interface.checker.program.device != devices[0]
    ):
        move(module, devices[0])
    return module


def find_compiled_module(module: Any) -> CompiledModule | None:
    """Returns the compiled module itself, or the one behind a wrapper such as its TorchScript."""
    found = getattr(module, "_kiln_module", module)
    return found if isinstance(found, CompiledModule) else None


def require_no_graph_breaks(module: Any) -> None:
    if reason := getattr(module, "_kiln_graph_breaks", None):
        raise Unsupported(
            "this needs a module that is one graph. This one runs the model's Python code between "
            f"graph breaks, because {reason}"
        )


def compiled_module_of(module: Any) -> CompiledModule:
    """As `find_compiled_module`, but raises if there is none."""
    require_no_graph_breaks(module)
    if (found := find_compiled_module(module)) is None:
        raise TypeError(
            "this needs what torch_kiln.compile, dynamo.compile, ts.compile or load returned, "
            f"not a {type(module).__name__}"
        )
    return found


def _with_state(run: Run, slots: Sequence[Slot], follower: Follower | None) -> Run:
    """Looks the state up at each call, so that assigning to a buffer takes effect."""

    def run_with_state(*inputs: Any) -> Any:
        if follower:
            follower.before_call()
        return run(*inputs, *[holder[name] for holder, name in slots])

    return run_with_state
