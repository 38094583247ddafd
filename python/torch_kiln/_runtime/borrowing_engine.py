"""Engines that use a model's own weights, as `torch.compile` requires."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _core
from . import weight_changes
from .cache import Cache
from .engine import announcing_writes, build_engine, loaded


class BorrowingEngine(torch.nn.Module):
    """An engine that is called with its inputs and then its weights.

    With the option `live_weights`, each call reads the weights in place. Otherwise they are frozen:
    it prepares them once, and again after `refresh_weights` or a write that PyTorch has recorded.
    """

    def __init__(
        self,
        graph: _core.Graph,
        kinds: str,
        device: torch.device,
        options: Mapping[str, Any],
        cache: Cache,
    ) -> None:
        super().__init__()
        self.engine = build_engine(graph, device, options, cache)
        self.run = announcing_writes(self.engine, kinds)
        self.input_count = len(kinds)
        self.is_live: bool = options["live_weights"]
        self._loaded_at: int | None = None  # The count of refreshes.

    def load(self, weights: Sequence[torch.Tensor]) -> None:
        """Prepares the weights. The first load also tunes the kernels."""
        refreshes = weight_changes.refreshes
        self.engine.load(weights, borrow=True)
        loaded(self.engine)
        self._loaded_at = refreshes

    def forward(self, *operands: Any) -> Any:
        if self.is_live:
            if self._loaded_at is None:
                self.load(operands[self.input_count :])
            outputs = self.run(*operands)
        else:
            weights = operands[self.input_count :]
            if self._loaded_at != weight_changes.refreshes:
                self.load(weights)
            self.engine.refresh(weights)
            outputs = self.run(*operands[: self.input_count])
        return outputs[0] if len(outputs) == 1 else outputs

    __call__ = forward
