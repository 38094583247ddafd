"""Runs of steps, which one kernel carries out if that is faster."""

import math

import pytest
import torch
from ir_cases import DEVICE, HAS_GPU, Case, among, on_gpu, proposed_tactics, variants
from problems import inverted

__test__ = HAS_GPU
pytestmark = on_gpu


@pytest.mark.parametrize(
    "problem",
    [
        ("f16", [1, 7, 7, 16], 32, 5, 1, "pools"),
        ("f16", [3, 6, 14, 24], 40, 3, 1, "pools"),
        ("bf16", [2, 9, 21, 8], 18, 3, 2),
        ("f16", [2, 8, 16, 40], 72, 5, 2, "pools"),
        ("f16", [1, 9, 12, 16], 16, 3, 1, None, 0),
        ("f16", [2, 7, 14, 24], 72, 3, 1, "projects"),
        ("bf16", [3, 9, 11, 8], 16, 5, 2, "projects"),
    ],
    ids=str,
)
def test_depthwise_after_pointwise(problem):
    case = inverted(*problem)
    if not case.suits_tensor_cores():
        pytest.skip("this GPU's tensor cores take no bfloat16")
    then = problem[5] if len(problem) > 5 and problem[5] else "expands"
    names = [name for name in variants(case) if name.split(";")[0].endswith(then)]
    assert names
    for name in names[:3]:
        case.check(family=name)


@pytest.mark.parametrize(("taps", "stride", "pools"), [(3, 1, True), (7, 1, False), (5, 2, False)])
def test_depthwise_of_an_image_in_memory(taps, stride, pools):
    g = Case()
    x = g.view(g.input("f16", [2, 9, 8, 48]), [2, 9, 8, 40], "i0, i1, i2, i3 + 8")
    y = g.conv(x, g.weight("f16", [40, taps, taps, 1]), stride, taps // 2, affine=1)
    g.output(y, g.reduce("add", y, [1, 2])) if pools else g.output(y)
    names = [name for name in variants(g) if name.startswith("depthwise")]
    assert names and any("pools" in name for name in names) == pools
    for name in names[:3]:
        g.check(family=name)


def test_a_run_with_dynamic_sizes():
    case = inverted("f16", ["n", "h", "w", 16], 32, 3, n=(0, 2, 4), h=(2, 6, 20), w=(2, 9, 20))
    sizes = [(0, 3, 3), (1, 2, 2), (3, 11, 13), (2, 6, 9)]
    case.check(*(dict(zip("nhw", each)) for each in sizes), family="depthwise")


def test_what_is_not_finite_stays_in_its_windows():
    case = inverted("f16", [2, 6, 9, 24], 24, 3)
    case.inputs[0] = ("f16", [2, 6, 9, 24], among([1.0] * 400 + [math.nan, math.inf]))
    case.check(family="depthwise")


def test_a_run_stays_apart_when_a_tactic_of_its_steps_is_asked_for():
    case = inverted("f16", [2, 7, 7, 16], 32, 3)
    for family, kernels in ("depthwise", 1), ("tiled", 2):
        engine = case.check(family=family)
        steps = engine.profile(*(x.to(DEVICE) for x in case.arguments({})))
        assert len(steps) == 2
        assert sum(step["tactic"] != "no kernel" for step in steps) == kernels


def test_a_run_is_tuned_and_the_choice_is_remembered(tmp_path):
    case = inverted("f16", [2, 7, 7, 16], 32, 3, 1, "pools")
    first, again = (case.check(optimization_level=1, cache_dir=str(tmp_path)) for _ in range(2))
    assert first.describe() == again.describe()


def test_an_expanded_image_that_is_needed_elsewhere_makes_no_run():
    g = Case()
    y = g.conv(g.input("f16", [2, 7, 7, 16]), g.weight("f16", [32, 1, 1, 16]))
    z = g.conv(y, g.weight("f16", [32, 3, 3, 1], torch.ones), padding=1)
    assert not any("expands" in name for name in proposed_tactics(g.output(z, y)))


def test_a_run_follows_live_weights():
    case = inverted("f16", [2, 6, 7, 16], 32, 3, 1, "projects")
    engine = case.engine(live_weights=True, tactics=["depthwise"])
    assert "projects" in engine.describe()
    for number in range(2):
        case.weights = [w.flip(0) for w in case.weights]
        arguments, expected = case.answer(number, {})
        (y,) = engine(*(x.to(DEVICE) for x in (*arguments, *case.weights)))
        assert torch.equal(y.cpu(), expected[0])


def test_a_run_with_streamed_weights():
    case = inverted("f16", [2, 6, 7, 16], 32, 3, 1, "projects")
    engine = case.engine(streams_weights=True, tactics=["depthwise"])
    assert "projects" in engine.describe()
    engine.budget = 0
    engine.load([w.to(DEVICE) for w in case.weights])
    arguments, expected = case.answer(0, {})
    assert torch.equal(engine(*(x.to(DEVICE) for x in arguments))[0].cpu(), expected[0])
