"""Pairs of a problem and a tactic: which there are, and whether one gives the oracle's answer."""

import functools
import itertools
import random
import typing
import zlib

import torch
from ir_cases import EMULATED, proposed_tactics

from sweep.problems import KINDS, problem_named
from torch_kiln import _core


class Pair(typing.NamedTuple):
    problem: str
    tactic: str


def names_of_problems(kinds, seed, compiled):
    """Without end. The next is of the kind that has `compiled` least of its share of kernels."""
    numbers = {kind: itertools.count() for kind in kinds}
    while True:
        kind = min(kinds, key=lambda kind: compiled[kind] / KINDS[kind][1])
        yield f"{kind}-{seed}-{next(numbers[kind])}"


def pairs_by_kernel(name):
    """Lists of pairs whose tactics differ only in run-time settings, in a random order."""
    groups = {}
    for tactic in dict.fromkeys(proposed_tactics(problem_named(name))):
        groups.setdefault(tactic.split("; ")[0], []).append(Pair(name, tactic))
    return random.Random(name).sample(list(groups.values()), len(groups))


last_problem = functools.lru_cache(1)(problem_named)


def judge(pair, cache):
    """An outcome and its reason. Any other error than a wrong answer may have ended the context."""
    problem = last_problem(pair.problem)
    # Each tactic gets inputs of its own, so what the last one left in memory is never right.
    torch.manual_seed(zlib.crc32(pair.tactic.encode()))
    problem.answers.clear()
    try:
        problem.check(*problem.calls, exact=problem.is_exact, family=pair.tactic, cache_dir=cache)
    except AssertionError as error:
        return "failed", str(error)
    except _core.Unsupported as error:
        if not pair.tactic.startswith(("cublaslt", "cudnn")):
            raise
        return "declined", str(error)
    return "passed", ""


def start_worker():
    if EMULATED:
        import emulation

        emulation.emulate()
