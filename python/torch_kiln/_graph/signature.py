"""Maps the arguments of a call to a graph's flat inputs, and its flat outputs to the result."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import torch

from .._core import InputError
from .._pickles import PATHS, find, name_in_pickles, stable_pickle
from .._pytorch.internals import pytree
from .._pytorch.sizes import is_static, traced_value
from .argument_edits import Edit, apply_edits, require_no_edits
from .storage_offsets import Offsets, first_elsewhere

# In a program's metadata: whether its result depends on the order of the keys in its arguments.
KEY_ORDER = "kiln_key_order"


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Signature:
    """The structure of the arguments and the result that a module was traced with."""

    positional: tuple[str, ...]
    # The structure of each argument, by name; those passed by position come first.
    arguments: Mapping[str, pytree.TreeSpec]
    # The name of each leaf of the arguments, such as "extras['limits'][0]".
    leaves: tuple[str, ...]
    # The leaves whose values were fixed by tracing, by position. The graph takes the others.
    fixed: Mapping[int, Any]
    result: pytree.TreeSpec
    # The result depends on the order of the keys in dicts, and on that of the keywords.
    has_key_order: bool = False
    # If there are any, `result` is of a pair: what the model returns, and the items that it adds.
    edits: Sequence[Edit] = ()
    offsets: Offsets = ()

    def __getstate__(self) -> dict[str, Any]:
        arguments = {name: _as_data(each) for name, each in self.arguments.items()}
        return vars(self) | {"arguments": arguments, "result": _as_data(self.result)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = {name: _from_data(each) for name, each in state["arguments"].items()}
        vars(self).update(state, arguments=arguments, result=_from_data(state["result"]))

    @property
    def is_flat(self) -> bool:
        """Whether a call's positional arguments are just the graph's inputs."""
        is_plain = self.leaves == self.positional == tuple(self.arguments)
        return is_plain and not self.fixed and not self.offsets

    def naming(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a method so that `inspect`, and so `torch.export`, sees the arguments' names."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        either, keyword = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
        kinds = {name: either if name in self.positional else keyword for name in self.arguments}
        with contextlib.suppress(ValueError):  # A key of `**kwargs` need not be an identifier.
            parameters = itertools.starmap(Parameter, [("self", either), *kinds.items()])
            vars(forward)["__signature__"] = inspect.Signature(list(parameters))
        return forward

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.positional, args, strict=False)) | dict(kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self.arguments.keys():
            came = f"{len(args)} positional argument{'' if len(args) == 1 else 's'}"
            if kwargs:
                came += f" and the keywords {', '.join(kwargs)}"
            accepted = (n if n in self.positional else f"{n}=..." for n in self.arguments)
            raise InputError(f"the call has {came}, but this module takes ({', '.join(accepted)})")
        if self.has_key_order:
            keywords = [name for name in self.arguments if name not in self.positional]
            _check_order([x for x in kwargs if x in keywords], keywords, "the call")
        flat = []
        for name, structure in self.arguments.items():
            if self.has_key_order:
                _check_orders(given[name], structure, name)
            flat += _leaves_of(given[name], structure, name)
        for position, expected in self.fixed.items():
            value = flat[position]
            if isinstance(value, torch.Tensor) or (value is not expected and value != expected):
                came = "a tensor" if isinstance(value, torch.Tensor) else repr(value)
                raise InputError(
                    f"input '{self.leaves[position]}' is {came}, but this module was compiled for "
                    f"{expected!r}.\n  Compile again, or trace with a tensor if it varies."
                )
        inputs = [leaf for position, leaf in enumerate(flat) if position not in self.fixed]
        if wrong := first_elsewhere(self.offsets, inputs):
            name = [x for k, x in enumerate(self.leaves) if k not in self.fixed][wrong[0]]
            raise InputError(
                f"input '{name}' has the storage offset {inputs[wrong[0]].storage_offset()}, but "
                f"must have {wrong[1]}, since the model addresses its storage with as_strided"
            )
        return inputs

    def arrange(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `flatten`: returns the args and kwargs for flat inputs."""
        rest = iter(inputs)
        leaves = (self.fixed[k] if k in self.fixed else next(rest) for k in range(len(self.leaves)))
        given = {
            name: structure.unflatten(itertools.islice(leaves, structure.num_leaves))
            for name, structure in self.arguments.items()
        }
        return tuple(map(given.pop, self.positional)), given

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """Nests flat outputs as the model's result, for a graph or for TorchScript."""
        require_no_edits(self.edits)
        return self.result.unflatten(outputs)

    def finish(self, outputs: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Nests flat outputs as the model's result, and repeats its edits to the arguments."""
        if not self.edits:
            return self.result.unflatten(outputs)
        result, added = self.result.unflatten(outputs)
        given = dict(zip(self.positional, args, strict=False)) | dict(kwargs)
        apply_edits(self.edits, added, given | dict(enumerate(map(given.get, self.positional))))
        return result


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Example:
    """How a flat input looked when it was traced, and which of its axes vary."""

    dtype: torch.dtype | None  # None for an int, which is then the only size.
    sizes: tuple[int, ...]
    varying: tuple[int, ...]

    @classmethod
    def of(cls, traced: Any) -> Example:
        dtype, sizes = (traced.dtype, traced.shape) if torch.is_tensor(traced) else (None, [traced])
        varying = tuple(axis for axis, size in enumerate(sizes) if not is_static(size))
        return cls(dtype, tuple(map(traced_value, sizes)), varying)

    def make(self, device: torch.device | None) -> torch.Tensor:
        return torch.zeros(self.sizes, dtype=self.dtype, device=device)


def has_keys(model: torch.nn.Module, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether the model could tell if its arguments' keys came in another order."""

    def is_keyed(value: Any) -> bool:
        return type(value) is dict and len(value) > 1

    if any(map(is_keyed, pytree.tree_leaves((args, list(kwargs.values())), is_leaf=is_keyed))):
        return True
    return len(kwargs) > 1 and len(kwargs.keys() - inspect.signature(model.forward).parameters) > 1


def _check_orders(value: Any, structure: pytree.TreeSpec, name: str) -> None:
    if structure.type is dict and isinstance(value, dict) and value.keys() == {*structure.context}:
        _check_order(list(value), structure.context, f"input '{name}'")
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for (key, item), part in zip(items, structure.children(), strict=False):
            _check_orders(item, part, f"{name}[{key!r}]")


def _check_order(keys: list[Any], traced: list[Any], what: str) -> None:
    if keys != traced:
        raise InputError(
            f"{what} has its keys in the order {keys}, but the model's result depends on that "
            f"order, and it was compiled for {traced}"
        )


def _leaves_of(value: Any, structure: pytree.TreeSpec, name: str) -> list[Any]:
    if structure.type in (list, tuple) and isinstance(value, list | tuple):
        parts = structure.children()
        if len(value) != len(parts):
            raise InputError(
                f"input '{name}' has {len(value)} items, but this module accepts {len(parts)}"
            )
        return [
            leaf
            for index, part in enumerate(parts)
            for leaf in _leaves_of(value[index], part, f"{name}[{index}]")
        ]
    try:
        return structure.flatten_up_to(value)
    except ValueError as error:
        raise InputError(f"input '{name}' is not structured as at compile time: {error}") from None


def _as_data(structure: pytree.TreeSpec) -> Any:
    """For a pickle, which should not name PyTorch's private class."""
    if structure.is_leaf():
        return None
    kind = name_in_pickles(structure.type) or structure.type
    return kind, structure.context, list(map(_as_data, structure.children()))


def _from_data(data: Any) -> pytree.TreeSpec:
    if isinstance(data, pytree.TreeSpec):  # As in the pickles of Kiln 0.1.0.
        return data
    if data is None:
        return pytree.tree_structure(0)
    kind, context, children = data
    kind = find(PATHS[kind]) if isinstance(kind, str) else kind
    return pytree.TreeSpec(kind, context, list(map(_from_data, children)))
