"""`make lint` notices each way to break the rules on imports, and `import torch_kiln` is light."""

import subprocess
import sys

import pytest

from scripts.check_imports import violations

LOW, HIGH = "python/torch_kiln/_graph/low.py", "python/torch_kiln/_tools/high.py"
SIBLING = "python/torch_kiln/_graph/sibling.py"
SOUND = {
    "python/torch_kiln/__init__.py": "from ._tools import high",
    "python/torch_kiln/_pytorch/internals.py": "import torch._C\ntorch.SymInt.__round__ = None",
    HIGH: "from .._graph.low import name",
    SIBLING: "from . import low",
    LOW: "import torch\nfrom .. import _core\nname = torch.ops.aten._softmax, torch.__version__",
    "tests/test_one.py": "import comparing",
}


def check(folder, files):
    for name, text in (SOUND | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return "\n".join(violations(folder))


def test_sound_files_pass(tmp_path):
    assert check(tmp_path, {}) == ""


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (LOW, "from .._tools.high import name", "higher layer"),
        (LOW, "def f():\n  import torch_kiln._tools.high", "higher layer"),
        (LOW, "from .. import compile", "higher layer"),
        (LOW, "if TYPE_CHECKING:\n  from .sibling import name", "cycle"),
        ("python/torch_kiln/_stray.py", "", "no layer"),
        (LOW, "from torch.utils import _pytree", "imports torch.utils._pytree"),
        (LOW, "import torch._dynamo", "imports torch._dynamo"),
        (LOW, "import torch\ntorch._check(True)", "uses torch._check"),
        (LOW, "from torch import fx as graphs\ngraphs.node._name", "uses graphs.node._name"),
        (LOW, "import torch\ngetattr(torch, '_C')", "uses getattr"),
        (LOW, "import importlib\nimportlib.import_module('torch._C')", "uses importlib"),
        (LOW, "op._schema", "uses op._schema"),
        (LOW, "from unittest import mock", "imports unittest.mock"),
        (LOW, "from torch import nn\nnn.Linear.forward = None", "patches torch.nn.Linear.forward"),
        (LOW, "import torch\nvars(torch.jit)['load'] = None", "patches torch.jit.load"),
        (LOW, "import torch\nsetattr(torch, 'add', None)", "patches torch.add"),
        ("tests/ops/test_two.py", "from .test_three import name", "helper module"),
        ("tests/ops/helper.py", "from runtime import test_one", "helper module"),
    ],
)
def test_a_violation_is_named(file, text, message, tmp_path):
    assert message in check(tmp_path, {file: text})


def test_importing_and_loading_need_neither_sympy_nor_dynamo():
    program = """
import sys, torch_kiln
torch_kiln.load
assert not {"sympy", "torch._dynamo"} & sys.modules.keys()
assert all(hasattr(sys.modules["torch"].ops.kiln, op) for op in ("run", "launch", "quantize"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
