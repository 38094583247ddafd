"""The module that compiling returns."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from .._common.device import resolve_device
from .._common.settings import CompilationSettings
from .._core import InputError, portable_source
from .._graph.signature import Example, Signature
from .._model_state.follower import Follower, Slot
from .._model_state.snapshot import Snapshot
from ..logging import _warn_once
from .derived_tensors import Dependent
from .engine import EngineModule, Run, is_being_traced
from .fx_pickle import PackedModule
from .moving import move
from .refit_gate import Gate
from .weight_encoding import Coding


@dataclasses.dataclass
class Interface:
    """What a compiled module accepts and was made from, beside its graph."""

    signature: Signature
    device: torch.device
    # For each flat input, where it belongs; and the positions of those that are written.
    input_devices: Sequence[torch.device | None]
    written: Sequence[int]
    examples: Sequence[Example]
    settings: CompilationSettings
    # For each of the model's tensors, by its name there: the attributes that hold its value.
    weights: Mapping[str, Sequence[str]]
    fingerprint: str
    # What runs in PyTorch, and why.
    fallbacks: str
    # An engine without outputs, so that the inputs at `checked` are right when PyTorch meets them.
    checker: EngineModule | None = None
    checked: Sequence[int] = ()
    # The names among `weights` that are not in the model's state dict.
    constants: Sequence[str] = ()
    # What calibration kept wide, and why.
    kept_wide: str = ""
    # How weights become the codes that engines hold.
    codings: Sequence[Coding] = ()
    # The weights that engines take to have the 2:4 pattern, each with its axis.
    sparse: Sequence[tuple[str, int]] = ()
    # The tensors that a refit must bring with certain weights.
    dependents: Sequence[Dependent] = ()
    # The attributes with state that was all zeros at compile time, as an empty KV cache is.
    zeroed_state: Sequence[str] = ()
    # Those that a file without weights left out, and that no refit has brought yet.
    missing_state: Sequence[str] = ()

    def portable(self) -> Interface:
        """Without the paths of this machine, for a file to hold."""

        def cut(report: str) -> str:
            return re.sub(r"(?<= at ).+?:\d+(?=: )", lambda at: portable_source(at[0]), report)

        dryrun = bool(self.settings.dryrun)
        settings = dataclasses.replace(self.settings, engine_cache_dir=None, dryrun=dryrun)
        return dataclasses.replace(
            self, settings=settings, fallbacks=cut(self.fallbacks), kept_wide=cut(self.kept_wide)
        )

    def require_state(self) -> None:
        missing = set(self.missing_state)
        if names := [name for name, paths in self.weights.items() if missing.intersection(paths)]:
            raise InputError(
                f"this module has no weights yet: it was saved without its state {names}. "
                "Bring that with torch_kiln.refit."
            )

    def needs_moving(self, inputs: Sequence[Any]) -> bool:
        return any(map(_is_elsewhere, inputs, self.input_devices))

    def moved(self, inputs: Sequence[Any]) -> list[Any]:
        _warn_once(f"An input is not on {self.device}, so each call copies it there.")
        return [
            value.to(device) if _is_elsewhere(value, device) else value
            for value, device in zip(inputs, self.input_devices, strict=True)
        ]


def _is_elsewhere(value: Any, device: torch.device | None) -> bool:
    if device is None or not isinstance(value, torch.Tensor):
        return False
    return value.device != device and not value.is_meta


class _StructuredCodeGen(fx.graph.CodeGen):
    """Lets `fx.Interpreter`, and so `torch.export`, pass arguments as a caller does."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self._signature = signature

    def process_inputs(self, *args: Any) -> Any:
        # Export turns keywords into positions.
        return self._signature.flatten((), dict(zip(self._signature.arguments, args, strict=True)))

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
        own._flat_forward, own.forward = own.forward, CompiledModule._structured_forward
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
        if self._follower and not is_being_traced():
            self._follower.before_call()
        if interface.checker is not None and not is_being_traced():
            interface.checker.run(*(inputs[position] for position in interface.checked))
        with torch.no_grad(), contextlib.nullcontext() if is_being_traced() else self._gate:
            outputs = self._flat_forward(*inputs)
            for position in interface.written:
                if inputs[position] is not given[position]:
                    given[position].copy_(inputs[position])
        return interface.signature.finish(outputs, args, kwargs)

    def _direct_call(self) -> tuple[int, Run, Callable[..., Any] | None] | None:
        """If the module is one engine with flat arguments: their count, and how to call it."""
        signature = self._interface.signature
        placeholders = self.graph.find_nodes(op="placeholder")
        calls = self.graph.find_nodes(op="call_module")
        if len(calls) != 1 or not signature.is_flat or self._interface.missing_state:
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
        if interface.missing_state:
            brought = {path for name in names for path in interface.weights[name]}
            missing = [path for path in interface.missing_state if path not in brought]
            vars(self)["_interface"] = dataclasses.replace(interface, missing_state=missing)
            self.recompile()

    def _state(self) -> dict[str, str]:
        """By the model's names: the attributes with the tensors that calls write."""
        return {
            name: places[0]
            for name, places in self._interface.weights.items()
            if places and not places[0].startswith(("_run_on_acc", "_frozen"))
        }

    def _follow(self, model: torch.nn.Module, paths: Mapping[str, tuple[str, bool]]) -> None:
        """`paths` has for each tensor of state its path in the model, and if calls replace it."""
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
        twin = _from_plain(self._plain(), self._interface)
        vars(twin)["_gate"] = self._gate  # They share their weights.
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledModule:
        return _from_plain(*copy.deepcopy((self._plain(), self._interface), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (PackedModule(self), self._interface.portable())


def is_reserved(name: str) -> bool:
    """Whether a compiled module has an attribute of its own by this name."""
    return name == "meta" or hasattr(CompiledModule, name)


def _unpickle(packed: PackedModule, interface: Interface) -> CompiledModule:
    module = CompiledModule(*packed.unpack(), interface)
    # A loader's `map_location` moves the tensors, and nothing else.
    devices = [each.program.device for each in module.engines()] or [interface.device]
    if devices[0] != interface.device or (
        interface.checker and interface.checker.program.device != devices[0]
    ):
        move(module, devices[0])
    return module


def compiled_module_of(module: Any) -> CompiledModule:
    """The module itself, or the one behind a wrapper of Kiln's, such as its TorchScript."""
    found = getattr(module, "_kiln_module", module)
    if not isinstance(found, CompiledModule):
        raise TypeError(
            "this needs a module that torch_kiln.compile, dynamo.compile or ts.compile returned, "
            f"not a {type(module).__name__}"
        )
    return found


def cloned(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.clone, value)


@contextlib.contextmanager
def keeping_state(module: torch.nn.Module) -> Iterator[None]:
    """Undoes the writes that calls make to the module's buffers."""
    owners = (each for each in module.modules() if not isinstance(each, EngineModule))
    saved = [
        (owner._buffers, name, x, x.clone())
        for owner in owners
        for name, x in owner.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for table, name, tensor, before in saved:
            if table[name] is not tensor:
                table[name] = tensor
            if not torch.equal(tensor, before):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.copy_(before)
        if follower := getattr(module, "_follower", None):
            follower.agree()


def _from_plain(plain: fx.GraphModule, interface: Interface) -> CompiledModule:
    return CompiledModule(plain, plain.graph, interface)


def _with_state(run: Run, slots: Sequence[Slot], follower: Follower | None) -> Run:
    """Looks the state up at each call, so that assigning to a buffer takes effect."""

    def run_with_state(*inputs: Any) -> Any:
        if follower:
            follower.before_call()
        return run(*inputs, *[holder[name] for holder, name in slots])

    return run_with_state
