"""The check of memory plans, which conftest.py turns on for every engine, catches bad ones."""

import os

import pytest
import torch

from passes.running import Running
from torch_kiln import _core

# Each scan is a step, and each result but the last is a buffer of 1024 bytes.
CHAIN = """
%x = input() f32[256] name="x"
%a = scan(%x) f32[256] fn=add axes=[0]
%b = scan(%a) f32[256] fn=add axes=[0]
%c = scan(%b) f32[256] fn=add axes=[0]
%d = scan(%c) f32[256] fn=add axes=[0]
output %d
"""

# Two chains that run side by side.
WAVES = """
%x = input() f32[256] name="x"
%a = scan(%x) f32[256] fn=add axes=[0]
%b = scan(%a) f32[256] fn=add axes=[0]
%p = scan(%x) f32[256] fn=max axes=[0]
%q = scan(%p) f32[256] fn=max axes=[0]
%r = scan(%q) f32[256] fn=max axes=[0]
%c = scan(%b) f32[256] fn=add axes=[0]
output %c
output %r
"""

# Only the first step of each trip reads %table.
LOOP = """
%x = input() f32[256] name="x"
%table = scan(%x) f32[256] fn=add axes=[0]
body
  %h = input() f32[256]
  %table = input() f32[256]
  %a = add(%h, %table) f32[256]
  %b = scan(%a) f32[256] fn=add axes=[0]
  %c = scan(%b) f32[256] fn=add axes=[0]
  %d = scan(%c) f32[256] fn=add axes=[0]
  update %h = %d
end
%loop = loop(%x, %table) b8[] index=[3]
%y = result(%loop) f32[256] axes=[0]
output %y
"""


class Layout:
    """A graph's plan, with each buffer of its arena moved to a place of its own."""

    def __init__(self, text):
        self.text, plan = text, _core.text.plan(text)
        self.steps = plan["steps"]
        self.offsets = [x if x < 0 else 1024 * k for k, x in enumerate(plan["offsets"])]
        self.bytes = 1024 * len(self.offsets)

    def result_of(self, step):
        return self.steps[step]["buffers"][-1]

    def share(self, first, second):
        self.offsets[second] = self.offsets[first]

    def verify(self):
        _core.text.verify_memory(self.text, self.offsets, self.bytes)

    def is_refused(self, reason):
        with pytest.raises(_core.InternalError, match=reason):
            self.verify()
        return True


@pytest.mark.parametrize("text", [CHAIN, WAVES, LOOP], ids=["chain", "waves", "loop"])
def test_an_engine_passes_its_own_check(text, device):
    assert "KILN_VERIFY_MEMORY" in os.environ
    Running(text, device)(torch.ones(256))


@pytest.mark.parametrize("text", [CHAIN, WAVES, LOOP], ids=["chain", "waves", "loop"])
def test_good_plans_pass(text):
    plan = _core.text.plan(text)
    _core.text.verify_memory(text, plan["offsets"], plan["arena_bytes"])
    Layout(text).verify()


def test_only_buffers_that_are_never_live_at_once_may_share():
    layout = Layout(CHAIN)
    a, b, c = map(layout.result_of, range(3))
    layout.share(a, c)
    layout.verify()
    layout.share(a, b)
    assert layout.is_refused("overlap")


def test_a_partial_overlap_is_caught():
    layout = Layout(CHAIN)
    layout.offsets[layout.result_of(1)] -= 16
    assert layout.is_refused("overlap")


def test_the_steps_of_a_wave_run_at_once():
    layout = Layout(WAVES)
    assert [step["overtakes"] for step in layout.steps[:4]] == [False, True, False, True]
    # Step 2 is the last to read the one, and step 3 the first to write the other.
    layout.share(layout.steps[2]["buffers"][0], layout.result_of(3))
    assert layout.is_refused("overlap")


def test_what_a_loop_takes_from_outside_lasts_for_every_trip():
    layout = Layout(LOOP)
    scans = [k for k, step in enumerate(layout.steps) if step["title"].startswith("scan")]
    table, c = layout.result_of(scans[0]), layout.result_of(scans[2])
    assert all(table not in step["buffers"] for step in layout.steps[scans[1] :])
    layout.share(table, c)
    assert layout.is_refused("overlap")


@pytest.mark.parametrize(
    ("offset", "reason"), [(4, "not aligned"), (1 << 20, "beyond the arena"), (-1, "no place")]
)
def test_a_bad_offset_is_caught(offset, reason):
    layout = Layout(CHAIN)
    layout.offsets[layout.result_of(0)] = offset
    assert layout.is_refused(reason)
