"""Where Torch-TensorRT keeps its decompositions."""

from ..._frontend.extensions import DECOMPOSITIONS as TORCH_TRT_DECOMPOSITIONS
from ..._frontend.extensions import register_torch_trt_decomposition

__all__ = ["TORCH_TRT_DECOMPOSITIONS", "register_torch_trt_decomposition"]
