"""Tells whether two choices among scores differ only where the scores are nearly equal."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from .._graph.aliasing import bound_arguments
from .._graph.nodes import op_name

_CHOICES = "topk sort argsort argmax argmin max min kthvalue median nanmedian".split()


def choice_behind(node: fx.Node) -> fx.Node | None:
    """The op such as `topk` whose indices `node` gives, if it does."""
    is_item = node.target is operator.getitem
    source: Any = node.args[0] if is_item else node
    name = op_name(source.target).removeprefix("aten.").partition(".")[0]
    gives_indices = node.args[1] == 1 if is_item else name.startswith("arg")
    return source if name in _CHOICES and gives_indices else None


def is_near_tie(
    choice: fx.Node, scores: tuple[Tensor, Tensor], indices: tuple[Tensor, Tensor]
) -> bool:
    """Each pair has Kiln's tensor and eager's. Rounding may move a score as far as they differ."""
    ours, theirs = (x.cpu().double() for x in scores)
    default = None if "argm" in op_name(choice.target) else -1
    axis = {each.name: x for each, x in bound_arguments(choice)}.get("dim", default)
    if axis is None or not theirs.dim():
        ours, theirs, axis = ours.flatten(), theirs.flatten(), 0
        indices = indices[0].flatten(), indices[1].flatten()
    chosen, expected = (
        x.cpu() if x.dim() == theirs.dim() else x.cpu().unsqueeze(axis) for x in indices
    )

    if chosen.shape != expected.shape or ((chosen < 0) | (chosen >= theirs.shape[axis])).any():
        return False
    if (chosen.sort(axis).values.diff(dim=axis) == 0).any():
        return False
    a, b = theirs.gather(axis, chosen), theirs.gather(axis, expected)
    noise = (ours - theirs).nan_to_num(0, 0, 0).abs().amax(axis, keepdim=True)
    epsilon = torch.finfo(scores[1].dtype).eps if scores[1].is_floating_point() else 0
    is_near = (a - b).abs() <= 2 * noise + 4 * epsilon * b.nan_to_num(0, 0, 0).abs()
    return bool((is_near | (a == b) | (a.isnan() & b.isnan())).all())
