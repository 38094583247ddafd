import multiprocessing
import os
import runpy

import pytest
import torch

import torch_kiln
from torch_kiln._frontend import extensions as _extensions
from torch_kiln._runtime.borrowing_engine import BorrowingEngine


@pytest.fixture(autouse=True)
def _fresh_process_state():
    """No graph is remembered, and each warning is given again."""
    torch.compiler.reset()
    torch_kiln.logging._warn_once.cache_clear()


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
    calls, forward = [], BorrowingEngine.forward

    def counted(engine, *operands):
        calls.append(engine)
        return forward(engine, *operands)

    monkeypatch.setattr(BorrowingEngine, "__call__", counted)
    return calls


@pytest.fixture
def empty_registries():
    """Takes back the converters, decompositions and passes that a test registers."""
    yield
    for registry in (_extensions.CONVERTERS, _extensions.DECOMPOSITIONS, _extensions.PASSES):
        registry.clear()


def _run_in(folder, script):
    import conftest  # noqa: F401  It gives torch.jit its functions back.

    os.chdir(folder)
    runpy.run_path(script, run_name="__main__")


@pytest.fixture
def run_script(tmp_path):
    """Runs a program in a process of its own, forked from one that has imported PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.export", "pytest"])

    def run(path):
        process = context.Process(target=_run_in, args=(tmp_path, str(path)))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run
