"""One small case of each of Hopper's kernels. Without such a GPU they run on the emulator."""

import pytest
import torch
from ir_cases import DEVICE, EMULATED, IS_HOPPER, Case, among, on_gpu, variants
from problems import (
    attend,
    attention,
    conv,
    depth_major,
    eight_bit,
    every_value,
    float32,
    gathered,
    grouped,
    matmul,
    quantized_experts,
    sparse,
    spoiled,
    weight_only,
)

from comparing import relative_error
from torch_kiln import InputError, _core
from torch_kiln.runtime import checked_calls

# Each with a part of the name of the tactic to force.
CASES = {
    "split": (lambda: matmul("f16", 1, 41, 72, 768, 2, "residual"), "swap split 3"),
    "teams": (lambda: matmul("bf16", 1, 8600, 24, 72, 1), "teams"),
    "multicast": (lambda: matmul("f16", 2, 259, 136, 712, 0, "residual"), "128x128 pair twins"),
    "multicast, many tiles": (lambda: matmul("bf16", 1, 17300, 72, 136, 1), "96 teams twins"),
    "multicast, deep": (lambda: matmul("f16", 2, 259, 136, 832, 1), "128x64 pair twins depth 2"),
    "multicast, ragged": (lambda: matmul("bf16", 1, 131, 104, 488, 0), "128x96 pair twins depth 2"),
    "deferring": (
        lambda: matmul("bf16", 1, 8500, 184, 456, 2, "residual"),
        "128x176 pair twins deferring",
    ),
    "deferring, cuts": (lambda: matmul("f16", 1, 8500, 264, 520, 1, "residual"), "deferring cuts"),
    "deferring, gated": (lambda: matmul("f16", 1, 17000, 24, 712, 1, "gate"), "128 pair deferring"),
    "im2col": (lambda: conv("f32", [2, 9, 7, 40], [24, 3, 3, 40], stride=2, padding=1), "wgmma"),
    "halo": (lambda: conv("f16", [1, 19, 21, 64], [40, 3, 3, 64], padding=1), "halo"),
    "line": (
        lambda: conv("f16", [2, 300, 32], [24, 7, 32], dilation=3, padding=9),
        "256x32 pair 64B",
    ),
    "line, wide window": (lambda: conv("bf16", [1, 70, 96], [32, 40, 48], padding=20), "depth 4"),
    "line, far taps": (lambda: conv("f16", [1, 410, 72], [8, 4, 72], dilation=130), "depth 2"),
    "line, strided": (lambda: conv("f16", [2, 400, 16], [16, 7, 16], stride=3), "128x32 pair 32B"),
    "volume": (lambda: conv("f16", [2, 3, 9, 10, 72], [16, 3, 3, 3, 72], padding=1), "depth 3"),
    "volume, few filters": (
        lambda: conv("f16", [2, 5, 18, 9, 48], [24, 3, 3, 2, 48], 1, True, padding=1),
        "march 128x16 pair",
    ),
    "volume, many marches": (
        lambda: conv("bf16", [70, 3, 2, 9, 8], [8, 2, 1, 2, 8], padding=1),
        "march 128x32 32B",
    ),
    "volume, strided": (
        lambda: conv("f32", [2, 5, 9, 19, 16], [16, 3, 2, 3, 16], stride=2, padding=1),
        "64x16 split 3 64B",
    ),
    "int8": (lambda: eight_bit("i8", [1, 67, 272], [1, 72, 272], "f16"), "wgmma"),
    "fp8": (lambda: eight_bit("e4m3", [1, 41, 512], [1, 72, 512], "f32", "wide"), "wgmma"),
    "sparse": (lambda: sparse("bf16", [1, 21, 512], [1, 80, 512]), "sparse"),
    "float32": (lambda: float32(matmul, 1, 259, 40, 200, 1, "residual"), "float32 256x32"),
    "float32, many tiles": (lambda: float32(matmul, 135, 9, 12, 72, 1), "float32 128x16"),
    "experts": (lambda: grouped("bf16", 37, 70, 80, 136, "gate"), "wgmma grouped"),
    "experts, gathered": (lambda: gathered("f16", 3, 150, 80, 448, "gate"), "gathering 128x128"),
    "experts, gathered, many tiles": (
        lambda: gathered("bf16", 170, 400, 24, 64),
        "gathering 64x96 teams",
    ),
    "experts, depth-major": (lambda: depth_major("f16", 3, 70, 136, 200), "64x128 depth 2"),
    "experts, int4": (
        lambda: quantized_experts("bf16", 5, 21, 80, 512, "u8", 64, 1, "gate"),
        "decoding grouped 8x64",
    ),
    "experts, int8": (
        lambda: quantized_experts("f16", 3, 70, 72, 160, "i8", 32, 2),
        "decoding grouped 32x64",
    ),
    "attention": (lambda: attend("f16", (2, 1), 131, 197, 64, "padding", True), "wgmma"),
    "attention, few keys": (
        lambda: attend("f16", (8, 8), 32, 32, 128, None, True),
        "2x64 rows, 32",
    ),
    "attention, tail": (
        lambda: attend("bf16", (1, 1), 70, 700, 128, None, False),
        "3x64 rows, 80 keys, twins, shares tail",
    ),
    "attention, short last tiles": (
        lambda: attend("f16", (2, 1), 400, 140, 24, None, False),
        "persistent 2x64 rows, 64 keys;",
    ),
    "attention, split": (lambda: attend("bf16", (8, 2), 3, 1031, 40, "padding", False), "split 4"),
    "thin": (lambda: weight_only("bf16", 2, 72, 3872, "u8", 32), "split 2, 3 stages, pulls"),
    "int4, few rows": (
        lambda: weight_only("bf16", 3, 72, 1824, "u8", 96, 2),
        "decoding 8x64 swap split",
    ),
    "int4, many rows": (
        lambda: weight_only("f16", 37, 72, 4608, "u8", 32),
        "decoding 32x64 swap depth",
    ),
    "int4, many tiles": (lambda: weight_only("f16", 1, 17000, 256, "u8", 64), "decoding 8x64"),
    "int8, few rows": (lambda: every_value("bf16", "i8", 16), "decoding 16x64"),
    "int8, many rows": (lambda: weight_only("bf16", 50, 72, 384, "i8", 32, 2), "decoding 64x64"),
}

if IS_HOPPER:
    pytestmark = on_gpu

    @pytest.mark.parametrize("name", CASES)
    def test_kernel(name):
        build, part = CASES[name]
        case = build()
        tactic = next(each for each in variants(case) if part in each)
        case.check(exact="attention" not in name, family=tactic)

    @pytest.mark.parametrize(
        ("size", "mask", "causal", "tactic"),
        [
            (512, None, True, "persistent 2x64 rows, 64 keys;"),
            (288, "padding", False, "persistent 2x64 rows, 64 keys, shares tail"),
            (320, None, False, "4x16 rows, 1x32 keys;"),
        ],
    )
    def test_two_blocks_share_a_large_head(size, mask, causal, tactic):
        g = attention(Case(k=(1, 300, 65536)), "f16", (1, 1), 70, "k", size, mask, causal)
        g.check({"k": 300}, {"k": 3}, exact=False, family=f"flash {tactic}")

    def test_rows_beside_quantized_weights_come_and_go():
        g = Case(m=(0, 2, 100))
        g.output(g.decoding(g.input("bf16", [1, "m", 256]), 24, "u8", 64))
        g.check(*({"m": m} for m in (2, 0, 1, 8, 9, 27)), family="wgmma decoding 8x64")

    @pytest.mark.parametrize("family", ["wgmma halo", "wgmma march"])
    def test_volumes_of_any_size_do_not_reach_each_other(family):
        g = Case(n=(1, 2, 3), d=(1, 12, 20), h=(1, 9, 20))
        x = g.input("f16", ["n", "d", "h", 5, 16], spoiled)
        for _ in range(2):  # The second may run backwards. Its weights are no constants.
            w = (g.input if g.weights else g.weight)(
                "f16", [16, 3, 3, 3, 16], among([1] + [0] * 99)
            )
            x = g.conv(x, w, padding=1)
        sizes = [(2, 12, 9), (3, 1, 1), (1, 5, 17)]
        g.output(x).check(*(dict(zip("ndh", each)) for each in sizes), family=family)

    def test_a_row_that_is_gathered_from_nowhere_is_reported():
        case = gathered("bf16", 2, 5, 16, 128)
        engine = case.check(family="wgmma grouped gathering")
        table, _, ends = (x.to(DEVICE) for x in case.arguments({}))
        for bad in 9, -1:
            with pytest.raises(InputError, match="out of range"), checked_calls():
                engine(table, torch.tensor([0, 8, 1, bad, 2], device=DEVICE), ends)

    @pytest.mark.skipif(EMULATED, reason="the smallest such matmul takes the emulator too long")
    @pytest.mark.parametrize("columns", [4400, 2500])
    def test_large_matmuls_of_any_height_go_in_bands_either_way(columns):
        g = Case(m=(1, 3000, 5000))
        x = g.input("f16", [1, "m", 4096])
        ws = [g.weight("f16", [1, columns, 4096], among([-1, 1] + [0] * 30)) for _ in range(2)]
        g.output(g.matmul(x, ws[0]), g.matmul(g.cast(g.map("abs", x), "f16"), ws[1]))
        for tactic in "wgmma 128x256 pair twins deferring", "wgmma 128x128 teams":
            engine = g.engine(tactics=[tactic])
            for rows in 3000, 1, 4700:
                (given,) = (each.to(DEVICE) for each in g.arguments({"m": rows}))
                for y, left, w in zip(engine(given), (given, given.abs()), g.weights):
                    assert torch.equal(y, left @ w.to(DEVICE).mT)

    def test_lines_of_any_length():
        g = Case(n=(1, 2, 3), m=(1, 300, 1000))
        x = g.input("bf16", ["n", "m", 48], spoiled)
        g.output(g.conv(x, g.weight("bf16", [40, 5, 48]), padding=4, dilation=2))
        g.check({"n": 2, "m": 300}, {"n": 3, "m": 1}, {"n": 1, "m": 513}, family="wgmma halo")

    def test_a_chain_that_pulls_later_weights_into_l2():
        g = Case()
        x = g.input("f16", [1, 1, 2048])
        for columns in 2048, 72, 64, 49160:
            y = g.matmul(x, g.weight("f16", [1, columns, x.shape[2]], among([-1, 1] + [0] * 60)))
            x = g.cast(g.map("min", y, g.constant(2, y)), "f16")
        g.output(x).check(family="thin")

    @pytest.mark.slow
    @pytest.mark.parametrize("scheme", ["int8_weights", "int4_weights"])
    @torch.no_grad()
    def test_a_quantized_decoder_gives_the_same_logits_on_either_kernel(scheme, monkeypatch):
        from hf.models import accelerated, prompts, tiny

        sizes = dict(hidden_size=576, intermediate_size=1024, head_dim=64, initializer_range=0.04)
        model = tiny("llama", DEVICE, **sizes).bfloat16()
        asked = prompts(model, [21, 9]) | dict(output_logits=True, return_dict_in_generate=True)
        # The same tokens follow, whatever the logits.
        asked["prefix_allowed_tokens_fn"] = lambda row, ids: [3 + len(ids)]
        build, logits = _core.Engine, []
        for tactic in "thin", "wgmma decoding":
            engines = []

            def forced(*arguments, engines=engines, tactic=tactic, **options):
                engines.append(build(*arguments, **options | {"tactics": [tactic]}))
                return engines[-1]

            monkeypatch.setattr(_core, "Engine", forced)
            fast = accelerated(model, quantize=scheme)
            logits.append(torch.stack(fast.generate(**asked, max_new_tokens=3).logits))
            assert engines
        assert relative_error(*logits) < 0.01

elif not EMULATED:

    def test_hopper_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__)
