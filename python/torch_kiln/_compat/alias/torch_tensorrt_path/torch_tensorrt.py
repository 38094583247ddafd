"""Kiln under Torch-TensorRT's name."""

import importlib
import logging
import sys
from typing import Any

import torch_kiln
from torch_kiln._compat.alias import MOVED as _MOVED
from torch_kiln._compat.alias import SubmoduleFinder

__version__ = f"2.14.0+kiln.{torch_kiln.__version__}"
__all__ = torch_kiln.__all__
__path__: list[str] = []

# Programs set the level and the handlers of the logger that has this name.
logging.getLogger("torch_kiln").parent = logging.getLogger(__name__)
del logging
sys.meta_path.insert(0, SubmoduleFinder())


def __getattr__(name: str) -> Any:
    if name in _MOVED:
        return importlib.import_module(f"{__name__}.{name}")
    return getattr(torch_kiln, name)
