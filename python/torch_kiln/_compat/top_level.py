"""Small things that programs written for Torch-TensorRT take from its top level."""

from typing import NamedTuple

import torch

from .._common.enums import memory_format
from .._pickles import stable_pickle
from .._version import __version__

TensorFormat = memory_format
set_device = torch.cuda.set_device


def get_build_info() -> str:
    """Returns a line with the versions of Kiln, PyTorch and CUDA."""
    return f"Kiln {__version__}, with PyTorch {torch.__version__} for CUDA {torch.version.cuda}"


def dump_build_info() -> None:
    """Prints `get_build_info()`."""
    print(get_build_info())


@stable_pickle
class Features(NamedTuple):
    """Which of Torch-TensorRT's optional parts Kiln has."""

    torchscript_frontend: bool = True
    torch_tensorrt_runtime: bool = True
    dynamo_frontend: bool = True
    fx_frontend: bool = False
    refit: bool = True
    qdp_plugin: bool = True
    windows_cross_compile: bool = False
    tensorrt_rtx: bool = False
    trtllm_for_nccl: bool = False
    native_trt_collectives: bool = True
    complex_decomposition: bool = True


ENABLED_FEATURES = Features()
