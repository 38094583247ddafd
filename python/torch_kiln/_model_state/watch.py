"""Tells quickly whether any place of a snapshot holds something else now."""

from __future__ import annotations

import itertools
import operator
import types
from collections.abc import Iterable
from typing import Any

import torch

from .places import Place, views_of

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})


class Watch:
    """A quick check for changes since a snapshot.

    It refers to the model's attributes but not to the model, so a model can own it without a cycle.
    """

    def __init__(self) -> None:
        self.views: list[Iterable[Any]] = []
        self.variables: list[Place] = []  # Cells, slots and globals.
        self.arrays: list[tuple[Any, Any]] = []  # NumPy arrays, each with a copy.
        self._empty: list[Any] = []
        self._long: list[Any] = []
        self._long_copies: list[Any] = []

    def add(self, container: Any) -> None:
        if isinstance(container, type) or len(container):
            self.views += views_of(container)
        else:
            self._empty.append(container)

    def add_long(self, scalars: Any) -> Any:
        """Watches a long container of scalars, such as a vocabulary. Returns a copy of it."""
        self._long.append(scalars)
        self._long_copies.append(scalars.copy())
        return self._long_copies[-1]

    def add_variable(self, holder: Any, key: str) -> Any:
        """Watches `holder[key]`, and returns its value."""
        self.variables.append(place := Place("", holder, key, None))
        place.value = place.get()
        return place.value

    def begin(self, layers: list[torch.nn.Module]) -> None:
        self._layers, self._types = layers, list(map(type, layers))
        self.accept()

    def accept(self) -> None:
        """Takes the present contents as the new baseline."""
        self._items = list(itertools.chain.from_iterable(self.views))
        for each in self.variables:
            each.value = each.get()

    def is_current(self) -> bool:
        """Whether nothing has changed. It runs before each call, so it loops with built-ins."""
        items = list(itertools.chain.from_iterable(self.views))
        if len(items) != len(self._items) or any(self._empty):
            return False
        if not all(map(operator.is_, items, self._items)):
            if not all(map(_is_equal, items, self._items)):
                return False
            self._items = items
        return (
            list(map(type, self._layers)) == self._types
            and all(_is_equal(each.get(), each.value) for each in self.variables)
            and all(array.tobytes() == saved.tobytes() for array, saved in self.arrays)
            and self._long == self._long_copies
        )


def _is_equal(a: Any, b: Any) -> bool:
    """Compares numbers and bound methods by value, since equal ones are often new objects."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is types.MethodType:
        return a.__self__ is b.__self__ and a.__func__ is b.__func__
    return type(a) in SCALARS and repr(a) == repr(b)
