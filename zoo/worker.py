"""Measures one model, in a process of its own.

Builds share a lock. Timing takes it alone, so it happens once the builds under way are done.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import logging
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # noqa: F401 - Imported once, by the process that the workers are forked from.

from benchmarks.timing import call_time

from . import diffusion, frames, transformer, vision
from .check import TYPICAL, Subject

RECIPES = frames.RECIPES | diffusion.RECIPES | transformer.RECIPES | vision.RECIPES


def work(name: str, folder: Path, options: Any, parent: Connection) -> None:
    """Sends `parent` its result when the checks are over, and then again with the times."""
    warnings.simplefilter("ignore")
    logging.getLogger("transformers").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    result: dict[str, Any] = {}
    try:
        with _locked(folder, fcntl.LOCK_SH), _limited(options.timeout):
            subject = Subject(RECIPES[name], options.device, options.level)
            result = subject.check() | subject.check_points() | subject.check_refit()
            result |= {
                "ranges": subject.case.ranges,
                "dtype": str(subject.dtype).removeprefix("torch."),
                "build_seconds": subject.build_seconds,
                "device": "the host target",
            }
            if options.device == "cuda":
                result["device"] = torch.cuda.get_device_name()
                torch.cuda.empty_cache()
    except Exception as error:
        result = {"failure": f"{type(error).__name__}: {error}", "log": traceback.format_exc()}
    parent.send(result)
    if options.device == "cuda" and options.timing and "failure" not in result:
        with _locked(folder, fcntl.LOCK_EX), _limited(options.timeout):
            result |= _times(subject)
    parent.send(result)


def _times(subject: Subject) -> dict[str, Any]:
    args = subject.arguments(TYPICAL)
    return {
        "eager_us": call_time(lambda: subject.eager(*args), "cuda"),
        "kiln_us": call_time(lambda: subject.compiled(*args), "cuda"),
    }


@contextlib.contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    with (folder / "lock").open("w") as file:
        fcntl.flock(file, kind)
        yield


@contextlib.contextmanager
def _limited(seconds: float) -> Iterator[None]:
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
