"""A file stores its graph as text. These are as Kiln 0.1.0 printed them, and must keep working."""

import pytest
import torch

from passes.running import Running
from torch_kiln import _core

COLLECTIVES = """\
%0 = input() f32[8] name="x"
%1 = call(%0) f32[8] name="collective all_reduce sum 0"
%2 = call(%1) f32[16] name="collective all_gather sum 0"
%3 = call(%2) f32[8] name="collective reduce_scatter avg tensor parallel"
%4 = call(%3) f32[8] name="collective all_reduce product 1"
%5 = call(%4) f32[8] name="collective all_reduce max 1"
%6 = call(%5) f32[8] name="collective all_reduce min "
output %6
"""

USER_KERNELS = r"""symbol n min=1 hint=64
%0 = input() f32[n] name="x"
%1 = call(%0) f32[n] name="kernel twice\n#define twice kernel\n#line 1\nextern \"C\" __global__ void twice(const float* x, float* y) {}" index=[n, 1, 1, 32, 1, 1, 0, 0, 0, 1, 0]
%2 = call(%0, %1) f32[n] name="kernel add to\n.version 8.0\n" index=[1, 2, 3, 4, 5, 6, 128, 0, 4, -1, n, 2, 0] value=1
output %2
"""  # noqa: E501

FFT_AND_NMS = """\
%0 = input() f32[2, 8, 2] name="x"
%1 = input() f32[5, 4] name="boxes"
%2 = call(%0) f32[2, 8, 2] name="fft"
%3 = call(%1) b8[5] name="nms" value=0.5
output %2
output %3
"""

GROUP_SCALES = """\
%0 = input() f32[1, 3, 64] name="x"
%1 = input() i8[1, 8, 64] name="w"
%2 = input() f32[8] name="bias"
%3 = input() f32[8] name="scale"
%4 = input() f32[8, 2, 1] name="groups"
%5 = matmul(%0, %1, %2, %3, %4) f32[1, 3, 8] wide
output %5
"""

SPARSE = """\
%0 = input() f16[1, 3, 128] name="x"
%1 = input() f16[1, 16, 128] name="w"
%2 = input() f32[16] name="bias"
%3 = input() f32[16] name="scale"
%4 = input() f16[16, 64] name="values"
%5 = input() i32[64] name="positions"
%6 = matmul(%0, %1, %2, %3, %4, %5) f32[1, 3, 16] sparse
output %6
"""


@pytest.mark.parametrize(
    "text",
    [COLLECTIVES, USER_KERNELS, FFT_AND_NMS, GROUP_SCALES, SPARSE],
    ids=["collectives", "user kernels", "fft and nms", "group scales", "sparse"],
)
def test_the_text_is_printed_as_it_was_read(text):
    assert _core.text.canonical(text) == text


def test_a_call_keeps_the_text_by_which_a_file_finds_its_tactic():
    def first_lines(text):
        return [step["text"].split("\n")[0] for step in _core.text.plan(text)["steps"]]

    assert "collective reduce_scatter avg tensor parallel f32[8] none 0" in first_lines(COLLECTIVES)
    assert first_lines(FFT_AND_NMS) == ["fft f32[2, 8, 2] none 0", "nms b8[5] none 0.5"]
    assert first_lines(USER_KERNELS)[1].startswith('kernel add to f32[n] none 1 ["1", "2", "3", ')


def test_the_fifth_of_five_operands_is_the_group_scales():
    x, w = torch.randn(1, 3, 64), torch.randint(-9, 9, (1, 8, 64), dtype=torch.int8)
    bias, scale, groups = torch.randn(8), torch.randn(8), torch.randn(8, 2, 1)
    (y,) = Running(GROUP_SCALES, "cpu")(x, w, bias, scale, groups)
    weights = (w.view(8, 2, 32) * groups).view(8, 64)
    torch.testing.assert_close(y, x @ weights.T * scale + bias, rtol=1e-4, atol=1e-4)


def test_the_fifth_of_six_operands_is_the_sparse_values():
    x, values = torch.randn(1, 3, 128).half(), torch.randn(16, 64).half()
    w = torch.nn.functional.pad(values.view(16, 32, 2), (0, 2)).view(1, 16, 128)
    first_two_of_each_four = torch.full([64], 0x44444444, dtype=torch.int32)
    bias, scale = torch.randn(16), torch.randn(16)
    (y,) = Running(SPARSE, "cpu")(x, w, bias, scale, values, first_two_of_each_four)
    torch.testing.assert_close(y, x.float() @ w[0].float().T * scale + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (FFT_AND_NMS, '"fft"', '"dct"', "function is unknown"),
        (FFT_AND_NMS, ' name="fft"', "", "function is unknown"),
        (COLLECTIVES, "all_gather sum", "broadcast sum", "collective is unknown"),
        (COLLECTIVES, "all_gather sum 0", "all_gather sum", "collective is unknown"),
        (USER_KERNELS, "value=1", "value=2", "value is 0 or 1"),
        (USER_KERNELS, "n, 2, 0]", "n, 2]", "launch is incomplete"),
        (USER_KERNELS, "n, 2, 0]", "n, 3, 0]", "parameter is of no operand"),
        (GROUP_SCALES, "i8[1, 8, 64]", "f32[1, 8, 64]", "only quantized weights"),
        (GROUP_SCALES, "(%0, %1, %2, %3, %4)", "(%0)", "number of operands"),
        (GROUP_SCALES, "(%0, %1, %2, %3, %4)", "()", "number of operands"),
        (SPARSE, "%4, %5)", "%4, %5, %5)", "number of operands"),
        (SPARSE, " sparse", "", "sparse form"),
    ],
    ids=lambda x: "" if "\n" in x else x,
)
def test_a_wrong_call_or_operand_is_refused(text, old, new, message):
    with pytest.raises(_core.InputError, match=message):
        _core.parse(text.replace(old, new))
