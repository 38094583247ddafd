"""Runs every tactic that is proposed for each of a series of small, odd problems on the GPU, and
compares its answer with the oracle's. With KILN_STAND_IN=sm_86, they are that GPU's tactics."""

import argparse
import collections
import functools
import itertools
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

STARTED = time.monotonic()
CUDA_TESTS = Path(__file__).resolve().parent.parent
sys.path[:1] = str(CUDA_TESTS), str(CUDA_TESTS.parent)
os.environ.setdefault("OMP_NUM_THREADS", "1")

from ir_cases import FEATURES, HAS_GPU  # noqa: E402

from sweep import pairs, problems, workers  # noqa: E402

OUTCOMES = "passed", "failed", "declined"


def kind_of(problem):
    return problem.split("-")[0]


def batches_of(given, proposed):
    """The pairs of one kernel at a time, until time is up. Counts each problem's in `proposed`."""
    compiled = collections.Counter()
    names = given.problem or pairs.names_of_problems(given.only, given.seed, compiled)
    for name in itertools.islice(names, given.problems):
        batches = pairs.pairs_by_kernel(name)
        proposed[name] = sum(map(len, batches))
        if given.problem:
            print(f"{name}, called with {pairs.last_problem(name).calls}:")
            print(pairs.last_problem(name).graph().text(), flush=True)
        wanted = ([pair for pair in batch if given.tactic in pair.tactic] for batch in batches)
        batches = list(filter(None, wanted))[: given.kernels]
        compiled[kind_of(name)] += max(len(batches), 1)
        for batch in [*batches, None]:
            if time.monotonic() - STARTED > given.seconds:
                return
            if batch:
                yield batch


def summarize(label, tallies, proposed):
    total = sum(tallies.values(), collections.Counter())
    complete = sum(tally.total() == proposed[name] for name, tally in tallies.items())
    counts = ", ".join(f"{total[outcome]} {outcome}" for outcome in OUTCOMES)
    print(f"{label}: {counts}; {len(tallies)} problems, {complete} with every tactic")


def sweep(given, cache):
    proposed, tallies = {}, collections.defaultdict(collections.Counter)
    judge = functools.partial(pairs.judge, cache=cache)
    for pair, result, error in workers.in_workers(
        pairs.start_worker, judge, batches_of(given, proposed), given.jobs, given.patience
    ):
        outcome, reason = result or ("failed", error)
        tallies[pair.problem][outcome] += 1
        if outcome == "failed":
            again = shlex.join(["--problem", pair.problem, "--tactic", pair.tactic])
            print(f"FAILED {again}\n  {' '.join(reason.split())[:400]}", flush=True)
    for kind in dict.fromkeys(map(kind_of, tallies)):
        summarize(kind, {p: t for p, t in tallies.items() if kind_of(p) == kind}, proposed)
    summarize(f"Pairs in {time.monotonic() - STARTED:.0f} s", tallies, proposed)
    return not tallies or any(tally["failed"] for tally in tallies.values())


def main():
    parser = argparse.ArgumentParser("python tests/cuda/sweep", description=__doc__)
    option = parser.add_argument
    option("--seed", type=int, default=0)
    option("--jobs", type=int, default=min(os.cpu_count(), 16), help="worker processes")
    option("--seconds", type=float, default=90, help="no kernel is begun after this")
    option("--patience", type=float, default=120, help="seconds after which a pair has hung")
    option("--only", nargs="+", choices=problems.KINDS, default=list(problems.KINDS))
    option("--problems", type=int, help="stop after this many")
    option("--kernels", type=int, help="run only this many of each problem's, to reach more")
    option("--problem", action="append", help="print and run this one, such as matmul-0-17")
    option("--tactic", default="", help="run only those with this in their names")
    option("--cache", help="a folder that keeps compiled kernels for the next run")
    given = parser.parse_args()
    if given.seed < 0 or given.jobs < 1:
        parser.error("--seed must be at least 0, and --jobs at least 1")
    if not HAS_GPU:
        parser.error("there is no GPU. Use: python tests/cuda/emulator [--hopper] sweep")
    print(f"The GPU has {FEATURES}.", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        return sweep(given, given.cache or temporary)


if __name__ == "__main__":
    sys.exit(main())
