"""The enumerations that Torch-TensorRT programs use to describe tensors and devices."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch

from .._pickles import stable_pickle


class _TorchEnum(Enum):
    """An enumeration whose values are their PyTorch counterparts, where there is one."""

    @classmethod
    def _from(cls, value: Any) -> Any:
        try:
            return cls(value)
        except ValueError:
            raise TypeError(f"{value!r} is not a {cls.__name__} that Kiln knows") from None

    @classmethod
    def try_from(cls, value: Any) -> Any:
        """Returns the member for a PyTorch value, or None if there is none."""
        try:
            return cls._from(value)
        except TypeError:
            return None

    def to(self, kind: type) -> Any:
        """Returns PyTorch's value, as in `dtype.half.to(torch.dtype)`, or raises `TypeError`."""
        converted = self.try_to(kind)
        if converted is None:
            raise TypeError(f"{self} has no counterpart in {kind.__name__}")
        return converted

    def try_to(self, kind: type) -> Any:
        """Like `to`, but returns None if PyTorch has no such value."""
        return next((each for each in (self, self.value) if isinstance(each, kind)), None)

    def __eq__(self, other: object) -> bool:
        return self is other or self.value is other

    def __hash__(self) -> int:
        return hash(self.value)


@stable_pickle
class dtype(_TorchEnum):
    """Torch-TensorRT's element types. A `torch.dtype` is accepted wherever one of these is."""

    unknown = "unknown"
    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i16 = int16 = torch.int16
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    f16 = fp16 = float16 = half = torch.float16
    f32 = fp32 = float32 = float = torch.float32
    f64 = fp64 = float64 = double = torch.float64
    bf16 = bfloat16 = torch.bfloat16
    b = bool = torch.bool
    c64 = complex64 = torch.complex64
    c128 = complex128 = torch.complex128
    f8 = fp8 = float8 = torch.float8_e4m3fn
    f4 = fp4 = float4 = torch.float4_e2m1fn_x2


@stable_pickle
class memory_format(_TorchEnum):
    """Torch-TensorRT's memory layouts. `Input` takes only those that PyTorch has too."""

    linear = contiguous = torch.contiguous_format
    hwc = channels_last = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d
    # TensorRT's packed layouts, which no PyTorch tensor has.
    chw2, chw4, chw16, chw32, cdhw32 = "chw2", "chw4", "chw16", "chw32", "cdhw32"
    hwc8, hwc16, dhwc8 = "hwc8", "hwc16", "dhwc8"
    dla_linear, dla_hwc4 = "dla_linear", "dla_hwc4"


@stable_pickle
class DeviceType(Enum):
    """The kind of processor that a `Device` names. Kiln runs on GPUs, not on DLAs."""

    UNKNOWN = "unknown"
    GPU = "gpu"
    DLA = "dla"


@stable_pickle
class EngineCapability(Enum):
    """TensorRT's classes of engine. Kiln builds only `STANDARD` ones, and refuses the others."""

    STANDARD = "standard"
    SAFETY = "safety"
    DLA_STANDALONE = "dla_standalone"
