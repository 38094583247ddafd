"""Which of Torch-TensorRT's optional parts Kiln has."""

from typing import NamedTuple


class Features(NamedTuple):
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
