"""Batching and running, with no HTTP and no Ray."""

import asyncio
import time

import numpy as np
import pytest
import torch

from comparing import Function, assert_same
from torch_kiln.serving._batcher import Batcher, ReplicaLost
from torch_kiln.serving._contract import Contract
from torch_kiln.serving._protocol import Refusal
from torch_kiln.serving._runner import Runner

from .engines import VOCABULARY, as_tensors, eager, file_of, ranged, tagged, tagger


class Replica:
    """Records the shape of each batch's first input."""

    def __init__(self, file, device, losses=0):
        self.runner, self.shapes, self.losses = Runner(file, device), [], losses

    async def __call__(self, inputs):
        self.shapes.append(inputs[0].shape)
        await asyncio.sleep(0)
        if len(self.shapes) <= self.losses:
            raise ReplicaLost
        return self.runner(inputs)


def all_at_once(contract, replica, calls, **options):
    async def main():
        batcher = Batcher(contract, replica, **{"lanes": 1, "max_rows": 8} | options)
        return await asyncio.gather(*map(batcher.call, calls), return_exceptions=True)

    return asyncio.run(main())


def assert_answered(model, calls, answers):
    assert_same(list(map(as_tensors, answers)), [eager(model, call) for call in calls])


def test_calls_are_joined_up_to_the_range_and_only_with_their_like(device):
    model, file, contract = tagger()
    replica = Replica(file, device)
    calls = [tagged(3), tagged(2, length=7), tagged(4), tagged(1, scale=2), tagged(2)]
    calls += [tagged(1, length=7), tagged(6)]
    assert_answered(model, calls, all_at_once(contract, replica, calls))
    assert replica.shapes == [(7, 5), (3, 7), (1, 5), (8, 5)]


def test_a_call_above_the_batch_limit_runs_alone():
    model, file, contract = tagger()
    replica, calls = Replica(file, "cpu"), [tagged(1), tagged(5), tagged(1), tagged(1), tagged(1)]
    assert_answered(model, calls, all_at_once(contract, replica, calls, max_rows=2))
    assert [rows for rows, _ in replica.shapes] == [1, 5, 2, 1]


@pytest.mark.parametrize("token", [VOCABULARY, -1, 1 << 62])
def test_a_token_out_of_range_fails_only_its_own_call(token, device):
    model, file, contract = tagger()
    replica, calls = Replica(file, device), [tagged() for _ in range(8)]
    calls[5][0][0, 2] = token
    answers = all_at_once(contract, replica, calls)
    refusal, _ = answers.pop(5), calls.pop(5)
    assert refusal.status == 400 and "out of range in aten.embedding" in refusal.cause
    assert "earlier" not in refusal.cause
    assert_answered(model, calls, answers)
    assert [rows for rows, _ in replica.shapes] == [8, 4, 4, 2, 1, 1, 2]


def test_a_batch_that_breaks_a_requirement_is_cut():
    def few(x):
        torch._check(x.shape[0] * x.shape[1] <= 30)
        return x.softmax(1)

    model = Function(few)
    file = file_of(model, ranged((1, 8), (1, 8)))
    replica, calls = Replica(file, "cpu"), [[torch.randn(1, 7).numpy()] for _ in range(8)]
    assert_answered(model, calls, all_at_once(Contract(file), replica, calls))
    assert replica.shapes == [(4, 7), (4, 7)]


def test_a_lost_batch_is_sent_again_as_it_came(device):
    model = Function(lambda x: x.mul_(2) + 1)
    file = file_of(model, ranged((1, 8), 4), device=device)
    replica, calls = Replica(file, device, losses=2), [[torch.randn(2, 4).numpy()]]
    replica.runner(calls[0])
    before = calls[0][0].copy()
    replica.runner(calls[0])
    assert np.array_equal(calls[0][0], before)
    assert_answered(model, calls, all_at_once(Contract(file), replica, calls))
    assert len(replica.shapes) == 3


def test_a_batch_is_not_sent_for_ever():
    _, file, contract = tagger()
    replica = Replica(file, "cpu", losses=100)
    answers = all_at_once(contract, replica, [tagged(), tagged()])
    assert all(isinstance(each, Refusal) and each.status == 503 for each in answers)
    assert len(replica.shapes) == Batcher.ATTEMPTS


def test_only_a_batch_that_is_not_full_waits():
    _, file, contract = tagger()
    replica = Replica(file, "cpu")

    async def main():
        patient = Batcher(contract, replica, lanes=1, max_rows=8, delay=1000)
        first = asyncio.create_task(patient.call(tagged(3)))
        await asyncio.sleep(0.05)
        await asyncio.wait_for(asyncio.gather(first, patient.call(tagged(5))), 60)
        start = time.monotonic()
        await Batcher(contract, replica, lanes=1, max_rows=8, delay=0.1).call(tagged(1))
        return time.monotonic() - start

    assert asyncio.run(main()) >= 0.1
    assert replica.shapes == [(8, 5), (1, 5)]


def test_calls_that_were_given_up_free_their_lane_and_do_not_run():
    model, file, contract = tagger()
    replica, call, sent = Replica(file, "cpu"), tagged(3), []

    async def stuck_at_first(inputs):
        sent.append(len(inputs[0]))
        return await (asyncio.Future() if len(sent) == 1 else replica(inputs))

    async def main():
        batcher, tasks = Batcher(contract, stuck_at_first, lanes=1, max_rows=8), []
        for inputs in (tagged(1), tagged(2), call):
            tasks.append(asyncio.create_task(batcher.call(inputs)))
            await asyncio.sleep(0.01)
        tasks[1].cancel()
        tasks[0].cancel()
        return await asyncio.wait_for(tasks[2], 60)

    assert_answered(model, [call], [asyncio.run(main())])
    assert sent == [1, 3]
