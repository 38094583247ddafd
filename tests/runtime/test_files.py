"""The .kiln file, and the faults of saving and loading one."""

import copy
import io
import json
import os
import resource
import signal
import time
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_kiln
import torchscript
from comparing import Function, assert_same
from torch_kiln import InputError

from .file_format import join, split
from .models import ROWS, Tally, classifier, compile_tally, in_child, resident_bytes, saved


def load(content, device="cpu", **settings):
    return torch_kiln.load(io.BytesIO(content), device=device, **settings)


def test_a_file_keeps_the_signature_the_ranges_and_the_state(device, tmp_path):
    model = Tally().to(device)
    eager, gain = copy.deepcopy(model), torch.randn(8, device=device)
    torch_kiln.save(compile_tally(model, device), tmp_path / "tally.kiln")
    loaded = torch_kiln.load(tmp_path / "tally.kiln", device=device)
    for rows in (1, 16, 3):
        x = torch.randn(rows, 8, device=device)
        assert_same(loaded(x, gain=gain, flip=True), eager(x, gain=gain, flip=True))
        loaded = load(saved(loaded), device)
    with pytest.raises(InputError, match=r"1\.\.16"):
        loaded(torch.ones(17, 8, device=device), gain=gain, flip=True)
    with pytest.raises(InputError, match="flip"):
        loaded(x, gain=gain, flip=False)


def test_a_file_is_as_its_specification_says():
    model = Tally()
    model.register_buffer("large", torch.randn(3 << 20))
    forward = lambda x, model: model(x, gain=model.large[:8] + model.large.sum())
    compiled = torch_kiln.compile(Function(forward, model=model), inputs=[ROWS], device="cpu")
    content = saved(compiled, targets=["sm_80", "sm_90"])
    manifest, data = split(content)
    assert join(json.dumps(manifest, separators=(",", ":")).encode(), data) == content
    section = lambda offset, length: data[offset : offset + length]
    for name, tensor in model.state_dict().items():
        (k,) = manifest["names"][f"model.{name}"]
        assert manifest["tensors"][k][0] % 64 == 0
        assert section(*manifest["tensors"][k]) == tensor.numpy().tobytes()
    assert b'name="x"' in section(*manifest["graph"]).replace(b"args_0", b"x").replace(
        b"args[0]", b"x"
    )
    assert manifest["outputs"] == ["y", "more.0", "more.2"]
    assert [code["arch"] for code in manifest["code"]] == ["sm_80", "sm_90a"]
    for code in manifest["code"]:
        assert {section(*place)[:4] for place in code["kernels"].values()} == {b"\x7fELF"}
    assert split(saved(load(content)))[0]["code"] == manifest["code"]


@pytest.mark.parametrize("version", [1])
def test_every_version_of_the_format_loads(version, device):
    """The files compute relu(x @ w.T + 1), with w = arange(12).view(3, 4) - 6."""
    loaded = torch_kiln.load(Path(__file__).with_name(f"format{version}.kiln"), device=device)
    x, w = torch.randn(5, 4, device=device), torch.arange(12.0, device=device).view(3, 4) - 6
    assert_same(loaded(x), (x @ w.T + 1).relu())


def test_layouts_precision_and_complex_numbers_survive(device):
    conv = nn.Conv2d(4, 8, 3).to(device, memory_format=torch.channels_last)
    model = Function(lambda x, conv: conv(x), conv=conv)
    x = torch.randn(2, 4, 9, 9, device=device).contiguous(memory_format=torch.channels_last)
    compiled = torch_kiln.compile(model, inputs=[x], device=device, enabled_precisions={torch.half})
    assert torch.equal(load(saved(compiled), device)(x), compiled(x))
    linear = nn.Linear(3, 2, dtype=torch.cfloat, device=device)
    z = torch.randn(4, 3, dtype=torch.cfloat, device=device)
    assert_same(
        load(saved(torch_kiln.compile(linear, inputs=[z], device=device)), device)(z), linear(z)
    )


def test_a_module_with_pytorch_segments_is_refused_by_name():
    settings = {"torch_executed_ops": {"aten.relu"}, "min_block_size": 1, "device": "cpu"}
    with pytest.raises(torch_kiln.Unsupported, match="exported_program(.|\n)*relu"):
        saved(torch_kiln.compile(classifier(), inputs=[ROWS], **settings))


def test_every_truncation_and_every_altered_byte_is_refused(host_engine):
    content = host_engine[1].read_bytes()
    for length in range(1, len(content)):
        with pytest.raises(InputError, match="truncated"):
            torch_kiln._core.File.from_bytes(content[:length])
    for at in range(len(content)):
        with pytest.raises(InputError, match="damaged|truncated|format version|no Kiln engine"):
            altered = content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]
            torch_kiln._core.File.from_bytes(altered)


def test_a_foreign_or_newer_file_is_refused_with_the_cause(host_engine, tmp_path, kiln):
    content = host_engine[1].read_bytes()
    for cause, bad in {
        "empty": b"",
        "no Kiln engine": b"\x08\x07\x12\x07pytorch",
        "TensorRT engine. Rebuild": b"ftrt" + bytes(100),
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "text mode": content.replace(b"\r\n", b"\n"),
        "damaged": content + b"\n",
        "format version 3.*Upgrade": join(*split(content), version=3),
    }.items():
        (tmp_path / "bad.kiln").write_bytes(bad)
        with pytest.raises(InputError, match=f"bad.kiln.*{cause}"):
            torch_kiln.load(tmp_path / "bad.kiln", device="cpu")
    assert "Upgrade" in kiln("run", "bad.kiln", status=1).stderr
    assert "No such file" in kiln("inspect", "absent.kiln", status=1).stderr
    assert "no regular file" in kiln("inspect", ".", status=1).stderr


def test_a_file_whose_state_has_an_invalid_name_is_refused():
    manifest, data = split(saved(compile_tally(Tally(), "cpu")))
    described = json.loads(manifest["python"]) | {"state": ['to"tal']}
    with pytest.raises(InputError, match="damaged: its state has the names"):
        load(join(manifest | {"python": json.dumps(described)}, data))


@pytest.mark.parametrize("member", ["models/model.json", "code/__torch__/module.py"])
def test_an_archive_with_a_tensorrt_engine_says_to_rebuild(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(f"model/{member}", "torch.ops.tensorrt.execute_engine.default")
    with pytest.raises(InputError, match="TensorRT engine.*Rebuild"):
        load(file.getvalue())
    with pytest.raises(InputError, match="truncated or damaged"):
        load(file.getvalue()[:-9])


def test_limits_hold_under_a_memory_cap(host_engine, tmp_path, kiln):
    manifest, data = split(host_engine[1].read_bytes())

    def with_graph(text):
        return join(manifest | {"graph": [len(data), len(text)]}, data + text.encode())

    symbols = "".join(f"symbol s{k} min=1 max=2 hint=1\n" for k in range(40))
    product = "*".join(f"(s{k} + 1)" for k in range(40))
    whole = [0, len(data)]
    kernels = {"arch": "", "toolkit": 0, "tactics": {}, "kernels": {k: whole for k in range(9)}}
    no_card = kernels | {"card": {"multiprocessors": 0}}
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (768 << 20,) * 2)
    for cause, content in [
        ("'multiprocessors' is 0", join(manifest | {"code": [no_card]}, data)),
        ("nested more than 8", join(b"[" * (8 << 20), b"")),
        ("at most 16777216", join(b" " * (17 << 20), b"")),
        ("manifest is invalid", join(b"[" + b"{}," * (1 << 20) + b"0]", b"")),
        ("at most 67108864", with_graph("\n" * (65 << 20))),
        ("nested too deeply", with_graph(f"%0 = input() f32[{'(' * 10**6}]")),
        ("too many terms", with_graph(f"{symbols}%0 = input() f32[{product}]")),
        ("more than 128 axes", with_graph(f"%0 = input() f32[{'2,' * 10**6}2]")),
        ("count of at most", join(manifest | {"graph": [0, 1 << 60]}, data)),
        ("count of at most", join(manifest | {"state": [7]}, data)),
        (
            "no fixed shape",
            join(manifest | {"state": [0], "tensors": [*manifest["tensors"], None]}, data),
        ),
        (
            "do not fit its shape",
            join(manifest | {"tensors": [whole] * len(manifest["tensors"])}, data),
        ),
        ("kernels overlap", join(manifest | {"code": [kernels]}, data)),
    ]:
        (tmp_path / "bad.kiln").write_bytes(content)
        start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        assert cause in kiln("inspect", "bad.kiln", status=1, preexec_fn=cap).stderr
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start < 1


@pytest.fixture(scope="module")
def large():
    """128 MiB of weights."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8)))
    return torch_kiln.compile(model, inputs=[torch.ones(16, 2048)], device="cpu")


def test_saving_and_loading_hold_no_second_copy(large, tmp_path):
    def peak_of(function):
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes()
        function()
        return (resident_bytes("VmHWM") - before) >> 20

    path = tmp_path / "large.kiln"
    assert peak_of(lambda: torch_kiln.save(large, path)) < 24
    assert peak_of(lambda: torch_kiln.load(path, device="cpu")) < 128 + 40
    with path.open("r+b") as file:
        file.seek(100 << 20)
        file.write(b"altered")
    start = time.process_time()
    with pytest.raises(InputError, match="checksum"):
        torch_kiln.load(path, device="cpu")
    assert time.process_time() - start < 1


@pytest.mark.parametrize("output_format", ["kiln", "exported_program", "torchscript"])
def test_a_full_disk_or_a_kill_leaves_the_old_file(output_format, tmp_path):
    compiled = torch_kiln.compile(nn.Linear(256, 256), inputs=[torch.ones(2, 256)], device="cpu")
    path = tmp_path / "model"
    path.write_text("old")

    def save_until_full(is_killed):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        with pytest.raises(OSError, match="too large.*model'"):
            torch_kiln.save(compiled, path, output_format=output_format)

    assert in_child(lambda: save_until_full(False)) == 0
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["model"]
    assert in_child(lambda: save_until_full(True)) == -signal.SIGXFSZ
    assert path.read_text() == "old"


def test_saving_follows_a_link_and_keeps_the_mode(host_engine, tmp_path):
    loaded = torch_kiln.load(host_engine[1], device="cpu")
    real, link = tmp_path / "réel.kiln", tmp_path / "link.kiln"
    real.touch(0o600)
    link.symlink_to(real)
    torch_kiln.save(loaded, link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert real.read_bytes() == host_engine[1].read_bytes()
    with pytest.raises(FileNotFoundError, match="absent/model.kiln'"):
        torch_kiln.save(loaded, tmp_path / "absent/model.kiln")


def test_engine_bytes_can_be_embedded_again(device):
    model = Function(lambda x, y, linear: (linear(x), x - y), linear=nn.Linear(8, 3).to(device))
    x, y = torch.randn(2, 4, 8, device=device)
    blob = torch_kiln.dynamo.convert_exported_program_to_serialized_trt_engine(
        torch.export.export(model, (x, y)), device=device, output_binding_names=["scores", "gap"]
    )
    settings = torch_kiln.CompilationSettings(device=device)
    module = torch_kiln.runtime.TorchTensorRTModule(
        blob, None, ["gap", "scores"], settings=settings
    )
    assert_same(copy.deepcopy(module)(x, y), model(x, y)[::-1])
    assert any(
        "matmul" in layer or "linear" in layer
        for layer in json.loads(module.get_layer_info())["Layers"]
    )

    script = torchscript.trace(model.linear, x)
    blob = torch_kiln.ts.convert_method_to_trt_engine(script, "forward", [x], device=device)
    file = io.BytesIO()
    torchscript.save(torch_kiln.ts.embed_engine_in_new_module(blob, device=device), file)
    assert_same(torchscript.load(io.BytesIO(file.getvalue()))(y), model.linear(y))
