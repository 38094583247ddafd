"""What can be checked of the cuda target with no GPU: its code compiles, and fits each GPU."""

import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest
import torch
from ir_cases import EMULATED, Case
from problems import (
    attention,
    conv,
    depth_major,
    eight_bit,
    float32,
    gathered,
    grouped,
    inverted,
    line_pair,
    masked,
    matmul,
    normed_image,
    normed_rows,
    quantized_experts,
    recurrence,
    reduction,
    scan,
    sparse,
    top_k,
    weight_only,
    with_gaps,
)

from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

__test__ = not EMULATED  # They need the real NVRTC.

# The most that a block may have, from the CUDA Programming Guide's table of compute capabilities.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90a": 227, "sm_120": 99}
# Each of these has the instructions of one of those, so it compiles only a problem of each family.
RELATIVES = {"sm_86": 99, "sm_87": 163, "sm_90": 227, "sm_100": 227, "sm_103": 227, "sm_110": 227}
RELATIVES |= {"sm_121": 99}
SAMPLE = "loops", "conv", "attention", "int4", "lstm"


def loops():
    g = Case(n=(1, 40, 1000))
    x, rows = g.input("bf16", ["n", 72]), g.input("i64", ["n", 72])
    y = g.cast(g.map("gelu", g.map("sub", x, g.spread(g.reduce("max", x, [1]), x.shape))), "bf16")
    added = g.node("scatter", [x, y, rows], "bf16", x.shape, "fn=add index=[0, i1] axes=[0]")
    return g.output(g.permute(y, [1, 0]), added)


def flash(dtype, queries, size, mask, causal):
    return attention(Case(), dtype, (8, 2), queries, 1031, size, mask, causal)


# Each with the family that must serve it: on Hopper, and elsewhere.
PROBLEMS = {
    "loops": (loops, "loops", "loops"),
    "reduction": (lambda: reduction([2, 1031, 12], [1], "argmax"), "loops", "loops"),
    "scan": (lambda: scan([3, 4099, 1]), "scan", "scan"),
    "matmul": (lambda: matmul("bf16", 1, 41, 200, 1536, 1, "gate"), "wgmma", "tiled"),
    "tf32": (lambda: matmul("f32", 1, 97, 76, 772, 2, "residual"), "wgmma", "tiled"),
    "float32": (lambda: float32(matmul, 1, 297, 76, 772, 2, "residual"), "wgmma float32", "tiled"),
    "selection": (lambda: top_k("f32", [70, 1000, 1], 9), "sort by selection", "sort by selection"),
    "ranks": (lambda: top_k("i64", [1, 4096, 1], 9), "sort by ranks", "sort by ranks"),
    "int4 experts": (
        lambda: quantized_experts("bf16", 9, 131, 144, 256, "u8", 64, 1, "gate"),
        "wgmma decoding",
        "tiled",
    ),
    "depth-major experts": (lambda: depth_major("f16", 9, 531, 200, 328), "wgmma", "tiled"),
    "experts": (lambda: grouped("bf16", 40, 1031, 272, 200, "gate"), "wgmma", "tiled"),
    "tiled experts": (lambda: grouped("f16", 40, 1031, 200, 72, "routed"), "tiled", "tiled"),
    "experts of a token": (lambda: grouped("bf16", 40, 8, 200, 512, "routed"), "loops", "loops"),
    "conv": (lambda: conv("f16", [3, 13, 11, 64], [136, 3, 3, 64], padding=1), "wgmma", "tiled"),
    "line": (lambda: conv("f16", [3, 90001, 32], [32, 7, 32], dilation=3), "wgmma halo", "tiled"),
    "line pair": (
        lambda: line_pair("f16", [3, 9000, 32], (7, 3, 9), (7, 1, 3)),
        "line pair",
        "tiled",
    ),
    "volume": (
        lambda: conv("f16", [2, 9, 40, 40, 64], [128, 3, 3, 3, 64], stride=2, padding=1),
        "wgmma halo",
        "tiled",
    ),
    "march": (lambda: conv("f16", [1, 40, 40, 40, 32], [32, 3, 3, 3, 32]), "wgmma march", "tiled"),
    "inverted": (
        lambda: inverted("f16", [8, 14, 14, 80], 480, 5, 1, "pools"),
        "depthwise",
        "depthwise",
    ),
    "attention": (lambda: flash("f16", 131, 64, "padding", True), "flash", "flash"),
    "window": (lambda: flash("f16", 131, 256, "window", True), "flash persistent", "flash"),
    "float32 attention": (lambda: flash("f32", 131, 64, "packed", False), "flash", "flash"),
    "lstm": (
        lambda: recurrence("lstm", "bf16", 99, 20, 2, 250),
        "recurrence cluster",
        "recurrence",
    ),
    "gaps": (lambda: with_gaps("f16", [128, 3, 3, 64]), "wgmma", "tiled"),
    "fills": (lambda: masked("i32", "spelled", 70), "flash", "flash"),
    "int4": (lambda: weight_only("f16", 3, 203, 1056, "u8", 32, 2), "thin", "thin"),
    "int4 by TMA": (
        lambda: weight_only("f16", 3, 203, 1056, "u8", 32, 2),
        "wgmma decoding",
        "thin",
    ),
    "int8 weights": (lambda: weight_only("f16", 131, 264, 1024, "i8"), "wgmma decoding", "tiled"),
    "fp8 weights": (lambda: weight_only("f16", 2, 264, 784, "e4m3"), "thin", "thin"),
    "int8": (lambda: eight_bit("i8", [3, 13, 11, 64], [136, 3, 3, 64], "f16"), "wgmma", "tiled"),
    "fp8": (lambda: eight_bit("e4m3", [1, 41, 512], [1, 72, 512], "f32", "wide"), "wgmma", "tiled"),
    "sparse": (lambda: sparse("f16", [1, 301, 1024], [1, 272, 1024]), "wgmma sparse", "tiled"),
    "staging": (lambda: matmul("f16", 1, 67, 131, 96, 2, "transpose"), "cublaslt", "cublaslt"),
}


def shared_bytes(kernel):
    """What a launch asks for, and what the compiler set aside."""
    cubin = kernel["cubin"]
    number = lambda at, size: int.from_bytes(cubin[at : at + size], "little")
    sections = [number(40, 8) + 64 * k for k in range(number(60, 2))]
    names = number(sections[number(62, 2)] + 24, 8)
    static = sum(
        number(at + 32, 8)
        for at in sections
        if cubin.startswith(b".nv.shared.kernel", names + number(at, 4))
    )
    # From sm_90 on, the section also counts the kibibyte that the system keeps for each block.
    return kernel["shared_bytes"] + max(static - 1024, 0)


def registers_and_stack(cubin):
    """A thread's registers, and the bytes of its frame, which holds those that it spills."""
    # In .nv.info, the attributes EIATTR_REGCOUNT and EIATTR_FRAME_SIZE each have 8 bytes: a
    # symbol's number, and the value.
    found = re.search(rb"\x04\x2f\x08\x00.{4}(.{4})\x04\x11\x08\x00.{4}(.{4})", cubin, re.DOTALL)
    return [int.from_bytes(each, "little") for each in found.groups()]


def stack_bytes(cubin):
    return registers_and_stack(cubin)[1]


def registers_of_block(kernel):
    threads = int(re.search(r"THREADS = (\d+)", kernel["source"])[1])
    return registers_and_stack(kernel["cubin"])[0] * threads


def compiled(case, arch, **options):
    kernels = _core.compile_for(case.graph(), arch, library_dirs(), **options)
    for kernel in kernels:
        assert kernel["cubin"].startswith(b"\x7fELF")
        assert shared_bytes(kernel) <= (SHARED_KIB | RELATIVES)[arch] << 10, kernel["name"]
        assert registers_of_block(kernel) <= 64 << 10, kernel["name"]
        assert stack_bytes(kernel["cubin"]) == 0, f"{kernel['name']} spills"
        # As sm_120 has for multicast. Such a call is slow, and the driver sets gigabytes aside.
        assert b"__cuda_syscall" not in kernel["cubin"], kernel["name"]
    return [kernel["name"] for kernel in kernels]


def test_no_target_is_left_out():
    assert {each["arch"] for each in _core.targets()} == {*SHARED_KIB, *RELATIVES}


@pytest.mark.parametrize(
    ("problem", "arch"), [*product(PROBLEMS, SHARED_KIB), *product(SAMPLE, RELATIVES)]
)
def test_every_family_compiles(problem, arch):
    build, on_hopper, elsewhere = PROBLEMS[problem]
    family = on_hopper if arch == "sm_90a" else elsewhere
    if (problem, arch) == ("float32 attention", "sm_75"):  # Its tensor cores lack TF32.
        family = "tiled"
    assert any(name.startswith(family) for name in compiled(build(), arch, tactics=[family]))


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_90a"])
def test_the_largest_tiles_fit(arch):
    family = "wgmma" if arch == "sm_90a" else "tiled"
    assert compiled(matmul("f16", 1, 8192, 8192, 4096, 1), arch, tactics=[family])
    assert any("flash" in name for name in compiled(flash("f16", 2048, 256, None, False), arch))


@pytest.mark.parametrize(
    ("arch", "tactic", "problem"),
    [
        ("sm_90a", "cluster of 8 rows 8", ("lstm", "f16", 256, 32, 2, 512)),
        ("sm_90a", "block", ("gru", "f32", 256, 32, 1, 128, "tf32")),
        ("sm_80", "grid", ("lstm", "bf16", 256, 64, 2, 1024)),
        ("sm_89", "grid", ("gru", "f32", 256, 8, 1, 1000)),
    ],
)
def test_a_recurrence_keeps_its_weights_in_registers(arch, tactic, problem):
    graph, tactics = recurrence(*problem).graph(), [f"recurrence {tactic}"]
    kernels = _core.compile_for(graph, arch, library_dirs(), tactics=tactics)
    assert kernels[-1]["name"].startswith(tactics[0])
    assert stack_bytes(kernels[-1]["cubin"]) == 0


@pytest.mark.parametrize("channels", [32, 64])
def test_a_pair_of_lines_keeps_its_sums_in_registers(channels):
    case = line_pair("f16", [4, 50000, channels], (7, 3, 9), (7, 1, 3))
    kernels = _core.compile_for(case.graph(), "sm_90a", library_dirs())
    (pair,) = (kernel for kernel in kernels if kernel["name"].startswith("line pair"))
    assert stack_bytes(pair["cubin"]) == 0


@pytest.mark.parametrize(
    ("tactic", "build"),
    [
        ("128x256 pair twins deferring", lambda: matmul("f16", 1, 9000, 512, 512, 1, "residual")),
        ("128x256 pair twins deferring cuts", lambda: matmul("f16", 1, 9000, 512, 512, 1)),
        ("128x208 pair deferring", lambda: matmul("bf16", 1, 9000, 416, 512, 1, "gate")),
        ("grouped gathering 64x256 teams", lambda: gathered("bf16", 70, 900, 512, 128, "gate")),
        ("grouped gathering 128x256 pair def", lambda: gathered("f16", 70, 900, 512, 512)),
    ],
)
def test_the_widest_tiles_spill_no_registers(tactic, build):
    tactics = [f"wgmma {tactic}"]
    kernels = _core.compile_for(build().graph(), "sm_90a", library_dirs(), tactics=tactics)
    kernel = next(each for each in kernels if each["name"].startswith(tactics[0]))
    assert stack_bytes(kernel["cubin"]) == 0


@pytest.mark.parametrize(
    ("tactic", "build"),
    [
        (
            "norm statistics from wgmma halo 256x128 swap",
            lambda: normed_image("bf16", [1, 256, 256, 128], [128, 3, 3, 128], 4, torch.randn),
        ),
        (
            "norm statistics from wgmma march 128x32 pair",
            lambda: normed_image("f16", [1, 64, 64, 64, 32], [32, 3, 3, 3, 32], 1),
        ),
        ("norm between", lambda: normed_rows("f16", 8, 768, 3072, "layer")),
        ("norm between", lambda: normed_rows("bf16", 1, 2048, 16384, "rms gate")),
    ],
)
def test_the_side_jobs_of_norms_fit_in_registers(tactic, build):
    kernels = _core.compile_for(build().graph(), "sm_90a", library_dirs(), tactics=[tactic])
    frames = [stack_bytes(x["cubin"]) for x in kernels if x["name"].startswith(tactic)]
    assert frames == [0, 0]


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_attention_spills_nothing(size, arch):
    graph = attention(Case(), "f16", (5, 5), 4096, 4096, size).graph()
    kernels = _core.compile_for(graph, arch, library_dirs(), tactics=["flash"])
    assert [stack_bytes(kernel["cubin"]) for kernel in kernels] == [0] * len(kernels)


@pytest.mark.parametrize(("tokens", "is_fused"), [(1024, False), (16384, True)])
def test_a_large_head_gets_a_kernel_for_many_scores(tokens, is_fused):
    graph = attention(Case(), "bf16", (1, 1), tokens, tokens, 512).graph()
    kernel = _core.compile_for(graph, "sm_90a", library_dirs())[0]
    assert kernel["name"].startswith("flash persistent") == is_fused
    assert stack_bytes(kernel["cubin"]) == 0


@pytest.mark.parametrize(
    ("arch", "tactic", "problem"),
    [
        ("sm_75", "128x256 mma 2x4x1 2x64B persistent", "matmul"),
        ("sm_80", "128x256 mma 2x4x1 3x128B persistent", "matmul"),
        ("sm_80", "256x64 mma 4x1x1 taps", "conv"),
        ("sm_89", "32x32 mma 2x2x1 taps", "conv"),
        ("sm_89", "float32 64x64", "float32"),
        ("sm_89", "decoding 128x128", "int4"),
        ("sm_90", "128x128 mma 2x2x1 tma", "matmul"),
    ],
)
def test_tiled_keeps_its_sums_in_registers(arch, tactic, problem):
    case = {
        "matmul": lambda: matmul("f16", 1, 16384, 1024, 512, 1, "residual"),
        "conv": lambda: conv("f16", [1, 540, 540, 64], [64, 3, 3, 64], padding=1),
        "float32": lambda: float32(matmul, 1, 2048, 768, 512, 1),
        "int4": lambda: weight_only("f16", 2048, 1024, 512, "u8", 128),
    }[problem]()
    kernels = _core.compile_for(case.graph(), arch, library_dirs(), tactics=[f"tiled {tactic}"])
    assert kernels[-1]["name"].startswith(f"tiled {tactic}")
    assert stack_bytes(kernels[-1]["cubin"]) == 0


@pytest.mark.parametrize(
    ("index", "is_vector"),
    [
        ("4*(i1/2) + 1 - i1", True),  # Neighbours change places.
        ("i1/2", True),
        ("2*(i1/2) + 1", True),
        ("2*(i1/2)", False),  # The vector's last element might lie past the tensor's end.
        ("i1/2 + 1", False),  # It is not aligned.
    ],
)
def test_a_load_that_shuffles_its_lanes_takes_one_vector(index, is_vector):
    g = Case()
    g.output(g.node("view", [g.input("f16", [100, 64])], "f16", [100, 64], f"index=[i0, {index}]"))
    (kernel,) = _core.compile_for(g.graph(), "sm_90a", library_dirs())
    assert ("_vector.load" in kernel["source"]) == is_vector


@pytest.mark.parametrize("channels", [40, 48])
def test_the_groups_of_a_long_window_reach_wgmma(channels):
    case = conv("f16", [8, 500, 16 * channels], [768, 128, channels], padding=64)
    assert compiled(case, "sm_90a")[-1].startswith("wgmma halo")


def test_bfloat16_attention_is_emulated_where_it_is_lacking():
    assert compiled(flash("bf16", 1, 64, None, False), "sm_75")
    assert any("flash" in name for name in compiled(flash("bf16", 1, 64, None, False), "sm_120"))


def test_the_default_search_tries_no_library_against_wgmma():
    case = matmul("f16", 1, 16384, 4096, 4096, 1)
    assert all(
        name.startswith(("wgmma", "loops")) for name in compiled(case, "sm_90a", candidates=5)
    )


def test_the_parts_of_a_convolution_of_an_upsampled_image_reach_wgmma():
    g = Case()
    x = g.view(g.input("f16", [1, 128, 128, 512]), [1, 256, 256, 512], "i0, i1/2, i2/2, i3")
    g.output(g.conv(x, g.weight("f16", [512, 3, 3, 512]), padding=1))
    assert sum(name.startswith("wgmma") for name in compiled(g, "sm_90a")) == 4


def test_a_short_search_compiles_two_kernels_for_a_volume():
    case = conv("f16", [1, 16, 16, 16, 128], [128, 3, 3, 3, 128], padding=1)
    assert sum(name.startswith("wgmma") for name in compiled(case, "sm_90a", candidates=5)) == 2


def test_a_low_estimate_for_a_library_does_not_keep_wgmma_from_being_timed():
    g = Case()
    x = g.cast(g.map("abs", g.input("f16", [1, 64, 64, 64, 8])), "f16")
    g.output(g.reduce("max", g.conv(x, g.weight("f16", [16, 7, 7, 7, 8]), padding=3), [1]))
    estimates = _core.Estimator(g.graph(), "sm_90a", 132).estimates(1, {})
    assert 2 * estimates["cudnn #1"] < min(v for k, v in estimates.items() if "wgmma" in k)
    assert any(name.startswith("wgmma") for name in compiled(g, "sm_90a", candidates=10))


VENDOR = Path(__file__).parents[2] / "src/cuda/vendor"
# Stands for the CUDA runtime's headers, which need parts that no wheel of PyTorch's brings.
RUNTIME = """
#include <cuda.h>
#include <library_types.h>
typedef CUstream cudaStream_t;
typedef CUgraph cudaGraph_t;
struct cuComplex; struct cuDoubleComplex; struct __half; struct __nv_bfloat16;
#define __host__
#define __device__
"""


@pytest.mark.parametrize(
    ("ours", "theirs"), [("cublaslt_api.h", "cublasLt.h"), ("cudnn_api.h", "cudnn_graph.h")]
)
def test_declarations_agree_with_nvidias_headers(ours, theirs, tmp_path):
    for folder in library_dirs():
        for pattern in ("cuda.h", "library_types.h", "cublasLt.h", "cublas_api.h", "cudnn*.h"):
            for header in Path(folder).with_name("include").glob(pattern):
                shutil.copy(header, tmp_path)
    for name in ("cuda_runtime_api", "driver_types", "cuComplex", "cuda_fp16", "cuda_bf16"):
        (tmp_path / f"{name}.h").write_text(RUNTIME)
    text = (VENDOR / ours).read_text()
    constants = re.findall(r"\b(CU[A-Z0-9_]+) = (\d+)", text)
    functions = re.findall(r"^[\w* ]+ cu\w+\([^;]+;", text, re.MULTILINE)
    structs = re.findall(r"^struct (\w+) (\{[^}]+\});", text, re.MULTILINE)
    assert len(constants) > 20 and len(functions) >= 10
    lines = [f"#include <{theirs}>", "#include <cstddef>"]
    lines += [f"static_assert({name} == {value});" for name, value in constants]
    # A function with C linkage cannot be declared again with other types.
    lines += [f'extern "C" {function}' for function in functions]
    for name, body in structs:
        lines.append(
            f"struct our_{name} {body}; static_assert(sizeof(our_{name}) == sizeof({name}));"
        )
        for field in re.findall(r"(\w+)(?:\[\d+\])?;", body):
            lines.append(
                f"static_assert(offsetof(our_{name}, {field}) == offsetof({name}, {field}));"
            )
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{tmp_path}", "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
