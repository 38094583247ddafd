"""Repeats the changes that a model makes to lists and dicts among its arguments, such as a cache.

The new items become extra outputs of the graph. Each call puts them into the caller's containers.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core import InputError, Unsupported
from .._pickles import stable_pickle
from .._pytorch.internals import pytree

# A key in a program's metadata. With edits, the program returns (model's result, new items).
EDITS = "kiln_edits"

_EDITABLE = list, dict, collections.OrderedDict


@stable_pickle
class Edit(NamedTuple):
    # The argument's position or keyword, and the keys that lead from there to the container.
    route: Sequence[Any]
    # Its keys afterwards. Each has a list with the key that its item had before, if it had one.
    keys: Sequence[Any]
    sources: Sequence[Sequence[Any]]


class Editing:
    """Remembers the containers among a call's arguments, before the call is traced."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._containers = [
            (route, container, _items(container))
            for key, value in (*enumerate(args), *kwargs.items())
            for route, container in _containers_in(value, (key,))
        ]

    def undo(self, result: Any) -> tuple[Any, list[Edit]]:
        """Restores the containers. Returns the graph's result, and the edits that the call made."""
        edits, added = [], []
        for route, container, before in self._containers:
            after, olds = _items(container), {id(x): [key] for key, x in before.items()}
            if list(after) != list(before) or any(x is not before[k] for k, x in after.items()):
                sources = [
                    olds.get(id(x), []) if torch.is_tensor(x) or type(x) in _EDITABLE else []
                    for x in after.values()
                ]
                edits.append(Edit(route, list(after), sources))
                added += [x for x, old in zip(after.values(), sources, strict=True) if not old]
        if not edits:
            return result, edits
        # The result may hold one of the containers.
        result = pytree.tree_map(lambda leaf: leaf, (result, added))
        for _, container, before in self._containers:
            _fill(container, before)
        return result, edits


def apply_edits(edits: Sequence[Edit], added: Sequence[Any], arguments: Mapping[Any, Any]) -> None:
    """Changes the containers in `arguments`, which has a call's values by position and keyword."""
    containers: list[Any] = [functools.reduce(operator.getitem, x.route, arguments) for x in edits]
    for edit, container in zip(edits, containers, strict=True):
        if type(container) is tuple:
            raise InputError(f"the model changes the list at {edit.route}, but is given a tuple")
    rest = iter(added)
    for edit, container in zip(edits, containers, strict=True):
        items = [container[old[0]] if old else next(rest) for old in edit.sources]
        _fill(container, dict(zip(edit.keys, items, strict=True)))


def require_no_edits(edits: Sequence[Edit]) -> None:
    if edits:
        raise Unsupported(
            "the model changes a list or a dict among its arguments, which neither an exported "
            "program nor TorchScript would do. Compile the module itself, and save it as a .kiln "
            "file or with torch.save."
        )


def _containers_in(value: Any, route: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if type(value) in _EDITABLE:
        yield route, value
    if type(value) in _EDITABLE or isinstance(value, tuple):
        for key, item in _items(value).items():
            yield from _containers_in(item, (*route, key))


def _items(container: Any) -> dict[Any, Any]:
    return dict(container if isinstance(container, dict) else enumerate(container))


def _fill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, dict):
        container.clear()
        container.update(items)
    else:
        container[:] = items.values()
