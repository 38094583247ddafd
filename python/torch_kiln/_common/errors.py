"""The errors that Kiln raises. The C++ core defines the classes, and this file documents them."""

from .._core import Error, InputError, InternalError, PlatformError, Unsupported

__all__ = ["Error", "InputError", "InternalError", "PlatformError", "Unsupported"]

Error.__doc__ = "The base class of Kiln's errors. It is a `RuntimeError`."
InputError.__doc__ = """An argument, a weight or a file is not what was expected.

For example, a call has the wrong dtype or a size outside the compiled range. The module still
works afterwards. It is also a `ValueError`.
"""
Unsupported.__doc__ = "Kiln cannot do what was asked, and falling back to PyTorch is not allowed."
PlatformError.__doc__ = "A GPU, driver or library is missing. The message says how to get it."
InternalError.__doc__ = "A fault in Kiln itself. Please report it."
