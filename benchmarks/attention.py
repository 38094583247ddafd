"""Times attention alone against PyTorch's cuDNN and FlashAttention-2 backends, on a GPU."""

from __future__ import annotations

import argparse
import functools
import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import table, timing
from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

_BATCH, _TOKENS, _WIDTH = 4, 4096, 2048
_PROBLEMS = [(64, False), (128, False), (256, False), (256, True)]  # The head, and `is_causal`.
_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_ROUNDS = 3  # The contenders take turns, since the card slows down as it heats up.


def _engine(shape: list[int], causal: bool, arch: str | None) -> _core.Engine:
    inputs = "".join(f'%{x} = input() f16{shape} name="{x}"\n' for x in "qkv")
    node = f"%y = attention(%q, %k, %v) f16{shape} value={shape[3] ** -0.5} {'causal' * causal}"
    graph = _core.parse(f"{inputs}{node}\noutput %y\n")
    engine = _core.Engine(
        graph, target="cuda", arch=arch, tactics=["flash"], library_dirs=library_dirs()
    )
    engine.load([])
    return engine


def _peer(backend: SDPBackend, causal: bool, *operands: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=causal)


def _measure(head: int, causal: bool, archs: list[str]) -> dict[str, str]:
    shape = [_BATCH, _WIDTH // head, _TOKENS, head]
    operands = [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in "qkv"]
    calls = {name: functools.partial(_peer, each, causal) for name, each in _PEERS.items()}
    expected = calls["FlashAttention-2"](*operands)
    for arch in [None, *archs]:
        engine = _engine(shape, causal, arch)
        torch.testing.assert_close(engine(*operands)[0], expected, atol=2e-3, rtol=2e-3)
        calls[f"Kiln as {arch}" if arch else "Kiln"] = functools.partial(engine)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            times[name].append(timing.gpu_time(functools.partial(call, *operands)))
    flops = 4 * _BATCH * _WIDTH * _TOKENS**2 / (2 if causal else 1)
    return {name: f"{flops / statistics.median(us) / 1e6:.0f}" for name, us in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("archs", nargs="*", metavar="ARCH", help="also its code, such as sm_80")
    archs = parser.parse_args().archs
    rows = {
        f"{head}{', causal' * causal}": _measure(head, causal, archs) for head, causal in _PROBLEMS
    }
    print("TFLOP/s on an", torch.cuda.get_device_name())
    print(table.markdown("Head", list(next(iter(rows.values()))), rows))


if __name__ == "__main__":
    main()
