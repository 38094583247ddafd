"""Where Torch-TensorRT keeps its registries of decompositions and graph passes."""

from ..._frontend.extensions import register_torch_trt_decomposition
from . import passes

__all__ = ["passes", "register_torch_trt_decomposition"]
