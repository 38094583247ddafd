"""Spells the packing of sequences with ops that can be traced. PyTorch's own read the lengths."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

# For the `batch_sizes` that `pack` made: the first of them, which is known without reading it.
_batches = WeakIdKeyDictionary()


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = input.transpose(0, 1) if batch_first else input
    room, batch = x.shape[:2]
    bounded = torch.cat([lengths.new_full([1], room), lengths, lengths.new_ones(1)])
    torch._assert_async(
        (bounded[:-1] >= bounded[1:]).all(),
        "the lengths of a packed sequence descend, fit its tensor, and are at least 1",
    )
    steps = lengths[0].item()
    torch._check(steps >= 1)
    torch._check(steps <= room)

    def is_inside(count: Any) -> Tensor:
        return torch.arange(count, device=lengths.device)[:, None] < lengths

    batch_sizes = is_inside(steps).sum(1)
    _batches[batch_sizes] = batch
    return x[is_inside(room).to(x.device)], batch_sizes


def unpack(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: Any
) -> tuple[Tensor, Tensor]:
    batch = _batches[batch_sizes] if batch_sizes in _batches else batch_sizes[0].item()
    steps = batch_sizes.shape[0]
    if type(total_length) is int and total_length <= 0:
        total_length = steps
    torch._check(total_length >= steps)
    sizes = nn.functional.pad(batch_sizes, (0, total_length - steps))[:, None]
    members = torch.arange(batch, device=sizes.device)
    is_inside = members < sizes
    rows = torch.where(is_inside, sizes.cumsum(0) - sizes + members, 0).to(data.device)
    is_kept = is_inside.to(data.device)[(..., *[None] * (data.dim() - 1))]
    padded = data[rows].masked_fill(~is_kept, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, is_inside.sum(0)


@contextlib.contextmanager
def without_batch_checks() -> Iterator[None]:
    """A recurrent layer reads a packed sequence's batch size only to check its state's shape."""

    def checking(original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def check(self: nn.RNNBase, input: Tensor, hidden: Any, batch_sizes: Any) -> None:
            if batch_sizes is None:
                return original(self, input, hidden, batch_sizes)
            self.check_input(input, batch_sizes)
            for state in hidden if isinstance(hidden, tuple | list) else [hidden]:
                if batch_sizes in _batches:
                    torch._check(state.shape[1] == _batches[batch_sizes])

        return check

    with contextlib.ExitStack() as stack:
        for kind in nn.RNNBase, nn.LSTM:
            check = checking(kind.check_forward_args)
            stack.enter_context(mock.patch.object(kind, "check_forward_args", check))
        yield
