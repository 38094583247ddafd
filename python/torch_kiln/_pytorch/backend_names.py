"""Makes `torch.compile` know Kiln's backend, without the seconds that importing Dynamo takes."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from importlib.metadata import EntryPoint
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"
_BACKEND = "torch_kiln._compiler.dynamo_backend:backend"
_NAMES = ("kiln", "torch_tensorrt", "tensorrt", "aot_torch_tensorrt_aten")


def register_backends() -> None:
    if _REGISTRY in sys.modules:
        _offer_names(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryWatcher())


def _offer_names(registry: ModuleType) -> None:
    # Unlike `register_backend`, an entry point gives way to a package that takes the name later.
    for name in _NAMES:
        entry = EntryPoint(name, _BACKEND, "torch_dynamo_backends")
        registry._BACKENDS.setdefault(name, entry)


class _RegistryWatcher:
    """An import hook that offers the names once Dynamo's registry has been imported."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_offer(module: ModuleType) -> None:
            execute(module)
            _offer_names(module)

        spec.loader.exec_module = execute_and_offer
        found: ModuleSpec = spec
        return found
