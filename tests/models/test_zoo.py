"""A few models of the zoo. `python -m zoo` checks them all."""

import pytest
import torch

import torch_kiln
from zoo import table, worker
from zoo.__main__ import results_of
from zoo.case import Case
from zoo.check import Mismatch, Subject
from zoo.points import points_of


@pytest.fixture(autouse=True)
def _no_gradients():
    """A subject turns them off for its process."""
    with torch.no_grad():
        yield


def test_one_engine_matches_eager_on_the_host():
    assert Subject(worker.RECIPES["diffusers/dit"], "cpu", 0).check()["error"] < 1e-4


def test_a_refit_matches_and_one_that_misses_a_weight_is_caught(monkeypatch):
    subject, refit = Subject(worker.RECIPES["frames/rrdbnet"], "cpu"), torch_kiln.refit
    assert subject.check_refit() == {"refit": "the same bits"}
    monkeypatch.setattr(torch_kiln, "refit", lambda m, w: refit(m, dict(list(w.items())[1:])))
    with pytest.raises(Mismatch, match="fresh compile"):
        subject.check_refit()


def test_a_detector_matches_and_a_moved_mask_is_caught():
    subject = Subject(worker.RECIPES["torchvision/maskrcnn"], "cpu", 0)
    assert subject.check()["error"] < 1e-4
    moved = lambda found: found | {"masks": found["masks"].roll(1, -1)}
    subject.compiled = lambda *args: [moved(found) for found in subject.eager(*args)]
    with pytest.raises(Mismatch, match="masks"):
        subject.check()


def test_a_wrong_result_and_a_dead_model_are_caught():
    subject = Subject(worker.RECIPES["frames/rrdbnet"], "cpu", 0)
    subject.compiled = lambda x: subject.eager(x) * 1.001
    with pytest.raises(Mismatch, match="error"):
        subject.check()
    subject.compiled = subject.eager
    subject.eager.last[-1].weight.zero_()
    with pytest.raises(Mismatch, match="different inputs"):
        subject.check()


def test_the_points_are_seeded_and_include_odd_sizes_and_one():
    ranges = {"batch": (1, 8, 17), "length": (1, 128, 512), "side": (64, 128, 640)}
    case = Case(None, None, ranges, takes=lambda name, size: name != "side" or size % 8 == 0)
    points = points_of(case)
    assert points == points_of(case) and len({tuple(x.values()) for x in points}) == 20
    assert all(x["side"] % 8 == 0 for x in points)
    for name in "batch", "length":
        sizes = {x[name] for x in points}
        assert 1 in sizes and any(n % 2 for n in sizes - {1})
    assert points_of(Case(None, None, {"batch": (1, 2, 3)})) == [{"batch": n} for n in (1, 2, 3)]


def test_a_refused_point_and_a_wrong_file_are_caught(monkeypatch):
    recipe = lambda _: Case(torch.nn.Linear(4, 4), lambda n: [torch.randn(n, 4)], {"n": (1, 2, 9)})
    subject = Subject(recipe, "cpu", 0)
    assert subject.check_points() == {"points": 9, "programs": 1}
    subject.case.ranges = {"n": (1, 2, 10)}
    with pytest.raises(Mismatch, match="at {'n': 10}, input"):
        subject.check_points()
    monkeypatch.setattr(torch_kiln, "load", lambda *_, **__: lambda x: subject.eager(x) * 1.001)
    with pytest.raises(Mismatch, match="from a .kiln file"):
        subject.check_points()


def test_the_table():
    timed = dict(ranges={"batch": (1, 2, 3)}, dtype="float16", error=1e-3, eager_error=2e-3)
    models = {"a": timed | dict(eager_us=3000, kiln_us=1000), "b": dict(failure="planted")}
    text = table.render(dict(device="GPU", torch="2", level=0, models=models))
    assert "| a | batch 1-**2**-3 | float16 | 1.0e-03 | 2.0e-03 | 3.00 | 1.00 | 3.0 |" in text
    assert "| b | fails |" in text


def test_a_model_that_others_leave_no_memory_is_measured_again_alone():
    full, wrong = {"failure": "OutOfMemoryError: CUDA out of memory."}, {"failure": "it differs"}
    outcomes = {"crowded": [full, {"error": 0}], "huge": [full, full], "wrong": [wrong]}
    found = dict(results_of(list(outcomes), lambda name: outcomes[name].pop(0), 3))
    assert found == {"crowded": {"error": 0}, "huge": full, "wrong": wrong}
    assert not any(outcomes.values())
