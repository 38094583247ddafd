"""How much of a module's weights stays on the GPU."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .module import compiled_module_of


class weight_streaming(contextlib.AbstractContextManager["weight_streaming"]):
    """Controls how much of a module's weights stays on the GPU. The rest is copied in each call.

    Set `device_budget` on it. Used as a context, it restores the former budget at the end.

    Args:
        module: A module that was compiled or loaded with `enable_weight_streaming=True`.

    Attributes:
        total_device_budget: The bytes of all the weights that can be streamed.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        engines = compiled_module_of(module).engines()
        self._engines = [x for x in engines if x.engine.budget is not None]
        self._before = [x.engine.budget or 0 for x in self._engines]
        self.total_device_budget = sum(x.engine.weight_bytes() for x in self._engines)

    def get_automatic_weight_streaming_budget(self) -> int:
        """Returns a budget in bytes that leaves a quarter of the GPU's free memory unused."""
        return sum(x.engine.automatic_budget() for x in self._engines)

    @property
    def device_budget(self) -> int:
        """The bytes of weights that may stay on the GPU.

        Setting it raises `RuntimeError` if it is negative, or if the module streams nothing.
        """
        return sum(x.engine.budget or 0 for x in self._engines)

    @device_budget.setter
    def device_budget(self, budget: int) -> None:
        if not self.total_device_budget:
            raise RuntimeError(
                "nothing can be streamed. Compile with enable_weight_streaming=True."
            )
        if budget < 0:
            raise RuntimeError(f"a budget is a number of bytes, not {budget}")
        total = self.total_device_budget
        left, budgets = min(int(budget), total), []
        for each in self._engines:
            budgets.append(left * each.engine.weight_bytes() // max(total, 1))
            left, total = left - budgets[-1], total - each.engine.weight_bytes()
        self._apply(budgets)

    def _apply(self, budgets: list[int]) -> None:
        for each, budget in zip(self._engines, budgets, strict=True):
            before, each.engine.budget = each.engine.budget, budget
            try:
                if budget != before:
                    each.reload()
            except BaseException:
                each.engine.budget = before
                raise

    def __exit__(self, *_: Any) -> None:
        self._apply(self._before)
