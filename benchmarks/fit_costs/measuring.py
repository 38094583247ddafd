"""Forces tactics on problems, one at a time, and times their steps."""

import collections
import itertools
import os
import random
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.fit_costs.problems import Problem
from benchmarks.fit_costs.samples import Gpu, Measurements, Sample, kernel_of
from torch_kiln import _core

# A model has to be right about the tactics that might be chosen. So tactics are drawn from those
# that are estimated to be within these factors of their own kernel's best, and of the step's best.
_NEAR_OWN_BEST, _NEAR_BEST = 2, 8
_RUNS = 7


def described_gpu(name: str, device: int) -> Gpu:
    figures = _core.describe_gpu(device, _core.library_folders(sys.path))
    return Gpu(name, figures["arch"], figures["multiprocessors"], figures["bandwidth"])


def current_gpu() -> Gpu:
    return described_gpu(torch.cuda.get_device_name(), torch.cuda.current_device())


def in_turns(lists):
    """The first of each list, then the second of each, and so on."""
    return [x for turn in itertools.zip_longest(*lists) for x in turn if x is not None]


def draw_tactics(estimates: dict[str, float], rng: random.Random) -> list[list[str]]:
    """For each kernel of a step, its best tactic and then the others in a random order."""
    by_kernel = collections.defaultdict(list)
    for name in sorted(estimates, key=estimates.get):
        by_kernel[kernel_of(name)].append(name)
    lists, least = [], min(estimates.values())
    for names in by_kernel.values():
        limit = min(_NEAR_OWN_BEST * estimates[names[0]], _NEAR_BEST * least)
        if near := [name for name in names if estimates[name] <= limit]:
            lists.append([near[0], *rng.sample(near[1:], len(near) - 1)])
    return lists


class Bench:
    """A problem, with its tensors on the device."""

    def __init__(self, problem: Problem, gpu: Gpu, device: str, cache: str) -> None:
        self.problem, self.cache = problem, cache
        self.inputs = [x.random(device) for x in problem.inputs]
        self.weights = [x.random(device) for x in problem.weights]
        estimator = gpu.estimator(problem.graph())
        # The first step overlaps with no kernel before it, and the last with none after it.
        inner = range(1, estimator.steps() - 1)
        # Steps with the same estimates are the same layer, and make one sample.
        layers = collections.defaultdict(list)
        for step in inner:
            layers[tuple(estimator.estimates(step, {}).items())].append(step)
        self.layers = [(dict(estimates), steps) for estimates, steps in layers.items()]

    def tactics(self, pattern: str, rng: random.Random) -> list[str]:
        lists = [names for each, _ in self.layers for names in draw_tactics(each, rng)]
        rng.shuffle(lists)
        return [name for name in dict.fromkeys(in_turns(lists)) if re.search(pattern, name)]

    def build(self, tactic: str) -> _core.Engine | None:
        """The steps that lack the tactic take the cost model's choice."""
        try:
            return _core.Engine(
                _core.parse(self.problem.graph()),
                target="cuda",
                device=self.inputs[0].device.index or 0,
                optimization_level=0,
                tactics=[tactic],
                cache_dir=self.cache,
                library_dirs=_core.library_folders(sys.path),
            )
        except _core.Unsupported:  # A library has declined the work.
            return None

    def time(self, engine: _core.Engine, tactic: str) -> list[Sample]:
        engine.load(self.weights, True)
        engine.profile(*self.inputs)  # Warms the caches.
        runs = [engine.profile(*self.inputs) for _ in range(_RUNS)]
        samples = []
        for _, steps in self.layers:
            if own := [step for step in steps if runs[0][step]["tactic"] == tactic]:
                times = [run[step]["microseconds"] for run in runs for step in own]
                samples.append(Sample(self.problem.name, own[0], tactic, statistics.median(times)))
        return samples


def measure(
    problems: list[Problem], gpu: Gpu, device: str, seconds: float, tactics: str = "", seed: int = 0
) -> Measurements:
    """Times the tactics that match the expression `tactics`, until `seconds` have passed.

    The problems take turns, so that each has its share however short the time is.
    """
    end = time.monotonic() + seconds
    rng, cores = random.Random(seed), os.cpu_count() or 1
    measured = Measurements(gpu, {p.name: p.graph() for p in problems}, [])
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(cores) as pool:
        benches = [Bench(problem, gpu, device, cache) for problem in problems]
        trials = in_turns([[(b, name) for name in b.tactics(tactics, rng)] for b in benches])
        for first in range(0, len(trials), cores):
            batch = trials[first : first + cores]
            # Compiling takes most of the time, so all cores do it. Nothing is timed meanwhile.
            engines = list(pool.map(lambda trial: trial[0].build(trial[1]), batch))
            for (bench, tactic), engine in zip(batch, engines, strict=True):
                measured.samples += bench.time(engine, tactic) if engine else []
            if time.monotonic() > end:
                break
    return measured
