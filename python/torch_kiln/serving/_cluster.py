"""Starts or joins Ray without the traffic and the open ports that it has by default."""

from __future__ import annotations

import importlib.util
import os
from typing import Any
from unittest import mock

from .._core import PlatformError


def require(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise PlatformError(
            f"this needs Ray Serve, but Python has no module '{missing[0]}'. "
            "Install it with: pip install 'torch-kiln[serve]'"
        )


def init_ray(address: str | None = None, **options: Any) -> None:
    """Connects this process to Ray: to an existing cluster, or to a new one on this machine.

    A new cluster listens only on loopback, contacts no other host, and has no dashboard.
    `ray.shutdown` ends it as usual.

    Args:
        address: The cluster to join, as "HOST:PORT" or "auto". None starts a new one.
        options: Passed to `ray.init`.

    Raises:
        PlatformError: Ray is not installed.
    """
    require("ray")
    import ray
    from ray._private import node, ray_constants

    # All of this is for Ray 2.61. With that switch on, a process finds its own address by
    # connecting a socket to a public DNS server, and listens on every interface. A driver that
    # joins a cluster takes the address of its node either way.
    ray_constants.ENABLE_RAY_CLUSTER = False
    if address:
        ray.init(address, **options)
        return
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    # The API server asks cloud metadata addresses which cloud this is, even with the dashboard and
    # usage statistics off. No option prevents that, and neither Serve nor Data needs the server.
    with mock.patch.object(node.Node, "start_api_server"):
        ray.init("local", include_dashboard=False, **options)


def confine_replica() -> None:
    """Once a replica is made, Serve 2.61 opens a gRPC port on every interface, whatever the node's
    address is. No option moves it, and batches do not come by it.
    """
    from ray._common.tls_utils import add_port_to_grpc_server as add_port
    from ray.serve._private import replica

    vars(replica)["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
