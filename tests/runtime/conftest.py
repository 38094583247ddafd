import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_kiln
from torch_kiln._runtime.engine import library_dirs

from .models import ROWS, classifier


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def environment():
    """In which programs find this Python and its libraries, wherever Kiln was built."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    libraries = os.pathsep.join([*library_dirs(), os.environ.get("LD_LIBRARY_PATH", "")])
    return os.environ | {"PATH": path, "LD_LIBRARY_PATH": libraries}


@pytest.fixture
def kiln(environment, tmp_path):
    """Runs the command in `tmp_path`, and checks its status."""

    def run(*arguments, status=0, env=(), timeout=120, **options):
        command = [Path(torch_kiln.cmake_prefix_path, "bin/kiln"), *map(str, arguments)]
        env = {k: v for k, v in (environment | dict(env)).items() if v is not None}
        result = subprocess.run(
            command,
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert result.returncode == status, result.stderr or result.stdout
        return result

    return run


@pytest.fixture(scope="session")
def host_engine(tmp_path_factory):
    """A classifier, and the file of its engine, which holds no GPU code."""
    model, path = classifier(), tmp_path_factory.mktemp("engine") / "classifier.kiln"
    torch_kiln.save(torch_kiln.compile(model, inputs=[ROWS], device="cpu"), path)
    return model, path
