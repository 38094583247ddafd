"""`kiln serve` and the Ray Data example, with Ray running. Starting it takes most of the time."""

import asyncio
import concurrent.futures
import contextlib
import ipaddress
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("ray")

import psutil
import pyarrow.parquet
import torch
import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

import torch_kiln
from benchmarks import serving as benchmark
from benchmarks.serving import NAME, cases, load, ray_environment, running, serving
from comparing import Function, assert_same
from torch_kiln.serving import __main__ as command
from torch_kiln.serving._replicas import gpu_share

from .engines import content_of

SHAPES = [(1, 5), (2, 5), (1, 9), (3, 5)] * 64


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return benchmark.build(tmp_path_factory.mktemp("served"), 16, "cpu")


@pytest.fixture
def environment():
    with ray_environment() as made:
        yield made


def metrics(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=60) as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {s.name + s.labels.get("code", ""): s.value for f in families for s in f.samples}


def alive(processes, title=""):
    found = []
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if each.status() != psutil.STATUS_ZOMBIE and title in " ".join(each.cmdline()):
                found.append(each)
    return found


def replicas_below(process):
    return alive(process.children(recursive=True), "ray::ServeReplica")


def until(holds):
    deadline = time.monotonic() + 240
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def load_during(address, pool, *events):
    """Any request that fails, is wrong or outlasts the server's timeout fails the test."""

    async def main():
        script = asyncio.create_task(asyncio.to_thread(lambda: [event() for event in events]))
        seconds = await load(address, pool, 16, lambda: not script.done())
        await script
        return seconds

    return asyncio.run(main())


def more_answers(address, count):
    def wait():
        before = metrics(address).get("kiln_requests_total200", 0)
        until(lambda: metrics(address).get("kiln_requests_total200", 0) >= before + count)

    return wait


def replacement(server, address, lost):
    def is_done():
        now = replicas_below(server)
        return len(now) == 2 and not set(now) & set(lost)

    def wait():
        until(is_done)
        until(lambda: metrics(address)["kiln_ready_replicas"] == 2)

    return wait


def test_two_replicas_under_load_survive_the_loss_of_one(engine, environment):
    """One test, so that one server does for all of it however the tests are distributed."""
    model, path = engine
    pool = cases(model, SHAPES)
    with serving(path, environment, "--replicas", 2, "--device", "cpu") as (server, address):
        with triton.InferenceServerClient(address) as client:
            assert client.is_server_ready() and client.is_model_ready(NAME)
            ids = triton.InferInput("ids", [1, 1], "INT64").set_data_from_numpy(np.array([[5000]]))
            with pytest.raises(
                InferenceServerException, match=r"\[400\] an index was out of range"
            ):
                client.infer(NAME, [ids])

        victim, _ = replicas_below(server)

        def kill():
            # Stopped first, so that it dies with batches waiting for it.
            victim.suspend()
            time.sleep(1)
            victim.kill()

        more = more_answers(address, 300)
        count = len(
            load_during(address, pool, more, kill, replacement(server, address, [victim]), more)
        )
        reported = metrics(address)
        assert reported["kiln_requests_total200"] == count > reported["kiln_batch_rows_count"]
        assert reported["kiln_pending_requests"] == 0

        family = alive([server, *server.children(recursive=True)])
        sockets = [each for process in family for each in process.net_connections()]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 5
        for end in (end for each in sockets for end in (each.laddr, each.raddr) if end):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, sockets
        assert not alive(family, "dashboard.py"), "it asks cloud metadata addresses"

        server.terminate()
        assert server.wait(120) == 0
        until(lambda: not alive(family))


def test_the_ray_data_example(environment, tmp_path):
    example = Path(__file__).parents[2] / "examples/ray_data.py"
    with running([sys.executable, example, tmp_path], environment) as process:
        assert process.wait(600) == 0
    tables = (pyarrow.parquet.read_table(tmp_path / name) for name in ("features", "scores"))
    features, scores = (table.sort_by("id").to_pydict() for table in tables)
    assert scores["id"] == features["id"] == list(range(1000))
    engine = torch_kiln.load(tmp_path / "model.kiln", device="cpu")
    expected = torch.cat([engine(x) for x in torch.tensor(features["features"]).split(100)])
    assert_same(torch.tensor(scores["scores"]), expected)


def test_mistakes_are_reported_before_ray_starts(engine, tmp_path, capsys):
    (tmp_path / "text.kiln").write_text("not an engine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, cause in [
            ([tmp_path / "missing.kiln"], "missing.kiln"),
            ([tmp_path / "text.kiln"], "text.kiln"),
            ([engine[1], "--port", port], f"cannot listen on port {port}"),
        ]:
            assert command.main(list(map(str, arguments))) == 1
            assert cause in capsys.readouterr().err
    for flags in (
        ["--replicas", "0"],
        ["--timeout", "nan"],
        ["--name", "a/b"],
        ["--port", "70000"],
    ):
        with pytest.raises(SystemExit, match="2"):
            command.main([str(engine[1]), *flags])
        assert flags[0] in capsys.readouterr().err.splitlines()[-1]


def test_replicas_share_the_gpus_only_when_they_must():
    shares = [gpu_share(*each) for each in [(2, 4), (4, 4), (5, 4), (3, 1)]]
    assert shares == [1, 1, 0.5, 0.3333]


@pytest.mark.slow
def test_requests_wait_while_all_replicas_are_replaced(engine, environment, tmp_path):
    model, path = engine[0], tmp_path / engine[1].name
    path.write_bytes(engine[1].read_bytes())
    flags = "--replicas", 2, "--device", "cpu", "--timeout", 240
    with serving(path, environment, *flags) as (server, address):
        benchmark.build(tmp_path, 16, "cpu")  # Other weights, which new replicas must not take.
        victims, more = replicas_below(server), more_answers(address, 200)
        unready = lambda: until(lambda: metrics(address)["kiln_ready_replicas"] == 0)
        events = [each.kill for each in victims] + [unready, replacement(server, address, victims)]
        assert len(load_during(address, cases(model, SHAPES), more, *events, more)) >= 400

        family = server.children(recursive=True)
        server.kill()
        until(lambda: not alive(family))


def _doubled(x):
    """It never ends for 0."""
    return torch.while_loop(lambda y: y.sum() < 100, lambda y: (y * 2,), (x,))[0]


@pytest.mark.slow
def test_a_stuck_replica_is_replaced_and_sigterm_answers_what_is_pending(environment, tmp_path):
    (path := tmp_path / "größer werden.kiln").write_bytes(
        content_of(Function(_doubled), torch.ones(1))
    )

    def doubled(value):
        x = triton.InferInput("args_0", [1], "FP32").set_data_from_numpy(np.float32([value]))
        with triton.InferenceServerClient(address) as client:
            return client.infer(path.stem, [x]).as_numpy("output0").item()

    with serving(path, environment, "--timeout", 10, "--device", "cpu") as (server, address):
        stuck = replicas_below(server)
        with pytest.raises(InferenceServerException, match=r"\[504\]"):
            doubled(0)
        until(lambda: not alive(stuck) and metrics(address)["kiln_ready_replicas"] == 1)
        assert doubled(3) == 192

        # One that ends in the middle of a call. Its successor may get that call, and stick too.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            endless = thread.submit(doubled, 0)
            time.sleep(3)
            replicas_below(server)[0].kill()
            assert "[504]" in str(endless.exception())
            assert metrics(address)["kiln_lost_batches_total"] >= 1
            until(lambda: not thread.submit(doubled, 3).exception())

        (replica,) = replicas_below(server)
        replica.suspend()
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            answer = thread.submit(doubled, 5)
            until(lambda: metrics(address)["kiln_pending_requests"] == 1)
            server.terminate()
            time.sleep(1)
            replica.resume()
            assert answer.result() == 160
        assert server.wait(120) == 0


@pytest.mark.slow
def test_sigterm_does_not_wait_for_a_client_that_does_not_read(environment, tmp_path):
    model = Function(lambda x: x.repeat(1 << 23))
    (path := tmp_path / "large.kiln").write_bytes(content_of(model, torch.ones(1)))
    with serving(path, environment, "--timeout", 5, "--device", "cpu") as (server, address):
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as client:
            client.sendall(
                b"POST /v2/models/large/infer HTTP/1.1\r\nHost: kiln\r\nContent-Length: 4\r\n"
                b"Inference-Header-Content-Length: 0\r\n\r\n" + bytes(4)
            )
            assert b" 200 " in client.recv(20)
            server.terminate()
            assert server.wait(60) == 0


CLUSTER = """
import sys, ray, torch_kiln.serving
torch_kiln.serving.init_ray(log_to_driver=False)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
"""


@pytest.mark.slow
def test_two_servers_join_a_cluster_and_leave_it_as_it_was(engine, environment, tmp_path):
    other = benchmark.build(tmp_path, 16, "cpu")
    with running([sys.executable, "-c", CLUSTER], environment) as cluster:
        flags = "--address", cluster.stdout.readline().strip(), "--device", "cpu"
        with serving(engine[1], environment, *flags) as (_, first):
            with serving(other[1], environment, *flags) as (server, second):
                assert len(replicas_below(cluster)) == 2 and not server.children()
                assert benchmark.measure(second, cases(other[0], SHAPES), 4, 1)[0] > 0
                server.send_signal(signal.SIGINT)
                assert server.wait(120) == 130
            assert benchmark.measure(first, cases(engine[0], SHAPES), 4, 1)[0] > 0
        until(lambda: not alive(cluster.children(recursive=True), "ray::Serve"))
        assert cluster.poll() is None


@pytest.mark.slow
def test_batching_raises_the_throughput():
    assert benchmark.main(["--rounds", "3", "--seconds", "3"]) > 1.5
