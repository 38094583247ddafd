"""Serves an engine over HTTP with KServe's v2 protocol, from replicas on Ray Serve."""

from __future__ import annotations

import argparse
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ._cluster import require


def _number(kind: type, least: float, most: float = 1 << 60) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value: float = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "whole number" if kind is int else "number"
            bounds = f"from {least} to {most}" if most < 1 << 60 else f"of at least {least}"
            raise argparse.ArgumentTypeError(f"it takes a {noun} {bounds}, not {text!r}")
        return value

    return parse


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kiln serve", description=__doc__)
    add, count = parser.add_argument, _number(int, 1)
    add("engine", help="a .kiln file")
    add("--name", help="of the model in URLs (default: the file's, without its extension)")
    add("--host", default="127.0.0.1", help="to listen on (default: 127.0.0.1)")
    add("--port", type=_number(int, 0, 65535), default=8000, help="0 picks one (default: 8000)")
    add("--address", help="of a Ray cluster to join from one of its nodes: HOST:PORT or auto")
    add("--device", choices=["cpu", "cuda"], help="(default: cuda if Ray has a GPU)")
    add("--replicas", type=_number(int, 1, 10_000), metavar="N", help="(default: one for each GPU)")
    add(
        "--max-batch",
        type=count,
        metavar="ROWS",
        help="that requests are joined up to; 1 joins none (default: the engine's range)",
    )
    add(
        "--batch-delay",
        type=_number(float, 0),
        default=0,
        metavar="MS",
        help="that a batch which is not full waits for more (default: 0)",
    )
    add(
        "--max-pending",
        type=count,
        default=256,
        metavar="N",
        help="requests, beyond which the answer is 503 (default: 256)",
    )
    add(
        "--max-request-bytes",
        type=count,
        metavar="N",
        help="(default: room for the largest inputs as JSON, and at most 256 MiB)",
    )
    add(
        "--timeout",
        type=_number(float, 0.001),
        default=60,
        metavar="SECONDS",
        help="for each request (default: 60)",
    )
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.name = options.name or Path(options.engine).stem
    if not re.fullmatch(r"[^/#\x00-\x1f\ud800-\udfff]+", options.name) or options.name in (
        ".",
        "..",
    ):
        parser.error(f"{options.name!r} cannot name a model in a URL. Give another with --name.")
    if options.batch_delay >= options.timeout * 1e3:
        parser.error("--batch-delay must be shorter than --timeout")
    try:
        require("ray", "numpy", "prometheus_client", "starlette", "uvicorn")
        from ._server import serve

        serve(options)
    except (RuntimeError, ValueError, OSError) as error:
        print(f"kiln: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
