"""Fixtures that all tests share."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from running import run_in

# Every engine checks its memory plan at each size that it runs. See src/plan/verify_memory.h.
os.environ.setdefault("KILN_VERIFY_MEMORY", "1")

# The GPU variant of a test exists only where it can run, so that a skip is never taken for a pass.
DEVICES = [pytest.param("cpu", id="host")]
if torch.cuda.is_available():
    DEVICES.append(pytest.param("cuda", id="cuda", marks=pytest.mark.cuda))


def pytest_report_header():
    if other := os.environ.get("KILN_STAND_IN"):
        return f"the GPU stands in for {other}"


@pytest.fixture(params=DEVICES)
def device(request):
    """The name of a PyTorch device: cpu for the host target, and cuda where there is a GPU."""
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Keeps the tests out of the user's kernel cache, unless KILN_CACHE_DIR names one."""
    os.environ.setdefault("KILN_CACHE_DIR", str(tmp_path_factory.mktemp("kiln-cache")))


@pytest.fixture
def on_emulator(tmp_path_factory):
    """Runs tests in another process, on emulated GPUs. All workers share the emulator's build."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    env = {"KILN_EMULATOR_CACHE": str(shared / "emulator"), **os.environ}
    env.pop("KILN_STAND_IN", None)
    command = [sys.executable, Path(__file__).parent / "cuda" / "emulator"]
    return lambda *words, **more: subprocess.run([*command, *words], env=env | more, check=True)


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _fresh_process_state():
    """No graph is remembered, and each warning is given again."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()
    if logging := sys.modules.get("torch_kiln.logging"):
        logging._warn_once.cache_clear()
    # A `torch.export.export` that fails leaves a hook here, which breaks later traces by Dynamo.
    torch.nn.modules.module._global_buffer_registration_hooks.clear()


@pytest.fixture
def warnings(caplog):
    """Returns the warnings that Kiln has logged so far."""
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "torch_kiln" and record.levelname == "WARNING"
    ]


@pytest.fixture
def engine_calls(monkeypatch):
    """A list that gains the engine each time that `torch.compile`'s code calls one."""
    from torch_kiln._runtime.borrowing_engine import BorrowingEngine

    calls, forward = [], BorrowingEngine.forward

    def counted(engine, *operands):
        calls.append(engine)
        return forward(engine, *operands)

    monkeypatch.setattr(BorrowingEngine, "__call__", counted)
    return calls


@pytest.fixture
def empty_registries():
    """Takes back the converters, decompositions and passes that a test registers."""
    from torch_kiln._frontend.extensions import CONVERTERS, DECOMPOSITIONS, PASSES

    yield
    for registry in (CONVERTERS, DECOMPOSITIONS, PASSES):
        registry.clear()


@pytest.fixture
def run_script(tmp_path):
    """Runs a program in a process of its own, forked from one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.export", "pytest"])

    def run(path):
        process = context.Process(target=run_in, args=(tmp_path, str(path)))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run
