"""Puts many small functions in one engine, since exporting and building cost more than running."""

import contextlib
import io
import logging
import warnings

import torch
from torch.utils._pytree import tree_leaves

import torch_kiln


class Pack(torch.nn.Module):
    """Takes a list of tensors for each function, and gives a list of results for each."""

    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, inputs):
        return [tree_leaves(f(*tensors)) for f, tensors in zip(self.functions, inputs)]


def compile_pack(exported, device, require_full_compilation, **settings):
    return torch_kiln.dynamo.compile(
        exported,
        device=device,
        require_full_compilation=require_full_compilation,
        min_block_size=1,
        disable_tf32=True,
        optimization_level=0,
        **settings,
    )


def first_line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@contextlib.contextmanager
def quietly():
    """Without gradients or TF32, and without what PyTorch prints when it fails to export."""
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stderr(io.StringIO()),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            torch.no_grad(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
