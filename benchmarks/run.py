"""Runs the workloads through Kiln, eager PyTorch and torch.compile, and prints the table."""

from __future__ import annotations

import argparse
import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import table
from benchmarks.large_workloads import LARGE
from benchmarks.workloads import WORKLOADS
from torch_kiln import _core

_PORTABLE = ["sm_80", "sm_120"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="names or their beginnings (default: all)")
    add("--large", action="store_true", help="run the full-size models against eager and Inductor")
    add("--rounds", type=int, help="times to time each runner, in turns (default: 1, or 3)")
    add("--kiln-only", action="store_true", help="time no peers or replays")
    add("--no-backend", action="store_true", help="do not time Kiln under torch.compile")
    add(
        "--portable",
        nargs="*",
        metavar="ARCH",
        choices=[each["arch"] for each in _core.targets()],
        help="also time Kiln's own kernels for these GPUs, with this one standing in "
        f"(default: {' and '.join(_PORTABLE)}, or none with --kiln-only or --large)",
    )
    add("--level", type=int, choices=range(6), default=3, help="Kiln's optimization level")
    add("--tactics", nargs="+", metavar="FAMILY", help="the only tactic families that Kiln may use")
    add("--profile", action="store_true", help="list the time of each engine's steps")
    add("--json", metavar="FILE", help="write all results here, again after each workload")
    add("--write-docs", action="store_true", help="put the table into docs/performance.md")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--jobs", type=int, default=os.cpu_count(), help="workloads in flight (default: cores)")
    add("--timeout", type=float, default=300, help="seconds for each half of a workload")
    options = parser.parse_args()
    known = LARGE if options.large else WORKLOADS
    for name in options.names:
        if not any(each.startswith(name) for each in known):
            parser.error(f"no workload is named '{name}'. There are: {', '.join(known)}")
    options.names = [each for each in known if each.startswith(tuple(options.names) or "")]
    if options.portable and options.device != "cuda":
        parser.error("--portable needs a GPU")
    if options.portable is None:
        is_full = options.device == "cuda" and not (options.kiln_only or options.large)
        options.portable = _PORTABLE if is_full else []
    options.rounds = options.rounds or (3 if options.large else 1)
    options.jobs = min(options.jobs, len(options.names))
    return options


def measure(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.worker", name, folder, json.dumps(vars(options))]
    threads = str(max(1, min(8, 3 * (os.cpu_count() or 1) // options.jobs)))
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": threads, **os.environ}
    log, saved = folder / f"{name}.log", folder / f"{name}.json"
    with log.open("w") as file:
        worker = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    status = worker.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)  # Inductor's helpers outlive a worker that crashed.
    result = json.loads(saved.read_text()) if saved.exists() else {"runners": {}}
    if status:
        result["failure"] = f"the process ended with status {status}"
    if table.failures(result):
        result["log"] = log.read_text(errors="replace")[-3000:]
    return result


def main() -> int:
    options = parse_arguments()
    start = time.perf_counter()
    done: dict[str, Any] = {}
    with (
        tempfile.TemporaryDirectory(prefix="kiln-benchmark-") as folder,
        concurrent.futures.ThreadPoolExecutor(options.jobs) as pool,
    ):
        futures = {pool.submit(measure, n, Path(folder), options): n for n in options.names}
        for future in concurrent.futures.as_completed(futures):
            name = futures[future]
            done[name] = future.result()
            summary = table.summary(done[name])
            print(f"[{time.perf_counter() - start:3.0f} s] {name}: {summary}", flush=True)
            results = {
                "optimization_level": options.level,
                "is_large": options.large,
                "workloads": {each: done[each] for each in options.names if each in done},
            }
            if options.json:
                Path(options.json).write_text(json.dumps(results, indent=1))
    print(table.details(results, options.profile), table.render(results), sep="\n")
    if options.write_docs:
        table.write_docs(results)
    return int(any(table.failures(each) or not table.is_accurate(each) for each in done.values()))


if __name__ == "__main__":
    sys.exit(main())
