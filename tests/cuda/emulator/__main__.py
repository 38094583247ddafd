"""Runs pytest with the cuda target, emulated on the CPU, in the place of the host target.

    python tests/cuda/emulator [--hopper] [--sanitize] [--tactic-seed=N] PYTEST_ARGUMENTS...
    python tests/cuda/emulator [--hopper] [--sanitize] sweep SWEEP_ARGUMENTS...

The emulated GPUs are an sm_80 and an sm_86. `--hopper` makes the first an sm_90, with wgmma, TMA
and clusters. Kernels never overlap, and fences do nothing, so neither is checked. A fault or a
deadlock in a kernel ends the process. `--sanitize` also checks bounds, with ASan.
KILN_STAND_IN applies as on a real GPU.
KILN_EMULATOR_CACHE names a folder in which compiled code is kept between runs.
"""

import fcntl
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
NVIDIA = next(Path(p, "nvidia") for p in sys.path if Path(p, "nvidia/cu13/include").is_dir())
LIBRARIES = [
    "libcuda.so.1",
    "libnvrtc.so.13",
    "libcublasLt.so.13",
    "libcudnn.so.9",
    "libcufft.so.12",
]
OWN_OPTIONS = "--hopper", "--sanitize"


def build(cache):
    """Gives a folder in which each of LIBRARIES is the emulator."""
    sources = sorted(p for p in HERE.iterdir() if p.suffix in (".cpp", ".h", ".cuh"))
    folder = cache / hashlib.sha256(b"".join(p.read_bytes() for p in sources)).hexdigest()[:16]
    if folder.exists():
        return folder
    draft = Path(tempfile.mkdtemp(dir=cache))
    flags = [
        "-std=c++20",
        "-O2",
        "-shared",
        "-fPIC",
        "-Wl,-Bsymbolic",
        "-Wl,-soname,libemulator.so",
    ]
    includes = [f"-isystem{NVIDIA / 'cu13/include'}", f"-I{HERE.parents[2] / 'src'}"]
    units = [p for p in sources if p.suffix == ".cpp"]
    subprocess.run(["g++", *flags, *includes, *units, "-o", draft / "libemulator.so"], check=True)
    for name in LIBRARIES:
        (draft / name).symlink_to("libemulator.so")
    return draft.rename(folder)


def environment(folder, sanitize):
    command = ["g++", "-std=c++17", "-O0", "-w", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden"]
    command += ["-fno-exceptions", "-nostdlib", f"-I{HERE}", "-I.", "-fsanitize=alignment,bounds"]
    result = {
        "KILN_LIBRARY_DIR": str(folder),
        "KILN_EMULATOR_KERNELS": str(folder),
        "PYTHONPATH": os.pathsep.join([str(HERE), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
        "UBSAN_OPTIONS": "abort_on_error=1",
    }
    command += ["-fno-sanitize-recover", "-Wl,--no-as-needed", "-lubsan", "-lm", "-lgcc"]
    if sanitize:
        command += ["-g1", "-fsanitize=address", "--param=asan-stack=0"]
        found = [["g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
        result["LD_PRELOAD"] = " ".join(subprocess.getoutput(shlex.join(c)) for c in found)
        # Fresh memory reads as NaN.
        result["ASAN_OPTIONS"] = (
            "detect_leaks=0:abort_on_error=1:malloc_fill_byte=255:max_malloc_fill_size=16777216"
        )
    command.append(str(folder / "libemulator.so"))
    return {**os.environ, **result, "KILN_EMULATOR_COMPILE": shlex.join(command)}


def main(arguments):
    with tempfile.TemporaryDirectory() as temporary:
        cache = Path(os.environ.get("KILN_EMULATOR_CACHE", temporary)).resolve()
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            env = environment(build(cache), "--sanitize" in arguments)
        env["KILN_CACHE_DIR"] = temporary
        if "--hopper" in arguments:
            env["KILN_EMULATOR_HOPPER"] = "1"
        rest = [a for a in arguments if a not in OWN_OPTIONS]
        if rest[:1] == ["sweep"]:
            # A real GPU gets more tactics than a small one.
            env["KILN_EMULATOR_PROCESSORS"] = "132" if "--hopper" in arguments else "108"
            return subprocess.call([sys.executable, HERE.with_name("sweep"), *rest[1:]], env=env)
        # What a fault prints must not be lost with the process.
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "emulation", "--capture=sys"]
        return subprocess.call([*pytest, *rest], env=env)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
