"""A slice of the sweep of small, odd problems, and its workers. Without a GPU it is emulated."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from ir_cases import EMULATED, HAS_GPU, on_gpu
from sweep import workers

SLICE = "--jobs=1", "--seconds=3000", "--patience=600", "--kernels=1", "--problems=24"


def test_a_worker_that_fails_is_reported_and_replaced():
    who, die = "__import__('os').getpid()", "__import__('os')._exit(7)"
    batches = iter([[who, who, die, who], ["1 / 0", who]])
    _, processes, errors = zip(*workers.in_workers(int, eval, batches, 1, 600))
    died, raised = "the worker died with the exit code 7", "ZeroDivisionError: division by zero"
    assert errors == (None, None, died, None, raised, None)
    assert processes[0] == processes[1] and len(set(processes) - {None}) == 3


def test_a_worker_that_hangs_is_reported():
    done = workers.in_workers(int, time.sleep, iter([[600]]), 1, 0.1)
    assert list(done) == [(600, None, "no answer came in 0.1 s")]


if not HAS_GPU:

    @pytest.mark.parametrize("gpu", [[], ["--hopper"]], ids=["portable", "hopper"])
    def test_slice_on_the_emulator(on_emulator, gpu):
        on_emulator(*gpu, "sweep", *SLICE)

elif not EMULATED:

    @on_gpu
    def test_slice():
        subprocess.run([sys.executable, Path(__file__).with_name("sweep"), *SLICE], check=True)
