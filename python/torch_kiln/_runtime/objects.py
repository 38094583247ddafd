"""Lets a model return objects of classes that PyTorch cannot take apart, such as a KV cache.

While it is traced, each is replaced by an `Opened`. That is a pytree node whose parts are the
object's attributes, and which is put together again as an object of the original class.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from .._pickles import stable_pickle
from .._pytorch.internals import pytree
from .records import record

# Attributes of these types cannot be a graph's results, and are the same for every call.
_CONSTANTS = torch.dtype, torch.device, type, enum.Enum


@stable_pickle
class Opened:
    """The `context` has the names of the `parts`, the class, and its other attributes.

    It ends with an empty list, as that of a dataclass without absent fields does. So a .kiln file
    describes it as one.
    """

    def __init__(self, parts: Iterable[Any], context: list[Any]) -> None:
        self.parts, self.context = list(parts), context


def opened(value: Any, kept: Collection[int] = ()) -> Any:
    """Replaces the plain objects in `value`, but for those whose ids are in `kept`."""
    seen = set(kept)

    def open_one(leaf: Any) -> Any:
        if not _is_plain(type(leaf)) or id(leaf) in seen:
            return leaf
        seen.add(id(leaf))
        constants = {name: x for name, x in vars(leaf).items() if isinstance(x, _CONSTANTS)}
        parts = {name: x for name, x in vars(leaf).items() if name not in constants}
        context = [list(parts), type(leaf), constants, []]
        return Opened(map(open_all, parts.values()), context)

    def open_all(value: Any) -> Any:
        has_any = any(_is_plain(type(leaf)) for leaf in pytree.tree_leaves(value))
        return pytree.tree_map(open_one, value) if has_any else value

    return open_all(value)


def _is_plain(kind: type) -> bool:
    """Whether all that an instance holds is in its `__dict__`."""
    if kind is types.SimpleNamespace:
        return True
    if kind.__module__.partition(".")[0] == "torch" or issubclass(
        kind, torch.nn.Module | enum.Enum
    ):
        return False
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__) and not has_slots


def _closed(parts: Iterable[Any], context: list[Any]) -> Any:
    names, kind, constants, _ = context
    if torch.compiler.is_exporting():
        return Opened(parts, context)
    if kind is None:  # From a saved program, which names no classes.
        return record(parts, [names, []])
    made = kind.__new__(kind)
    vars(made).update(zip(names, parts, strict=True), **constants)
    return made


pytree.register_pytree_node(
    Opened,
    lambda x: (x.parts, x.context),
    _closed,
    serialized_type_name="torch_kiln.Opened",
    to_dumpable_context=lambda context: context[0],
    from_dumpable_context=lambda names: [names, None, {}, []],
    flatten_with_keys_fn=lambda x: (
        list(zip(map(pytree.GetAttrKey, x.context[0]), x.parts, strict=True)),
        x.context,
    ),
)
