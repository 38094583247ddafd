"""Loops and branches, from their text form to their results."""

import re
from pathlib import Path

import pytest
import torch

from torch_kiln import _core

from .running import Running

RECURRENCE = """
symbol n min=0 hint=4
%x = input() f32[n, 8] name="x"
%w = weight() f32[8, 8] name="w"
%h = constant() f32[1, 1, 8] value=1.0
%all = constant() f32[n, 8] value=0.0
%t = constant() i64[] value=0
body
  %h = input() f32[1, 1, 8]
  %all = input() f32[n, 8]
  %t = input() i64[]
  %x = input() f32[n, 8]
  %w = weight() f32[8, 8] name="w"
  %turned = view(%w) f32[1, 8, 8] index=[i2, i1]
  %product = matmul(%h, %turned) f32[1, 1, 8]
  %at = view(%t) i64[1, 1, 8]
  %row = gather(%x, %at) f32[1, 1, 8] index=[0, i2] axes=[0]
  %sum = add(%product, %row) f32[1, 1, 8]
  %next = tanh(%sum) f32[1, 1, 8]
  %more = scatter(%all, %next, %at) f32[n, 8] index=[0, i2] axes=[0]
  %one = constant() i64[] value=1
  %later = add(%t, %one) i64[]
  update %h = %next
  update %all = %more
  update %t = %later
end
%loop = loop(%h, %all, %t, %x, %w) b8[] index=[n]
%last = result(%loop) f32[1, 1, 8] axes=[0]
%stacked = result(%loop) f32[n, 8] axes=[1]
%sum = add(%stacked, %x) f32[n, 8]
output %last
output %sum
"""

# Each trip sums a prefix whose length it reads, and swaps two values.
PREFIXES = """
symbol m min=0 hint=3
%x = input() i64[4000] name="x"
%k = input() i64[] name="k"
%zero = constant() i64[] value=0
%go = lt(%zero, %k) b8[]
%squares = mul(%x, %x) i64[4000]
body
  %go = input() b8[]
  %k = input() i64[]
  %a = input() i64[]
  %b = input() i64[]
  %x = input() i64[4000]
  %r = read(%k) i64[] index=[m]
  %head = view(%x) i64[m] index=[i0]
  %running = scan(%head) i64[m] fn=add axes=[0]
  %total = reduce(%running) i64[1] fn=add axes=[0]
  %scalar = view(%total) i64[] index=[0]
  %sum = add(%a, %scalar) i64[]
  %step = constant() i64[] value=700
  %next = add(%k, %step) i64[]
  %limit = constant() i64[] value=3000
  %more = lt(%next, %limit) b8[]
  require 4000 - m >= 0 "the prefix fits"
  update %go = %more
  update %k = %next
  update %a = %b
  update %b = %sum
end
%loop = loop(%go, %k, %zero, %k, %squares) b8[] axes=[0]
%a = result(%loop) i64[] axes=[2]
%b = result(%loop) i64[] axes=[3]
output %a
output %b
"""

CHOICE = """
symbol n min=0 hint=4
symbol c min=0 max=1 hint=1
symbol m min=0 hint=2
symbol size min=0 hint=4
%x = input() f32[n] name="x"
%flag = input() i64[] name="flag"
%k = input() i64[] name="k"
%r = read(%flag) i64[] index=[c]
body
  %x = input() f32[n]
  %k = input() i64[]
  %r = read(%k) i64[] index=[m]
  %head = view(%x) f32[m] index=[i0]
  %y = exp(%head) f32[m]
  %size = index() i64[] index=[m]
  require n - m >= 0 "the prefix fits"
  output %y
  output %head
  output %size size
end
body
  %x = input() f32[n]
  %y = concat(%x, %x) f32[2*n] axes=[0]
  %size = index() i64[] index=[2*n]
  output %y
  output %y
  output %size size
end
%if = branch(%x, %k, %x) b8[] index=[c, size]
%y = result(%if) f32[size] axes=[0]
%z = neg(%y) f32[size]
%size = index() i64[] index=[size]
output %y
output %z
output %size size
"""

ORACLE = pytest.mark.parametrize("oracle", [False, True], ids=["optimized", "oracle"])


@ORACLE
def test_a_counted_loop_stacks_its_results(oracle, device):
    w = torch.randn(8, 8) / 5
    run = Running(RECURRENCE, device, w, oracle=oracle)
    for n in (5, 0, 1, 5, 5, 301, 301, 301):  # Later calls launch many trips at once.
        x, h = torch.randn(n, 8), torch.ones(1, 1, 8)
        wanted = x.clone()
        for t in range(n):
            h = (h @ w + x[t]).tanh()
            wanted[t] += h.flatten()
        torch.testing.assert_close(run(x), [h, wanted], rtol=1e-4, atol=1e-4)


def test_a_trip_neither_copies_the_stack_nor_packs_weights():
    listing = Running(RECURRENCE, "cpu", torch.zeros(8, 8)).engine.listing()
    trip = listing[listing.index("run while") : listing.index("run repeat")]
    assert "matmul" in trip and "< 8*n" not in trip and "< 64" not in trip
    assert listing.startswith("prepare loop 64")


@ORACLE
def test_a_loop_reads_sizes_until_its_condition_fails(oracle, device):
    run = Running(PREFIXES, device, oracle=oracle)
    x = torch.randint(100, (4000,))
    for first in (1, 0, 2999, 500, 1):
        a, b = 0, first
        for k in range(first, 3000, 700) if first else ():
            a, b = b, a + int((x * x)[:k].cumsum(0).sum())
        assert run(x, torch.tensor(first)) == [a, b]
    with pytest.raises(_core.InputError, match="size of 4001: the prefix fits"):
        run(x, torch.tensor(4001))


@ORACLE
def test_branches_give_different_sizes(oracle, device):
    run = Running(CHOICE, device, oracle=oracle)
    # What the first branch requires of k does not bind the second.
    for n, flag, k in [(5, 1, 3), (5, 0, 9), (5, 1, 0), (0, 0, 0), (5, 1, 3), (900, 1, 900)]:
        x = torch.randn(n)
        y = x[:k].exp() if flag else x.repeat(2)
        torch.testing.assert_close(run(x, torch.tensor(flag), torch.tensor(k)), [y, -y, len(y)])
    with pytest.raises(_core.InputError, match="the prefix fits"):
        run(torch.randn(5), torch.tensor(1), torch.tensor(9))


@pytest.mark.parametrize("text", [RECURRENCE, PREFIXES, CHOICE])
def test_bodies_print_as_they_parse(text):
    printed = _core.text.canonical(text)
    assert "\nbody\n  %0 = input()" in printed
    assert _core.text.canonical(printed) == printed


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (RECURRENCE, "loop(%h, %all,", "loop(%all, %h,", "does not fit its body"),
        (RECURRENCE, "b8[] index=[n]", "b8[]", "a count, a condition or both"),
        (RECURRENCE, "f32[n, 8] axes=[1]", "f32[n, 8] axes=[3]", "no such result"),
        (PREFIXES, "b8[] axes=[0]", "b8[] axes=[1]", "the condition is a 0-d b8"),
        (CHOICE, "result(%if) f32[size]", "result(%if) f32[n]", "not that of the body's result"),
        (CHOICE, "end\nbody", "", "defined twice"),
        ("body", "", "", "a body has no end"),
        ("body\nend", "", "", "belongs to no node"),
        ("body\n" * 100, "", "", "nested too deeply"),
    ],
    ids=range(9),
)
def test_a_malformed_body_is_refused(text, old, new, message):
    with pytest.raises(_core.InputError, match=message):
        _core.parse(text.replace(old, new))


def test_the_documented_graphs_run():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    layer, loop = re.findall(r"```kiln\n(.*?)```", page, re.DOTALL)
    x, w = torch.randn(1, 3, 64).half(), torch.randn(16, 64).half() / 8
    torch.testing.assert_close(
        Running(layer, "cpu", w)(x), [(x.float() @ w.float().T).tanh().half()]
    )
    torch.testing.assert_close(
        Running(loop, "cpu").engine(2, torch.ones(8))[0], torch.ones(8).sin().sin()
    )
