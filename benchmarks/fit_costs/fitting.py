"""Fits rates to measured times, by asking the cost models themselves for their estimates.

The unknowns are the logarithms of the factors by which the rates change, so that rates stay
positive and their units do not matter. The errors are the logarithms of estimate over time.
"""

import collections
import math
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.fit_costs.samples import Measurements
from torch_kiln import _core

Rates = dict[str, float]
Step = tuple[str, int]  # A problem, and the number of a step in it.

# Several rates can explain the same times. So changing a rate by a factor costs as much as one
# sample that is off by that factor to this power.
PRIOR = 0.2
# Larger errors count linearly (Huber's loss), so that a disturbed measurement does little harm.
_OUTLIER = 0.2
_NUDGE = 1e-4
_LARGEST_MOVE = 0.5
_MOST_ROUNDS = 20


def usual_rates() -> Rates:
    return {name: value for name, (value, _) in _core.cost_rates().items()}


class Model:
    """The estimates of a file's samples, as a function of the rates."""

    def __init__(self, measured: Measurements) -> None:
        self.gpu = measured.gpu
        self._estimators = {name: self.gpu.estimator(g) for name, g in measured.graphs.items()}
        steps = {(s.problem, s.step) for s in measured.samples}
        proposed = {step: self._estimates(step, {}) for step in steps}
        self.samples = [
            s
            for s in measured.samples
            if s.microseconds > 0 and s.tactic in proposed[s.problem, s.step]
        ]
        # The file may be older than a change to the tactics.
        self.skipped = len(measured.samples) - len(self.samples)
        if not self.samples:
            raise ValueError("there is no time of a tactic that this build of Kiln proposes")
        self.times = torch.tensor([s.microseconds for s in self.samples], dtype=torch.float64)
        self.rows: dict[Step, list[int]] = collections.defaultdict(list)
        for row, sample in enumerate(self.samples):
            self.rows[sample.problem, sample.step].append(row)

    def _estimates(self, step: Step, rates: Rates) -> dict[str, float]:
        problem, number = step
        return self._estimators[problem].estimates(number, rates)

    def errors(self, rates: Rates, steps: Collection[Step] | None = None) -> torch.Tensor:
        """For each sample. It is 0 for those that are not of `steps`, if those are given."""
        estimates = self.times.tolist()
        for step in self.rows if steps is None else steps:
            by_tactic = self._estimates(step, rates)
            for row in self.rows[step]:
                estimates[row] = by_tactic[self.samples[row].tactic]
        return (torch.tensor(estimates, dtype=torch.float64) / self.times).log()

    def slopes(self, rates: Rates, reach: dict[str, list[Step]]) -> torch.Tensor:
        """The Jacobian, with a column for each rate of `reach`, which affects only those steps."""
        errors = self.errors(rates)

        def column(name: str) -> torch.Tensor:
            nudged = self.errors(rates | {name: rates[name] * math.exp(_NUDGE)}, reach[name])
            rows = [row for step in reach[name] for row in self.rows[step]]
            slope = torch.zeros_like(errors)
            slope[rows] = (nudged - errors)[rows] / _NUDGE
            return slope

        with ThreadPoolExecutor() as pool:
            return torch.stack(list(pool.map(column, reach)), 1)


def _reach(model: Model, names: list[str]) -> dict[str, list[Step]]:
    """The steps whose samples each rate affects. A rate that affects none is left out."""
    slopes = model.slopes(usual_rates(), dict.fromkeys(names, list(model.rows)))
    reach = {
        name: [step for step, rows in model.rows.items() if column[rows].any()]
        for name, column in zip(names, slopes.T, strict=True)
    }
    return {name: steps for name, steps in reach.items() if steps}


def fit(model: Model, pattern: str = "", prior: float = PRIOR) -> Rates:
    """New values for the rates that match the expression and that the samples depend on.

    This is the Levenberg-Marquardt method.
    """
    usual = usual_rates()
    names = [name for name in usual if re.search(pattern, name)]
    if not names:
        raise ValueError(f"no rate matches '{pattern}'")
    if not (reach := _reach(model, names)):
        return {}

    def rates_at(moves: torch.Tensor) -> Rates:
        return {name: usual[name] * x for name, x in zip(reach, moves.exp().tolist(), strict=True)}

    def loss_at(moves: torch.Tensor) -> tuple[float, torch.Tensor]:
        errors = model.errors(rates_at(moves))
        huber = torch.nn.functional.huber_loss(errors, 0 * errors, reduction="sum", delta=_OUTLIER)
        return float(huber + (prior * moves).square().sum() / 2), errors

    moves, damping = torch.zeros(len(reach), dtype=torch.float64), 1e-2
    identity = torch.eye(len(reach), dtype=torch.float64)
    loss, errors = loss_at(moves)
    for _ in range(_MOST_ROUNDS):
        slopes = model.slopes(rates_at(moves), reach)
        weighted = slopes.T * (_OUTLIER / errors.abs()).clamp(max=1)
        curvature = weighted @ slopes + prior**2 * identity
        gradient = weighted @ errors + prior**2 * moves
        for _ in range(10):
            step = torch.linalg.solve(curvature + damping * identity, -gradient)
            trial = moves + step.clamp(-_LARGEST_MOVE, _LARGEST_MOVE)
            trial_loss, trial_errors = loss_at(trial)
            if trial_loss < loss:
                break
            damping *= 5
        else:
            break
        has_settled = trial_loss > 0.999 * loss
        moves, loss, errors, damping = trial, trial_loss, trial_errors, damping / 5
        if has_settled:
            break
    return rates_at(moves)
