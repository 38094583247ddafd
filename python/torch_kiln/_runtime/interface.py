"""What a compiled module accepts, and what it records of how it was built."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._common.settings import CompilationSettings
from .._core import InputError, portable_source
from .._graph.signature import Example, Signature
from .._pickles import stable_pickle
from ..logging import _warn_once
from .derived_tensors import Dependent
from .engine import EngineModule
from .weight_encoding import WeightEncoding


@stable_pickle
@dataclasses.dataclass
class Interface:
    """What a compiled module accepts and was made from, beside its graph."""

    signature: Signature
    device: torch.device
    # For each flat input, where it belongs; and the positions of those that are written.
    input_devices: Sequence[torch.device | None]
    written: Sequence[int]
    examples: Sequence[Example]
    settings: CompilationSettings
    # For each of the model's tensors, by its name there: the attributes that hold its value.
    weights: Mapping[str, Sequence[str]]
    fingerprint: str
    # What runs in PyTorch, and why.
    fallbacks: str
    # An engine without outputs, which checks the inputs at `checked` before PyTorch uses them.
    checker: EngineModule | None = None
    checked: Sequence[int] = ()
    # The names among `weights` that are not in the model's state dict.
    constants: Sequence[str] = ()
    # What calibration left at its original precision, and why.
    kept_wide: str = ""
    # How each quantized weight is made from the model's.
    codings: Sequence[WeightEncoding] = ()
    # The weights that engines take to have the 2:4 pattern, each with its axis.
    sparse: Sequence[tuple[str, int]] = ()
    # The tensors that a refit must bring with certain weights.
    dependents: Sequence[Dependent] = ()
    # The attributes with state that was all zeros at compile time, as an empty KV cache is.
    zeroed_state: Sequence[str] = ()
    # Those that a file without weights left out, and that no refit has brought yet.
    missing_state: Sequence[str] = ()

    def portable(self) -> Interface:
        """Returns a copy without this machine's paths, for a file to hold."""

        def cut(report: str) -> str:
            return re.sub(r"(?<= at ).+?:\d+(?=: )", lambda at: portable_source(at[0]), report)

        dryrun = bool(self.settings.dryrun)
        settings = dataclasses.replace(self.settings, engine_cache_dir=None, dryrun=dryrun)
        return dataclasses.replace(
            self, settings=settings, fallbacks=cut(self.fallbacks), kept_wide=cut(self.kept_wide)
        )

    def require_state(self) -> None:
        missing = set(self.missing_state)
        if names := [name for name, paths in self.weights.items() if missing.intersection(paths)]:
            raise InputError(
                f"this module has no weights yet: it was saved without its state {names}. "
                "Bring that with torch_kiln.refit."
            )

    def needs_moving(self, inputs: Sequence[Any]) -> bool:
        return any(map(_is_elsewhere, inputs, self.input_devices))

    def moved(self, inputs: Sequence[Any]) -> list[Any]:
        _warn_once(f"An input is not on {self.device}, so each call copies it there.")
        return [
            value.to(device) if _is_elsewhere(value, device) else value
            for value, device in zip(inputs, self.input_devices, strict=True)
        ]


def _is_elsewhere(value: Any, device: torch.device | None) -> bool:
    if device is None or not isinstance(value, torch.Tensor):
        return False
    return value.device != device and not value.is_meta
