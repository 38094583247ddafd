"""Fixtures that all tests share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# PyTorch 2.16 keeps TorchScript, but not its public functions.
for home, names in (
    (torch.jit._script, ["script"]),
    (torch.jit._trace, ["trace", "trace_module"]),
    (torch.jit._serialization, ["load", "save"]),
    (torch.jit._freeze, ["freeze"]),
    (torch.jit._async, ["fork", "wait"]),
):
    vars(torch.jit).update({name: getattr(home, name) for name in names})

# Every engine checks its memory plan at each size that it runs. See src/plan/verify_memory.h.
os.environ.setdefault("KILN_VERIFY_MEMORY", "1")

# The GPU variant of a test exists only where it can run, so that a skip is never taken for a pass.
DEVICES = [pytest.param("cpu", id="host")]
if torch.cuda.is_available():
    DEVICES.append(pytest.param("cuda", id="cuda", marks=pytest.mark.cuda))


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
    command = [sys.executable, Path(__file__).parent / "cuda" / "emulator"]
    return lambda *arguments: subprocess.run([*command, *arguments], env=env, check=True)


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
