"""Tells whether tensors have changed, for engines that keep something made from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .. import _core
from .._common.settings import CompilationSettings, cache_dir
from .._pytorch.internals import is_traceable_wrapper_subclass, sparse_parts, version_of
from .engine import library_dirs

refreshes = 0


def refresh_weights() -> None:
    """Makes every engine built with `freeze_weights=True` read its weights again at its next call.

    Call it after you change such a model's weights. It concerns `torch.compile`,
    `MutableTorchTensorRTModule` and `hf.accelerate`, which without that setting notice changes by
    themselves. For the result of `torch_kiln.compile`, use `refit`.
    """
    global refreshes
    refreshes += 1


def stamp_of(tensors: Iterable[torch.Tensor], settings: CompilationSettings) -> list[Any]:
    """Returns a value that changes when the tensors do. It waits for their GPUs.

    PyTorch does not record writes through `.data`, in inference mode, by a batch norm or by a CUDA
    graph, so this takes checksums. With `freeze_weights` it trusts PyTorch's version counters
    instead.
    """
    parts = list(_dense_parts(tensors))
    if settings.freeze_weights:
        return [refreshes, *((x.data_ptr(), x.is_inference() or version_of(x)) for x in parts)]
    spans: dict[torch.device, list[tuple[int, int]]] = defaultdict(list)
    for x in parts:
        spans[x.device].append((x.data_ptr(), _bytes_spanned(x)))
    stamp: list[Any] = [x.stride() for x in parts]
    for device, of_device in spans.items():
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise _core.Unsupported(
                "this call cannot be captured in a CUDA graph: a replay could not check whether "
                "the weights have changed. If they do not, pass freeze_weights=True."
            )
        stamp += _core.checksums(of_device, device.index, library_dirs(), cache_dir(settings))
    return stamp


def _dense_parts(tensors: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The plain tensors that hold the values."""
    for x in tensors:
        if is_traceable_wrapper_subclass(x):
            yield from _dense_parts(getattr(x, name) for name in x.__tensor_flatten__()[0])
        elif x.layout != torch.strided:
            yield from sparse_parts(x)
        elif not x.is_meta:
            yield x


def _bytes_spanned(x: torch.Tensor) -> int:
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()
