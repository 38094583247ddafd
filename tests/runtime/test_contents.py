"""What saved files hold, what they must not hold, and what loading them accepts."""

import collections
import copy
import dataclasses
import io
import pickle
import subprocess
import sys
import zipfile
from base64 import b64decode
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import InputError

from .models import ROWS, classifier, saved

ARCHIVES = pytest.mark.parametrize("output_format", ["exported_program", "torchscript"])


def load(content, **settings):
    loaded = torch_kiln.load(io.BytesIO(content), device="cpu", **settings)
    return loaded.module() if isinstance(loaded, torch.export.ExportedProgram) else loaded


def compiled_on(model, *inputs, **settings):
    return torch_kiln.compile(model, inputs=list(inputs), device="cpu", **settings)


@pytest.fixture(scope="module")
def linear():
    model = nn.Linear(8, 8)
    return model, compiled_on(model, ROWS)


@ARCHIVES
def test_load_takes_only_the_format_that_is_named(output_format, linear, tmp_path):
    (model, compiled), x = linear, torch.randn(3, 8)
    content, path = saved(compiled, output_format=output_format), tmp_path / "model.KILN"
    path.write_bytes(content)
    with path.open("rb") as file:
        for source in path, file:
            with pytest.raises(InputError, match="no Kiln engine but a zip archive"):
                torch_kiln.load(source)
    for given, named in (
        (content, "kiln"),
        (content, "aot_inductor"),
        (saved(compiled), output_format),
    ):
        with pytest.raises(InputError, match="format"):
            load(given, format=named)
    assert_same(load(content, format=output_format)(x), model(x))
    with pytest.raises(ValueError, match="format must be one of"):
        load(content, format="kilm")
    with pytest.raises(ValueError, match="ends in .kiln"):
        torch_kiln.save(compiled, path, output_format=output_format)


@ARCHIVES
def test_a_damaged_archive_is_refused(output_format, linear):
    content = saved(linear[1], output_format=output_format)
    archive = zipfile.ZipFile(io.BytesIO(content))
    places = [content.index(linear[0].bias.numpy().tobytes())]
    for member in archive.infolist():
        # The local header ends with the lengths of the name and of the padding.
        at = member.header_offset + 30
        at += sum(int.from_bytes(content[k : k + 2], "little") for k in (at - 4, at - 2))
        places += [at + member.compress_size // 2] * (member.file_size > 0)
    for at in places:
        with pytest.raises(InputError, match="damaged"):
            load(content[:at] + bytes([content[at] ^ 16]) + content[at + 1 :])


def test_a_damaged_mutable_module_is_refused(linear, tmp_path):
    mutable, path = torch_kiln.MutableTorchTensorRTModule, tmp_path / "mutable"
    mutable.save(mutable(linear[0], device="cpu"), path)
    path.write_bytes(path.read_bytes().replace(linear[0].bias.numpy().tobytes(), bytes(32)))
    with pytest.raises(InputError, match="damaged"):
        mutable.load(path)


def test_save_never_writes_weights_that_it_was_told_to_leave_out(linear, tmp_path):
    (model, compiled), path, x = linear, tmp_path / "model", torch.randn(3, 8)
    for keywords in {"weight": False}, {"strip_engine_weights": True}, {"weights": 0}:
        with pytest.raises(TypeError, match="weights"):
            torch_kiln.save(compiled, path, **keywords)
    stripped = compiled_on(model, x, strip_engine_weights=True)
    for output_format in "exported_program", "torchscript", "aot_inductor":
        with pytest.raises(ValueError, match="strip_engine_weights"):
            torch_kiln.save(stripped, path, output_format=output_format)
    with pytest.raises(ValueError, match="strip_engine_weights"):
        torch_kiln.dynamo.export(stripped)
    with pytest.raises(InputError, match="needs the weights"):
        torch_kiln.ts.embed_engine_in_new_module(saved(stripped), device="cpu")
    assert not path.exists()
    torch_kiln.save(stripped, path, weights=True, inputs=[x], retrace=False)
    assert_same(load(path.read_bytes())(x), model(x))


class Remembering(nn.Module):
    def __init__(self, start, persistent):
        super().__init__()
        self.register_buffer("last", torch.full((4, 8), start), persistent=persistent)

    def forward(self, x):
        y = x + self.last
        self.last.copy_(x)
        return y


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize("start", [0.0, 3.0])
def test_a_file_without_weights_holds_no_request(start, persistent, device):
    x = torch.randn(4, 8, device=device)
    compiled = torch_kiln.compile(Remembering(start, persistent), inputs=[x], device=device)
    compiled(x)
    reloaded = torch_kiln.load(io.BytesIO(saved(compiled)), device=device)
    for module in compiled, reloaded:
        content = saved(module, weights=False)
        assert x.cpu().numpy().tobytes() not in content
        loaded = copy.deepcopy(torch_kiln.load(io.BytesIO(content), device=device))
        if start:
            for each in loaded, load(saved(loaded)):
                with pytest.raises(InputError, match="without its state.*'last'"):
                    each(x)
            torch_kiln.refit(loaded, dict(Remembering(start, persistent).named_buffers()))
        assert_same([loaded(x), loaded(x)], [x + start, x + x])


def unpacked(content):
    """With the members of an archive inflated, and the pickle in Kiln's note decoded."""
    if not content.startswith(b"PK"):
        return content
    archive = zipfile.ZipFile(io.BytesIO(content))
    members = {name: archive.read(name) for name in archive.namelist()}
    notes = [
        b64decode(x.split(b"\n")[1])
        for name, x in members.items()
        if "torch_kiln" == Path(name).name
    ]
    return b"".join([*members.values(), *notes])


class Wavy(nn.Linear):
    def forward(self, x):
        return (x @ self.weight).sin().cos()


def test_no_file_holds_a_path_of_this_machine(tmp_path):
    model = nn.Sequential(Wavy(8, 8), classifier())
    whole = compiled_on(model, ROWS, engine_cache_dir=tmp_path)
    parts = compiled_on(
        model, ROWS, engine_cache_dir=tmp_path, torch_executed_ops={"aten.sin"}, min_block_size=1
    )
    contents = [saved(whole), pickle.dumps(parts)]
    contents += [saved(parts, output_format=each) for each in ("exported_program", "torchscript")]
    folders = tmp_path, *(Path(x).parent for x in (__file__, torch.__file__, torch_kiln.__file__))
    for content in map(unpacked, contents):
        assert b"test_contents.py:" in content
        assert [each for each in folders if bytes(each) in content] == []


@dataclasses.dataclass
class Found:
    values: torch.Tensor
    count: torch.Tensor
    note: torch.Tensor | None = None


class Box:
    def __init__(self, corner, unit):
        self.corner, self.unit = corner, unit


Pair = collections.namedtuple("Pair", "low high")
torch.export.register_dataclass(Found, serialized_type_name="tests.Found")
torch.utils._pytree.register_pytree_node(
    Box,
    lambda box: ([box.corner], box.unit),
    lambda parts, unit: Box(*parts, unit),
    flatten_with_keys_fn=lambda box: ([(torch.utils._pytree.SequenceKey(0), box.corner)], box.unit),
)


class Stepping(nn.Module):
    def forward(self, found, pair, box):
        found = Found(found.values * 2, found.count + 1)
        return found, Pair(pair.high, -pair.low), Box(box.corner + 1, box.unit)


def test_a_loaded_module_takes_the_models_classes_and_its_own_results():
    x = torch.arange(3.0)
    given = Found(x, x + 1), Pair(x + 2, x + 3), Box(x + 4, "px")
    loaded = load(saved(compiled_on(Stepping(), *given)))
    for module in loaded, load(saved(loaded)), pickle.loads(pickle.dumps(loaded)):
        found, pair, box = module(*module(*given))
        assert_same(
            [found.values, found["count"], found[0], found.note], [x * 4, x + 3, x * 4, None]
        )
        assert_same([pair.low, pair[1], *box], [-x - 2, -x - 3, x + 6])
    for wrong in (Found(x, x, x), *given[1:]), (*given[:2], Box(x, "cm")):
        with pytest.raises(InputError, match="not structured as at compile time"):
            loaded(*wrong)


FRESH = """
import sys, torch, torch_kiln
from torch.jit._serialization import load
x = torch.ones(4, 32)
print(load("codes.ts")(x).sum().item())
print(torch_kiln.load("codes.ep").module()(x).sum().item())
for name in sys.argv[1:]:
    loaded = torch_kiln.load(name, device="cpu")
    result = (loaded.module() if name.endswith(".ep") else loaded)(x)
    print([type(each) for each in result], result[0].logits.sum().item())
"""


def test_a_fresh_process_gets_the_same_types_and_ops(tmp_path):
    from transformers.modeling_outputs import ImageClassifierOutput

    x = torch.ones(4, 32)
    settings = {"quantize": "int8_weights", "torch_executed_ops": {"aten.linear"}}
    coded = compiled_on(nn.Linear(32, 32), x, **settings)
    assert b"kiln.dequantize" in unpacked(saved(coded, output_format="torchscript"))
    torch_kiln.save(coded, tmp_path / "codes.ts", output_format="torchscript")
    torch_kiln.save(coded, tmp_path / "codes.ep")
    expected = [str(coded(x).sum().item())] * 2
    for name, function in {
        "own.kiln": lambda x: (ImageClassifierOutput(logits=x * 2), Found(x + 1, -x), x.max(0)),
        "theirs.ep": lambda x: (ImageClassifierOutput(logits=x * 2),),
    }.items():
        torch_kiln.save(compiled_on(Function(function), x), tmp_path / name)
        result = load((tmp_path / name).read_bytes())(x)
        assert type(result[0]) is ImageClassifierOutput
        expected.append(f"{[type(each) for each in result]} 256.0")
    command = [sys.executable, "-c", FRESH, "theirs.ep", "own.kiln"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert sorted(run.stdout.splitlines()) == sorted(expected), run.stderr
