"""How a .kiln file describes the nesting of arguments and results.

Every process restores the same types, whichever classes it has registered with PyTorch. Python's
and PyTorch's containers and Hugging Face's outputs come back as themselves. Any other class becomes
one from _runtime/records.py, so a file never makes Python import a user's module.
"""

from __future__ import annotations

import collections
import dataclasses
import importlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._graph.signature import Signature
from .._pickles import stable_pickle
from .._pytorch.internals import pytree
from .._runtime.records import NamedTuple, Record, named_tuple, record

_LEAF = pytree.tree_structure(0)
_MAPPINGS = dict, collections.OrderedDict
_LIBRARIES = "transformers.", "diffusers."


def _name_of(kind: Any) -> str:
    module = "torch_kiln" if kind in (Record, NamedTuple) else kind.__module__
    return f"{module}.{kind.__name__}"


_CONTAINERS = {
    _name_of(kind): kind
    for kind in (
        *(list, tuple, collections.deque, Record, NamedTuple, *_MAPPINGS),
        *torch.return_types.all_return_types,
    )
}


def dump(structure: pytree.TreeSpec) -> list[Any]:
    """Describes a structure twice: as PyTorch's `treespec_dumps` would, and as plain containers."""
    return [json.dumps([1, _described(structure)]), _plain(structure)]


def restore(exact: str | None, plain: Any) -> pytree.TreeSpec:
    return _restored(json.loads(exact)[1]) if exact else pytree.tree_structure(_skeleton(plain))


def leaf_paths(structure: pytree.TreeSpec) -> list[list[str]]:
    """The keys and positions that lead to each leaf."""
    if structure.is_leaf():
        return [[]]
    parts = structure.children()
    keys = _keys(structure.context, len(parts)) or range(len(parts))
    keys = range(len(parts)) if structure.type is NamedTuple else keys
    pairs = zip(keys, parts, strict=True)
    return [[str(key), *path] for key, part in pairs for path in leaf_paths(part)]


def library_output(name: str) -> type | None:
    """The output class of Hugging Face's by this name, if its package is installed."""
    if not name.startswith(_LIBRARIES):
        return None
    module, _, attribute = name.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), attribute, None)
    except ImportError:
        return None
    is_output = isinstance(found, type) and issubclass(found, collections.OrderedDict)
    return found if is_output and found in pytree.SUPPORTED_NODES else None


def _keys(context: Any, count: int) -> list[Any] | None:
    """The names of a node's parts, if its context has them."""
    if isinstance(context, dict):  # A defaultdict's, as PyTorch writes it.
        context = context.get("dict_context")
    if not isinstance(context, list):
        return None
    # A dataclass has its keys first, and a defaultdict last.
    keys = next((each for each in context if isinstance(each, list)), context)
    return keys if len(keys) == count else None


def _as_json(context: Any) -> str:
    return json.dumps(context, default=repr)


def _described(structure: pytree.TreeSpec) -> dict[str, Any]:
    if structure.is_leaf():
        return {"type": None, "context": None, "children_spec": []}
    kind, context = structure.type, structure.context
    parts = list(map(_described, structure.children()))
    if kind is collections.defaultdict:
        kind, context = dict, context[1]
    elif kind is collections.namedtuple:
        kind, context = NamedTuple, [context._fields, "null"]
    node = {"type": _name_of(kind), "context": _as_json(context), "children_spec": parts}
    if issubclass(kind, dict) and dataclasses.is_dataclass(kind):
        node["fields"] = [each.name for each in dataclasses.fields(kind)]
    return node


def _restored(node: Mapping[str, Any]) -> pytree.TreeSpec:
    if (name := node["type"]) is None:
        return _LEAF
    parts = list(map(_restored, node["children_spec"]))
    if name == "collections.namedtuple":  # PyTorch writes only the name of its class.
        return pytree.TreeSpec(tuple, None, parts)
    written = node["context"]
    context = json.loads(written) if isinstance(written, str) else written
    kind = _CONTAINERS.get("builtins.dict" if name == "collections.defaultdict" else name)
    if kind in _MAPPINGS:
        keys = context["dict_context"] if isinstance(context, dict) else context
        return pytree.TreeSpec(kind, list(map(_hashable, keys)), parts)
    if kind := kind or library_output(name):
        return pytree.TreeSpec(kind, context, parts)
    if (keys := _keys(context, len(parts))) is None:
        return pytree.TreeSpec(NamedTuple, [[], _as_json(context)], parts)
    fields = node.get("fields", () if keys is context else context[-1])
    return pytree.TreeSpec(Record, [keys, [each for each in fields if each not in keys]], parts)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def _plain(structure: pytree.TreeSpec) -> Any:
    if structure.is_leaf():
        return None
    parts = [_plain(each) for each in structure.children()]
    if (keys := _keys(structure.context, len(parts))) is not None:
        return ["dict", list(zip(keys, parts, strict=True))]
    return ["list" if structure.type is list else "tuple", parts]


def _skeleton(plain: Any) -> Any:
    if plain is None:
        return 0
    kind, parts = plain
    if kind == "dict":
        return {_hashable(key): _skeleton(part) for key, part in parts}
    return (list if kind == "list" else tuple)(map(_skeleton, parts))


@stable_pickle
class LoadedSignature(Signature):
    """Where the file has a stand-in, a call may also pass the class that it stands for."""

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        def conformed(name: str, value: Any) -> Any:
            return _conformed(value, self.arguments.get(name, _LEAF))

        args = [*map(conformed, self.positional, args), *args[len(self.positional) :]]
        return super().flatten(args, {name: conformed(name, x) for name, x in kwargs.items()})


def _conformed(value: Any, structure: pytree.TreeSpec) -> Any:
    """Converts the user's classes in `value` to the file's stand-ins, where their fields match."""
    if structure.is_leaf() or isinstance(value, torch.Tensor):
        return value
    kind, context, parts = structure.type, structure.context, structure.children()
    if kind is Record:
        fields, keys = _fields_of(value), context[0]
        if {key for key, x in fields.items() if x is not None or key in keys} == set(keys):
            return record(map(_conformed, map(fields.get, keys), parts), context)
    elif kind in _MAPPINGS and isinstance(value, dict):
        known = dict(zip(context, parts, strict=True))
        return kind((key, _conformed(x, known.get(key, _LEAF))) for key, x in dict.items(value))
    elif isinstance(value, list | tuple):
        if kind in (list, tuple, NamedTuple) and len(value) == len(parts):
            items = map(_conformed, value, parts)
            return named_tuple(items, context) if kind is NamedTuple else kind(items)
    elif kind is NamedTuple and (node := pytree.SUPPORTED_NODES.get(type(value))):
        children, own = node.flatten_fn(value)
        if len(children) == len(parts):
            return named_tuple(map(_conformed, children, parts), [[], _as_json(own)])
    return value


def _fields_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return dict(dict.items(value))
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    if node := pytree.SUPPORTED_NODES.get(type(value)):
        children, context = node.flatten_fn(value)
        return dict(zip(_keys(context, len(children)) or (), children, strict=False))
    return {}
