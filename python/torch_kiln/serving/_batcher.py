"""Joins the calls that are waiting into batches, and gives each caller its own rows."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from ._contract import Array, Contract
from ._protocol import Refusal

# Runs one batch. It may be called again before it has returned.
Run = Callable[[list[Array]], Awaitable[list[Array]]]


class ReplicaLost(Exception):
    """The replica ended before it answered. Engines keep no state, so another may be asked."""


@dataclasses.dataclass(eq=False)
class _Call:
    inputs: list[Array]
    rows: int
    kind: Hashable
    due: float
    answer: asyncio.Future[list[Array]]


class Batcher:
    """At most `lanes` batches run at once, and the calls that come meanwhile make the next ones.

    A batch that is not full also waits until its oldest call is `delay` seconds old.
    """

    ATTEMPTS = 4

    def __init__(
        self, contract: Contract, run: Run, *, lanes: int, max_rows: int, delay: float = 0
    ) -> None:
        self._contract, self._run = contract, run
        self._lanes, self._max_rows, self._delay = lanes, max_rows, delay
        # Both keep the order of arrival.
        self._waiting: dict[Hashable, dict[_Call, None]] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def call(self, inputs: list[Array]) -> list[Array]:
        """Takes inputs that the contract has checked. A call that is cancelled leaves the queue."""
        loop, contract = asyncio.get_running_loop(), self._contract
        due = time.monotonic() + self._delay
        call = _Call(
            inputs, contract.rows(inputs), contract.kind(inputs), due, loop.create_future()
        )
        self._waiting.setdefault(call.kind, {})[call] = None
        loop.call_soon(self._dispatch)
        try:
            return await call.answer
        finally:
            self._remove(call)

    def _remove(self, call: _Call) -> None:
        if call in self._waiting.get(call.kind, ()):
            del self._waiting[call.kind][call]
            if not self._waiting[call.kind]:
                del self._waiting[call.kind]

    def _dispatch(self) -> None:
        while len(self._running) < self._lanes and (batch := self._next()):
            for call in batch:
                self._remove(call)
            task = asyncio.create_task(self._answer(batch))
            self._running.add(task)
            task.add_done_callback(self._finished)
            for call in batch:
                call.answer.add_done_callback(functools.partial(_abandon, task, batch))

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        self._dispatch()

    def _next(self) -> list[_Call]:
        """The batch with the oldest call, of those that need not wait."""
        queues = sorted(self._waiting.values(), key=lambda queue: next(iter(queue)).due)
        now = time.monotonic()
        for queue in queues:
            batch, is_full = self._fill(queue)
            if is_full or batch[0].due <= now:
                return batch
        if queues:
            if self._timer:
                self._timer.cancel()
            wait = next(iter(queues[0])).due - now
            self._timer = asyncio.get_running_loop().call_later(wait, self._dispatch)
        return []

    def _fill(self, queue: dict[_Call, None]) -> tuple[list[_Call], bool]:
        batch: list[_Call] = []
        rows = 0
        for call in queue:
            if batch and rows + call.rows > self._max_rows:
                return batch, True
            batch.append(call)
            rows += call.rows
        return batch, not 0 < rows < self._max_rows

    async def _answer(self, batch: list[_Call]) -> None:
        """A batch that fails is halved, until only the calls that are at fault fail."""
        if not (batch := [call for call in batch if not call.answer.done()]):
            return
        try:
            answers = await self._attempt(batch)
        except Exception as error:
            if len(batch) > 1 and not _spares_none(error):
                await self._answer(batch[: len(batch) // 2])
                await self._answer(batch[len(batch) // 2 :])
            for call in batch:
                if not call.answer.done():
                    call.answer.set_exception(error)
        else:
            for call, answer in zip(batch, answers, strict=True):
                if not call.answer.done():
                    call.answer.set_result(answer)

    async def _attempt(self, batch: list[_Call]) -> list[list[Array]]:
        rows = [call.rows for call in batch]
        if len(batch) > 1:
            # The engine may have requirements beside its ranges, such as an even number of rows.
            self._contract.check(batch[0].inputs, sum(rows))
        inputs = self._contract.join([call.inputs for call in batch])
        for attempt in range(self.ATTEMPTS):
            try:
                return self._contract.split(await self._run(inputs), rows)
            except ReplicaLost:
                await asyncio.sleep(0.05 * attempt)  # For the router to learn of it.
        raise Refusal(503, f"{self.ATTEMPTS} replicas in a row ended before they answered")


def _spares_none(error: Exception) -> bool:
    return isinstance(error, Refusal) and error.status == 503


def _abandon(task: asyncio.Task[None], batch: list[_Call], answer: asyncio.Future[Any]) -> None:
    """Frees the lane of a batch that nobody waits for any more."""
    if answer.cancelled() and all(call.answer.done() for call in batch):
        task.cancel()
