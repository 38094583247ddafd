"""What can be checked of the cuda target with no GPU: its code compiles, and fits each GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from ir_cases import EMULATED, Case
from problems import (
    attention,
    conv,
    eight_bit,
    grouped,
    inverted,
    masked,
    matmul,
    reduction,
    scan,
    sparse,
    weight_only,
    with_gaps,
)

from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

__test__ = not EMULATED  # They need the real NVRTC.

# The most that a block may have, from the CUDA Programming Guide's table of compute capabilities.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90a": 227, "sm_120": 99}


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
    "experts": (lambda: grouped("bf16", 40, 1031, 272, 200, "gate"), "wgmma", "tiled"),
    "tiled experts": (lambda: grouped("f16", 40, 1031, 200, 72, "routed"), "tiled", "tiled"),
    "experts of a token": (lambda: grouped("bf16", 40, 8, 200, 512, "routed"), "loops", "loops"),
    "conv": (lambda: conv("f16", [3, 13, 11, 64], [136, 3, 3, 64], padding=1), "wgmma", "tiled"),
    "inverted": (
        lambda: inverted("f16", [8, 14, 14, 80], 480, 5, 1, "pools"),
        "depthwise",
        "depthwise",
    ),
    "attention": (lambda: flash("f16", 131, 64, "padding", True), "flash", "flash"),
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


def compiled(case, arch, **options):
    kernels = _core.compile_for(case.graph(), arch, library_dirs(), **options)
    for kernel in kernels:
        assert kernel["cubin"].startswith(b"\x7fELF")
        assert shared_bytes(kernel) <= SHARED_KIB[arch] << 10, kernel["name"]
    return [kernel["name"] for kernel in kernels]


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_family_compiles(problem, arch):
    build, on_hopper, elsewhere = PROBLEMS[problem]
    family = on_hopper if arch == "sm_90a" else elsewhere
    assert any(name.startswith(family) for name in compiled(build(), arch, tactics=[family]))


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_90a"])
def test_the_largest_tiles_fit(arch):
    family = "wgmma" if arch == "sm_90a" else "tiled"
    assert compiled(matmul("f16", 1, 8192, 8192, 4096, 1), arch, tactics=[family])
    assert any("flash" in name for name in compiled(flash("f16", 2048, 256, None, False), arch))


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


def test_the_groups_of_a_long_window_reach_wgmma():
    text = """
        %x = input() f16[8, 500, 768] name="x"
        %w = weight() f16[768, 128, 48] name="w"
        %y = conv(%x, %w) f16[8, 501, 768] stride=[1] padding=[64] dilation=[1] groups=16
        output %y
    """
    kernels = _core.compile_for(_core.parse(text), "sm_90a", library_dirs())
    assert kernels[-1]["name"].startswith("wgmma")


def test_bfloat16_attention_is_emulated_where_it_is_lacking():
    assert compiled(flash("bf16", 1, 64, None, False), "sm_75")
    assert any("flash" in name for name in compiled(flash("bf16", 1, 64, None, False), "sm_120"))


def test_the_default_search_tries_no_library_against_wgmma():
    case = matmul("f16", 1, 16384, 4096, 4096, 1)
    assert all(
        name.startswith(("wgmma", "loops")) for name in compiled(case, "sm_90a", candidates=5)
    )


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
