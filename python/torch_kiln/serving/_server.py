"""The life of `kiln serve`: it checks what it can, starts the replicas, serves, and cleans up."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import sys

import numpy as np
import ray
import uvicorn

from .. import _core
from ._cluster import init_ray
from ._contract import Contract
from ._http import Limits, Service
from ._replicas import LANES_PER_REPLICA, Replicas

# A number takes up to 24 characters of JSON, and may be indented.
_BYTES_PER_ELEMENT, _SPARE_BYTES, _MOST_BYTES = 32, 1 << 20, 256 << 20
_SECONDS_TO_SEND = 2


def serve(options: argparse.Namespace) -> None:
    contract = Contract(_core.File.open(os.fsencode(options.engine)))
    content = np.asarray(np.memmap(options.engine, mode="r"))
    rows = min(options.max_batch or contract.max_rows, contract.max_rows)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bound(options.host, options.port))
        init_ray(options.address, logging_level=logging.WARNING)
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        replicas = Replicas(options.name, options.device, options.replicas)
        if options.address:
            stack.callback(replicas.stop)
        replicas.start(content, options.timeout)

        room = min(contract.max_elements * _BYTES_PER_ELEMENT + _SPARE_BYTES, _MOST_BYTES)
        limits = Limits(
            lanes=LANES_PER_REPLICA * replicas.count,
            batch_rows=rows,
            batch_delay=options.batch_delay / 1e3,
            pending=options.max_pending,
            request_bytes=options.max_request_bytes or room,
            seconds=options.timeout,
        )
        service = Service(options.name, contract, limits, replicas.run, lambda: replicas.running)
        config = uvicorn.Config(
            service.app,
            log_level="warning",
            lifespan="off",
            ws="none",
            # By then every request has its answer, and only clients that do not read are left.
            timeout_graceful_shutdown=math.ceil(options.timeout) + _SECONDS_TO_SEND,
        )
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        batches = f"at most {rows} rows" if rows > 1 else f"no, {contract.obstacle or 'as asked'}"
        print(f"Replicas: {replicas.count} on {replicas.device}\nBatching: {batches}")
        print(f"Serving '{options.name}' at {url}", flush=True)
        asyncio.run(_until_signalled(uvicorn.Server(config), listener, replicas))


def _bound(host: str, port: int) -> socket.socket:
    """Connections are refused until it listens."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on port {port} of '{host}': {error.strerror}") from None
    return listener


async def _until_signalled(
    server: uvicorn.Server, listener: socket.socket, replicas: Replicas
) -> None:
    """Uvicorn answers the pending requests, and then raises the signal again."""
    watching = asyncio.create_task(replicas.watch())
    try:
        await server.serve([listener])
    finally:
        watching.cancel()
