"""A pytest plugin: engines that are asked of the host target are built for the emulated GPU."""

import functools
import os
import random

from torch_kiln import _core

real_engine = _core.Engine
HOPPER = "KILN_EMULATOR_HOPPER" in os.environ


def pytest_addoption(parser):
    parser.addoption("--tactic-seed", type=int, help="gives each step one of its tactics at random")


def pytest_configure(config):
    # Small tensors fill four multiprocessors as large ones do a real GPU. Hopper's tests, though,
    # name tactics that only a real GPU gets.
    os.environ.setdefault("KILN_EMULATOR_PROCESSORS", "132" if HOPPER else "4")


def emulated_engine(seed, graph, *, target="host", oracle=False, optimization_level=0, **options):
    if oracle:
        return real_engine(graph, oracle=True)
    if seed is not None and not options.get("tactics") and not options.get("arch"):
        rng = random.Random(f"{seed} {graph.text(origins=False)}")
        steps = _core.tactics_for(graph, None, [])
        options["tactics"] = [rng.choice(tactics)[0] for tactics in steps if tactics]
    # Tuning would run each step many times, so it is left to tests that name the cuda target.
    level = optimization_level if target == "cuda" else 0
    return real_engine(graph, target="cuda", host_memory=True, optimization_level=level, **options)


def emulate(seed=None):
    _core.Engine = functools.partial(emulated_engine, seed)


def pytest_collection_finish(session):
    emulate(session.config.getoption("tactic_seed"))
