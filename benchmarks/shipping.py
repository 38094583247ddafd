"""Measures loading, refitting and weight streaming on a GPU."""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import multiprocessing
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import torch_kiln
from benchmarks import table, timing, workloads

_NAMES = "resnet50_b1", "llama1b_decode"


@torch.no_grad()
def _load(path: Path, args: list[torch.Tensor]) -> dict[str, str]:
    """In a new process, once CUDA has started, up to the first result."""
    args = [each.cuda() for each in args]
    load = torch_kiln.load
    _, seconds, host = timing.watched(lambda: load(path, engine_cache_dir=path.parent)(*args))
    return {"Load, s": f"{seconds:.2f}", "Host for loading, MB": table.megabytes(host)}


def _streaming(path: Path, args: Any) -> str:
    streamed = torch_kiln.load(path, enable_weight_streaming=True)
    streaming = torch_kiln.runtime.weight_streaming(streamed)
    half = streaming.device_budget = streaming.total_device_budget // 2
    source = torch.empty(half, dtype=torch.uint8, pin_memory=True)
    copy = functools.partial(source.cuda().copy_, source, non_blocking=True)
    bare, call = (timing.call_time(each, "cuda") for each in (copy, lambda: streamed(*args)))
    return (
        f"With half of its weights streamed, a call of `{path.stem}` takes {call / 1e3:.1f} ms. "
        f"That is {bare / call:.0%} of a plain copy's bandwidth, {half / bare / 1e3:.1f} GB/s."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipping", description=__doc__)
    parser.add_argument("--write-docs", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch_kiln._saving"])
    rows = {}
    with tempfile.TemporaryDirectory(prefix="kiln-shipping-") as folder:
        for name in _NAMES:
            model, args = workloads.build(name)
            compiled, path = torch_kiln.compile(model, inputs=args), Path(folder, f"{name}.kiln")
            call = functools.partial(compiled, *args)
            _, _, saving = timing.watched(functools.partial(torch_kiln.save, compiled, path))
            with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                loading = pool.submit(_load, path, [each.cpu() for each in args]).result()
            before = timing.gpu_time(call)
            refit = functools.partial(torch_kiln.refit, compiled, model.state_dict())
            seconds = statistics.median(timing.watched(refit)[1] for _ in range(5))
            rows[name] = {
                "File, MB": table.megabytes(path.stat().st_size),
                "Host for saving, MB": table.megabytes(saving),
                **loading,
                "Refit, ms": f"{seconds * 1e3:.1f}",
                "GPU time, after / before": f"{timing.gpu_time(call) / before:.2f}",
            }
        text = table.markdown("Workload", list(rows[name]), rows)
        print(text, flush=True)
        print(streaming := _streaming(path, args))
    if options.write_docs:
        table.replace_in_docs("shipping", f"{text}\n{streaming}\n")


if __name__ == "__main__":
    main()
