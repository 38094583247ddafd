from .._common.settings import CompilationSettings

__all__ = ["CompilationSettings"]
