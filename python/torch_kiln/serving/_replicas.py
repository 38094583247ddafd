"""The Ray Serve application that holds the engines. It has no route: batches come by its handle."""

from __future__ import annotations

import asyncio
import concurrent.futures
import logging
import math
import os
import re
import time
import uuid

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

from .. import _core
from .._core import PlatformError
from ..logging import _logger
from ._batcher import ReplicaLost
from ._cluster import confine_replica
from ._contract import Array
from ._protocol import Refusal
from ._runner import Runner

# One batch runs on a replica while the next one travels.
LANES_PER_REPLICA = 2


class Replica:
    def __init__(self, content: list[ray.ObjectRef[Array]], device: str, seconds: float) -> None:
        confine_replica()
        self._runner = Runner(_core.File.from_bytes(ray.get(content[0]).tobytes()), device)
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._seconds, self._deadline = seconds, math.inf

    async def __call__(self, inputs: list[Array]) -> list[Array] | Exception:
        return await asyncio.wrap_future(self._thread.submit(self._run, inputs))

    def _run(self, inputs: list[Array]) -> list[Array] | Exception:
        """A request's own fault is returned, since Ray would log a raised one as the replica's."""
        self._deadline = time.monotonic() + self._seconds
        try:
            return self._runner(inputs)
        except Refusal as error:
            return error
        except Exception:
            try:
                self._runner.check_device()
            except Exception as failure:
                # Its batches go to other replicas at once, and Serve starts a new one.
                _logger.critical("This replica ends, since its GPU has failed: %s", failure)
                os._exit(1)
            raise
        finally:
            self._deadline = math.inf

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here."""
        if time.monotonic() > self._deadline:
            raise PlatformError(f"a call has been running for over {self._seconds:g} s")


class Replicas:
    def __init__(self, name: str, device: str | None, count: int | None) -> None:
        """By default there is one on each free GPU of the cluster, or else one on a CPU."""
        # With a name that another server has, Serve would replace that server's engine. With one
        # that is not ASCII, Serve 2.61 never starts it.
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:40]
        self._name, self.running = f"kiln-{plain}-{uuid.uuid4().hex[:8]}", 0
        gpus = int(ray.available_resources().get("GPU", 0))
        self.device = device or ("cuda" if ray.cluster_resources().get("GPU") else "cpu")
        if self.device == "cuda" and not gpus:
            raise PlatformError("Ray has no free GPU. Free one, or pass --device cpu.")
        self.count = count or (gpus if self.device == "cuda" else 1)
        self._gpus_each = gpu_share(self.count, gpus) if self.device == "cuda" else 0

    def start(self, content: Array, seconds: float) -> None:
        # Other nodes need no copy of the file, and a replica that starts later gets the same engine
        # even if the file has been replaced.
        self._content = ray.put(content)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        # Ray's proxies would read a body of any size, and answer 500 when a replica ends.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        deployment = serve.deployment(
            Replica,
            num_replicas=self.count,
            ray_actor_options={"num_cpus": 0, "num_gpus": self._gpus_each},
            # The batcher bounds the load. A replica that refused would make the router back off.
            max_ongoing_requests=2 * LANES_PER_REPLICA * self.count,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=5,
            max_constructor_retry_count=3,
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )
        application = deployment.bind([self._content], self.device, seconds)
        try:
            self._handle = serve.run(application, name=self._name, route_prefix=None)
        except RuntimeError as error:
            report = serve.status().applications[self._name].deployments["Replica"].message
            raise PlatformError(f"the replicas did not start. {report or error}") from None
        self.running = self.count

    def stop(self) -> None:
        """Leaves a cluster as it was. Serve without proxies would be of no use to others."""
        serve.delete(self._name)
        if not ((status := serve.status()).applications or status.proxies):
            serve.shutdown()

    async def watch(self) -> None:
        """Keeps `running` current, until it is cancelled."""
        while True:
            await asyncio.sleep(0.5)
            try:
                status = await asyncio.wait_for(asyncio.to_thread(serve.status), 10)
                deployment = status.applications[self._name].deployments["Replica"]
                self.running = sum(
                    n for state, n in deployment.replica_states.items() if state == "RUNNING"
                )
            except (asyncio.TimeoutError, KeyError, ray.exceptions.RayError):
                self.running = 0

    async def run(self, inputs: list[Array]) -> list[Array]:
        response = self._handle.remote(inputs)
        try:
            answer: list[Array] | Exception = await response
        except asyncio.CancelledError:
            response.cancel()
            raise
        except RayActorError as error:
            raise ReplicaLost from error
        except DeploymentUnavailableError as error:
            raise Refusal(503, error.message) from None
        except RayTaskError as error:
            raise error.cause from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def gpu_share(replicas: int, gpus: int) -> float:
    """What each replica reserves of a GPU, so that all fit. Ray counts in ten-thousandths."""
    return 10_000 // math.ceil(replicas / gpus) / 10_000
