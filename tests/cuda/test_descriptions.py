"""A GPU is a description: what kernels, cost models, the tuner and files make of each."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ir_cases import EMULATED, HAS_GPU, IS_HOPPER, Case, among, on_gpu
from problems import conv, matmul, recurrence, weight_only

from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

TARGETS = {each["arch"]: each for each in _core.targets()}
LIBRARIES = "cublaslt", "cudnn"
SIDE = 32768


def estimates(case, arch):
    return dict(_core.tactics_for(case.graph(), arch, library_dirs())[-1])


def in_process(function, **env):
    """Gives what a function of this module prints, in a process that meets its GPUs anew."""
    script = f"import test_descriptions; test_descriptions.{function}"
    if EMULATED:
        script = f"import emulation; emulation.emulate(); {script}"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | env
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)


def pointwise():
    g = Case()
    return g.output(g.map("neg", g.input("f32", [1 << 28])))


def large_matmul():
    g = Case()
    return g.output(g.matmul(*(g.input("f16", [1, SIDE, SIDE]) for _ in range(2))))


def chain():
    g = Case()
    x = g.input("f16", [1, 40, 64])
    for columns in 128, 72, 64:
        y = g.matmul(x, g.weight("f16", [1, columns, x.shape[2]], among([-1, 1] + [0] * 30)))
        x = g.cast(g.map("min", y, g.constant(2, y)), "f16")
    return g.output(x)


def tuned(case, **options):
    """For each step, the microseconds of each tactic that the tuner timed."""
    notes = case.check(optimization_level=3, **options).code().notes["tactics.txt"]
    timed = (re.findall(r"^(.+)\testimate .+\talone (\S+)", x, re.M) for x in notes.split(" = "))
    return [{name: float(time) for name, time in step} for step in timed if step]


if not EMULATED:

    @pytest.mark.parametrize("arch", TARGETS)
    def test_a_large_loop_takes_as_long_as_the_memory_needs(arch):
        least = 2 * 4 * 2**28 / TARGETS[arch]["bandwidth"]
        assert 1.1 < min(estimates(pointwise(), arch).values()) / least < 1.6

    @pytest.mark.parametrize("arch", TARGETS)
    def test_a_large_matmul_takes_as_long_as_the_tensor_cores_need(arch):
        gpu = TARGETS[arch]
        least = SIDE**3 / (gpu["tensor_rate"] * gpu["multiprocessors"] * gpu["clock"])
        assert 0.9 < min(estimates(large_matmul(), arch).values()) / least < 2

    def test_the_rates_are_an_h100s():
        estimator = _core.Estimator(pointwise().graph(), "sm_90a", 132)
        usual, launch = (_core.cost_rates()[f"loops_{x}"][0] for x in ("bandwidth", "launch"))
        expected = 1.02 * (launch + 2 * 4 * 2**28 / usual)
        assert min(estimator.estimates(0, {}).values()) == pytest.approx(expected)

    @pytest.mark.parametrize(
        ("feature", "build", "word"),
        [
            ("TMA", lambda: weight_only("f16", 1, 2048, 2048, "i8"), "paced"),
            ("clusters", lambda: recurrence("lstm", "f16", 99, 8, 1, 256), "cluster"),
        ],
    )
    def test_a_gpu_gets_the_kernels_for_what_it_has(feature, build, word):
        case = build()
        offered = {arch for arch in TARGETS if any(word in x for x in estimates(case, arch))}
        assert offered == {arch for arch, gpu in TARGETS.items() if feature in gpu["features"]}
        assert {"sm_90a", "sm_120"} <= offered and "sm_89" not in offered

    def test_level_0_leaves_large_matmuls_to_a_library_that_has_faster_instructions():
        kernels = _core.compile_for(large_matmul().graph(), "sm_100", library_dirs())
        assert kernels[-1]["name"].startswith("cublaslt")


if HAS_GPU:

    @on_gpu
    def test_a_stand_in_uses_no_library_and_keeps_to_its_limits():
        count = _core.describe_gpu(0, library_dirs())["multiprocessors"]
        gpu, names = json.loads(in_process("print_description()", KILN_STAND_IN="sm_75"))
        assert (gpu["arch"], gpu["shared_bytes"], gpu["threads"]) == ("sm_75", 64 << 10, 1024)
        assert gpu["multiprocessors"] == count
        assert names and not any(x.startswith((*LIBRARIES, "wgmma")) for x in names)

    @on_gpu
    @pytest.mark.skipif("KILN_STAND_IN" in os.environ, reason="a stand-in uses no library")
    @pytest.mark.parametrize(
        "build",
        [
            lambda: matmul("f16", 1, 40, 72, 2048, 1),
            lambda: conv("f16", [1, 9, 9, 64], [64, 3, 3, 64], padding=1),
        ],
        ids=LIBRARIES,
    )
    def test_the_libraries_compete_unless_the_gpu_has_been_measured(build):
        names = [name for step in tuned(build()) for name in step]
        assert any(name.startswith(LIBRARIES) for name in names) != IS_HOPPER
        assert not all(name.startswith(LIBRARIES) for name in names)

    def print_description():
        steps = _core.tactics_for(matmul("f16", 1, 97, 76, 200, 1).graph(), None, library_dirs())
        gpu = _core.describe_gpu(0, library_dirs())
        print(json.dumps([gpu, [name for name, _ in steps[-1]]]))


if EMULATED:

    def test_figures_come_from_the_driver_or_else_from_a_typical_card():
        silent, told = (_core.describe_gpu(k, library_dirs()) for k in (0, 1))
        figures = lambda gpu: [gpu[key] for key in ("l2_bytes", "bandwidth", "clock")]
        assert figures(silent) == figures(TARGETS[silent["arch"]])
        assert figures(told) == [3 << 20, 360_000, 1777]

    def test_the_tuner_measures_fractions_of_a_coarse_tick(monkeypatch):
        times = []
        for tick in "1", "1024":
            monkeypatch.setenv("KILN_EMULATOR_TICK", tick)
            times.append(tuned(matmul("f16", 1, 40, 24, 64, 0), family="tiled"))
        assert times[1] == [pytest.approx(step, abs=0.15) for step in times[0]]
        # No whole number of ticks would have been as near.
        assert times[0] and all(0.2 < x % 1.024 < 0.8 for x in times[0][0].values())

    @pytest.mark.parametrize("family", ["loops", "cublaslt"])
    def test_a_driver_before_cuda_12_3_runs_graphs(family, monkeypatch):
        monkeypatch.setenv("KILN_EMULATOR_DRIVER", "12000")
        chain().check({}, {}, family=family)

elif not HAS_GPU:

    @pytest.mark.parametrize("gpu", [[], ["--hopper"]], ids=["portable", "hopper"])
    def test_on_the_emulator(on_emulator, gpu):
        on_emulator(*gpu, __file__)

    def test_files_and_the_self_test_on_the_emulator(on_emulator):
        on_emulator(Path(__file__).parents[1] / "runtime/test_gpu.py")

    def test_sm_120_on_the_emulator(on_emulator):
        sweep = "sweep", "--jobs=1", "--seconds=3000", "--patience=600", "--kernels=1"
        on_emulator("--hopper", *sweep, "--problems=8", "--seed=1", KILN_STAND_IN="sm_120")
