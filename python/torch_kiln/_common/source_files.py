"""Tells the model's source files from those of PyTorch, Kiln and Python."""

import os
from types import FrameType

import torch

_TORCH_FOLDER = os.path.join(torch.__path__[0], "")
_KILN_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PYTHON_FOLDER = os.path.join(os.path.dirname(os.__file__), "")


def is_pytorchs(path: str) -> bool:
    return path.startswith(_TORCH_FOLDER)


def is_the_models(path: str) -> bool:
    """Whether a file is neither PyTorch's, Kiln's nor Python's own."""
    is_pythons = path.startswith((_PYTHON_FOLDER, "<frozen")) and not is_installed(path)
    return not (is_pythons or path.startswith((_TORCH_FOLDER, _KILN_FOLDER)))


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def line_of(frame: FrameType | None) -> str:
    """The innermost line of the model's source among a frame and its callers."""
    while frame and not is_the_models(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
