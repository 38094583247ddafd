"""What a model consists of at one moment: its tensors, and all else that steers a trace of it."""

from __future__ import annotations

import collections
import contextlib
import enum
import inspect
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .adapters import folded_weight, is_adapter, is_foldable

PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, type)
# No forward pass depends on these attributes: of any module, and of a whole model.
_MODULE_RECORDS = frozenset(vars(nn.Module())) - {"training"} | {"_is_hf_initialized", "_kiln"}
_MODEL_RECORDS = _MODULE_RECORDS | frozenset(
    """
    _compiled_call _hf_peft_config_loaded _last_compile_config _output_capturing_hooks_installed
    _prepare_encoder_decoder_kwargs_for_generation _previous_max_cache_length _safe_fusing
    _weight_conversions generation_config lora_scale peft_config prepare_inputs_for_generation
    warnings_issued
    """.split()
)
_SET_BY_SAVING = "architectures", "dtype", "transformers_version"  # In a configuration.
_DEEPEST_OBJECT = 3


class Inventory:
    """Foldable LoRA layers count as their base layers."""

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
        self._containers: dict[int, Any] = {}
        self._slots: list[tuple[dict[str, Any], str]] = []
        self._described: dict[int, Any] = {}
        self._add(model, "")
        self.devices = {x.device for x in self.weights.values() if x.dim()}
        if len(self.devices) != 1 or next(iter(self.devices)).type not in ("cpu", "cuda"):
            listed = ", ".join(sorted(map(str, self.devices)))
            self.obstacle = f"its weights are on [{listed}], and not all on one GPU or the CPU"
        self.stamp()

    def name_of(self, tensor: torch.Tensor) -> str | None:
        return self._names.get(id(tensor))

    def folded_weights(self, lora_scale: float) -> dict[str, torch.Tensor]:
        """By name: those weights that have adapters, with the adapters in them."""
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
        """Takes the model as it is now for unchanged."""
        self.tensors: list[torch.Tensor] = [owner[name] for owner, name in self._slots]
        self._live = list(self._containers.values())
        self._copies = [each.copy() for each in self._live]
        self._marks = self._current_marks()

    def is_current(self) -> bool:
        """Runs before each call, so the loops are Python's own."""
        now = (owner.get(name) for owner, name in self._slots)
        if not all(map(operator.is_, now, self.tensors)) or self._current_marks() != self._marks:
            return False
        try:
            return self._live == self._copies
        except (RuntimeError, ValueError):  # An array was replaced, so `==` gave no bool.
            return False

    def _current_marks(self) -> list[Any]:
        return [(_address(x), x.is_inference() or x._version) for x in self.tensors]

    def _add(self, module: nn.Module, path: str) -> None:
        self._observe(module, path)
        self.has_other_adapters |= is_adapter(module)
        self.structure.append((path, type(module), self._attributes(module)))
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            first = self._names.setdefault(id(tensor), path + name)
            self.weights[first] = tensor
            self.structure.append((name, first, tensor.shape, tensor.dtype, tensor.device))
            if type(tensor) not in (torch.Tensor, nn.Parameter):
                self.structure.append(_identity(tensor))  # Engines hold the tensors inside it.
        child: Any
        for name, child in module._modules.items():
            if is_foldable(child) and self._uses[id(child.base_layer.weight)] == 1:
                self.folded.append((module._modules, name, child))
                for part in child.modules():
                    self._observe(part, f"{path}{name}.")
                    self._attributes(part)
                child = child.base_layer
            if child is not None:
                self._add(child, f"{path}{name}.")

    def _observe(self, module: nn.Module, path: str) -> None:
        hooks = module._forward_hooks, module._forward_pre_hooks
        for each in (*hooks, module._parameters, module._buffers, module._modules):
            self._containers[id(each)] = each
        owner: dict[str, Any]
        for owner in module._parameters, module._buffers:
            self._slots += [(owner, name) for name, x in owner.items() if x is not None]
        own = getattr(vars(module).get("forward"), "__func__", vars(module).get("forward"))
        is_replaced = own not in (None, type(module).forward)
        if hasattr(module, "_hf_hook"):
            self.obstacle = "it is offloaded, or spread over several devices"
        elif path and (is_replaced or any(_is_users(x) for each in hooks for x in each.values())):
            self.obstacle = f"'{path[:-1]}' has a hook, which an engine would not call"

    def _attributes(self, module: nn.Module) -> dict[str, Any]:
        fields = self._containers[id(vars(module))] = vars(module)
        records = _MODEL_RECORDS if hasattr(type(module), "save_pretrained") else _MODULE_RECORDS
        return {name: self._describe(x, 0) for name, x in fields.items() if name not in records}

    def _describe(self, value: Any, depth: int) -> Any:
        if isinstance(value, PLAIN):
            return repr(value) if isinstance(value, float) else value
        if isinstance(value, torch.Tensor):
            self._slots.append(({"": value}, ""))
            return _identity(value)
        if isinstance(value, dict | list | tuple | set):
            if type(value) in (dict, list, set):
                self._containers[id(value)] = value
            if isinstance(value, dict):
                return {k: self._describe(x, depth) for k, x in value.items()}
            return [self._describe(x, depth) for x in value]
        if inspect.isroutine(value):
            return getattr(value, "__func__", value)
        if isinstance(value, nn.Module) or depth == _DEEPEST_OBJECT:
            return type(value)
        if id(value) not in self._described:
            self._described[id(value)] = None
            fields = getattr(value, "__dict__", None)
            inner = id(value) if fields is None else self._describe(fields, depth + 1)
            if hasattr(value, "model_type") and isinstance(inner, dict):
                inner = {k: x for k, x in inner.items() if k not in _SET_BY_SAVING}
            self._described[id(value)] = type(value), inner
        return self._described[id(value)]


def _is_users(hook: Any) -> bool:
    """Transformers leaves hooks of its own, which collect hidden states while it is traced too."""
    return getattr(hook, "__module__", "") != "transformers.utils.output_capturing"


def _address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() if type(tensor) in (torch.Tensor, nn.Parameter) else 0


def _identity(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), tensor.is_inference() or tensor._version
