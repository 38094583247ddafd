"""The spellings of a device, and the choice of the one that an engine is built for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._core import PlatformError, Unsupported
from .._pickles import stable_pickle
from ..logging import _warn_once
from .enums import DeviceType


@stable_pickle
@dataclass(init=False)
class Device:
    """A GPU, in Torch-TensorRT's spelling. The setting `device` also takes a `torch.device`.

    Args:
        spec: "cuda:N", "gpu:N" or "dla:N".
        gpu_id: The index of the GPU, instead of `spec`.
        dla_core: The index of a DLA core. Kiln cannot run on a DLA.
        allow_gpu_fallback: Lets a request for a DLA use the GPU. Otherwise compiling raises
            `Unsupported`.

    Raises:
        ValueError: `spec` has another form, or no device is named.
    """

    device_type: DeviceType
    gpu_id: int
    dla_core: int
    allow_gpu_fallback: bool

    def __init__(
        self,
        spec: str | None = None,
        *,
        gpu_id: int | None = None,
        dla_core: int | None = None,
        allow_gpu_fallback: bool = False,
    ) -> None:
        if spec is not None:
            match = re.fullmatch(r"(cuda|gpu|dla)(?::(\d+))?", str(spec).lower())
            if not match:
                raise ValueError(f"device {spec!r} is not of the form 'cuda:N', 'gpu:N' or 'dla:N'")
            index = int(match[2] or 0)
            gpu_id, dla_core = (0, index) if match[1] == "dla" else (index, None)
        elif gpu_id is None and dla_core is None:
            raise ValueError("Device needs a string such as 'cuda:0', or gpu_id or dla_core")
        self.device_type = DeviceType.GPU if dla_core is None else DeviceType.DLA
        self.gpu_id = gpu_id or 0
        self.dla_core = -1 if dla_core is None else dla_core
        self.allow_gpu_fallback = allow_gpu_fallback

    def to(self, kind: type) -> torch.device:
        """Returns the PyTorch device, as in `device.to(torch.device)`."""
        if kind is not torch.device:
            raise TypeError(f"a Device converts to torch.device, not to {kind!r}")
        return torch.device("cuda", self.gpu_id)


def resolve_device(spec: Any) -> torch.device:
    """The device to build for. Without a `spec` it is the current GPU, or else the CPU."""
    if spec is None:
        if not torch.cuda.is_available():
            _warn_once(
                "PyTorch sees no CUDA GPU, so Kiln builds engines for the CPU, where they are "
                "correct but not fast. Pass device='cpu' to ask for that."
            )
            return torch.device("cpu")
        spec = "cuda"
    device = to_torch_device(spec)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise Unsupported(f"Kiln builds engines for 'cuda' and 'cpu', not for '{device}'")
    if not torch.cuda.is_available():
        remedy = (
            "Install an NVIDIA driver (check with nvidia-smi)"
            if torch.version.cuda
            else "Install a CUDA build of PyTorch (see pytorch.org/get-started)"
        )
        raise PlatformError(
            f"device '{device}' was asked for, but PyTorch sees no CUDA GPU.\n"
            f"  {remedy}, or pass device='cpu'."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise PlatformError(f"device '{device}' was asked for, but there are only {count} GPUs")
    return torch.device("cuda", index)


def to_torch_device(spec: Any) -> torch.device:
    """Returns the `torch.device` for a `Device`, a string, an index or Torch-TensorRT's dict."""
    if isinstance(spec, Mapping):
        spec = _from_mapping(spec)
    elif isinstance(spec, str) and spec.lower().startswith(("gpu", "dla")):
        spec = Device(spec)
    if isinstance(spec, Device):
        if spec.device_type is DeviceType.DLA:
            if not spec.allow_gpu_fallback:
                raise Unsupported(
                    "Kiln cannot run on a DLA. Set allow_gpu_fallback to use the GPU."
                )
            _warn_once("Kiln cannot run on a DLA, so it falls back to the GPU.")
        return spec.to(torch.device)
    if isinstance(spec, int):
        return torch.device("cuda", spec)
    if isinstance(spec, str | torch.device):
        return torch.device(spec)
    raise TypeError(f"device must be a Device, torch.device, string, int or dict, not {spec!r}")


def _from_mapping(spec: Mapping[str, Any]) -> Device | torch.device:
    if "device_type" not in spec:
        raise KeyError(f"a device given as a dict needs the key 'device_type', but is {spec!r}")
    kind = spec["device_type"]
    name = kind.type if isinstance(kind, torch.device) else getattr(kind, "value", kind)
    name = str(name).lower()
    if name == "cpu":
        return torch.device("cpu")
    if name not in ("cuda", "gpu", "dla"):
        raise ValueError(f"device_type must be DeviceType.GPU or DeviceType.DLA, not {kind!r}")
    return Device(
        gpu_id=spec.get("gpu_id", 0),
        dla_core=spec.get("dla_core", 0) if name == "dla" else None,
        allow_gpu_fallback=spec.get("allow_gpu_fallback", False),
    )
