"""A short run of the fuzzer. `python tests/ops fuzz` is the long one."""

import pytest

from . import entry_points, workflows
from .fuzzing import assert_matches, fuzz, shrink
from .programs import generate


def test_random_graphs_match_eager():
    tally = fuzz(range(60), "cpu")
    assert not tally.failures, "\n\n".join(f"{p}\n# {why}" for p, why in tally.failures)
    assert tally.counts["graphs"] >= 55


def test_random_graphs_with_sizes_from_data_match_eager():
    tally = fuzz(range(30), "cpu", from_data=True)
    assert not tally.failures, "\n\n".join(f"{p}\n# {why}" for p, why in tally.failures)
    assert tally.counts["graphs"] >= 20


def test_random_graphs_match_eager_when_some_ops_fall_back():
    tally = fuzz(range(20), "cpu", falls_back=True)
    assert not tally.failures, "\n\n".join(f"{p}\n# {why}" for p, why in tally.failures)
    assert tally.counts["graphs"] >= 18


def test_a_result_may_be_nearer_to_float64_than_eager_is_but_not_far_from_both():
    program = generate(3228)  # Its last result is 0, for which eager gives up to 0.117.
    assert not fuzz([program.seed], "cpu").failures
    *others, last = program(*(given := program.tensors(0, "cpu")))
    assert_matches(program, 0, "cpu", [*others, 0 * last, *given])
    with pytest.raises(AssertionError):
        assert_matches(program, 0, "cpu", [*others, 0 * last - 0.2, *given])


def test_shrinking_keeps_only_what_fails():
    def fails(program):
        return any(".softmax(" in expression for _, expression in program.lines)

    program = next(p for p in map(generate, range(200)) if fails(p) and len(p.lines) > 8)
    small = shrink(program, fails)
    assert (len(small.lines), len(small.outputs), len(small.calls)) == (1, 1, 1)


def test_random_workflows_match_eager(device):
    tally = workflows.fuzz(range(21), device)
    assert not tally.failures, "\n\n".join(f"{p}\n# {why}" for p, why in tally.failures)
    assert tally.counts["sequences"] == 21 and tally.counts["calls"] > 60


def test_workflows_catch_a_refit_that_does_nothing(monkeypatch):
    monkeypatch.setattr(entry_points.Compiled, "refit", lambda *_: None)
    seeds = range(0, 21, len(entry_points.ENTRY_POINTS))
    assert any("the error is" in why for _, why in workflows.fuzz(seeds, "cpu").failures)
