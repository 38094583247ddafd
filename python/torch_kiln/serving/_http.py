"""The endpoints of KServe's v2 protocol, as an ASGI application in front of the replicas."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .._core import InputError
from .._version import __version__
from ..logging import _logger
from . import _protocol
from ._batcher import Batcher, ReplicaLost, Run
from ._contract import Array, Contract, Tensor
from ._metrics import Metrics
from ._protocol import JSON_LENGTH, Refusal, quoted


@dataclasses.dataclass
class Limits:
    lanes: int  # Batches that run at once.
    batch_rows: int
    batch_delay: float
    pending: int
    request_bytes: int
    seconds: float


class Service:
    def __init__(
        self, name: str, contract: Contract, limits: Limits, run: Run, replicas: Callable[[], int]
    ) -> None:
        """`replicas` says how many are running."""
        self._name, self._contract, self._limits = name, contract, limits
        self._run, self._replicas, self._pending = run, replicas, 0
        self._batcher = Batcher(
            contract,
            self._run_measured,
            lanes=limits.lanes,
            max_rows=limits.batch_rows,
            delay=limits.batch_delay,
        )
        self._metrics = Metrics(name)
        self._metrics.pending.set_function(lambda: self._pending)
        self._metrics.replicas.set_function(replicas)

        routes = [
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/metrics", self._report),
        ]
        for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
            routes += [
                Route(f"{model}/infer", self._infer, methods=["POST"]),
                Route(model, self._model_metadata),
                Route(f"{model}/ready", self._ready),
            ]
        handlers = {HTTPException: _no_such_endpoint, Refusal: lambda _, error: _failure(error)}
        self.app = Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]

    def _check_model(self, request: Request) -> None:
        path = {"model": self._name, "version": "1"} | request.path_params
        if path["model"] != self._name:
            raise Refusal(404, f"there is no model {quoted(path['model'])}, only '{self._name}'")
        if path["version"] != "1":
            raise Refusal(404, f"there is no version {quoted(path['version'])}, only '1'")

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        """The protocol has a 4xx stand for false."""
        self._check_model(request)
        is_ready = self._replicas() > 0
        return JSONResponse({"name": self._name, "ready": is_ready}, 200 if is_ready else 400)

    async def _server_metadata(self, _: Request) -> Response:
        return JSONResponse(
            {"name": "kiln", "version": __version__, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: Request) -> Response:
        def described(each: Tensor) -> dict[str, Any]:
            return {"name": each.name, "datatype": each.datatype, "shape": each.shape}

        self._check_model(request)
        return JSONResponse(
            {
                "name": self._name,
                "versions": ["1"],
                "platform": "kiln",
                "inputs": list(map(described, self._contract.inputs)),
                "outputs": list(map(described, self._contract.outputs)),
            }
        )

    async def _report(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _infer(self, request: Request) -> Response:
        start = time.monotonic()
        try:
            self._check_model(request)
            response = await self._admit(request)
        except Exception as error:
            response = _failure(error)
        self._metrics.answered(response.status_code, time.monotonic() - start)
        return response

    async def _admit(self, request: Request) -> Response:
        """Refuses before it reads the body, so that the limits also bound the memory."""
        limits = self._limits
        if int(request.headers.get("Content-Length", 0)) > limits.request_bytes:
            raise _protocol.too_large(limits.request_bytes)
        if self._pending >= limits.pending:
            raise Refusal(503, f"the server is overloaded: {self._pending} requests are pending")
        self._pending += 1
        late = Refusal(408, f"the body did not arrive within {limits.seconds:g} s")
        try:
            deadline = time.monotonic() + limits.seconds
            parsed = await asyncio.wait_for(self._read(request), limits.seconds)
            late = Refusal(504, f"no replica answered within {limits.seconds:g} s")
            call = self._batcher.call(parsed.inputs)
            outputs = await asyncio.wait_for(call, deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise late from None
        finally:
            self._pending -= 1
        body, json_length = _protocol.respond(self._contract, self._name, parsed, outputs)
        if json_length is None:
            return Response(body, media_type="application/json")
        return Response(body, 200, {JSON_LENGTH: str(json_length)}, "application/octet-stream")

    async def _read(self, request: Request) -> _protocol.Request:
        limit, chunks, size = self._limits.request_bytes, [], 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise _protocol.too_large(limit)
            chunks.append(chunk)
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        body = _protocol.inflated(b"".join(chunks), encoding, limit)
        return _protocol.parse(self._contract, body, request.headers.get(JSON_LENGTH))

    async def _run_measured(self, inputs: list[Array]) -> list[Array]:
        start = time.monotonic()
        try:
            outputs = await self._run(inputs)
        except ReplicaLost:
            self._metrics.lost.inc()
            raise
        self._metrics.batch_rows.observe(self._contract.rows(inputs))
        self._metrics.batch_seconds.observe(time.monotonic() - start)
        return outputs


def _failure(error: Exception) -> Response:
    if isinstance(error, Refusal):
        status, cause = error.status, error.cause
    elif isinstance(error, InputError):
        status, cause = 400, str(error)
    elif isinstance(error, ClientDisconnect):
        status, cause = 400, "the connection closed before the body ended"
    else:
        _logger.error("A request failed.", exc_info=error)
        status, cause = 500, f"{type(error).__name__}: {error}"
    return JSONResponse({"error": cause}, status, {"Retry-After": "1"} if status == 503 else None)


def _no_such_endpoint(request: Request, error: HTTPException) -> Response:
    cause = f"there is no endpoint {request.method} {quoted(request.scope['path'])}"
    return JSONResponse({"error": cause}, error.status_code, error.headers)
