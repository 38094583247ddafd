"""Runs a graph on a user's calibration data, and refuses what would give a wrong calibration."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import fx

from .._core import InputError
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._graph.signature import Example, Signature
from .._runtime.compare import cloned


class Batches:
    """Calibration data. Each iteration yields every batch's name in errors, and its flat inputs.

    A batch is a tensor, a dict of keyword arguments, or a list of positional ones. Further items in
    the list, such as a dataset's labels, are ignored. Where the graph has a fixed batch size, the
    rows of batches of another size are regrouped.
    """

    def __init__(self, data: Iterable[Any], capture: Capture, signature: Signature) -> None:
        if torch.is_tensor(data) or isinstance(data, Mapping) or not isinstance(data, Iterable):
            raise InputError("calibration data is an iterable of batches. For one, pass [batch].")
        self._data, self._capture, self._signature = data, capture, signature

    def hold(self) -> None:
        """Keeps the batches, so that each pass sees the same ones, even from a generator."""
        self._data = list(self._data)

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        name, capture = "", self._capture
        groups = _Regrouping([node.meta["val"] for node in capture.inputs])
        for number, batch in enumerate(self._data):
            name = f"calibration batch {number}"
            try:
                given = zip(capture.inputs, _flatten(batch, self._signature), strict=True)
                inputs = [_checked(capture.names[n.name], x, n.meta["val"]) for n, x in given]
                ready = groups.add(inputs)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
            yield from ((name, each) for each in ready)
        if not name:
            raise InputError("the calibration data is empty: it has no batch 0")
        yield from ((name, each) for each in groups.flush())


class _Regrouping:
    """Makes batches of the graph's size from the rows of others.

    The inputs whose first axis differs from the graph's are taken to be the batched ones.
    """

    def __init__(self, traced: list[Any]) -> None:
        examples = map(Example.of, traced)
        self._sizes = {
            k: x.sizes[0]
            for k, x in enumerate(examples)
            if x.dtype and x.sizes and 0 not in x.varying
        }
        # Inputs with too few rows for a batch, and the positions of the batched ones among them.
        self._rest: list[Any] = []
        self._batched: list[int] = []

    def add(self, inputs: list[Any]) -> list[list[Any]]:
        """Returns the batches that are now complete."""
        batched = [k for k, size in self._sizes.items() if len(inputs[k]) != size]
        if not batched:
            return [inputs]
        counts = {(len(inputs[k]), self._sizes[k]) for k in batched}
        if len(counts) > 1:
            came, traced = ([each[k] for each in counts] for k in range(2))
            raise InputError(f"its inputs have {came} rows, where the model takes {traced}")
        ready = [] if self._continues(inputs, batched) else self.flush()
        self._batched, size = batched, self._sizes[batched[0]]
        if self._rest:
            inputs = [torch.cat([self._rest[k], x]) for k, x in enumerate(inputs)]
        count = len(inputs[batched[0]])
        whole = count - count % size
        self._rest = self._rows(inputs, torch.arange(whole, count)) if whole < count else []
        return ready + [
            self._rows(inputs, torch.arange(k, k + size)) for k in range(0, whole, size)
        ]

    def flush(self) -> list[list[Any]]:
        """Returns the remaining rows as a batch. They are repeated, which adds no new values."""
        rest, self._rest = self._rest, []
        if not rest:
            return []
        first = self._batched[0]
        return [self._rows(rest, torch.arange(self._sizes[first]) % len(rest[first]))]

    def _continues(self, inputs: list[Any], batched: list[int]) -> bool:
        """Whether these rows can share a batch with the remaining ones."""
        if not len(inputs) == len(batched) == len(self._batched):
            return False
        return all(a.shape[1:] == b.shape[1:] for a, b in zip(self._rest, inputs, strict=False))

    def _rows(self, inputs: list[Any], rows: torch.Tensor) -> list[Any]:
        return [x[rows] if k in self._batched else x for k, x in enumerate(inputs)]


Watcher = Callable[[fx.Node, Any], None]


class Runner(fx.Interpreter):
    """Runs a captured graph in PyTorch, without changing state, inputs or the random generator."""

    def __init__(self, capture: Capture) -> None:
        super().__init__(capture.gm)
        self.extra_traceback = False
        self._capture = capture
        self._before: Watcher | None = None
        self._after: Watcher | None = None
        written = Aliasing(capture.gm.graph).is_written
        nodes = capture.gm.graph.find_nodes(op="placeholder")
        self._state = {node.name for node in nodes if written(node)}

    def run_batch(
        self,
        name: str,
        inputs: list[Any],
        before: Watcher | None = None,
        after: Watcher | None = None,
    ) -> Any:
        """`before` is given each node with all live values, and `after` with its result."""
        self._before, self._after = before, after
        capture = self._capture
        given = {key: x.clone() if key in self._state else x for key, x in capture.owned.items()}
        given |= {node.name: x for node, x in zip(capture.inputs, cloned(inputs), strict=True)}
        try:
            with torch.random.fork_rng([capture.device] if capture.device.type == "cuda" else []):
                return self.run(*(given[n.name] for n in self.graph.find_nodes(op="placeholder")))
        except (torch.OutOfMemoryError, InputError):
            raise
        except (RuntimeError, IndexError) as error:
            raise InputError(f"the model fails on {name}: {error}") from error

    def run_node(self, n: fx.Node) -> Any:
        if self._before:
            self._before(n, self.env)
        result = super().run_node(n)
        if self._after:
            self._after(n, result)
        return result


def _flatten(batch: Any, signature: Signature) -> list[Any]:
    if isinstance(batch, Mapping) and batch.keys() >= signature.arguments.keys():
        return signature.flatten((), {name: batch[name] for name in signature.arguments})
    args = batch if isinstance(batch, list | tuple) else [batch]
    return signature.flatten(args[: len(signature.positional)], {})


def _checked(name: str, value: Any, traced: Any) -> Any:
    example = Example.of(traced)
    if example.dtype is None:
        return value
    if not torch.is_tensor(value):
        raise InputError(f"input '{name}' is a {type(value).__name__}, not a tensor")
    if value.dtype != example.dtype:
        raise InputError(f"input '{name}' has dtype {value.dtype}, not {example.dtype}")
    sizes = [
        None if k == 0 or k in example.varying else size for k, size in enumerate(example.sizes)
    ]
    if value.dim() != len(sizes) or any(
        size not in (None, came) for size, came in zip(sizes, value.shape, strict=True)
    ):
        accepted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise InputError(f"input '{name}' has shape {tuple(value.shape)}, not ({accepted})")
    if value.numel() == 0 or value.isnan().any():
        raise InputError(f"input '{name}' {'holds NaN' if value.numel() else 'is empty'}")
    return value.to(traced.device)
