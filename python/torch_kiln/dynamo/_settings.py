"""Where Torch-TensorRT keeps the class of its settings."""

from .._common.settings import CompilationSettings

__all__ = ["CompilationSettings"]
