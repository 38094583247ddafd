"""Times quantized and sparse engines against Kiln's own 16-bit ones, on a GPU."""

from __future__ import annotations

import argparse
import collections
import concurrent.futures
import functools
import multiprocessing
from typing import Any

import torch

import torch_kiln
from benchmarks import table, timing, workloads
from benchmarks.large_workloads import LARGE

_SCHEMES = {
    "resnet50_b64": ["int8"],
    "bert_b32": ["fp8", "int8"],
    "llama1b_prefill512": ["fp8", "sparse"],
    "llama1b_decode": ["int8_weights", "fp8_weights", "int4_weights"],
    "flux_1024": ["fp8"],
    "llama8b_prefill4k": ["fp8"],
}


def _prune(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            fours = layer.weight.unflatten(1, (-1, 4))
            fours *= fours.abs().argsort(2).argsort(2) >= 2


def _steps(compiled: Any, args: Any) -> str:
    state = (compiled.get_buffer(node.target) for node in compiled.graph.find_nodes(op="get_attr"))
    times = collections.defaultdict(list)
    for step in compiled._run_on_acc_0.engine.profile(*args, *state):
        times[step["name"].partition(" (")[0], step["tactic"]].append(step["microseconds"])
    lines = (f"{sum(us):7.1f} us {len(us):3} x {what}: {how}" for (what, how), us in times.items())
    return "\n".join(lines)


@torch.no_grad()
def _measure(name: str, options: argparse.Namespace, alone: Any) -> dict[str, dict[str, str]]:
    """Only the export runs beside other work."""
    model, args = workloads.build(name, table=workloads.WORKLOADS | LARGE)
    program = torch_kiln.dynamo.trace(model, args)
    wanted = [each for each in _SCHEMES[name] if each in (options.schemes or _SCHEMES[name])]
    rows, base = {}, (0.0, 0)
    with alone:
        for scheme in [None, *wanted]:
            settings: dict[str, Any] = {"quantize": scheme, "calibration": scheme and [args]}
            if scheme == "sparse":
                _prune(model)
                settings = {"sparse_weights": True}
            compiled = torch_kiln.dynamo.compile(
                program, optimization_level=options.level, **settings
            )
            expected = model(*args).float()
            error = (compiled(*args) - expected).norm() / expected.norm()
            time = timing.gpu_time(functools.partial(compiled, *args))
            held = {x.untyped_storage() for x in compiled._run_on_acc_0.weights()}
            size = sum(each.nbytes() for each in held)
            base = base if scheme else (time, size)
            row = rows[f"{name}, {scheme or '16 bits'}"] = {
                "Gain": f"{base[0] / time:.2f}x",
                "Weights": f"{size / base[1]:.0%}",
                "Error": f"{error:.3f}",
            }
            print(
                name,
                scheme,
                f"{time:.0f} us",
                row,
                "\n" + _steps(compiled, args) if options.profile else "",
                flush=True,
            )
            del compiled, held
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(_SCHEMES)} (default: all)")
    add("--schemes", nargs="+", help="only these")
    add("--level", type=int, choices=range(6), default=3, help="Kiln's optimization level")
    add("--profile", action="store_true", help="list the time of each engine's steps")
    add("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_SCHEMES):
        parser.error(f"no workload is named {unknown}")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, concurrent.futures.ProcessPoolExecutor(4, context) as pool:
        measure = functools.partial(_measure, options=options, alone=manager.Lock())
        rows = {
            k: v for part in pool.map(measure, options.names or _SCHEMES) for k, v in part.items()
        }
    text = table.markdown("Workload", list(next(iter(rows.values()))), rows)
    print(text)
    if options.write_docs:
        table.replace_in_docs("quantized", text)


if __name__ == "__main__":
    main()
