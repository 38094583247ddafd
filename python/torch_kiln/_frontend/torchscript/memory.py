"""What the TorchScript reader knows of the memory of tensors."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import Unsupported
from ..._pytorch.internals import memory_of, pytree, untraced
from .values import SYMBOLIC

_LARGEST_KNOWN = 16


class Memory:
    """Follows the values of small constant tensors, and the sharing that control flow hides.

    Scripts compute sizes with tensors, as in `torch.tensor(x.shape).min().item()`. And where a
    branch returns a tensor from outside, `cond` returns a copy, which a later write would miss.
    """

    def __init__(self) -> None:
        # Each tensor is held, so that no other takes its id or its storage's.
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._held: list[Tensor] = []
        self._partners: dict[int, set[int]] = defaultdict(set)
        self._stale: set[int] = set()

    def value_of(self, tensor: Any) -> Any:
        """The tensor as a Python number, if it is one that is known. Otherwise the tensor."""
        if id(tensor) not in self._values:
            return tensor
        with untraced():
            return self._values[id(tensor)][1].item()

    def follow(self, result: Any, op: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Computes `result` for real, if it is small and all that it is made from is known."""
        operands = pytree.tree_leaves((args, kwargs))
        if (
            isinstance(result, Tensor)
            and not any(isinstance(x, SYMBOLIC) for x in (*operands, *result.shape))
            and result.is_cpu
            and result.numel() <= _LARGEST_KNOWN
            and all(id(x) in self._values for x in operands if isinstance(x, Tensor))
        ):
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: self._values[id(x)][1], (args, kwargs)
            )
            with untraced():
                self._values[id(result)] = result, op(*args, **kwargs)

    def read(self, values: Any) -> None:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(values) if self._stale else ())
        if not self._stale.isdisjoint(map(memory_of, tensors)):
            raise Unsupported("a tensor is written that a branch or a loop may have shared")

    def write(self, tensor: Tensor) -> None:
        storage = memory_of(tensor)
        self._values = {
            k: pair for k, pair in self._values.items() if memory_of(pair[0]) != storage
        }
        self._stale |= self._partners.get(storage, set())

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        self.write(tensor)
        tensor.copy_(value)

    def lose(self, tensor: Tensor) -> None:
        """Notes a write to `tensor` that the graph does not make."""
        self.write(tensor)
        self._held.append(tensor)
        self._stale.add(memory_of(tensor))

    def may_share(self, result: Tensor, bases: Sequence[Tensor]) -> None:
        self._held += [result, *bases]
        others = set(map(memory_of, bases))
        for other in others.union(*(self._partners[each] for each in others)):
            self._partners[other].add(memory_of(result))
            self._partners[memory_of(result)].add(other)

    @contextlib.contextmanager
    def guarding(self, tensors: Iterable[Any]) -> Iterator[None]:
        """Checks after a block that no write was lost to `tensors`, which its caller can see."""
        yield
        self.read(list(tensors))
