"""The tool that fits the cost models' rates."""

import math
import random

import pytest
from ir_cases import DEVICE, EMULATED, HAS_GPU, on_gpu

from benchmarks.fit_costs import fitting, measuring, problems
from benchmarks.fit_costs.__main__ import main
from benchmarks.fit_costs.samples import Gpu, Measurements, Sample, kernel_of
from torch_kiln import _core

H100 = Gpu("H100", "sm_90a", 132)
FEW = [
    problems.mlp(1, 2048, 8192),
    problems.mlp(512, 768, 3072),
    problems.bottleneck("f16", 32, 56, 256, 64),
    problems.attention(1, 32, 8, 1, 1024, 64),
    problems.attention(2, 5, 5, 1024, 1024, 64),
]
CHANGED = {
    "thin_bandwidth": 2e6,
    "wgmma_latency": 2000,
    "wgmma_bandwidth": 2.2e6,
    "tiled_tensor_cores": 1500,
    "flash_softmax": 1.5,
    "wgmma_flash_step": 120,
}


def made_up(rates, noise=0.0):
    """The times of a GPU that has these rates."""
    rng, samples = random.Random(0), []
    for problem in FEW:
        estimator = H100.estimator(problem.graph())
        for step in (1, 2):
            times = estimator.estimates(step, rates)
            for names in measuring.draw_tactics(times, rng):
                for name in names[:12]:
                    time = times[name] * math.exp(rng.gauss(0, noise))
                    samples.append(Sample(problem.name, step, name, time))
    return Measurements(H100, {p.name: p.graph() for p in FEW}, samples)


def test_changed_rates_are_recovered_and_others_stay():
    others = "thin_launch", "wgmma_l2_reads", "flash_step"
    expected = {name: fitting.usual_rates()[name] for name in others} | CHANGED
    pattern = f"^({'|'.join(expected)}|sort_launch)$"
    fitted = fitting.fit(fitting.Model(made_up(CHANGED)), pattern, prior=0)
    assert fitted == pytest.approx(expected, rel=1e-3)  # No sample depends on sort_launch.


def test_noise_and_a_disturbed_time_do_little_harm():
    measured = made_up(CHANGED, noise=0.02)
    first = measured.samples[0]
    measured.samples.append(Sample(first.problem, first.step, first.tactic, 1e4))
    fitted = fitting.fit(fitting.Model(measured), f"^({'|'.join(CHANGED)})$")
    assert fitted == pytest.approx(CHANGED, rel=0.15)


def test_the_command_prints_rates_and_errors(tmp_path, capsys):
    measured = made_up({"flash_launch": 2})
    measured.samples.append(Sample(FEW[0].name, 1, "thin of another release", 3))
    measured.save(tmp_path / "times.json")
    main(["fit", str(tmp_path / "times.json"), "--rates", "^flash_launch", "--prior", "0"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["flash_launch", "1", "2", "+100%", "us"] in rows
    (flash,) = (row for row in rows if row[:1] == ["flash"] and len(row) == 4)
    assert flash[2] != "0.0%" and flash[3] == "0.0%"
    assert rows[1][:2] == ["1", "more"]


def test_bad_input_is_refused(tmp_path):
    mine, theirs, other = (tmp_path / name for name in ("mine", "theirs", "other"))
    made_up({}).save(mine)
    Measurements(Gpu("A100", "sm_80", 108), {}, []).save(theirs)
    other.write_text("{}")
    for arguments, message in [
        ([mine, theirs], "from both"),
        ([theirs], "no time"),
        ([other], "is not a file of"),
        ([mine, "--rates", "none such"], "no rate matches"),
    ]:
        with pytest.raises(ValueError, match=message):
            main(["fit", *map(str, arguments)])
    estimator = H100.estimator(FEW[0].graph())
    with pytest.raises(_core.InputError, match="no rate 'speed'"):
        estimator.estimates(0, {"speed": 1})
    with pytest.raises(_core.InputError, match="no step"):
        estimator.estimates(estimator.steps(), {})


def test_the_standard_problems_reach_the_kernels_that_compete():
    rng, kernels = random.Random(0), set()
    for problem in problems.standard():
        estimator = H100.estimator(problem.graph())
        for step in range(1, min(estimator.steps() - 1, 4)):
            drawn = measuring.draw_tactics(estimator.estimates(step, {}), rng)
            kernels |= {kernel_of(names[0]) for names in drawn}
    assert kernels >= {
        *("loops", "tiled", "thin", "stem", "flash", "flash wgmma", "flash persistent"),
        *("wgmma", "wgmma halo", "wgmma march", "wgmma decoding", "cublaslt", "cudnn"),
    }


if HAS_GPU:

    @on_gpu
    def test_times_are_measured_and_fitted(tmp_path, capsys):
        if EMULATED:
            gpu = measuring.described_gpu("the emulator", 0)
        else:
            gpu = measuring.current_gpu()
        small = [problems.mlp(2, 64, 128, "int4"), problems.attention(1, 1, 1, 3, 20, 16)]
        tactics = r"thin 2x64 split 1, 1 stages; release 0|flash 2x16 rows, 1x16 keys; release 0"
        measured = measuring.measure(small, gpu, DEVICE, 600, tactics)
        assert {kernel_of(sample.tactic) for sample in measured.samples} == {"thin", "flash"}
        assert all(sample.microseconds > 0 for sample in measured.samples)
        measured.save(tmp_path / "times.json")
        main(["fit", str(tmp_path / "times.json"), "--rates", "launch"])
        assert "thin_launch" in capsys.readouterr().out

else:

    @pytest.mark.slow
    def test_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__, "-k", "measured")
