"""Sort, scan, NMS, FFT, bitcasts and the seed, against PyTorch."""

import math

import pytest
import torch
import torchvision

from passes.running import Running
from torch_kiln import _core

DTYPES = {
    "b8": torch.bool,
    "i8": torch.int8,
    "i64": torch.int64,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
}


def with_ties(shape, dtype):
    x = torch.randint(-100, 100, shape).double()
    if dtype.is_floating_point:
        special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0]).double()
        x = torch.where(x > 80, special[x.long() % 6], x / 8)
    return (x > 0 if dtype == torch.bool else x).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("hint", [5, 600])
def test_sort_is_stable_at_any_length(dtype, hint, device):
    descending = (hint == 5) == (dtype in ("b8", "f16", "i64"))
    run = Running(
        f"""symbol n min=0 hint={hint}
        %x = input() {dtype}[2, n, 3] name="x"
        %y = sort(%x) i64[2, n, 3] fn={"max" if descending else "min"} axes=[1]
        output %y""",
        device,
    )
    for n in (0, 1, 2, 8, 9, 300, 1025):
        x = with_ties((2, n, 3), DTYPES[dtype])
        assert torch.equal(run(x)[0], x.argsort(dim=1, descending=descending, stable=True))


@pytest.mark.parametrize("count", [1, 50, 2500])
def test_the_first_of_a_long_line(count, device):
    run = Running(
        f"""%x = input() f32[2, 10007] name="x"
        %y = sort(%x) i64[2, {count}] fn=max axes=[1]
        output %y""",
        device,
    )
    x = with_ties((2, 10007), torch.float32)
    assert torch.equal(run(x)[0], x.argsort(descending=True, stable=True)[:, :count])


@pytest.mark.parametrize("fn", ["add", "max"])
def test_a_long_scan_is_done_in_chunks(fn, device):
    def text(hint):
        return f"""symbol n min=0 hint={hint}
        %x = input() i64[n] name="x"
        %y = scan(%x) i64[n] fn={fn} axes=[0]
        output %y"""

    assert _core.text.optimize(text(1000), parallelism=100).count("= scan(") == 1
    split = _core.text.optimize(text(50_000), parallelism=100)
    assert split.count("= scan(") == 2
    run = Running(split, device)
    for n in (0, 1, 2048, 2049, 20_001):
        x = torch.randint(-1000, 1000, (n,)) + torch.arange(n) // 7 - 2000
        assert torch.equal(run(x)[0], x.cumsum(0) if fn == "add" else x.cummax(0).values)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_nms(dtype, device):
    run = Running(
        f"""symbol n min=0 hint=100
        %x = input() {dtype}[n, 4] name="x"
        %y = call(%x) b8[n] name="nms" value=0.5
        output %y""",
        device,
    )
    for n in (0, 1, 32, 33, 1100):
        corners = torch.randint(40, (n, 2))
        boxes = torch.cat([corners, corners + torch.randint(20, (n, 2))], 1).to(DTYPES[dtype])
        kept = torchvision.ops.nms(boxes, -torch.arange(n).to(boxes), 0.5)
        assert n < 100 or 10 < len(kept) < n
        assert torch.equal(run(boxes)[0].nonzero().flatten(), kept)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("at_borders", [True, False])
def test_fft(dtype, at_borders, device):
    kind = f"{dtype}[3, n, 2]"
    run = Running(
        f"""symbol n min=1 hint=16
        %x = input() {kind} name="x"
        %a = neg(%x) {kind}
        %b = call({"%x" if at_borders else "%a"}) {kind} name="fft"
        %c = neg(%b) {kind}
        output {"%b" if at_borders else "%c"}""",
        device,
    )
    for n in (1, 2, 16, 16, 16, 97, 60):
        x = torch.randn(3, n, 2, dtype=DTYPES[dtype])
        torch.testing.assert_close(
            run(x)[0], torch.view_as_real(torch.fft.fft(x.view(x.dtype.to_complex())[..., 0]))
        )


@pytest.mark.parametrize(("real", "whole"), [("f32", "i32"), ("f64", "i64")])
def test_bitcast(real, whole, device):
    run = Running(
        f"""%x = input() {real}[40] name="x"
        %a = bitcast(%x) {whole}[40]
        %b = bit_not(%a) {whole}[40]
        %c = bitcast(%b) {real}[40]
        output %a
        output %c""",
        device,
    )
    x = torch.randn(40, dtype=DTYPES[real])
    bits, flipped = run(x)
    assert torch.equal(bits, x.view(bits.dtype))
    assert torch.equal(flipped, (~bits).view(x.dtype))


def test_the_seed_follows_manual_seed(device):
    run = Running("%s = seed() i64[]\n%t = neg(%s) i64[]\noutput %s\noutput %t", device)

    def draws(seed):
        torch.manual_seed(seed)
        pairs = [run() for _ in range(4)]
        assert all(s == -t for s, t in pairs)
        return [int(s) for s, _ in pairs]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 8
