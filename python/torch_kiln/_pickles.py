"""The one function of Kiln's that a pickle names. This file and `unpickle` must never be renamed.

Python pickles an object by the path of its class, so moving a class would break stored files. So
Kiln's objects are pickled as a call of `unpickle` with a version and a name from the table below,
and then their fields as plain data.
"""

from __future__ import annotations

import enum
import functools
import importlib
from typing import Any, TypeVar

from ._core import Unsupported

# Raise it when the fields of a stored class change in a way that an older release would misread.
VERSION = 1

# By the name in a pickle, which never changes: the class, or a function that makes the object.
PATHS = {
    "Device": "_common.device.Device",
    "DeviceType": "_common.enums.DeviceType",
    "EngineCapability": "_common.enums.EngineCapability",
    "dtype": "_common.enums.dtype",
    "memory_format": "_common.enums.memory_format",
    "Input": "_common.input.Input",
    "CompilationSettings": "_common.settings.CompilationSettings",
    "TorchTensorRTModule": "_compat.engine_bytes.TorchTensorRTModule",
    "MutableTorchTensorRTModule": "_compat.mutable_module.MutableTorchTensorRTModule",
    "RefitFlag": "_compat.mutable_module.RefitFlag",
    "RefitState": "_compat.mutable_module.RefitState",
    "Features": "_compat.top_level.Features",
    "LoadedSignature": "_files.structures.LoadedSignature",
    "Edit": "_graph.argument_edits.Edit",
    "Example": "_graph.signature.Example",
    "Signature": "_graph.signature.Signature",
    "Dependent": "_runtime.derived_tensors.Dependent",
    "EngineModule": "_runtime.engine.EngineModule",
    "NodeReference": "_runtime.fx_pickle.NodeReference",
    "PackedModule": "_runtime.fx_pickle.PackedModule",
    "Interface": "_runtime.interface.Interface",
    "CompiledModule": "_runtime.module.unpickle_module",
    "Opened": "_runtime.objects.Opened",
    "NamedTuple": "_runtime.records.NamedTuple",
    "Record": "_runtime.records.Record",
    "Kernel": "_runtime.user_kernel.Kernel",
    "WeightEncoding": "_runtime.weight_encoding.WeightEncoding",
    "Profile": "_tools.profile_report.Profile",
    "Segment": "_tools.profile_report.Segment",
    "Step": "_tools.profile_report.Step",
    "Verification": "_tools.verify.Verification",
    "Custom": "kernels._specs.Custom",
    "DimSize": "kernels._specs.DimSize",
    "Elementwise": "kernels._specs.Elementwise",
    "InputDecl": "kernels._specs.InputDecl",
    "KernelSpec": "kernels._specs.KernelSpec",
    "Numel": "kernels._specs.Numel",
    "OutputDecl": "kernels._specs.OutputDecl",
    "ReduceDims": "kernels._specs.ReduceDims",
    "Reduction": "kernels._specs.Reduction",
    "SameAs": "kernels._specs.SameAs",
    "ScalarInput": "kernels._specs.ScalarInput",
}
_NAMES = {f"{__package__}.{path}": name for name, path in PATHS.items()}

_Class = TypeVar("_Class", bound=type)


def unpickle(version: int, name: str, *arguments: Any) -> Any:
    """Makes the object. For most classes it is blank, and pickle then sets its fields."""
    if version > VERSION or name not in PATHS:
        raise Unsupported(f"this {name} was pickled by a newer Kiln. Upgrade torch-kiln.")
    maker = find(PATHS[name])
    if not isinstance(maker, type):
        return maker(*arguments)
    if issubclass(maker, enum.Enum):
        return maker[arguments[0]]
    return maker.__new__(maker, *arguments)  # type: ignore[call-overload]


@functools.cache
def find(path: str) -> Any:
    """The object at a path within Kiln. Its module is imported only now."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def name_in_pickles(kind: Any) -> str | None:
    """None for a class that is not in the table, such as a user's subclass."""
    return _NAMES.get(f"{kind.__module__}.{kind.__qualname__}")


def reduced(name: str, *arguments: Any) -> tuple[Any, ...]:
    """The start of a result of `__reduce__`."""
    return unpickle, (VERSION, name, *arguments)


def stable_pickle(kind: _Class) -> _Class:
    """Decorates a class in `PATHS`, so that its instances are pickled through `unpickle`."""
    name = _NAMES[f"{kind.__module__}.{kind.__qualname__}"]
    usual: Any = kind.__reduce_ex__

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not kind:
            return usual(self, protocol)
        if isinstance(self, enum.Enum):
            return reduced(name, self.name)
        _, (_, *arguments), *fields = usual(self, 2)
        return *reduced(name, *arguments), *fields

    kind.__reduce_ex__ = reduce  # type: ignore[method-assign,assignment]
    return kind
