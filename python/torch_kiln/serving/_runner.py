"""An engine that takes and gives NumPy arrays, as a replica runs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import _core
from .._common.settings import parse_settings
from .._files.kiln_file import read_engine
from .._runtime.checked_calls import checked_calls
from ._contract import Array
from ._protocol import Refusal, as_array


class Runner:
    def __init__(self, file: _core.File, device: str) -> None:
        module = read_engine(file, parse_settings({"device": device}))
        self._module, self._device = module.engines()[0], module._interface.device
        self._ports = _core.Signature(file.graph).inputs

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """Raises a Refusal if the inputs are at fault, as a token id out of range is."""
        try:
            with checked_calls():
                outputs = self._module.run(*map(self._argument, inputs, self._ports))
            return list(map(_result, outputs))
        except _core.InputError as error:
            raise Refusal(400, str(error)) from None
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise Refusal(413, f"the request needs more memory than is free: {error}") from None

    def check_device(self) -> None:
        """Raises if the GPU has failed, which lasts until the process ends."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _argument(self, x: Array, port: _core.Port) -> Any:
        if port.is_int:
            return int(x)
        # The copy is aligned, and the engine may write to it.
        tensor = torch.tensor(x, device=self._device).view(getattr(torch, port.dtype))
        return torch.view_as_complex(tensor) if port.is_complex else tensor


def _result(y: Any) -> Array:
    if isinstance(y, int):
        return np.array(y, np.int64)
    return as_array((torch.view_as_real(y) if y.is_complex() else y).cpu())
