"""The `kiln` command."""

import copy
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import torch_kiln
import torchscript
from comparing import Function, assert_same
from torch_kiln import _build_command
from torch_kiln._runtime.engine import library_dirs

from .models import ROWS, Tally, classifier, compile_tally, deep, saved

NO_PYTHON = {"PATH": ""}


def output(path):
    return torch.from_numpy(np.load(path))


def test_build_quantizes_weights(tmp_path):
    model, x = nn.Linear(256, 256), torch.randn(4, 256)
    source, target = tmp_path / "model.pt2", tmp_path / "model.kiln"
    torch.export.save(torch.export.export(model, (x,)), source)
    assert (
        _build_command.main(
            [str(source), "-o", str(target), "-d", "cpu", "--quantize", "int4_weights"]
        )
        == 0
    )
    assert target.stat().st_size < model.weight.nbytes / 5
    assert torch_kiln.verify(torch_kiln.load(target, device="cpu"), model, [x], tolerance=0.1)


def test_a_model_is_built_with_no_gpu_and_run_with_no_python(kiln, device, tmp_path):
    model, x = classifier(), torch.randn(7, 8)
    torch.export.save(torch_kiln.dynamo.trace(model, [ROWS]), tmp_path / "model.pt2")
    kiln(
        "build", "model.pt2", "--target", "sm_80", "-o", "m.kiln", env={"CUDA_VISIBLE_DEVICES": ""}
    )
    np.save(tmp_path / "x.npy", x)
    result = kiln("run", "m.kiln", "x.npy", "-o", "y.npy", "--device", device, env=NO_PYTHON)
    assert_same(output(tmp_path / "y.npy"), model(x))
    is_foreign = device == "cuda" and torch.cuda.get_device_capability() != (8, 0)
    assert ("rebuilt" in result.stderr and "only for sm_80" in result.stderr) == is_foreign

    report = json.loads(kiln("inspect", "m.kiln", "--json", env=NO_PYTHON).stdout)
    assert [report["inputs"][0][key] for key in ("min", "typical", "max")] == [
        [1, 8],
        [4, 8],
        [16, 8],
    ]
    assert report["code"][0]["arch"] == "sm_80" and report["code"][0]["kernels"] >= 2
    assert len(report["steps"]) >= 2 and all(report["bytes"][k] for k in ("weights", "scratch"))
    assert "float32 (1..16, 8)" in kiln("inspect", "m.kiln").stdout


def test_an_engine_runs_on_the_other_kind_of_device(kiln, host_engine, device, tmp_path):
    (model, host_path), x = host_engine, torch.randn(3, 8)
    torch_kiln.save(
        torch_kiln.compile(model, inputs=[ROWS], device=device),
        tmp_path / "m.kiln",
        targets="sm_89",
    )
    np.save(tmp_path / "x.npy", x)
    for path, where in ("m.kiln", "cpu"), (host_path, device):
        kiln("run", path, "x.npy", "-o", "y.npy", "--device", where, env=NO_PYTHON)
        assert_same(output(tmp_path / "y.npy"), model(x))
    hidden = {"CUDA_VISIBLE_DEVICES": "", "KILN_LIBRARY_DIR": None}
    assert "runs on the CPU" in kiln("run", "m.kiln", "x.npy", env=hidden).stderr
    assert "driver" in kiln("run", "m.kiln", "x.npy", "--device=cuda", env=hidden, status=1).stderr


def test_torchscript_is_built_with_torchtrtcs_shapes_and_flags(tmp_path, capsys, monkeypatch):
    model, x = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).half().eval(),
        torch.randn(2, 3, 8, 8).half(),
    )
    torchscript.save(torchscript.script(model), tmp_path / "in.ts")
    torchscript.save(torchscript.script(copy.deepcopy(model).float()), tmp_path / "wide.ts")
    monkeypatch.chdir(tmp_path)
    build = lambda *words: _build_command.main([*words, "-d", "cpu"])
    spec = "[(1,3,8,8);(2, 3, 8, 8);(4,3,9,9)]@f16%NHWC"
    assert (
        build(
            "in.ts",
            "out.ts",
            spec,
            "-p",
            "f16",
            "--truncate",
            "--workspace-size",
            "9",
            "--mbs",
            "1",
        )
        == 0
    )
    assert_same(torchscript.load("out.ts")(x), model(x))
    assert (
        build("in.ts", "out.trt", "(2,3,8,8)@half", "--save-engine", "--atol=0.01", "--rtol=0.01")
        == 0
    )
    assert build("out.trt", "embedded.ts", "--embed-engine") == 0
    assert_same(torchscript.load("embedded.ts")(x), model(x))
    for words, cause in [
        (["in.ts", "-o", "m.kiln"], "needs a shape"),
        (["in.ts", "-o", "m.kiln", "2x3x8x8"], "is no shape"),
        (["in.ts", "-o", "m.kiln", "(2,3,8,8)@f17"], "none of float"),
        (["in.ts", "-o", "m.kiln", "(2,3,8,8)@f16", "--target", "sm_12"], "Kiln knows sm_75"),
        (["wide.ts", "-o", "m.kiln", "(2,3,8,8)", "-p", "bf16", "--atol=1e-6"], "differs"),
        (["absent.pt2", "-o", "m.kiln"], "No such file"),
    ]:
        assert build(*words) == 1 and cause in capsys.readouterr().err
    assert not os.path.exists("m.kiln")


@pytest.fixture
def build(tmp_path, monkeypatch, capsys):
    """Runs `kiln build` in `tmp_path`, and gives its error, or None."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = _build_command.main([*words, "-d", "cpu"])
        return capsys.readouterr().err if status else None

    return run


def test_build_does_what_it_is_asked_or_fails(build):
    model, x = nn.Sequential(nn.Linear(32, 32), nn.ReLU()), torch.randn(4, 32)
    rows = torch_kiln.Input(min_shape=(1, 32), opt_shape=(4, 32), max_shape=(8, 32))
    program = torch_kiln.dynamo.trace(model, [rows])
    torch.export.save(program, "m.pt2")
    torchscript.trace(nn.ReLU(), x).save("relu.ts")
    assert not build("m.pt2", "-o", "m.kiln") and not build("m.kiln", "-o", "m.ep")
    for words, cause in [
        ("m.kiln (8,32) -p f16", "takes no shapes, --enable-precision"),
        ("m.ep --quantize=int4_weights", "takes no --quantize"),
        ("m.kiln --optimization-level=0", "takes no --optimization-level"),
        ("m.kiln --embed-engine", "writes TorchScript"),
        ("m.pt2 -p f64", "-p takes f32"),
        ("m.pt2 -p int8", "needs --calibration-cache-file"),
        ("m.pt2 -p int8 --calibration-cache-file=typo.json", "quantized with typo.json"),
        ("m.pt2 --calibration-cache-file=typo.json", "is for -p int8"),
        ("m.pt2 (4,32)@f16", "takes only float32 (1..8, 32)"),
        ("m.pt2 [(1,32);(4,32);(16,32)]", "takes only float32 (1..8, 32)"),
        ("m.pt2 --gpu-id=1", "contradicts"),
        ("relu.ts (4,32) --quantize=int8_weights", "no layer"),
    ]:
        assert cause in build(*words.split(), "-o", "out.kiln")
    assert "is no shape" in build("relu.ts", "(4 32)", "-o", "out.kiln")
    assert not os.path.exists("out.kiln")

    calibrator = torch_kiln.ptq.DataLoaderCalibrator([x], cache_file="ranges.json")
    settings = {"enabled_precisions": {torch.int8}, "calibrator": calibrator, "device": "cpu"}
    expected = torch_kiln.compile(torch.export.load("m.pt2"), **settings)(x)
    words = "m.pt2", "-p", "int8", "--calibration-cache-file=ranges.json"
    assert not build(*words, "-o", "out.kiln")
    assert torch.equal(torch_kiln.load("out.kiln", device="cpu")(x), expected)

    os.symlink("m.pt2", "link.pt2")
    for output in "./m.pt2", "link.pt2", "ranges.json":
        assert "which this command reads" in build(*words, "-o", output)


def test_run_replaces_only_its_outputs(kiln, host_engine, tmp_path):
    (model, engine), x = host_engine, torch.randn(4, 8)
    np.save(tmp_path / "x.npy", x)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "w.safetensors")
    (tmp_path / "engine").write_bytes(engine.read_bytes())
    (tmp_path / "link.npy").symlink_to("x.npy")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    words = "run", "engine", "input=x.npy", "--weights=w.safetensors", "--device=cpu", "-o"
    for name in "engine", "./x.npy", "link.npy", "w.safetensors":
        assert "which this command reads" in kiln(*words, name, status=2).stderr
    assert "'y.csv' is neither" in kiln(*words, "y.csv", status=2).stderr
    assert "two outputs" in kiln(*words, "y.npy", "-o", "./y.npy", status=2).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    (tmp_path / "y.npy").touch(0o600)
    kiln(*words, "y.npy", umask=0o022)
    assert (tmp_path / "y.npy").stat().st_mode & 0o777 == 0o600
    assert_same(output(tmp_path / "y.npy"), model(x))


def test_arrays_as_numpy_saves_them(kiln, host_engine, tmp_path):
    (model, path), x = host_engine, torch.randn(5, 8).numpy()
    for array in (
        np.asfortranarray(x),
        x.astype(">f4"),
        x.astype(np.float64),
        np.asfortranarray(x, ">f8"),
    ):
        for version in (1, 0), (3, 0):
            with open(tmp_path / "x.npy", "wb") as file:
                np.lib.format.write_array(file, array, version)
            result = kiln("run", path, "x.npy", "-o", "y.npy", "--device", "cpu")
            assert_same(output(tmp_path / "y.npy"), model(torch.from_numpy(x)))
            assert ("cast from float64" in result.stderr) == (array.itemsize == 8)


def test_bad_inputs_are_named_and_leave_the_output(kiln, host_engine, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((4, 8), np.float32))
    (tmp_path / "short.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-1])
    (tmp_path / "text.npy").write_text("1,2,3\n4,5,6\n")
    (tmp_path / "y.npy").write_text("old")
    np.savez(tmp_path / "many.npz", np.ones(3))
    arrays = {"rank": np.ones(8), "rows": np.ones((17, 8)), "int": np.ones((4, 8), np.uint8)}
    for name, array in {**arrays, "object": np.array([None]), "word": np.array(["a"])}.items():
        np.save(tmp_path / name, array)
    for inputs, cause in [
        ([], "is missing: float32 (1..16, 8)"),
        (["x.npy", "x.npy"], "too many inputs"),
        (["rank.npy"], "has shape (8), but the engine accepts (1..16, 8)"),
        (["rows.npy"], "has shape (17, 8), but the engine accepts (1..16, 8)"),
        (["int.npy"], "has dtype uint8, but the engine accepts float32"),
        (["object.npy"], "Python objects"),
        (["word.npy"], "dtype 'U1'"),
        (["short.npy"], "127 bytes of data, but its shape needs 128"),
        (["text.npy"], "neither .npy nor safetensors"),
        (["many.npz"], "numpy.savez"),
    ]:
        assert (
            cause
            in kiln("run", host_engine[1], *inputs, "-o", "y.npy", "--device=cpu", status=1).stderr
        )
    assert (tmp_path / "y.npy").read_text() == "old"
    for path, cause in ("/dev/full", "No space left"), ("absent/y.npy", "No such file"):
        assert (
            cause
            in kiln("run", host_engine[1], "x.npy", "-o", path, "--device=cpu", status=1).stderr
        )
    for words in (
        [],
        ["walk"],
        ["run"],
        ["run", "m", "--fast"],
        ["run", "m", "-o"],
        ["bench", "m", "--seconds=x"],
    ):
        assert "kiln --help" in kiln(*words, status=2).stderr


def test_named_tensors_state_and_new_weights(kiln, device, tmp_path):
    model, inputs = Tally(), {"x": torch.randn(3, 8), "gain": torch.randn(8)}
    eager = copy.deepcopy(model)
    (tmp_path / "m.kiln").write_bytes(saved(compile_tally(model, device), weights=False))
    safetensors.torch.save_file(inputs, tmp_path / "in.safetensors")
    weights = {name: x.double() for name, x in eager.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    safetensors.torch.save_file({"first.bias": torch.ones(9)}, tmp_path / "bad.safetensors")
    run = lambda *more, **options: kiln(
        "run", "m.kiln", "in.safetensors", "--device", device, *more, **options
    )
    assert "saved without weights" in run(status=1).stderr
    assert "'first.bias' has shape (9)" in run("--weights", "bad.safetensors", status=1).stderr
    assert "3 times -o" in run("--weights", "w.safetensors", "-o", "y.npy", status=2).stderr
    run("--weights", "w.safetensors", "-o", "out.safetensors")
    expected = eager(**inputs, flip=True)
    assert_same(
        dict(sorted(safetensors.torch.load_file(tmp_path / "out.safetensors").items())),
        {"more.0": expected["more"][0], "more.2": torch.tensor(3), "y": expected["y"]},
    )


def test_integers_bfloat16_and_an_index_out_of_range(kiln, device, tmp_path):
    model = Function(lambda ids, table: table(ids), table=nn.Embedding(10, 4).bfloat16())
    ids = torch.tensor([1, 9, 3], dtype=torch.int32)
    torch_kiln.save(torch_kiln.compile(model, inputs=[ids], device=device), tmp_path / "m.kiln")
    for name, values in ("good", [1, 9, 3]), ("far", [1, 10, 3]), ("huge", [1, 2**32, 3]):
        np.save(tmp_path / name, np.array(values))
    run = lambda name, **options: kiln(
        "run", "m.kiln", name, "-o", "y.npy", "--device", device, **options
    )
    run("good.npy")
    assert "out of range" in run("far.npy", status=1).stderr
    assert "do not fit int32" in run("huge.npy", status=1).stderr
    assert torch.equal(output(tmp_path / "y.npy"), model(ids).float())


def test_a_weight_budget_changes_no_result(kiln, device, tmp_path):
    model, x = deep(64, 12), torch.randn(4, 64)
    torch_kiln.save(torch_kiln.compile(model, inputs=[x], device=device), tmp_path / "m.kiln")
    np.save(tmp_path / "x.npy", x)
    for budget in ("0", "100KiB", "auto"):
        kiln("run", "m.kiln", "x.npy", "-o", "y.npy", "--weight-budget", budget, "--device", device)
        assert_same(output(tmp_path / "y.npy"), model(x))


def test_bench_reports_percentiles_and_throughput(kiln, host_engine, device):
    bench = lambda *more, **options: kiln(
        "bench", host_engine[1], "--seconds=0", "--device", device, *more, **options
    )
    report = json.loads(bench("--shape", "16x8", "--json", "--steps").stdout)
    latencies = list(report["latency_ms"].values())
    assert latencies == sorted(latencies) and latencies[0] > 0 and report["calls_per_second"] > 0
    assert report["device"].startswith(device) and report["steps"]
    assert "p99" in bench().stdout
    assert "accepts (1..16, 8)" in bench("--shape", "17x8", status=1).stderr


def test_doctor_names_what_to_fix(kiln, tmp_path):
    report = kiln("doctor", status=int(not torch.cuda.is_available())).stdout
    for part in ("NVRTC", "cuBLASLt", "cuDNN", "cache"):
        assert f"ok    {part}" in report
    for name in ("libcuda.so.1", "libnvrtc.so.13", "libcudnn.so.9"):
        (tmp_path / name).touch()
    unset = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "KILN_CACHE_DIR"])
    report = kiln("doctor", status=1, env={"KILN_LIBRARY_DIR": str(tmp_path), **unset}).stdout
    for advice in ("nvidia.com/drivers", "nvidia-cuda-nvrtc", "nvidia-cudnn", "KILN_CACHE_DIR"):
        assert advice in report


def test_a_self_test_that_cannot_run_fails_and_names_no_folder(kiln, tmp_path):
    (folder := tmp_path / "Jane Doe" / "libraries").mkdir(parents=True)
    for name in ("libcuda.so.1", "libnvrtc.so.13"):
        (folder / name).touch()
    report = kiln("doctor", "--self-test", status=1, env={"KILN_LIBRARY_DIR": str(folder)}).stdout
    assert "loaded: libcuda.so.1" in report and "https://www.nvidia.com/drivers" in report
    assert "needs a GPU" in report and not re.search(f"Jane|Doe|{tmp_path.name}", report)
    assert "needs --self-test" in kiln("doctor", "--seconds=1", status=2).stderr


def test_nvrtc_compiles_with_no_toolkit_on_the_system():
    folder = next(each for each in library_dirs() if any(Path(each).glob("libnvrtc.so.*")))
    command = Path(torch_kiln.cmake_prefix_path, "bin/kiln")
    loader = re.search(rb"/[\w/]+/ld-linux[\w.-]+", command.read_bytes())[0]
    report = subprocess.run(
        [loader, "--inhibit-cache", command, "doctor"],
        env={"KILN_LIBRARY_DIR": folder},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "ok    NVRTC" in report.stdout


def test_a_library_comes_from_the_first_place_and_fits_the_driver(kiln, tmp_path):
    """The files are empty, so the error names the one that was chosen."""
    doctor = lambda: kiln("doctor", status=1, env={"KILN_LIBRARY_DIR": str(tmp_path)}).stdout
    (tmp_path / "libnvrtc.so.12").touch()
    assert f"{tmp_path}/libnvrtc.so.12" in doctor()
    (tmp_path / "libnvrtc.so.13").touch()
    for version in 12, 13:
        source = f"int cuDriverGetVersion(int* version) {{ *version = {version}000; return 0; }}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        assert f"{tmp_path}/libnvrtc.so.{version}" in doctor()
