"""Kiln declares the parts of NCCL and cuFFT that it uses. NVIDIA's headers must agree."""

import re
import shutil
import subprocess
from pathlib import Path

import nvidia
import pytest

VENDOR = Path(__file__).parents[2] / "src/cuda/vendor"
HEADERS = {"nccl_api.h": "nccl.h", "cufft_api.h": "cufft.h"}

# Stands for the CUDA runtime's headers, which need parts that no wheel of PyTorch's brings.
RUNTIME_HEADERS = (
    "cuda_runtime",
    "driver_types",
    "cuComplex",
    "cuda_fp16",
    "cuda_bf16",
    "cuda_fp8",
)
RUNTIME = """
#include <cuda.h>
typedef CUstream cudaStream_t;
struct cuComplex; struct cuDoubleComplex;
"""

# Kiln has enums of its own, and passes handles and complex numbers as void*. So two types agree if
# they are passed alike. All others must be the same.
AGREEMENT = """
#include <type_traits>
template <class Ours, class Theirs>
constexpr bool agrees =
    std::is_same_v<Ours, Theirs> ||
    (std::is_same_v<Ours, void*> && std::is_pointer_v<Theirs>) ||
    (std::is_enum_v<Ours> && std::is_enum_v<Theirs> && sizeof(Ours) == sizeof(Theirs));
template <class R, class... Ours, class S, class... Theirs>
constexpr bool functions_agree(R (*)(Ours...), S (*)(Theirs...)) {
  return agrees<R, S> && (agrees<Ours, Theirs> && ...);
}
"""


@pytest.fixture(scope="module")
def include_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("include")
    for root in map(Path, nvidia.__path__):
        for name in ("cuda.h", "library_types.h", *HEADERS.values()):
            for header in root.glob(f"*/include/{name}"):
                shutil.copy(header, folder)
    for name in RUNTIME_HEADERS:
        (folder / f"{name}.h").write_text(RUNTIME)
    return folder


def compare(ours, theirs, include_folder):
    """Compiles the text `ours` beside the header `theirs`, and gives the compiler's errors."""
    ours = re.sub(r"^(#|//).*", "", ours, flags=re.MULTILINE).replace('extern "C"', 'extern "C++"')
    constants = re.findall(r"\b((?:nccl|CUFFT_)\w+) = ", ours)
    functions = re.findall(r"\b((?:nccl|cufft)\w+)\(", ours)
    assert len(constants) >= 4 and len(functions) >= 4
    lines = [f"#include <{theirs}>", AGREEMENT]
    # Some of NVIDIA's constants are macros, so Kiln's get other names.
    renamed = re.sub(rf"\b({'|'.join(constants)})\b", r"our_\1", ours)
    lines.append(f"namespace ours {{ {renamed} }}")
    lines += [f'static_assert(+ours::our_{x} == +{x}, "{x} differs");' for x in constants]
    lines += [f'static_assert(functions_agree(ours::{f}, {f}), "{f} differs");' for f in functions]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-w", f"-I{include_folder}", "-xc++", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    return result.stderr if result.returncode else None


@pytest.mark.parametrize("ours", HEADERS)
def test_declarations_agree_with_nvidias_headers(ours, include_folder):
    assert compare((VENDOR / ours).read_text(), HEADERS[ours], include_folder) is None


@pytest.mark.parametrize(
    ("ours", "right", "wrong", "name"),
    [
        ("nccl_api.h", "ncclBfloat16 = 9", "ncclBfloat16 = 5", "ncclBfloat16"),
        ("nccl_api.h", "size_t count", "int count", "ncclAllGather"),
        ("cufft_api.h", "CUFFT_FORWARD = -1", "CUFFT_FORWARD = 1", "CUFFT_FORWARD"),
        ("cufft_api.h", "long long* lengths", "int* lengths", "cufftMakePlanMany64"),
    ],
)
def test_a_wrong_declaration_is_caught(ours, right, wrong, name, include_folder):
    text = (VENDOR / ours).read_text().replace(right, wrong)
    assert f"{name} differs" in compare(text, HEADERS[ours], include_folder)
