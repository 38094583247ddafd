// The problems of the self-test. Between them, they reach every family of tactics but those of
// collectives and of users' kernels. Their sizes end within a tile.
#include "cli/self_test.h"

namespace kiln::cli {
namespace {

constexpr Problem kProblems[] = {
    {"softmax", R"(
%x = input() f16[37, 776] name="x"
%wide = cast(%x) f32[37, 776] exact
%e = exp(%wide) f32[37, 776]
%sum = reduce(%e) f32[37, 1] fn=add axes=[1]
%sums = view(%sum) f32[37, 776] index=[i0, 0]
%y = div(%e, %sums) f32[37, 776]
output %y
)"},
    {"matmul, float16", R"(
%x = input() f16[1, 131, 392] name="x"
%w = weight() f16[1, 136, 392] name="w"
%b = weight() f32[136] name="b"
%y = matmul(%x, %w, %b) f16[1, 131, 136]
output %y
)"},
    {"matmul of 2 rows, bfloat16", R"(
%x = input() bf16[1, 2, 1024] name="x"
%w = weight() bf16[1, 200, 1024] name="w"
%y = matmul(%x, %w) f32[1, 2, 200]
output %y
)"},
    {"matmul, float32", R"(
%x = input() f32[1, 97, 200] name="x"
%w = weight() f32[1, 76, 200] name="w"
%y = matmul(%x, %w) f32[1, 97, 76]
output %y
)"},
    {"matmul, TF32", R"(
%x = input() f32[2, 67, 136] name="x"
%w = input() f32[2, 72, 136] name="w"
%y = matmul(%x, %w) f32[2, 67, 72] tf32
output %y
)"},
    {"matmul, INT8", R"(
%x = input() i8[1, 67, 272] name="x"
%w = weight() i8[1, 72, 272] name="w"
%y = matmul(%x, %w) i32[1, 67, 72]
output %y
)"},
    {"matmul, FP8", R"(
%x = input() e4m3[1, 41, 512] name="x"
%w = weight() e4m3[1, 72, 512] name="w"
%y = matmul(%x, %w) f32[1, 41, 72] wide
output %y
)"},
    {"matmul, 4-bit weights", R"(
%x = input() f16[1, 3, 512] name="x"
%w = weight() u8[1, 136, 256] name="w"
%b = weight() f32[136] name="b"
%s = weight() f32[136] name="s"
%groups = weight() f16[136, 8, 1] name="groups"
%y = matmul(%x, %w, %b, %s, %groups) f32[1, 3, 136]
output %y
)"},
    {"experts", R"(
%x = input() f16[1, 90, 136] name="x"
%w = weight() f16[3, 80, 136] name="w"
%ends = index() i64[3] index=[37*i0 + 9]
%offsets = cast(%ends) i32[3] exact
%y = grouped_matmul(%x, %w, %offsets) f16[1, 90, 80]
output %y
)"},
    {"convolution", R"(
%x = input() f16[2, 13, 11, 64] name="x"
%w = weight() f16[72, 3, 3, 64] name="w"
%b = weight() f32[72] name="b"
%y = conv(%x, %w, %b) f16[2, 13, 11, 72] stride=[1, 1] padding=[1, 1] dilation=[1, 1] groups=1
output %y
)"},
    {"convolution of colours", R"(
%x = input() f16[1, 45, 38, 3] name="x"
%w = weight() f16[32, 7, 7, 3] name="w"
%y = conv(%x, %w) f16[1, 23, 19, 32] stride=[2, 2] padding=[3, 3] dilation=[1, 1] groups=1
output %y
)"},
    {"convolution of a volume", R"(
%x = input() f16[1, 5, 9, 10, 32] name="x"
%w = weight() f16[16, 3, 3, 3, 32] name="w"
%y = conv(%x, %w) f16[1, 5, 9, 10, 16] stride=[1, 1, 1] padding=[1, 1, 1] dilation=[1, 1, 1] groups=1
output %y
)"},
    {"pointwise and depthwise", R"(
%x = input() f16[2, 7, 14, 24] name="x"
%w = weight() f16[72, 1, 1, 24] name="w"
%wide = conv(%x, %w) f16[2, 7, 14, 72] stride=[1, 1] padding=[0, 0] dilation=[1, 1] groups=1
%taps = weight() f16[72, 3, 3, 1] name="taps"
%y = conv(%wide, %taps) f16[2, 7, 14, 72] stride=[1, 1] padding=[1, 1] dilation=[1, 1] groups=72
output %y
)"},
    {"causal attention", R"(
%q = input() f16[1, 2, 131, 64] name="q"
%k = input() f16[1, 1, 131, 64] name="k"
%v = input() f16[1, 1, 131, 64] name="v"
%y = attention(%q, %k, %v) f16[1, 2, 131, 64] value=0.125 causal
output %y
)",
     4e-3},
    {"attention of one query", R"(
%q = input() f16[2, 4, 1, 128] name="q"
%k = input() f16[2, 1, 517, 128] name="k"
%v = input() f16[2, 1, 517, 128] name="v"
%kept = input() b8[2, 517] name="kept"
%mask = view(%kept) b8[2, 4, 1, 517] index=[i0, i3]
%y = attention(%q, %k, %v, %mask) f16[2, 4, 1, 128] value=0.0625
output %y
)",
     4e-3},
    {"LSTM", R"(
%x = input() f16[7, 5, 2, 192] name="x"
%w = weight() f16[2, 192, 48] name="w"
%state = input() f16[2, 5, 2, 48] name="state"
%y = recurrence(%x, %w, %state) f16[8, 5, 2, 48] cell=lstm
output %y
)",
     4e-3, 0.125},
    {"running sum", R"(
%x = input() i32[3, 4099, 1] name="x"
%y = scan(%x) i32[3, 4099, 1] fn=add axes=[1]
output %y
)"},
    {"top-k", R"(
%x = input() f32[3, 531, 1] name="x"
%y = sort(%x) i64[3, 9, 1] fn=max axes=[1]
output %y
)"},
    {"suppression of boxes", R"(
%x = input() f32[150, 4] name="x"
%place = index() i64[150, 4] index=[6*(i1/2) + i0%13]
%corners = cast(%place) f32[150, 4] exact
%boxes = add(%x, %corners) f32[150, 4]
%y = call(%boxes) b8[150] name="nms" value=0.3701
output %y
)"},
    {"Fourier transform", R"(
%x = input() f32[3, 20, 2] name="x"
%y = call(%x) f32[3, 20, 2] name="fft"
output %y
)"},
    {.name = "a chain of layers",
     .graph = R"(
%x = input() f16[1, 4, 128] name="x"
%u = weight() f16[1, 256, 128] name="u"
%v = weight() f16[1, 128, 256] name="v"
%w = weight() f16[1, 72, 128] name="w"
%first = matmul(%x, %u) f16[1, 4, 256]
%second = matmul(%first, %v) f16[1, 4, 128]
%y = matmul(%second, %w) f16[1, 4, 72]
output %y
)",
     .tolerance = 4e-3,
     .unit = 0.125,
     .is_tuned = true},
};

}  // namespace

std::span<const Problem> self_test_problems() { return kProblems; }

}  // namespace kiln::cli
