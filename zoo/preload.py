"""What the process that workers are forked from imports, to save each of them the time.

It must not start CUDA, which some packages do on import if they see a GPU. So they see none.
"""

import os
from unittest import mock

with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", PYTORCH_NVML_BASED_CUDA_CHECK="1"):
    from . import worker  # noqa: F401
