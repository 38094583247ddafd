"""What a model consists of at one moment: its tensors, and all else that steers a trace of it."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._model_state.snapshot import Snapshot, is_users_hook
from .._pytorch.internals import GLOBAL_HOOKS, version_of
from ._lora import folded_weight, is_adapter, is_foldable


class Inventory:
    """A model's tensors and structure. A LoRA layer that can be folded counts as its base layer."""

    def __init__(self, model: nn.Module) -> None:
        # By name, once each: the tensors that engines may read.
        self.weights: dict[str, torch.Tensor] = {}
        # Equal for two models of which one trace holds.
        self.structure: list[Any] = []
        # Why an engine would not do what calling the model does, if it would not.
        self.obstacle: str | None = None
        self.has_other_adapters = False
        self.folded: list[tuple[dict[str, Any], str, Any]] = []
        self._names: dict[int, str] = {}
        self._uses = collections.Counter(
            id(x) for _, x in model.named_parameters(remove_duplicate=False)
        )
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._add(model, "")
        self.devices = {x.device for x in self.weights.values() if x.dim()}
        bases = {id(layer): layer.base_layer for _, _, layer in self.folded}
        # PyTorch calls the hooks of the model itself, around the engine.
        whole = Snapshot(model, replace=lambda x: bases.get(id(x), x), with_own_hooks=False)
        self.structure.append(whole.structure())
        adapters = Snapshot(nn.ModuleList(layer for _, _, layer in self.folded))
        self._watches = whole.watch, adapters.watch
        if any(GLOBAL_HOOKS):
            self.obstacle = "a hook is registered for all modules, which an engine would not call"
        if len(self.devices) != 1 or next(iter(self.devices)).type not in ("cpu", "cuda"):
            listed = ", ".join(sorted(map(str, self.devices)))
            self.obstacle = f"its weights are on [{listed}], and not all on one GPU or the CPU"
        self.stamp()

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def folded_weights(self, lora_scale: float) -> dict[str, torch.Tensor]:
        """Maps the name of each weight that has adapters to its value with them merged in."""
        return {
            self._names[id(layer.base_layer.weight)]: value
            for _, _, layer in self.folded
            if (value := folded_weight(layer, lora_scale)) is not None
        }

    @contextlib.contextmanager
    def without_folded_layers(self) -> Iterator[None]:
        for children, name, layer in self.folded:
            children[name] = layer.base_layer
        try:
            yield
        finally:
            for children, name, layer in self.folded:
                children[name] = layer

    def stamp(self) -> None:
        """Takes the model's present tensors as the new baseline."""
        self.tensors: list[torch.Tensor] = [owner[name] for owner, name in self._slots]
        self._marks = self._current_marks()

    def is_current(self) -> bool:
        """Whether nothing has changed. It runs before each call, so it loops with built-ins."""
        now = (owner.get(name) for owner, name in self._slots)
        if not all(map(operator.is_, now, self.tensors)) or self._current_marks() != self._marks:
            return False
        return all(each.is_current() for each in self._watches)

    def _current_marks(self) -> list[Any]:
        return [(_address(x), x.is_inference() or version_of(x)) for x in self.tensors]

    def _add(self, module: nn.Module, path: str) -> None:
        self._observe(module, path)
        self.has_other_adapters |= is_adapter(module)
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            first = self._names.setdefault(id(tensor), path + name)
            self.weights[first] = tensor
            if type(tensor) not in (torch.Tensor, nn.Parameter):
                self.structure.append(_identity(tensor))  # Engines hold the tensors inside it.
        child: Any
        for name, child in module._modules.items():
            if is_foldable(child) and self._uses[id(child.base_layer.weight)] == 1:
                self.folded.append((module._modules, name, child))
                for part in child.modules():
                    self._observe(part, f"{path}{name}.")
                child = child.base_layer
            if child is not None:
                self._add(child, f"{path}{name}.")

    def _observe(self, module: nn.Module, path: str) -> None:
        hooks = module._forward_hooks, module._forward_pre_hooks
        owner: dict[str, Any]
        for owner in module._parameters, module._buffers:
            self._slots += [(owner, name) for name, x in owner.items() if x is not None]
        own = getattr(vars(module).get("forward"), "__func__", vars(module).get("forward"))
        is_replaced = own not in (None, type(module).forward)
        if hasattr(module, "_hf_hook"):
            self.obstacle = "it is offloaded, or spread over several devices"
        elif path and (is_replaced or any(any(map(is_users_hook, x.values())) for x in hooks)):
            self.obstacle = f"'{path[:-1]}' has a hook, which an engine would not call"


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (torch.Tensor, nn.Parameter) else 0


def _identity(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), tensor.is_inference() or version_of(tensor)
