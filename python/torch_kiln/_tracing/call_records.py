"""Records which PyTorch functions a call of a model runs, to tell whether two calls go one way."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._model_state.snapshot import Snapshot
from .._pytorch.internals import pytree

# The ints that these take are sizes and positions, which differ between calls that go one way.
_TAKES_SIZES = re.compile(
    r"view|reshape|expand|repeat|(un)?flatten|narrow|split.*|chunk|__[gs]etitem__|arange|pad|size|"
    r"(new_)?(empty|zeros|ones|full)|interpolate|layer_norm"
)


@dataclasses.dataclass
class CallRecord:
    # Each function that gave a tensor, with its numbers and the model's tensors that it took.
    functions: list[Any] = dataclasses.field(default_factory=list)
    tensors_read: set[str] = dataclasses.field(default_factory=set)


class Recording(TorchFunctionMode):
    def __init__(self, model: torch.nn.Module) -> None:
        self.record = CallRecord()
        self._tensors = Snapshot(model).tensors
        self._paths = {id(x): path for path, x in self._tensors.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():  # As `flex_attention` is, also in eager.
            return result
        name = getattr(func, "__name__", "")
        if name == "__setitem__" or any(map(torch.is_tensor, pytree.tree_leaves(result))):
            # A single query needs no causal mask, and a mistake in that shows in any result.
            given = {key: x for key, x in (kwargs or {}).items() if key != "is_causal"}
            leaves = pytree.tree_leaves((args, given))
            kinds = (float, str) if _TAKES_SIZES.fullmatch(name) else (int, float, str)
            paths = [self._paths[id(x)] for x in leaves if id(x) in self._paths]
            numbers = [x for x in leaves if isinstance(x, kinds) and x == x]
            self.record.functions.append((name, paths, numbers))
            self.record.tensors_read.update(paths)
        return result
