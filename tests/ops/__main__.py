"""Runs the whole conformance suite, or the fuzzer, on every core."""

import argparse
import collections
import functools
import multiprocessing
import os
import pathlib
import re
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures import TimeoutError as OutOfTime

TESTS = pathlib.Path(__file__).resolve().parent.parent
sys.path[0] = str(TESTS)
os.environ.setdefault("OMP_NUM_THREADS", "1")

from ops import conformance, fuzzing, report, samples, workflows  # noqa: E402

SAMPLES_IN_OTHER_DTYPES = 3
ENTRIES_PER_TASK = 8


def in_parallel(function, items, per_task, jobs, seconds=None):
    """Yields what `function` makes of each run of `items`. After `seconds` it raises OutOfTime."""
    tasks = [items[start : start + per_task] for start in range(0, len(items), per_task)]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        if seconds is None:
            yield from pool.map(function, tasks)
            return
        try:
            for done in as_completed([pool.submit(function, task) for task in tasks], seconds):
                yield done.result()
        finally:
            for worker in multiprocessing.active_children():
                worker.kill()


def check_conformance(given):
    names = [name for name in samples.entries() if re.fullmatch(given.entries, name)]
    most = [(d, given.samples if d == "float32" else given.others) for d in samples.DTYPES]
    options = conformance.Options(
        given.device, tuple((d, n) for d, n in most if n != 0), given.dynamic, given.seed
    )
    judge = functools.partial(conformance.judge, options=options)
    verdicts = []
    for some in in_parallel(judge, names, ENTRIES_PER_TASK, given.jobs):
        verdicts += some
        for v in some:
            if v.status >= conformance.Status[given.show.upper()]:
                print(f"{v.status.name} {v.entry} {v.dtype}: {v.reason}\n  {v.sample}", flush=True)
    print(f"{len(verdicts)} samples\n{report.totals(report.worst_verdicts(verdicts))}")
    if given.write:
        (TESTS.parent / "docs" / "operators.md").write_text(report.page(verdicts, given.others))
    return any(v.status == conformance.Status.WRONG for v in verdicts)


def fuzz(given):
    if given.workflows:
        count, per_task = given.workflows, workflows.SEQUENCES_PER_TASK
        search = functools.partial(workflows.fuzz, device=given.device)
    else:
        count, per_task = given.graphs, fuzzing.PROGRAMS_PER_ENGINE
        search = functools.partial(
            fuzzing.fuzz, device=given.device, from_data=given.from_data, falls_back=given.fall_back
        )
    seeds = range(given.seed, given.seed + count)
    counts, is_finished = collections.Counter(failures=0), False
    try:
        for tally in in_parallel(search, seeds, per_task, given.jobs, given.time_limit):
            counts.update(tally.counts, failures=len(tally.failures))
            for program, failure in tally.failures:
                print(f"{program}\n# {failure}\n", flush=True)
        is_finished = True
    except OutOfTime:
        print(f"The time limit came before all {count} were done.")
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return counts["failures"] > 0 or not is_finished


def main():
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    common.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16))
    common.add_argument("--seed", type=int, default=0)
    parser = argparse.ArgumentParser("python tests/ops", description=__doc__)
    commands = parser.add_subparsers(required=True)

    suite = commands.add_parser("conformance", parents=[common], help="PyTorch's OpInfo database")
    suite.set_defaults(run=check_conformance)
    suite.add_argument("--entries", default=".*", help="a pattern for their names")
    suite.add_argument("--samples", type=int, help="for each entry in float32; by default all")
    suite.add_argument("--others", type=int, default=SAMPLES_IN_OTHER_DTYPES, help="in each other")
    suite.add_argument("--dynamic", action="store_true", help="also call with other sizes")
    outcomes = [status.name.lower() for status in conformance.Status]
    suite.add_argument("--show", choices=outcomes, default="wrong", help="and what is worse")
    suite.add_argument("--write", action="store_true", help="write docs/operators.md")

    fuzzer = commands.add_parser("fuzz", parents=[common], help="random graphs or workflows")
    fuzzer.set_defaults(run=fuzz)
    fuzzer.add_argument("--graphs", type=int, default=5000)
    fuzzer.add_argument(
        "--from-data", action="store_true", help="with masks, items, branches, loops"
    )
    fuzzer.add_argument("--fall-back", action="store_true", help="leave random ops to PyTorch")
    fuzzer.add_argument(
        "--workflows",
        type=int,
        metavar="N",
        help="instead of graphs, N sequences of calls, refits, writes, saves and loads",
    )
    fuzzer.add_argument("--time-limit", type=float, metavar="SECONDS")
    given = parser.parse_args()
    return given.run(given)


if __name__ == "__main__":
    sys.exit(main())
