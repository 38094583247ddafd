"""Each family of kernels keeps NaN and infinity where the oracle has them."""

import pytest
from ir_cases import HAS_GPU, IS_HOPPER, on_gpu
from problems import masked, spoiled_groups, with_gaps

FILTERS = {"tiled": [24, 3, 2, 8], "stem": [16, 3, 3, 3]}
if IS_HOPPER:
    FILTERS |= {"wgmma": [128, 3, 2, 64], "wgmma halo": [128, 3, 3, 64]}

if HAS_GPU:
    pytestmark = on_gpu

    @pytest.mark.parametrize("dtype", ["f16", "f32"])
    @pytest.mark.parametrize("family", FILTERS)
    def test_a_gap_multiplies_nothing(family, dtype):
        with_gaps(dtype, FILTERS[family], 1 if family == "stem" else 2).check(family=family)

    @pytest.mark.parametrize("family", ["tiled", "loops", *["wgmma"] * IS_HOPPER])
    def test_groups_do_not_reach_each_other(family):
        spoiled_groups().check(family=family)

    @pytest.mark.parametrize("family", ["flash 4x16", "flash 1x16", *["flash wgmma"] * IS_HOPPER])
    @pytest.mark.parametrize("rows", [1, 70], ids=["by_key", "by_score"])
    @pytest.mark.parametrize(("mask", "kind"), [("b8", ""), ("b8", "spelled"), ("i32", "spelled")])
    def test_masks_add_or_replace(mask, kind, rows, family):
        masked(mask, kind, rows).check(exact=False, family=family)

else:

    @pytest.mark.slow
    def test_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__)
