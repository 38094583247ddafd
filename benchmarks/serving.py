"""Measures `kiln serve` on loopback with and without batching, and checks every answer."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import dataclasses
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import tritonclient.http.aio as triton
from torch import nn

import torch_kiln

NAME, VOCABULARY = "model", 1000


class Classifier(nn.Module):
    """A transformer encoder over token ids."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, 10)
        self.layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)

    def forward(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.head(self.layer(self.embedding(ids)).mean(1))}


def build(folder: Path, width: int, device: str) -> tuple[nn.Module, Path]:
    model, path = Classifier(width).eval(), folder / f"{NAME}.kiln"
    ids = torch_kiln.Input(
        min_shape=(1, 1), opt_shape=(8, 16), max_shape=(32, 64), dtype=torch.int64
    )
    torch_kiln.save(torch_kiln.compile(model, inputs=[ids], device=device), path)
    return model, path


@contextlib.contextmanager
def ray_environment() -> Iterator[dict[str, str]]:
    """In which Ray writes only to a folder that is then removed. Its sockets need a short path."""
    with tempfile.TemporaryDirectory(prefix="kiln-", dir="/tmp") as folder:
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        own = {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16), "PATH": path}
        # At Ray's usual priority, replicas would starve beside other work on the machine.
        yield os.environ | own | {"RAY_worker_niceness": "0"}


@contextlib.contextmanager
def running(command: Sequence[Any], environment: dict[str, str]) -> Iterator[psutil.Popen]:
    """At the end, this process and those below it are killed if it does not stop when asked."""
    words = list(map(str, command))
    process = psutil.Popen(
        words, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                with contextlib.suppress(psutil.TimeoutExpired):
                    process.wait(60)
                for each in family:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


@contextlib.contextmanager
def serving(
    path: Path, environment: dict[str, str], *flags: Any
) -> Iterator[tuple[psutil.Popen, str]]:
    """Gives the server and its HOST:PORT."""
    kiln = Path(torch_kiln.cmake_prefix_path, "bin/kiln")
    with running([kiln, "serve", path, "--port", 0, *flags], environment) as server:
        line = next((each for each in server.stdout if each.startswith("Serving")), None)
        if line is None:
            raise RuntimeError("the server ended before it was ready")
        yield server, line.strip().rpartition("//")[2]


@dataclasses.dataclass
class Case:
    ids: np.ndarray
    logits: np.ndarray


@torch.no_grad()
def cases(model: nn.Module, shapes: Sequence[tuple[int, int]]) -> list[Case]:
    """Requests that all differ, with eager's answers."""
    batches = (torch.randint(VOCABULARY, shape) for shape in shapes)
    return [Case(ids.numpy(), model(ids)["logits"].numpy()) for ids in batches]


async def load(
    address: str, pool: Sequence[Case], clients: int, goes_on: Callable[[], bool]
) -> list[float]:
    """Each client sends one request after another. Any error or wrong answer raises.

    Gives the seconds that each request took.
    """
    seconds: list[float] = []

    async def client(connection: triton.InferenceServerClient, turn: int) -> None:
        while goes_on():
            case, start = pool[turn % len(pool)], time.monotonic()
            ids = triton.InferInput("ids", list(case.ids.shape), "INT64")
            result = await connection.infer(NAME, [ids.set_data_from_numpy(case.ids)])
            seconds.append(time.monotonic() - start)
            logits = result.as_numpy("logits")
            if logits.shape != case.logits.shape or not abs(logits - case.logits).max() < 1e-4:
                raise AssertionError(f"the answer was {logits}, not {case.logits}")
            turn += clients

    async with triton.InferenceServerClient(address, conn_limit=clients) as connection:
        await asyncio.gather(*(client(connection, k) for k in range(clients)))
    return seconds


def measure(
    address: str, pool: Sequence[Case], clients: int, seconds: float
) -> tuple[float, float]:
    """Requests a second, and their median latency in ms."""
    start = time.monotonic()
    times = asyncio.run(load(address, pool, clients, lambda: time.monotonic() < start + seconds))
    return len(times) / (time.monotonic() - start), statistics.median(times) * 1e3


def main(arguments: Sequence[str] | None = None) -> float:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--width", type=int, default=64, help="of the model")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, path = build(folder, options.width, options.device)
        pool, addresses = cases(model, [(1, 16)] * 1024), []
        for rows in (1, 32):
            flags = "--replicas", 2, "--device", options.device, "--max-batch", rows
            environment = stack.enter_context(ray_environment())
            addresses.append(stack.enter_context(serving(path, environment, *flags))[1])
            measure(addresses[-1], pool, options.clients, 2)
        # They take turns, so that other work on the machine slows both.
        print("| Unbatched, requests/s | Median, ms | Batched | Median, ms | Gain | Load average |")
        gains = []
        for _ in range(options.rounds):
            alone, joined = (
                measure(at, pool, options.clients, options.seconds) for at in addresses
            )
            gains.append(joined[0] / alone[0])
            figures = " | ".join(f"{each:.0f}" for each in (*alone, *joined))
            print(f"| {figures} | {gains[-1]:.1f}x | {os.getloadavg()[0]:.1f} |", flush=True)
    print(f"Batching gives {statistics.median(gains):.1f}x the throughput (median).")
    return statistics.median(gains)


if __name__ == "__main__":
    main()
