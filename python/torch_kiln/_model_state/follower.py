"""Keeps a model and its compiled module on the same state tensors, if either is assigned to.

Models reset their state with `self.hidden = torch.zeros(...)` as often as with `zero_()`.
"""

from __future__ import annotations

import dataclasses
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .places import MISSING, Fields, Place
from .snapshot import Snapshot

# The table and the key of a tensor in a compiled module.
Slot = tuple[dict[str, Any], str]


@dataclasses.dataclass
class _State:
    # From the model to the tensor: whether each key is an attribute's name, and the key.
    route: list[tuple[bool, Any]]
    # Instead, the place of a tensor to which only code leads, such as a global.
    outside: Place | None
    slot: Slot
    # The model replaces the tensor in each call, so one that a user has kept must not change.
    is_replaced: bool
    # What the model and the module held after the last call.
    tensors: tuple[Any, Any]


class Follower:
    """Links each state tensor of a compiled module to the model's. It holds the model weakly.

    `slots` maps a tensor's path in `snapshot` to its place in the compiled module, and to whether
    each call of the model replaces it.
    """

    def __init__(
        self, model: nn.Module, snapshot: Snapshot, slots: Mapping[str, tuple[Slot, bool]]
    ) -> None:
        # Each table on the way to the state, its key, and what was there.
        links: list[list[Any]] = [[], [], []]
        self._links, self._model = links, weakref.ref(model, lambda _: links.clear())
        self._states = []
        for path, (slot, is_replaced) in slots.items():
            place = snapshot.places[path]
            chain = list(place.chain())[::-1]
            layers = [(True, name) for name in chain[0].path.split(".")[:-1]]
            route = layers + [(each.owner is not None, each.key) for each in chain]
            outside = place if place.is_outside else None
            tensors = place.value, slot[0][slot[1]]
            self._states.append(_State(route, outside, slot, is_replaced, tensors))
        self._is_settled = False

    def before_call(self) -> None:
        try:
            if not self._links or (self._is_settled and self._is_unchanged()):
                return
        except LookupError:
            pass
        self.agree(renews=True)

    def agree(self, renews: bool = False) -> None:
        """Where one side has been assigned a new tensor, gives it to the other side too."""
        links = []
        for state, place in self._found():
            table, key = state.slot
            theirs, ours = place.get(), table[key]
            if ours is state.tensors[1] and theirs is not state.tensors[0]:
                if _can_share(ours, theirs):
                    ours = theirs
                elif not theirs.is_meta:
                    ours = theirs.to(ours, copy=True)
            if renews and state.is_replaced and torch.is_tensor(ours):
                ours = ours.detach().clone()
            table[key] = ours
            if ours is not theirs and _can_share(ours, theirs):
                place.set(theirs := ours)
            state.tensors = theirs, ours
            links += [(table, key, ours), *((x.holder, x.key, x.get()) for x in place.chain())]
        if self._links and links:
            self._links[:] = map(list, zip(*links, strict=True))
        self._is_settled = not any(state.is_replaced for state in self._states)

    def apart(self) -> Iterator[tuple[Place, torch.Tensor, bool]]:
        """Yields the state that the model holds on another device.

        Each item has the model's place, the module's tensor, and whether calls replace it.
        """
        for state, place in self._found():
            ours = state.slot[0][state.slot[1]]
            if torch.is_tensor(theirs := place.get()) and theirs.device != ours.device:
                yield place, ours, state.is_replaced

    def _is_unchanged(self) -> bool:
        tables, keys, values = self._links
        return all(map(operator.is_, map(operator.getitem, tables, keys), values))

    def _found(self) -> Iterator[tuple[_State, Place]]:
        if (model := self._model()) is not None:
            for state in self._states:
                if place := state.outside or _follow(model, state.route):
                    yield state, place


def _can_share(a: Any, b: Any) -> bool:
    """Whether both sides can hold one tensor. After a move or a cast the model keeps its own."""
    are_tensors = torch.is_tensor(a) and torch.is_tensor(b)
    return not are_tensors or (a.device == b.device and a.dtype == b.dtype)


def _follow(value: Any, route: list[tuple[bool, Any]]) -> Place | None:
    place = None
    for is_attribute, key in route:
        place = Place("", _table_with(value, key) if is_attribute else value, key, None, place)
        if value is None or (value := place.get()) is MISSING:
            return None
    return place


def _table_with(owner: Any, name: str) -> Any:
    tables = [getattr(owner, "__dict__", {})]
    if isinstance(owner, nn.Module):
        tables += owner._buffers, owner._parameters, owner._modules
    return next((table for table in tables if name in table), Fields(owner))
