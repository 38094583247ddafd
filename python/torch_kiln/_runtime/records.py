"""The classes that a module from a .kiln file returns instead of the model's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._pickles import stable_pickle
from .._pytorch.internals import pytree


@stable_pickle
class Record(dict[Any, Any]):
    """What a module from a .kiln file returns in place of a dataclass or a subclass of dict.

    It is a dict that also gives its fields by attribute and by position.
    """

    # The keys, and the names of further fields that are None.
    _context: list[Any] = [[], []]

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, int | slice) and not (isinstance(key, int) and key in self)
        return self.to_tuple()[key] if is_position else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        """The values of the fields, in order."""
        return tuple(dict.values(self))


@stable_pickle
class NamedTuple(tuple[Any, ...]):
    """Stands for a named tuple, or for a class whose parts have no names."""

    # The fields' names, and as JSON what else PyTorch keeps of such a class.
    _context: list[Any] = [[], "null"]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._context[0], self, strict=True))


def record(parts: Iterable[Any], context: list[Any]) -> Record:
    keys, absent = context
    fields = dict(zip(keys, parts, strict=True))
    made = Record(fields)
    vars(made).update(dict.fromkeys(absent) | fields, _context=context)
    return made


def named_tuple(parts: Iterable[Any], context: list[Any]) -> NamedTuple:
    made = NamedTuple(parts)
    vars(made).update(zip(context[0], made, strict=False), _context=context)
    return made


pytree.register_pytree_node(
    Record,
    lambda x: (list(dict.values(x)), [list(x), x._context[1]]),
    record,
    serialized_type_name="torch_kiln.Record",
    flatten_with_keys_fn=lambda x: (
        [(pytree.MappingKey(key), part) for key, part in dict.items(x)],
        [list(x), x._context[1]],
    ),
)
pytree.register_pytree_node(
    NamedTuple,
    lambda x: (list(x), x._context),
    named_tuple,
    serialized_type_name="torch_kiln.NamedTuple",
    flatten_with_keys_fn=lambda x: (
        [(pytree.SequenceKey(k), part) for k, part in enumerate(x)],
        x._context,
    ),
)
