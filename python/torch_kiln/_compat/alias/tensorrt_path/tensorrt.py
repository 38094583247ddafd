"""Stands in for TensorRT in programs that only put its version into file names."""

from typing import NoReturn

import torch_kiln

__version__ = f"10.0.0+kiln.{torch_kiln.__version__}"


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"tensorrt.{name} is part of TensorRT's own API, which Kiln does not provide. "
        "This module is Kiln's stand-in, and has only __version__."
    )
