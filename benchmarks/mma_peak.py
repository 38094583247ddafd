"""Times Kiln's kernels on `mma.sync` against a bare loop of that instruction, on a GPU."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable

import torch

from benchmarks import timing
from torch_kiln import _core, kernels

# A warp multiplies 64 x 16 by 64 x 16 random numbers again and again. Zeros would draw less power,
# and so run at a higher clock than real work does.
_BARE_LOOP = r"""
extern "C" __global__ void __launch_bounds__(256)
loop(const unsigned* x, long long turns, float* y) {
  unsigned a[4][4], b[8][2];
  float d[32][4] = {};
  for (int i = 0; i < 16; i++) {
    a[i / 4][i % 4] = x[threadIdx.x * 32 + i];
    b[i / 2][i % 2] = x[threadIdx.x * 32 + 16 + i];
  }
  for (int turn = 0; turn < turns; turn++) {
#pragma unroll
    for (int i = 0; i < 32; i++) {
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                   "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
                   : "r"(a[i % 4][0]), "r"(a[i % 4][1]), "r"(a[i % 4][2]), "r"(a[i % 4][3]),
                     "r"(b[i / 4][0]), "r"(b[i / 4][1]));
    }
  }
  float total = 0;
#pragma unroll
  for (int i = 0; i < 128; i++) total += d[i / 4][i % 4];
  y[blockIdx.x * 256 + threadIdx.x] = total;
}"""
_TURNS = 4096

# The shapes of x and of the weights.
PROBLEMS = {
    "Matmul 4096 x 4096 x 4096": ([1, 4096, 4096], [1, 4096, 4096]),
    "Matmul 4096 x 768 x 3072": ([1, 4096, 768], [1, 3072, 768]),
    "3x3 convolution, 64 x 128 x 28 x 28": ([64, 28, 28, 128], [128, 3, 3, 128]),
    "3x3 convolution, 1 x 64 x 540 x 540": ([1, 540, 540, 64], [64, 3, 3, 64]),
}

Contender = tuple[Callable[[], object], float]  # A call, and its FLOP.


def bare_loop() -> Contender:
    blocks = torch.cuda.get_device_properties().multi_processor_count
    x = torch.randn(256 * 64, device="cuda").half().view(torch.int32)
    y = torch.empty(blocks * 256, device="cuda")
    kernel = kernels.Kernel(_BARE_LOOP, "loop")
    flop = blocks * 8 * _TURNS * 32 * (2 * 16 * 8 * 16)
    return lambda: kernel.launch(blocks, 256, [x, _TURNS, y], writes=[y]), flop


def graph_of(x: list[int], w: list[int]) -> _core.Graph:
    window = "stride=[1, 1] padding=[1, 1] dilation=[1, 1] groups=1"
    product = (
        f"conv(%0, %1) f16{[*x[:3], w[0]]} {window}"
        if len(x) == 4
        else f"matmul(%0, %1) f16{[*x[:2], w[1]]}"
    )
    operands = f'%0 = input() f16{x} name="x"\n%1 = weight() f16{w} name="w"\n'
    return _core.parse(f"{operands}%2 = {product}\noutput %2\n")


def product(x: list[int], w: list[int], arch: str, level: int) -> tuple[Contender, str]:
    """Also gives the tactic."""
    engine = _core.Engine(
        graph_of(x, w),
        target="cuda",
        arch=arch,
        tactics=["tiled"],
        optimization_level=level,
        library_dirs=_core.library_folders(sys.path),
    )
    operand, weights = (torch.randn(shape, device="cuda").half() for shape in (x, w))
    engine.load([weights])
    (step,) = engine.profile(operand)
    return (lambda: engine(operand), step["flops"]), step["tactic"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mma_peak", description=__doc__)
    parser.add_argument("--arch", default="sm_80", help="the GPU whose code is timed")
    parser.add_argument("--level", type=int, default=3, help="the optimization level")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    contenders, tactics = {"Bare loop": bare_loop()}, {"Bare loop": ""}
    for name, shapes in PROBLEMS.items():
        contenders[name], tactics[name] = product(*shapes, options.arch, options.level)
    # The clock depends on the load of the last moments, so the contenders take turns.
    rounds = [
        {name: flop / timing.gpu_time(call) / 1e6 for name, (call, flop) in contenders.items()}
        for _ in range(options.rounds)
    ]
    rates = {name: statistics.median(each[name] for each in rounds) for name in contenders}
    print(f"{torch.cuda.get_device_name()}, float16, code for {options.arch}")
    for name, rate in rates.items():
        print(f"{name:38}{rate:5.0f} TFLOP/s {rate / rates['Bare loop']:5.0%}  {tactics[name]}")


if __name__ == "__main__":
    main()
