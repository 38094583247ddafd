"""TorchScript's functions, from where they are also in PyTorch 2.16, which has no public names."""

from torch.jit._script import script
from torch.jit._serialization import load, save

__all__ = ["load", "save", "script"]
