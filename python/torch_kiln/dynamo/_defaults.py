"""Defaults that programs written for Torch-TensorRT import."""

import os
import tempfile

from .._common.settings import CompilationSettings

MIN_BLOCK_SIZE = CompilationSettings.min_block_size
ENGINE_CACHE_DIR = os.path.join(tempfile.gettempdir(), "torch_tensorrt_engine_cache")
ENGINE_CACHE_SIZE = 5 << 30
# Programs delete it to time a cold build. Kiln keeps its timings in the engine cache instead.
TIMING_CACHE_PATH = os.path.join(ENGINE_CACHE_DIR, "timing_cache.bin")
