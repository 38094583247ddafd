"""Fits the cost models' rates again, in two steps. Only the first needs a GPU.

    python -m benchmarks.fit_costs measure times.json
    python -m benchmarks.fit_costs fit times.json

`fit` prints the old and new rates, and each model's error with both. It changes no file: copy the
values that you want into src/cuda/rate_table.h.
"""

import argparse
import re
import sys
from pathlib import Path

import torch

from benchmarks.fit_costs import fitting, measuring, problems, report
from benchmarks.fit_costs.samples import Measurements


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "python -m benchmarks.fit_costs",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = top.add_subparsers(dest="command", required=True)
    measure = commands.add_parser("measure", help="time tactics on the GPU")
    measure.add_argument("file", type=Path)
    measure.add_argument("--seconds", type=float, default=45, help="start no more work after this")
    measure.add_argument("--problems", default="", help="only those that match this expression")
    measure.add_argument("--tactics", default="", help="only those that match this expression")
    measure.add_argument("--seed", type=int, default=0, help="another draws other tactics")
    fit = commands.add_parser("fit", help="fit the rates to times from one model of GPU")
    fit.add_argument("files", type=Path, nargs="+")
    fit.add_argument("--rates", default="", help="only those that match this expression")
    fit.add_argument(
        "--prior", type=float, default=fitting.PRIOR, help="how firmly rates keep their old values"
    )
    return top


def main(arguments: list[str]) -> None:
    options = parser().parse_args(arguments)
    if options.command == "measure":
        chosen = [p for p in problems.standard() if re.search(options.problems, p.name)]
        if not chosen:
            raise ValueError(f"no problem matches '{options.problems}'")
        if not torch.cuda.is_available():
            raise ValueError("measuring needs a GPU, and PyTorch finds none")
        measured = measuring.measure(
            chosen, measuring.current_gpu(), "cuda", options.seconds, options.tactics, options.seed
        )
        measured.save(options.file)
        print(f"{len(measured.samples)} times from {measured.gpu.name} are in {options.file}")
    else:
        model = fitting.Model(Measurements.load(options.files))
        print(report.describe(model, fitting.fit(model, options.rates, options.prior)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, ValueError, re.error) as error:
        sys.exit(f"fit_costs: {error}")
