"""Makes `import torch_tensorrt` find Kiln, in this process and in those that it starts.

The modules that take the other names are in folders that are on no path until this is asked for.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ALIAS = "torch_tensorrt"
# Modules that programs import from, and where Kiln has their contents.
MOVED = {
    "_Device": "_common.device",
    "_Input": "_common.input",
    "_enums": "_common.enums",
    "_features": "_compat.top_level",
    "_utils": "dynamo.utils",
    "dynamo._compiler": "dynamo",
    "dynamo._refit": "dynamo",
    "dynamo._tracer": "dynamo",
    "dynamo.conversion._ConversionContext": "dynamo.conversion",
    "dynamo.conversion._ConverterRegistry": "dynamo.conversion",
    "dynamo.runtime._MutableTorchTensorRTModule": "_compat.mutable_module",
}


def alias_torch_tensorrt() -> None:
    """Makes `import torch_tensorrt` give Kiln, in this process and in those that it starts.

    If `tensorrt` is not installed, a stand-in that has only `__version__` takes that name. `python
    -m torch_kiln script.py` does the same for a script that you do not want to edit.

    Raises:
        RuntimeError: The real Torch-TensorRT is already imported.
    """
    imported = sys.modules.get(_ALIAS)
    if imported is not None and "kiln" not in getattr(imported, "__version__", ""):
        raise RuntimeError("Torch-TensorRT is already imported. Make the alias before that.")
    _put_on_path("torch_tensorrt_path")
    if importlib.util.find_spec("tensorrt") is None:
        _put_on_path("tensorrt_path")


def _put_on_path(name: str) -> None:
    folder = os.path.join(os.path.dirname(__file__), name)
    if folder not in sys.path:
        sys.path.insert(0, folder)
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = folder + (os.pathsep + inherited if inherited else "")


class SubmoduleFinder:
    """Imports `torch_tensorrt.x` as the very module `torch_kiln.x`, so that classes exist once."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.startswith(_ALIAS + ".") and importlib.util.find_spec(_own_name(name)):
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_own_name(module.__name__))


def _own_name(name: str) -> str:
    path = name.removeprefix(_ALIAS + ".")
    return "torch_kiln." + MOVED.get(path, path)
