"""Compiles each model of the zoo as one engine, checks it and a refit, and times it and eager."""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from . import table, worker

_UNFINISHED = {"failure": "the time limit came first"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m zoo", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="MODEL", help="names or parts of names (default: all)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: small sizes, no timing")
    add("--level", type=int, choices=range(6), default=3, help="Kiln's optimization level")
    add("--jobs", type=int, default=os.cpu_count(), help="builds at a time (default: cores)")
    add("--timeout", type=float, default=600, help="seconds for each model")
    add("--time-limit", type=float, default=3600, help="seconds for all of them")
    add("--no-timing", dest="timing", action="store_false", help="only check the answers")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each model")
    add("--from-json", type=Path, metavar="FILE", help="take the results of an earlier run")
    add("--write-docs", action="store_true", help="put the table into docs/models.md")
    options = parser.parse_args()
    for part in options.names:
        if not any(part in name for name in worker.RECIPES):
            parser.error(f"no model is named '{part}'. There are: {', '.join(worker.RECIPES)}")
    options.names = [n for n in worker.RECIPES if any(p in n for p in options.names or [""])]
    return options


def results_of(
    names: Sequence[str], measure: Callable[[str], Any], at_once: int
) -> Iterator[tuple[str, Any]]:
    """Measures models side by side, and then alone those that the others left no memory."""
    # Eager needs tens of gigabytes for whole video frames, so those have the GPU to themselves.
    frames = [name for name in names if name.startswith("frames/")]
    crowded = []
    with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
        for group in frames, [name for name in names if name not in frames]:
            futures = {pool.submit(measure, name): name for name in group}
            for future in concurrent.futures.as_completed(futures):
                if "out of memory" in future.result().get("failure", ""):
                    crowded.append(futures[future])
                else:
                    yield futures[future], future.result()
    yield from ((name, measure(name)) for name in crowded)


def run(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preload"])
    cores = threading.Semaphore(options.jobs)

    report: dict[str, Any] = {"torch": torch.__version__, "level": options.level, "device": ""}
    report["models"] = {name: _UNFINISHED for name in sorted(options.names)}
    start, writing = time.perf_counter(), threading.Lock()

    def seconds_left() -> float:
        return max(start + float(options.time_limit) - time.perf_counter(), 0)

    def record(name: str, result: dict[str, Any]) -> None:
        with writing:
            report["device"] = result.pop("device", report["device"])
            if result == report["models"][name]:
                return
            report["models"][name] = result
            seconds = time.perf_counter() - start
            print(f"[{seconds:3.0f} s] {name}: {table.summary(result)[:600]}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(report, indent=1))

    def measure(name: str) -> Any:
        ours, theirs = context.Pipe()
        process = context.Process(target=worker.work, args=(name, folder, options, theirs))
        try:
            with cores:
                if not seconds_left():
                    return _UNFINISHED
                process.start()
                theirs.close()
                result = ours.recv() if ours.poll(seconds_left()) else _UNFINISHED
            record(name, result)
            if ours.poll(seconds_left()):
                return ours.recv()
            process.kill()
            return result
        except EOFError:
            process.join()
            return {"failure": f"the process ended with status {process.exitcode}"}

    # A model that waits to be timed holds memory on the GPU, but no core.
    for name, result in results_of(options.names, measure, 5 * options.jobs // 2):
        record(name, result)
    return report


def main() -> int:
    options = parse_arguments()
    if options.from_json:
        report = json.loads(options.from_json.read_text())
    else:
        with tempfile.TemporaryDirectory(prefix="kiln-zoo-") as folder:
            report = run(options, Path(folder))
    if options.write_docs:
        table.write_docs(report)
    results = report["models"].items()
    unfinished = [name for name, each in results if each == _UNFINISHED]
    failed = [name for name, each in results if "failure" in each and name not in unfinished]
    slower = [name for name, each in results if each.get("kiln_us", 0) > each.get("eager_us", 0)]
    passed = sum("failure" not in each for _, each in results)
    print(
        f"{passed} of {len(results)} match eager as one engine, also from a file and after a refit."
    )
    problems = {"Failed": failed, "Out of time": unfinished, "Slower than eager": slower}
    for title, names in problems.items():
        if names:
            print(f"{title}: {', '.join(names)}")
    return int(any(problems.values()))


if __name__ == "__main__":
    sys.exit(main())
