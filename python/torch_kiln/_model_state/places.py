"""A place is a spot that holds a Python object: an attribute, an item or a variable.

This file reads and writes places, and restores the contents of containers.
"""

from __future__ import annotations

import collections
import dataclasses
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

MISSING: Any = object()


class Fields:
    """Attributes by key, for what has no writable `__dict__`: a class, a cell, or slots."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        (type if isinstance(self._owner, type) else object).__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        (type if isinstance(self._owner, type) else object).__delattr__(self._owner, name)


@dataclasses.dataclass(slots=True, eq=False)
class Place:
    """`holder[key]`, which held `value` when a snapshot was taken."""

    path: str
    holder: Any
    key: Any
    value: Any
    # The place of the object that this one is in. The attributes of a model's layers have none.
    parent: Place | None = None
    # The object of which this is an attribute, if it is one.
    owner: Any = None
    # Whether only code leads here: a hook, a closure, a global or a class.
    is_outside: bool = False

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, MISSING)
        try:
            return self.holder[self.key]
        except LookupError:
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.holder, tuple) and self.parent:
            whole = self.parent.get()
            items = [value if k == self.key else item for k, item in enumerate(whole)]
            self.parent.set(getattr(whole, "_make", type(whole))(items))
        elif value is MISSING:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value

    def chain(self) -> Iterator[Place]:
        """This place, and then each that it lies in."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent


def table_type(table: dict[Any, Any]) -> Any:
    """The built-in type that stores the items. A subclass's methods may compute them, or raise."""
    return collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict


def views_of(container: Any) -> list[Iterable[Any]]:
    """Live views of what a container holds. The last one has the values."""
    if isinstance(container, dict):
        kind = table_type(container)
        return [kind.keys(container), kind.values(container)]
    if isinstance(container, type):
        return [vars(container).keys(), vars(container).values()]
    return [container]


class Contents:
    """What a dict, list, deque, set or class holds now."""

    __slots__ = ("container", "items")

    def __init__(self, container: Any) -> None:
        self.container = container
        self.items = [list(view) for view in views_of(container)]

    def restore(self) -> None:
        container = self.container
        pairs = zip(map(list, views_of(container)), self.items, strict=True)
        if all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in pairs):
            return
        if isinstance(container, type):
            self._restore_class(container, dict(zip(*self.items, strict=True)))
        elif isinstance(container, dict):
            self._restore_table(container, dict(zip(*self.items, strict=True)))
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(self.items[0])

    @staticmethod
    def _restore_table(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
        # Another thread may be using a layer, so its attributes are never all gone.
        kind = table_type(table)
        for key in [key for key in kind.keys(table) if key not in saved]:
            kind.__delitem__(table, key)
        is_in_order = list(kind.keys(table)) == list(saved)
        for key, value in saved.items():
            if not is_in_order:
                kind.pop(table, key, None)
            kind.__setitem__(table, key, value)

    @staticmethod
    def _restore_class(kind: type, saved: dict[str, Any]) -> None:
        for name in vars(kind).keys() - saved.keys():
            type.__delattr__(kind, name)
        for name, value in saved.items():
            if vars(kind).get(name, MISSING) is not value:
                type.__setattr__(kind, name, value)


def slots_of(kind: type) -> list[str]:
    declaring = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    members = (pair for each in declaring for pair in each.items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
