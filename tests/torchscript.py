"""Makes and loads TorchScript. PyTorch 2.16 has these functions only under private names."""

import io

from torch.jit._async import fork, wait
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load, save
from torch.jit._trace import trace, trace_module

__all__ = ["fork", "freeze", "load", "reloaded", "save", "script", "trace", "trace_module", "wait"]


def reloaded(module):
    return load(io.BytesIO(module.save_to_buffer()))
