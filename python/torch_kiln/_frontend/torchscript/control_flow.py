"""Turns TorchScript's branches and loops on run-time values into `cond` and `while_loop`.

Each block is traced twice: to learn what it yields and writes, and then as a pure subgraph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core import InputError, Unsupported
from ..._graph.nodes import has_effect
from ..._pytorch.internals import assume
from . import blocks
from .memory import Memory
from .values import SYMBOLIC, UNINITIALIZED, Rows

# Takes the values from outside and the block's own arguments, and returns its results.
Block = Callable[[list[Any], list[Any]], list[Any]]
_INTS, _BOOLS, _FLOATS = (int, torch.SymInt), (bool, torch.SymBool), (float, torch.SymFloat)


class Unjoinable(Unsupported):
    """The two branches give values of different kinds."""


class OnlyBranch(Exception):
    """Only the side `taken` can finish, since the other one raises."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken


def branch(
    condition: Any, sides: Sequence[Block], outside: list[Any], memory: Memory, device: torch.device
) -> list[Any]:
    """Runs one of two blocks, as `condition` says at run time."""
    closure = blocks.Closure(outside, device)
    lists = list(blocks.containers(outside))

    def run(side: Block, operands: Sequence[Any]) -> Any:
        values = closure.inside(operands)
        changeable = list(blocks.containers(values))
        before = [(blocks.outline(each), blocks.leaves(each)) for each in changeable]
        with memory.guarding(operands):
            results = side(values, [])
        # The block's results, and each container as the block left it.
        return (results, [type(each)(each) for each in changeable]), before

    surveys = []
    for taken, side in zip((True, False), sides, strict=True):
        try:
            surveys.append(blocks.trace(lambda *x, side=side: ((), run(side, x)), closure.operands))  # type: ignore[misc]
        except InputError:
            raise OnlyBranch(not taken) from None
    yielded = [survey.result[0] for survey in surveys]
    if blocks.outline(yielded[0]) != blocks.outline(yielded[1]):
        raise Unjoinable("gives lists or tuples of different lengths")
    written = sorted(surveys[0].written | surveys[1].written)
    pairs = zip(*map(blocks.leaves, yielded), strict=True)
    joins = [_Join(pair, surveys, closure, condition, device) for pair in pairs]

    def subgraph(side: Block, *given: Any) -> Any:
        operands = [x.clone() if k in written else x for k, x in enumerate(given)]
        found = zip(joins, blocks.leaves(run(side, operands)[0]), strict=True)
        outputs = [join.output(leaf) for join, leaf in found if join.is_output]
        return (*outputs, *(operands[k] for k in written)), None

    graphs = [blocks.trace(partial(subgraph, side), closure.operands).graph for side in sides]
    kinds = [join.kind for join in joins if join.is_output]
    kinds += [_kind_of(closure.operands[k]) for k in written]
    args = condition, *graphs, tuple(closure.operands)
    outputs = iter(blocks.emit(torch.ops.higher_order.cond, args, kinds) if kinds else ())
    joined = iter(
        [join.value(next(outputs), memory) if join.is_output else join.known for join in joins]
    )
    for k in written:
        memory.overwrite(closure.operands[k], next(outputs))
    results, changed = blocks.rebuilt(yielded[0], lambda _: next(joined), {})
    # A result that is one of the outside's containers stays that very container.
    for original, content in zip(lists, changed, strict=True):
        if not any(True for item in content for _ in blocks.containers(item)):
            original.clear()
            (original.update if isinstance(original, dict) else original.extend)(content)
    return list(results)


class _Join:
    """Merges one leaf of the results of a branch's two sides."""

    def __init__(
        self,
        pair: Sequence[Any],
        surveys: Sequence[blocks.Traced],
        closure: blocks.Closure,
        condition: Any,
        device: torch.device,
    ) -> None:
        self._device, self.is_output = device, False
        self.known: Any = UNINITIALIZED
        found = [(x, s) for x, s in zip(pair, surveys, strict=True) if x is not UNINITIALIZED]
        values = [x for x, _ in found]
        behind = [(x, s, s.operand_behind(x)) for x, s in found]
        self._bases = [
            closure.sources[k] for x, _, k in behind if k is not None and torch.is_tensor(x)
        ]
        passed = {k if k is not None and s.operands[k] is x else None for x, s, k in behind}
        if not found:
            return
        if len(passed) == 1 and (position := passed.pop()) is not None:
            self.known = closure.sources[position]
        elif (
            not any(isinstance(x, (Tensor, *SYMBOLIC)) for x in values) and values[0] == values[-1]
        ):
            self.known = values[0]
        elif all(type(x) is bool for x in values):
            self.known = condition if values[0] else torch.sym_not(condition)
        else:
            self.is_output, self._example = True, values[0]
            self.kind = self._common_kind(found)

    def _common_kind(self, found: Sequence[tuple[Any, blocks.Traced]]) -> Any:
        values = [x for x, _ in found]
        for numbers, dtype in ((_BOOLS, torch.bool), (_INTS, None), (_FLOATS, torch.float64)):
            if all(isinstance(x, numbers) for x in values):
                return dtype and (dtype, self._device, [])
        if len({(x.dtype, x.device, x.dim()) if torch.is_tensor(x) else id(x) for x in values}) > 1:
            raise Unjoinable("gives values of different types or ranks")
        shapes = [[survey.outer_size(n) for n in x.shape] for x, survey in found]
        shapes += [[0] * values[0].dim()] * (len(found) == 1)
        sizes = [a if str(a) == str(b) else None for a, b in zip(*shapes, strict=True)]
        return values[0].dtype, values[0].device, sizes

    def output(self, leaf: Any) -> Any:
        if self.kind is None:
            return 0 if leaf is UNINITIALIZED else leaf
        if leaf is UNINITIALIZED:
            dtype, device, sizes = self.kind
            return torch.zeros([0] * len(sizes), dtype=dtype, device=device)
        if not torch.is_tensor(leaf):
            return blocks.as_tensor(leaf, self._device)
        return leaf.clone(memory_format=torch.contiguous_format)

    def value(self, output: Any, memory: Memory) -> Any:
        if not torch.is_tensor(self._example):
            return output if self.kind is None else output.item()
        memory.may_share(output, self._bases)
        return output


def _kind_of(tensor: Tensor) -> Any:
    return tensor.dtype, tensor.device, list(tensor.shape)


class Loop:
    """Runs `body` up to `count` times, while its first result is true.

    `collectors` are the positions in `outside` of the lists that the body only appends to.
    """

    def __init__(
        self,
        body: Block,
        outside: list[Any],
        collectors: Sequence[int],
        memory: Memory,
        device: torch.device,
    ) -> None:
        self._body, self._memory, self._device = body, memory, device
        self._lists = {k: outside[k] for k in collectors}
        rest = [None if k in collectors else value for k, value in enumerate(outside)]
        reachable = [*blocks.containers(rest), *self._lists.values()]
        if any(sum(x is each for x in reachable) > 1 for each in self._lists.values()):
            raise Unsupported("reads a list that it also extends")
        self._closure = blocks.Closure(rest, device)

    def run(self, first: int, count: Any, goes_on: Any, initial: list[Any]) -> list[Any]:
        """Takes over at step `first`, and returns the carried values."""
        self._first, self._initial = first, [first, goes_on, *initial]
        sources = blocks.leaves(self._initial)
        if not all(isinstance(x, (Tensor, *_INTS, *_FLOATS, *_BOOLS)) for x in sources):
            raise Unsupported("changes a value that is no tensor or number")
        carried = [x if torch.is_tensor(x) else blocks.as_tensor(x, self._device) for x in sources]
        size, operands = len(carried), carried + self._closure.operands
        survey = blocks.trace(lambda *x: ((), self._step(x[:size], x[size:])), operands)
        after, items = survey.result
        for x, y in zip(carried, after, strict=True):
            if _describe(x.dtype, x.shape) != _describe(y.dtype, map(survey.outer_size, y.shape)):
                raise Unsupported("changes the shape or dtype of a tensor from step to step")
        written = sorted(k for k in survey.written if k >= size)
        if items and (self._may_break or goes_on is not True):
            # Carried shapes are fixed, so a run without the lists first counts the steps.
            if any(map(has_effect, survey.graph.graph.nodes)):
                raise Unsupported("extends a list until a random condition holds")
            count = self._emit(count, operands, size, survey, [])[0].item()
            assume(count >= first)
        tables = [self._table(each, survey, count) for each in items.values()]
        finals = self._emit(count, operands, size, survey, tables)

        for k, final in zip(written, finals[size:], strict=False):
            self._memory.overwrite(operands[k], final)
        for position, table in zip(items, finals[size + len(written) :], strict=True):
            self._lists[position].append(Rows(table.flatten(0, 1)))
        results = iter(
            [self._final(k, sources[k], finals[k], after[k], survey) for k in range(2, size)]
        )
        return list(blocks.rebuilt(initial, lambda _: next(results), {}))

    def _emit(
        self, count: Any, operands: list[Any], size: int, survey: blocks.Traced, tables: list[Any]
    ) -> list[Any]:
        """Emits a `while_loop` that carries the first `size` operands, written ones and tables."""
        changing = sorted({*range(size), *survey.written})
        fixed = [k for k in range(len(operands)) if k not in changing]
        state = [*(operands[k] for k in changing), *tables]
        limit = [count] if isinstance(count, torch.SymInt) else []
        extra = [*(operands[k] for k in fixed), *limit]

        def test(*given: Any) -> Any:
            return given[1] & (given[0] < (given[-1] if limit else count)), None

        def body(*given: Any) -> Any:
            found = dict(zip(fixed, given[len(state) :], strict=False))
            found |= zip(changing, given, strict=False)
            inner = [x.clone() if k in survey.written else x for k, x in sorted(found.items())]
            after, items = self._step(inner[:size], inner[size:])
            outputs = [x.clone(memory_format=torch.contiguous_format) for x in after]
            outputs += [inner[k] for k in changing[size:]]
            for table, rows in zip(given[len(changing) : len(state)], items.values(), strict=False):
                row = (given[0] - self._first)[None]
                outputs.append(table.index_copy(0, row, torch.stack(rows)[None]))
            return tuple(outputs), None

        graphs = [blocks.trace(function, state + extra).graph for function in (test, body)]
        args = *graphs, tuple(state), tuple(extra)
        return blocks.emit(torch.ops.higher_order.while_loop, args, list(map(_kind_of, state)))

    def _step(self, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
        """The carried tensors after one step, and what it appended to each list."""
        pairs = zip(blocks.leaves(self._initial), carried, strict=True)
        # The body starts only when it is to go on.
        given = [
            x if torch.is_tensor(old) else k == 1 or x.item() for k, (old, x) in enumerate(pairs)
        ]
        assume(given[0] >= self._first)
        queue = iter(given)
        step, _, *arguments = blocks.rebuilt(self._initial, lambda _: next(queue), {})
        values = self._closure.inside(operands)
        before = blocks.outline(values), blocks.leaves(values)
        items: dict[int, list[Any]] = {k: [] for k in self._lists}
        with self._memory.guarding(operands):
            results = self._body(
                [items.get(k, x) for k, x in enumerate(values)], [step, *arguments]
            )
        is_same = blocks.outline(values) == before[0] and all(
            x is y for x, y in zip(blocks.leaves(values), before[1], strict=True)
        )
        if not is_same or blocks.outline(results) != blocks.outline(self._initial[1:]):
            raise Unsupported("changes a list or a dict in another way than by appending")
        self._may_break = results[0] is not True
        found = zip(blocks.leaves(results), carried[1:], strict=True)
        after = [
            old
            if x is UNINITIALIZED
            else x
            if torch.is_tensor(x)
            else blocks.as_tensor(x, self._device)
            for x, old in found
        ]
        return [carried[0] + 1, *after], {k: rows for k, rows in items.items() if rows}

    def _table(self, items: Sequence[Any], survey: blocks.Traced, count: Any) -> Tensor:
        """Allocates a tensor for all that the loop appends to one list."""
        if not all(map(torch.is_tensor, items)):
            raise Unsupported("extends a list of other things than tensors")
        shapes = [[survey.outer_size(n) for n in x.shape] for x in items]
        kinds = {_describe(x.dtype, shape) for x, shape in zip(items, shapes, strict=True)}
        if len(kinds) > 1 or any(size is None for size in shapes[0]):
            raise Unsupported("extends a list by tensors of varying shapes")
        shape = count - self._first, len(items), *shapes[0]
        return torch.zeros(shape, dtype=items[0].dtype, device=items[0].device)

    def _final(self, k: int, source: Any, final: Tensor, last: Any, survey: blocks.Traced) -> Any:
        if not torch.is_tensor(source):
            return final.item()
        if last is survey.operands[k]:
            if k in survey.written:
                self._memory.overwrite(source, final)
            return source
        if k in survey.written:
            self._memory.lose(source)
        sources = blocks.leaves(self._initial) + self._closure.sources
        behind = survey.operand_behind(last)
        self._memory.may_share(final, [source] if behind is None else [source, sources[behind]])
        return final


def _describe(dtype: torch.dtype, sizes: Any) -> str:
    return f"{dtype}{list(sizes)}"
