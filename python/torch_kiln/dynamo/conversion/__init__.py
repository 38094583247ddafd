"""Teaches Kiln an op, in terms of ops that it knows."""

from ..._frontend.extensions import CONVERTERS as DYNAMO_CONVERTERS
from ..._frontend.extensions import ConversionContext, ConverterPriority, dynamo_tensorrt_converter
from . import plugins

__all__ = [
    "DYNAMO_CONVERTERS",
    "ConversionContext",
    "ConverterPriority",
    "dynamo_tensorrt_converter",
    "plugins",
]
