"""Replaces an op by other ops, in every model that is compiled."""

from ..._frontend.extensions import register_torch_trt_decomposition
from . import passes

__all__ = ["passes", "register_torch_trt_decomposition"]
