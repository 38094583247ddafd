"""The text that `fit_costs fit` prints."""

import collections
import statistics

import torch

from benchmarks.fit_costs.fitting import Model, Rates
from benchmarks.fit_costs.samples import kernel_of
from torch_kiln import _core


def typical_error(errors: torch.Tensor) -> float:
    """The root mean square, as a share of the time."""
    return float(errors.square().mean().sqrt().expm1())


def ranking_loss(model: Model, errors: torch.Tensor) -> float:
    """How much slower the tactic that is estimated best is than the fastest, over all steps."""
    estimates = errors.exp() * model.times
    ratios = [
        float(model.times[rows][estimates[rows].argmin()] / model.times[rows].min())
        for rows in model.rows.values()
    ]
    return statistics.geometric_mean(ratios) - 1


def describe(model: Model, fitted: Rates) -> str:
    usual = _core.cost_rates()
    lines = [f"{len(model.samples)} times from {model.gpu.name}."]
    if model.skipped:
        lines.append(f"{model.skipped} more are 0, or of tactics that are no longer proposed.")
    lines += ["", f"{'rate':28}{'old':>10}{'new':>10}{'change':>9}  unit"]
    for name, new in fitted.items():
        old, unit = usual[name]
        lines.append(f"{name:28}{old:10.4g}{new:10.3g}{new / old - 1:+9.0%}  {unit}")
    lines.append(f"{len(usual) - len(fitted)} rates were not asked for, or affect no sample.")

    before, after = model.errors({}), model.errors(fitted)
    by_kernel = collections.defaultdict(list)
    for row, sample in enumerate(model.samples):
        by_kernel[kernel_of(sample.tactic)].append(row)
    lines += ["", f"{'kernel':28}{'times':>10}{'old error':>11}{'new error':>11}"]
    for kernel, rows in [*sorted(by_kernel.items()), ("all", list(range(len(before))))]:
        old, new = typical_error(before[rows]), typical_error(after[rows])
        lines.append(f"{kernel:28}{len(rows):10}{old:11.1%}{new:11.1%}")
    lines += [
        "",
        f"A step's first choice was {ranking_loss(model, before):.1%} slower than its fastest "
        f"tactic, and would be {ranking_loss(model, after):.1%} slower.",
        "These errors are of the times that were fitted. Other problems will have larger ones.",
    ]
    return "\n".join(lines)
