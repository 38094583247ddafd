"""Torch-TensorRT's names for `torch_kiln.kernels.inline_op`."""

from __future__ import annotations

from typing import Any

from ...kernels import inline_op

__all__ = ["custom_op", "generate_plugin", "generate_plugin_converter"]


def custom_op(op_name: str, *, use_aot_if_available: bool = True, **keywords: Any) -> None:
    """Calls `torch_kiln.kernels.inline_op`. `use_aot_if_available` has no effect."""
    inline_op(op_name, **keywords)


generate_plugin_converter = custom_op


def generate_plugin(plugin_name: str) -> None:
    """Does nothing: `generate_plugin_converter` is all that an engine needs."""
