"""Gives an engine's results gradients, by running the graph in PyTorch when they are asked for.

Many programs call a model for inference without `torch.no_grad`. They get the engine's speed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..logging import _warn_once

GRADIENT_WARNING = (
    "A call needs gradients, so PyTorch computes it. For inference, call under torch.no_grad()."
)


def with_gradients(
    fast: Callable[..., Any],
    eager: Callable[..., Any],
    differentiable: Sequence[bool],
    device_type: str,
    has_grad: bool,
) -> Callable[..., Any]:
    """`fast` and `eager` compute the same flat outputs, of which some are `differentiable`.

    `has_grad` is the grad mode in which they are called. A region inside may enable gradients.
    """
    autocast = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)

    class KilnEngine(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            outputs = fast(*inputs)
            ctx.save_for_backward(*(x if _can_save(x) else None for x in inputs))
            ctx.unsaved = [None if _can_save(x) else x for x in inputs]
            pairs = zip(outputs, differentiable, strict=True)
            ctx.mark_non_differentiable(*(y for y, has in pairs if torch.is_tensor(y) and not has))
            return outputs

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            _warn_once(GRADIENT_WARNING)
            wanted = [k for k, needs in enumerate(ctx.needs_input_grad) if needs]
            pairs = zip(ctx.saved_tensors, ctx.unsaved, strict=True)
            inputs = [other if saved is None else saved for saved, other in pairs]
            with torch.enable_grad(), torch.autocast(device_type, *autocast):
                # Views keep an input that was computed from another out of that one's gradient.
                for k in wanted:
                    inputs[k] = inputs[k].view_as(inputs[k])
                torch.set_grad_enabled(has_grad)
                outputs = eager(*inputs)
            found = torch.autograd.grad(
                [y for y, has in zip(outputs, differentiable, strict=True) if has],
                [inputs[k] for k in wanted],
                [g for g, has in zip(gradients, differentiable, strict=True) if has],
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
            return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(inputs))))

    return KilnEngine.apply if has_grad else torch.enable_grad()(KilnEngine.apply)


def _can_save(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference()
