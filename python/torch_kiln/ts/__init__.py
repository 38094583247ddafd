"""Compiles TorchScript modules: traced or scripted, also ones loaded from a file."""

from .._compat.engine_bytes import convert_method_to_trt_engine, embed_engine_in_new_module
from .._compile import check_method_op_support
from .._compile import compile_torchscript as compile
from . import logging, ptq

__all__ = [
    "check_method_op_support",
    "compile",
    "convert_method_to_trt_engine",
    "embed_engine_in_new_module",
    "logging",
    "ptq",
]
