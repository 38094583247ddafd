"""Lets this release open what Kiln 0.1.0 stored.

Its pickles name classes by the paths that they had then. When pickle imports such a path, an import
hook makes a module with just those classes.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._pickles import PATHS, find

# By module of 0.1.0: the names in it that a pickle can hold.
_OLD_MODULES = {
    "torch_kiln._coding": "Coding",
    "torch_kiln._device": "Device",
    "torch_kiln._engine": "EngineModule _reload",
    "torch_kiln._engine_bytes": "TorchTensorRTModule",
    "torch_kiln._enums": "dtype memory_format DeviceType EngineCapability",
    "torch_kiln._features": "Features",
    "torch_kiln._input": "Input",
    "torch_kiln._kernel_specs": "Custom DimSize Elementwise InputDecl KernelSpec Numel OutputDecl "
    "ReduceDims Reduction SameAs ScalarInput",
    "torch_kiln._launch": "Kernel",
    "torch_kiln._module": "Interface _unpickle",
    "torch_kiln._mutable": "MutableTorchTensorRTModule RefitFlag RefitState",
    "torch_kiln._pickling": "PackedModule _Reference",
    "torch_kiln._profile": "Profile Segment Step",
    "torch_kiln._settings": "CompilationSettings",
    "torch_kiln._signature": "Signature Example",
    "torch_kiln._verify": "Verification",
    "torch_kiln._extensions": "ConverterPriority",
    "torch_kiln._restoring": "_SavedProgram",
}
# Where each name is now. Most are the same as in today's pickles.
_NEW_PATHS = PATHS | {
    "Coding": PATHS["WeightEncoding"],
    "ConverterPriority": "_frontend.extensions.ConverterPriority",
    "_Reference": PATHS["NodeReference"],
    "_SavedProgram": "_files.embedded_module._SavedProgram",
    "_reload": "_runtime.engine.reload_after_loading",
    "_unpickle": PATHS["CompiledModule"],
}

# What a .kiln file of 0.1.0 lacks: in the manifest's `python`, and in its `refit`.
MISSING_FROM_DESCRIPTION = {"has_key_order": False, "edits": (), "offsets": (), "zeroed_state": ()}
MISSING_FROM_REFIT_RULES = {"dependents": ()}


def accept_old_pickles() -> None:
    sys.meta_path.append(_OldModules())


class _OldModules:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _OLD_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            if name not in _OLD_MODULES[module.__name__].split():
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return find(_NEW_PATHS[name])

        vars(module)["__getattr__"] = look_up
