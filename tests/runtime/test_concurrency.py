"""Threads, forks and memory, over many calls and many engines."""

import concurrent.futures
import contextlib
import gc
import io
import json
import os
import threading

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import Input

from .models import ROWS, classifier, in_child, resident_bytes, saved


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()


def used_bytes(device):
    gc.collect()
    return torch.tensor(
        [resident_bytes(), torch.cuda.memory_allocated() if device == "cuda" else 0]
    )


@pytest.mark.parametrize("form", ["compiled", "kiln", "exported_program", "op"])
def test_eight_threads_share_a_module(form, device):
    model = classifier()
    module = torch_kiln.compile(model, inputs=[ROWS], device=device)
    if form == "op":
        module = torch.export.load(
            io.BytesIO(saved(module, output_format="exported_program"))
        ).module()
    elif form != "compiled":
        module = torch_kiln.load(io.BytesIO(saved(module, output_format=form)), device=device)
        module = (module if form == "kiln" else module.module()).to(device)
    start = threading.Barrier(8)

    def serve(thread):
        inputs = [torch.randn(1 + (thread + k) % 16, 8) for k in range(40)]
        start.wait()
        with own_stream(device), torch.no_grad():
            outputs = [module(x.to(device)) for x in inputs]
            assert_same(torch.cat(outputs).cpu(), model(torch.cat(inputs)))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))


def test_first_calls_succeed_while_others_allocate_and_synchronize(device):
    model, x = classifier().to(device), torch.randn(4, 8, device=device)
    compiled, is_done = torch_kiln.compile(model, inputs=[ROWS], device=device), threading.Event()

    def disturb():
        while not is_done.wait(1e-4):
            torch.empty(8 << 20, device=device)
            if device == "cuda":
                torch.cuda.synchronize()
                torch.cuda.empty_cache()

    def call(rows):
        with own_stream(device):
            return [compiled(x[:rows]).cpu() for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(2) as others:
        disturbances = [others.submit(disturb) for _ in range(2)]
        try:
            for k in range(24):
                with concurrent.futures.ThreadPoolExecutor(1) as fresh:
                    results = fresh.submit(call, 1 + k % 4).result()
                assert_same(results, [model(x[: 1 + k % 4]).cpu()] * 3)
        finally:
            is_done.set()
        for each in disturbances:
            each.result()


def test_many_calls_over_changing_shapes_leave_memory_flat(device):
    spec = Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(100, 8))
    compiled = torch_kiln.compile(classifier(), inputs=[spec], device=device)
    inputs = [torch.randn(rows, 8, device=device) for rows in range(1, 101)]

    def call(count):
        # There are more shapes than a context keeps ready.
        for k in range(count):
            compiled(inputs[k // 20 * 37 % 100])

    call(4000)
    before = used_bytes(device)
    call(100_000)
    growth = used_bytes(device) - before
    assert growth[0] < 4 << 20 and growth[1] <= 0


def test_building_and_deleting_leave_memory_flat(device):
    x = torch.randn(64, 256, device=device)
    program = torch.export.export(
        nn.Sequential(nn.Linear(256, 256), nn.Softmax(1)).to(device), (x,)
    )

    def build(count):
        for k in range(count):
            torch_kiln.dynamo.compile(program, device=device, optimization_level=0)(x)
            if k % 10 == 9:
                gc.collect(1)

    build(20)
    before = used_bytes(device)
    build(200)
    growth = used_bytes(device) - before
    # 200 copies of the weight would be 50 MiB.
    assert growth[0] < 16 << 20 and growth[1] <= 0


def test_engines_share_their_scratch_and_size_it_by_the_call(device):
    """The bound is 1.25 times the most that one call needs."""
    spec = Input(min_shape=(8, 8, 8), opt_shape=(8, 480, 854), max_shape=(8, 2160, 3840))
    model = Function(lambda x: (x.cumsum(2).flip(2).cumsum(1)).amax())
    content = saved(torch_kiln.compile(model, inputs=[spec], device=device, optimization_level=0))
    x = torch.rand(8, 480, 854, device=device)
    expected = model(x)
    engines = [torch_kiln.load(io.BytesIO(content), device=device) for _ in range(50)]
    before = used_bytes(device)
    for engine in engines if device == "cuda" else engines[:8]:
        assert_same(engine(x), expected)
    assert (used_bytes(device) - before)[int(device == "cuda")] < 1.25 * 3 * x.nbytes


def test_forked_children_use_host_engines_and_exit_cleanly(device):
    model, x = classifier(), torch.randn(4, 8)
    held = [torch_kiln.compile(model, inputs=[x], device=each) for each in ("cpu", device)]
    expected, is_done = model(x), threading.Event()
    for _ in range(3):
        assert_same([held[0](x), held[1](x.to(device)).cpu()], [expected] * 2)

    def serve(compiled):
        while not is_done.is_set():
            compiled(x)

    def child():
        assert_same(held[0](x), expected)
        held.clear()
        gc.collect()

    thread = threading.Thread(target=serve, args=[held[0]])
    thread.start()
    try:
        assert [in_child(child) for _ in range(3)] == [0] * 3
    finally:
        is_done.set()
        thread.join()


def test_names_stay_text(tmp_path, kiln):
    name = 'a"b\\\n*/ <script>é\x1b'

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("é", torch.randn(8))

        def forward(self, inputs):
            return {name: inputs[name] * self.é}

    model, x = Model(), {name: torch.randn(3, 8)}
    compiled = torch_kiln.compile(model, inputs=[x], device="cpu")
    torch_kiln.save(compiled, tmp_path / "é.kiln", targets=["sm_80"])
    assert_same(torch_kiln.load(tmp_path / "é.kiln", device="cpu")(x), model(x))
    report = json.loads(kiln("inspect", "é.kiln", "--json").stdout)
    assert [report[role][0]["name"] for role in ("outputs", "weights")] == [name, "é"]
    assert "<script>" in report["inputs"][0]["name"]
    assert "\x1b" not in kiln("inspect", "é.kiln").stdout
    torch_kiln.profile(compiled, [x]).save_html(tmp_path / "page.html")
    assert "<script>é" not in (tmp_path / "page.html").read_text()


def test_threads_follow_the_cpu_limit(kiln):
    one = lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    status = int(not torch.cuda.is_available())
    assert "on 1 cores" in kiln("doctor", status=status, preexec_fn=one).stdout
