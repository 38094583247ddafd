"""What shows only on a GPU. The tests of compiled code also run on the emulated one."""

import io
import os
import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torch_kiln
from comparing import Function, assert_same
from torch_kiln import Input

from .models import ROWS, Accumulator, classifier, deep, partly_compiled, saved

EMULATED = "KILN_EMULATOR_COMPILE" in os.environ
__test__ = EMULATED or torch.cuda.is_available()
pytestmark = pytest.mark.cuda
real = pytest.mark.skipif(EMULATED, reason="PyTorch sees no emulated GPU")
emulated = pytest.mark.skipif(not EMULATED, reason="it needs other cards")


@pytest.mark.parametrize("is_offline", [False, True], ids=["tuned", "offline"])
def test_code_in_a_file_needs_no_compiler(is_offline, kiln, tmp_path):
    arch = "sm_{}{}".format(*(8, 0) if EMULATED else torch.cuda.get_device_capability())
    if is_offline and "KILN_STAND_IN" in os.environ:
        pytest.skip("a stand-in runs no other GPU's cubins")
    model, x = classifier().half(), torch.randn(9, 8).half()
    spec = Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(16, 8), dtype=torch.half)
    compiled = torch_kiln.compile(
        model, inputs=[spec], device="cpu" if is_offline or EMULATED else "cuda"
    )
    if EMULATED and is_offline:
        compiled = torch_kiln.load(io.BytesIO(saved(compiled)), device="cpu")
    torch_kiln.save(compiled, tmp_path / "m.kiln", targets=[arch])
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "libnvrtc.so.13").touch()
    if EMULATED:
        (tmp_path / "libcuda.so.1").symlink_to(Path(os.environ["KILN_LIBRARY_DIR"], "libcuda.so.1"))
    env = {
        "KILN_LIBRARY_DIR": str(tmp_path),
        "KILN_EMULATOR_PROCESSORS": os.environ.get("KILN_EMULATOR_PROCESSORS"),
    }
    for budget in ([], ["--weight-budget=0"]):
        result = kiln("run", "m.kiln", "x.npy", "-o", "y.npy", "--device=cuda", *budget, env=env)
        assert not result.stderr
        assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


@pytest.fixture
def on_card(kiln, tmp_path):
    """Runs m.kiln on an emulated GPU with this many multiprocessors, and gives what it said."""
    (folder := tmp_path / "driver").mkdir()
    (folder / "libcuda.so.1").symlink_to(Path(os.environ["KILN_LIBRARY_DIR"], "libcuda.so.1"))
    (folder / "libnvrtc.so.13").touch()

    def run(processors, has_nvrtc=False, status=0):
        env = {"KILN_EMULATOR_PROCESSORS": str(processors)}
        env |= {} if has_nvrtc else {"KILN_LIBRARY_DIR": str(folder)}
        (tmp_path / "y.npy").unlink(missing_ok=True)
        words = "run", "m.kiln", "x.npy", "-o", "y.npy", "--device=cuda:1"
        return kiln(*words, env=env, status=status).stderr

    return run


def save_for_sm_86(model, x, folder):
    compiled = torch_kiln.compile(model, inputs=[x], device="cpu", optimization_level=0)
    torch_kiln.save(compiled, folder / "m.kiln", targets=["sm_86"])
    np.save(folder / "x.npy", x)


@emulated
def test_code_serves_any_card_of_its_architecture(on_card, tmp_path):
    model = Function(lambda x: nn.functional.layer_norm(x, [1024]).softmax(-1).sum(0))
    save_for_sm_86(model, x := torch.randn(300, 1024), tmp_path)
    for processors, has_nvrtc, note in [
        (84, False, "^$"),
        (20, False, "for a GPU with 84 multiprocessors, and Emulated GPU has 20"),
        (20, True, "was rebuilt"),
    ]:
        assert re.search(note, on_card(processors, has_nvrtc))
        assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


@emulated
def test_blocks_that_wait_for_each_other_must_fit_the_card(on_card, tmp_path):
    model = Function(lambda x, layer: layer(x)[0], layer=nn.GRU(8, 384).half())
    save_for_sm_86(model, x := torch.randn(30, 4, 8).half(), tmp_path)
    blocks = int(re.search(r"needs (\d+) multiprocessors.*NVRTC", on_card(1, status=1))[1])
    on_card(blocks)
    assert_same(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x))


def test_the_self_test_passes_and_names_no_path(kiln):
    report = kiln("doctor", "--self-test", "--seconds=0", timeout=900).stdout
    families = "loops", "flash", "thin", "stem", "depthwise", "recurrence", "scan", "sort", "nms"
    for part in ("kernel", *families, "tiled", "cufft", "tuner"):
        assert f"ok    {part}" in report
    assert "The self-test passed" in report and not re.search(r"[\s'(]/", report)


@emulated
def test_the_self_test_names_a_kernel_that_is_wrong(kiln):
    spoil = "sed -i s/quick_exp2/quick_tanh/ softmax.cuh && " + os.environ["KILN_EMULATOR_COMPILE"]
    env = {"KILN_EMULATOR_COMPILE": spoil}
    report = kiln("doctor", "--self-test", "--seconds=0", env=env, status=1, timeout=900).stdout
    assert "FAIL  causal attention: flash" in report and "ok    scan" in report
    assert "The self-test FAILED" in report


def test_without_code_the_missing_compiler_is_named(kiln, tmp_path):
    (tmp_path / "libnvrtc.so.13").touch()
    if EMULATED:
        (tmp_path / "libcuda.so.1").symlink_to(Path(os.environ["KILN_LIBRARY_DIR"], "libcuda.so.1"))
    bench = "bench", Path(__file__).with_name("format1.kiln"), "--device=cuda", "--seconds=0"
    assert "was rebuilt" in kiln(*bench).stderr
    assert (
        "pip install nvidia-cuda-nvrtc"
        in kiln(*bench, env={"KILN_LIBRARY_DIR": str(tmp_path)}, status=1).stderr
    )


@real
@pytest.mark.parametrize("form", ["compiled", "exported_program", "torchscript", "pickle"])
def test_a_module_moves_between_devices(form):
    model = Accumulator()
    module = partly_compiled(model, "cpu")
    if form == "pickle":
        module = pickle.loads(pickle.dumps(module))
    elif form != "compiled":
        module = torch_kiln.load(io.BytesIO(saved(module, output_format=form)))
        module = module.module() if form == "exported_program" else module
    for device in ("cuda", "cpu", "cuda"):
        x = torch.randn(3, 8)
        y = module.to(device)(x.to(device))
        assert y.device.type == device
        assert_same(y.cpu(), model(x))


@real
def test_a_module_saved_on_the_gpu_loads_on_the_cpu():
    model, x, file = Accumulator(), torch.randn(3, 8), io.BytesIO()
    compiled, expected = partly_compiled(model, "cuda"), model(x)
    torch.save(compiled, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False)(x), expected)
    content = saved(compiled, output_format="torchscript")
    assert_same(torch_kiln.load(io.BytesIO(content), device="cpu")(x), expected)


@real
def test_running_out_of_memory_leaves_the_module_usable():
    spec = Input(min_shape=(2,), opt_shape=(64,), max_shape=(1 << 18,))
    model = Function(lambda x: (x[:, None] * x).cumsum(0).amax(1))
    compiled = torch_kiln.compile(model, inputs=[spec], device="cuda", optimization_level=0)
    x = torch.rand(1 << 18, device="cuda")
    for _ in range(2):
        assert_same(compiled(x[:64]), model(x[:64]))
        with pytest.raises(torch.OutOfMemoryError):
            compiled(x)
    assert_same(compiled(x[:64]), model(x[:64]))


def wide():
    """A call with this many rows, each of which takes 16 KB of scratch."""
    model = nn.Sequential(nn.Linear(8, 4096), nn.GELU(), nn.Linear(4096, 8)).cuda()
    spec = Input(min_shape=(1, 8), opt_shape=(64, 8), max_shape=(1 << 20, 8))
    compiled = torch_kiln.compile(model, inputs=[spec], optimization_level=0)

    @torch.no_grad()
    def call(rows):
        x = torch.randn(rows, 8, device="cuda")
        assert_same(compiled(x)[-4:], model(x[-4:]))

    call(1)
    return call


@real
def test_a_large_call_gives_its_scratch_back():
    call, before = wide(), torch.cuda.memory_allocated()
    for rows in 50_000, 50_000, 1, 50_000, 30_000:
        call(rows)
        assert torch.cuda.memory_allocated() - before < 1 << 20


@real
def test_threads_that_have_ended_keep_little_scratch():
    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            call(1000)

    call, before = wide(), torch.cuda.memory_allocated()
    for _ in range(40):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() - before <= 65 << 20


@real
@torch.no_grad()
def test_per_thread_streams_do_not_share_scratch():
    model = deep(1024, 8).cuda()
    inputs = torch.randn(4, 256, 1024, device="cuda")
    compiled = torch_kiln.compile(model, inputs=[inputs[0]], optimization_level=0)
    expected, results = [model(x) for x in inputs], {}
    torch.cuda.synchronize()

    def work(k):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):  # cudaStreamPerThread
            results[k] = [compiled(inputs[k]) for _ in range(30)]
            torch.cuda.current_stream().synchronize()

    threads = [threading.Thread(target=work, args=(k,)) for k in range(len(inputs))]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for k, y in enumerate(expected):
        assert_same(results[k], [y] * 30)


@real
def test_big_models_keep_the_gpu_small():
    model, x = deep(1024, 16), torch.randn(4, 1024)
    expected, x, weights = model(x), x.cuda(), 16 * 4 << 20
    settings = {"inputs": [x], "device": "cuda", "optimization_level": 0}
    start = torch.cuda.memory_allocated()
    streamed = torch_kiln.compile(model, enable_weight_streaming=True, **settings)
    torch_kiln.runtime.weight_streaming(streamed).device_budget = weights // 4
    graph, outputs = torch.cuda.CUDAGraph(), [streamed(x) for _ in range(3)]
    # Two staging areas of an eighth each, with a quarter more for growth.
    assert torch.cuda.memory_allocated() - start < weights * 0.6
    with torch.cuda.graph(graph):
        outputs.append(streamed(x))
    graph.replay()
    assert_same([y.cpu() for y in outputs], [expected] * 4)

    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))).cuda()
    expected, start = model(x), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    offloaded = torch_kiln.compile(model, offload_module_to_cpu=True, **settings)
    assert torch.cuda.max_memory_allocated() - start < weights / 2
    assert all(w.is_cpu for w in model.parameters())
    assert_same(offloaded(x), expected)


@real
def test_a_loaded_engine_has_the_tactics_that_it_was_tuned_to(tmp_path, caplog):
    compiled = torch_kiln.compile(classifier(), inputs=[ROWS], device="cuda")
    loaded = torch_kiln.load(io.BytesIO(saved(compiled)), engine_cache_dir=tmp_path)
    assert loaded.engines()[0].engine.describe() == compiled.engines()[0].engine.describe()
    assert not os.listdir(tmp_path) and "rebuilt" not in caplog.text
