"""The endpoints, as Triton's client sees them, in front of an engine in this process."""

import asyncio
import concurrent.futures
import contextlib
import http.client
import json
import socket
import threading
import time

import numpy as np
import pytest

pytest.importorskip("ray", reason="the extra 'serve' brings the HTTP server")

import tritonclient.http as triton
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from comparing import assert_same
from torch_kiln.serving._http import Limits, Service
from torch_kiln.serving._runner import Runner

from .engines import VOCABULARY, as_tensors, body, eager, tagged, tagger

INFER = "/v2/models/tagger/infer"
OUTPUTS = "scores", "best", "twice"


class Server:
    def __init__(self, port):
        self.port, self.replicas = port, 1
        self.runner, self.open = Runner(tagger()[1], "cpu"), threading.Event()
        self.open.set()

    async def run(self, inputs):
        while not self.open.is_set():
            await asyncio.sleep(0.01)
        return self.runner(inputs)

    def client(self):
        return triton.InferenceServerClient(f"127.0.0.1:{self.port}")

    def infer(self, arrays, binary=True, model="tagger", **options):
        inputs = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
                x, binary
            )
            for name, x in zip(("ids", "scale"), arrays)
        ]
        with self.client() as client:
            return client.infer(model, inputs[::-1], **options)

    def send(self, method, path, content=None, headers=()):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as link:
            link.request(method, path, content, dict(headers))
            answer = link.getresponse()
            return answer.status, answer.read().decode()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("GET", "/metrics")[1])
        wanted = name, {"model": "tagger"} | labels
        return sum(s.value for f in families for s in f.samples if (s.name, s.labels) == wanted)

    def wait_for_pending(self, count):
        deadline = time.monotonic() + 60
        while self.metric("kiln_pending_requests") != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def start():
    def started(**changes):
        usual = dict(
            lanes=1, batch_rows=8, batch_delay=0, pending=8, request_bytes=4096, seconds=60
        )
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server, limits = Server(listener.getsockname()[1]), Limits(**usual | changes)
        service = Service("tagger", tagger()[2], limits, server.run, lambda: server.replicas)
        web = uvicorn.Server(
            uvicorn.Config(service.app, log_config=None, loop="asyncio", ws="none")
        )
        thread = threading.Thread(target=web.run, args=([listener],))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, web, "should_exit", True)
        stack.callback(server.open.set)
        return server

    with contextlib.ExitStack() as stack:
        yield started


def assert_right(result, inputs):
    assert_same(as_tensors(map(result.as_numpy, OUTPUTS)), eager(tagger()[0], inputs))


def test_health_and_metadata(start):
    server = start()
    with server.client() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("tagger") and client.is_model_ready("tagger", "1")
        assert not client.is_model_ready("other") and not client.is_model_ready("tagger", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("tagger")
        assert metadata["inputs"][0] == {"name": "ids", "datatype": "INT64", "shape": [-1, -1]}
        assert metadata["outputs"][0] == {
            "name": "scores",
            "datatype": "FP32",
            "shape": [-1, -1, 3],
        }
        with pytest.raises(InferenceServerException, match=r"\[404\] there is no endpoint POST"):
            client.load_model("tagger")
        server.replicas = 0
        assert client.is_server_live()
        assert not client.is_server_ready() and not client.is_model_ready("tagger")


def test_tensors_travel_as_binary_as_json_and_compressed(start):
    server, inputs = start(), tagged(3, scale=0.5)
    assert_right(server.infer(inputs), inputs)
    for algorithm in ("gzip", "deflate"):
        options = {f"{way}_compression_algorithm": algorithm for way in ("request", "response")}
        assert_right(server.infer(inputs, **options), inputs)
    mixed = [triton.InferRequestedOutput(name, name != "best") for name in OUTPUTS[::-1]]
    result = server.infer(inputs, False, outputs=mixed, request_id="é<1>", model_version="1")
    assert_right(result, inputs)
    answer = result.get_response()
    assert answer["id"] == "é<1>" and answer["model_name"] == "tagger"
    assert [("data" in each) for each in answer["outputs"]] == [False, True, False]
    assert server.infer(inputs, outputs=mixed[1:2]).as_numpy("scores") is None
    assert server.metric("kiln_requests_total", code="200") == 5
    assert server.metric("kiln_batch_rows_sum") == 15


def test_a_bad_request_gets_its_cause_and_spares_its_batch_mates(start):
    server = start(batch_rows=4, batch_delay=30)
    calls = [tagged(), tagged(), tagged(), tagged(), tagged(9), tagged()]
    calls[2][0][0, 0] = VOCABULARY
    calls[5][0] = calls[5][0].astype(np.int32)
    causes = {2: "index was out of range", 4: r"accepts \(1..8, 1..12\)", 5: "must be INT64"}
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as pool:
        for k, future in enumerate([pool.submit(server.infer, call) for call in calls]):
            if k in causes:
                with pytest.raises(InferenceServerException, match=rf"\[400\].*{causes[k]}"):
                    future.result()
            else:
                assert_right(future.result(), calls[k])
    assert server.metric("kiln_requests_total", code="400") == 3
    with pytest.raises(InferenceServerException, match=r"\[404\] there is no model 'other'"):
        server.infer(calls[0], model="other")


def test_a_body_that_is_too_large_is_refused_before_it_ends(start):
    server = start()
    status, text = server.send("POST", INFER, headers={"Content-Length": str(1 << 40)})
    assert status == 413 and "larger than 4096 bytes" in json.loads(text)["error"]
    unfinished = b"1388\r\n" + bytes(5000) + b"\r\n"
    assert server.send("POST", INFER, unfinished, {"Transfer-Encoding": "chunked"})[0] == 413
    assert server.send("POST", INFER, body(), {"Content-Encoding": "br"})[0] == 415
    assert server.send("GET", INFER)[0] == 405
    assert server.send("POST", INFER, body(id="\ud800"))[0] == 200


def test_overload_gets_503_and_leaves_the_rest_alone(start):
    server, calls = start(pending=3), [tagged() for _ in range(3)]
    server.open.clear()
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(server.infer, call) for call in calls]
        server.wait_for_pending(3)
        with pytest.raises(InferenceServerException, match=r"\[503\] the server is overloaded"):
            server.infer(tagged())
        assert server.send("GET", "/v2/health/ready")[0] == 200
        server.open.set()
        for future, call in zip(futures, calls):
            assert_right(future.result(), call)
    assert_right(server.infer(calls[0]), calls[0])


def test_nothing_waits_beyond_the_timeout(start):
    server = start(seconds=1)
    assert server.send("POST", INFER, b"{", {"Content-Length": "100"})[0] == 408
    server.open.clear()
    assert server.send("POST", INFER, body()) == (504, '{"error":"no replica answered within 1 s"}')
    assert server.metric("kiln_pending_requests") == 0
