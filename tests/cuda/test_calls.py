"""What surrounds the steps of a call: live weights, checksums, and the end of a bad call."""

import subprocess
import sys

import pytest
import torch
from ir_cases import DEVICE, EMULATED, HAS_GPU, Case, on_gpu

from comparing import assert_same
from torch_kiln import InputError, _core
from torch_kiln._runtime.engine import library_dirs
from torch_kiln.runtime import checked_calls

LOOKUP = """
import torch, torch_kiln
{prelude}
class Lookup(torch.nn.Module):
    def forward(self, table, ids):
        return table.index_select(0, ids).exp() @ table.t()
table = torch.randn(100, 32, device="{device}")
good, bad = torch.tensor([[1, 2, 3], [1, 100, 3]], device="{device}")
fast = torch_kiln.compile(Lookup(), inputs=[table, good], device="{device}", optimization_level=0)
for _ in range({good_calls}):
    fast(table, good).cpu()
print("ready", flush=True)
print("answer", fast(table, bad).cpu())
"""


def layers(count):
    """Each has a filter to cast and a bias and a scale to compute."""
    g = Case()
    x = g.input("f16", [1, 6, 6, 8])
    for _ in range(count):
        y = g.conv(x, g.cast(g.weight("f32", [8, 3, 3, 8]), "f16"), padding=1)
        scale = g.map("abs", g.map("add", g.weight("f32", [8]), g.weight("f32", [8])))
        x = g.cast(g.map("sin", g.map("mul", y, g.view(scale, y.shape, "i3"))), "f16")
    return g.output(x)


def checksums(*tensors):
    spans = [(x.data_ptr(), x.nbytes) for x in tensors]
    return _core.checksums(spans, 0, library_dirs(), None, host_memory=EMULATED)


if HAS_GPU:
    pytestmark = on_gpu

    def test_live_weights_are_prepared_in_each_call_by_few_steps():
        g = layers(3)
        engine, oracle = g.engine(live_weights=True), _core.Engine(g.graph(), oracle=True)
        x, weights = g.arguments({})[0], [w.to(DEVICE, copy=True) for w in g.weights]
        for call in range(5):
            for w in weights:
                w.copy_(torch.randn(w.shape) / 8)
            if call == 3:
                weights = [w.clone() for w in weights]
            oracle.load([w.cpu() for w in weights])
            assert_same(engine(x.to(DEVICE), *weights)[0].cpu(), oracle(x)[0])
        steps = len(engine.profile(x.to(DEVICE), *weights))
        assert steps == len(g.engine().profile(x.to(DEVICE))) + 1

    @pytest.mark.parametrize("size, start", [(1, 0), (37, 0), (4096, 3), (300_001, 0)])
    def test_a_checksum_sees_every_byte_and_its_place(size, start):
        x = torch.randint(200, (start + size,), dtype=torch.uint8, device=DEVICE)[start:]
        other = torch.ones(1000, device=DEVICE)
        seen = [checksums(other, x, other[:0])]
        assert checksums(other, x, other[:0]) == seen[0]
        for position in {0, size // 2, size - 1}:
            x[position] += 1
            seen.append(checksums(other, x, other[:0]))
        if size > 16:
            x[:16] = x[:16].roll(8)
            seen.append(checksums(other, x, other[:0]))
        assert len({each[1] for each in seen}) == len(seen)
        assert len({(each[0], each[2]) for each in seen}) == 1

    @pytest.mark.parametrize("good_calls", [0, 3], ids=["launched", "replayed"])
    def test_the_result_of_a_bad_index_cannot_be_read(good_calls, tmp_path):
        prelude = "import emulation; emulation.emulate()" * EMULATED
        script = tmp_path / "lookup.py"
        script.write_text(LOOKUP.format(prelude=prelude, device=DEVICE, good_calls=good_calls))
        run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
        assert run.returncode != 0 and run.stdout.startswith("ready") and "answer" not in run.stdout
        assert f"out of range in aten.index_select.default at {script}:6" in run.stdout + run.stderr

    def test_a_checked_call_takes_the_blame_alone():
        g = Case()
        table, rows = g.input("f32", [5, 8]), g.view(g.input("i64", [2]), [2, 8], "i0")
        g.output(g.node("gather", [table, rows], "f32", [2, 8], "index=[0, i1] axes=[0]"))
        engine, table = g.engine(), torch.randn(5, 8, device=DEVICE)
        good, bad = torch.tensor([[0, 4], [0, 5]], device=DEVICE)
        for _ in range(3):
            with pytest.raises(InputError, match="out of range"), checked_calls():
                engine(table, bad)
            assert torch.equal(engine(table, good)[0], table[good])

else:

    def test_calls_on_the_emulator(on_emulator):
        on_emulator(__file__)
