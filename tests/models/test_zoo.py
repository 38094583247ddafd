"""A few models of the zoo. `python -m zoo` checks them all."""

import pytest
import torch

import torch_kiln
from zoo import table, worker
from zoo.__main__ import results_of
from zoo.check import Mismatch, Subject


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
