"""Small things that programs written for Torch-TensorRT take from its top level."""

import torch

from .. import __version__
from .._common.enums import memory_format

TensorFormat = memory_format
set_device = torch.cuda.set_device


def get_build_info() -> str:
    return f"Kiln {__version__}, with PyTorch {torch.__version__} for CUDA {torch.version.cuda}"


def dump_build_info() -> None:
    print(get_build_info())
