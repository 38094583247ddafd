"""libkiln's C API, through ctypes."""

import ctypes
from pathlib import Path

import torch

import torch_kiln

LIBRARY = Path(torch_kiln.cmake_prefix_path, "lib/libkiln.so")
Int64s = ctypes.POINTER(ctypes.c_int64)
DTYPES = {torch.int8: 2, torch.int64: 5, torch.half: 6, torch.float32: 8, torch.float64: 9}


class Tensor(ctypes.Structure):
    _fields_ = [
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", Int64s),
        ("strides", Int64s),
        ("data", ctypes.c_void_p),
        ("on_gpu", ctypes.c_int32),
    ]


def tensors(values):
    listed = lambda numbers: (ctypes.c_int64 * len(numbers))(*numbers)
    each = [
        Tensor(
            DTYPES[x.dtype], x.dim(), listed(x.shape), listed(x.stride()), x.data_ptr(), x.is_cuda
        )
        for x in values
    ]
    return (Tensor * len(each))(*each), ctypes.c_size_t(len(each))


class Engine:
    """The C API, as another language would wrap it."""

    def __init__(self, content, device):
        self.library, self.handle = ctypes.CDLL(LIBRARY), ctypes.c_void_p()
        self.library.kiln_last_error.restype = ctypes.c_char_p
        place, budget = 0 if device == "cuda" else -1, ctypes.c_int64(-2)
        if isinstance(content, Path):
            self.call("load", bytes(content), place, budget, ctypes.byref(self.handle))
            return
        self.call(
            "load_bytes",
            content,
            ctypes.c_size_t(len(content)),
            place,
            budget,
            ctypes.byref(self.handle),
        )

    def call(self, name, *arguments):
        if status := getattr(self.library, f"kiln_{name}")(*arguments):
            raise RuntimeError(f"{status}: {self.library.kiln_last_error().decode()}")

    def context(self, stream=None):
        made = ctypes.c_void_p()
        self.call("context_new", self.handle, ctypes.c_void_p(stream), ctypes.byref(made))
        return made

    def run(self, context, inputs, count=1):
        outputs, results = (Tensor * count)(), []
        self.call("run", context, *tensors(inputs), outputs, ctypes.c_size_t(count))
        for y in outputs:
            dtype = next(key for key, number in DTYPES.items() if number == y.dtype)
            results.append(x := torch.empty(y.shape[: y.rank] if y.rank else [], dtype=dtype))
            self.call(
                "read",
                context,
                ctypes.byref(y),
                ctypes.c_void_p(x.data_ptr()),
                ctypes.c_size_t(x.nbytes),
            )
        return results

    def refit(self, weights):
        names = (ctypes.c_char_p * len(weights))(*(name.encode() for name in weights))
        self.call("refit", self.handle, names, *tensors(weights.values()))
