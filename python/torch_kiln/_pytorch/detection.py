"""Stands in for the functions of torchvision's detectors that ask how many boxes there are."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .internals import untraced
from .sizes import traced_value


@contextlib.contextmanager
def traceable_detectors() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            # Models import this function by name, so it is its code that has to change.
            stack.enter_context(
                mock.patch.object(boxes, "_kiln_batched_nms", _kiln_batched_nms, create=True)
            )
            stack.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _relay.__code__
        if poolers := sys.modules.get("torchvision.ops.poolers"):
            scales = _at_traced_sizes(poolers._setup_scales)
            stack.enter_context(mock.patch.object(poolers, "_setup_scales", scales))
        if utils := sys.modules.get("torchvision.models.detection._utils"):
            stack.enter_context(mock.patch.object(utils.BoxCoder, "decode", _decode))
        yield


def _relay(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return _kiln_batched_nms(boxes, scores, idxs, iou_threshold)


def _kiln_batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """Moves each class's boxes to a place of their own, and suppresses all at once.

    Up to some number of boxes torchvision does the same, in their dtype. Beyond it, it takes the
    classes one by one, which rounds no coordinate. Moving them in float64 gives that result.
    """

    def few(boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor]:
        moved = boxes + (classes.to(boxes) * (_largest(boxes) + 1))[:, None]
        return (torch.ops.torchvision.nms(moved, scores, threshold),)

    def many(boxes: Tensor, scores: Tensor, classes: Tensor) -> tuple[Tensor]:
        wide = boxes.double()
        reach = _largest(wide.abs().nan_to_num(0, 0))
        moved = wide + (classes.double() * (2 * reach + 1))[:, None]
        return (torch.ops.torchvision.nms(moved, scores.double(), threshold),)

    has_few = boxes.numel() <= (4000 if boxes.device.type == "cpu" else 100_000)
    operands = boxes, scores, classes
    if statically_known_true(has_few):
        return few(*operands)[0]
    if isinstance(has_few, bool):
        return many(*operands)[0]
    kept: Tensor = torch.ops.higher_order.cond(has_few, few, many, operands)[0]
    return kept


def _largest(x: Tensor) -> Tensor:
    """Also of no elements."""
    return torch.cat([x.flatten(), x.new_full([1], -torch.inf)]).max()


def _decode(self: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Any:
    all_boxes = torch.cat(boxes)
    decoded: Tensor = self.decode_single(rel_codes.flatten(1), all_boxes)
    return decoded.unflatten(1, (decoded.shape[1] // 4, 4))


def _at_traced_sizes(setup_scales: Callable[..., Any]) -> Callable[..., Any]:
    """A pooler finds its scales from the sizes of its first call, and keeps them for all others."""

    def setup(features: list[Tensor], image_shapes: Any, *rest: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return setup_scales(features, image_shapes, *rest)
        shapes = [tuple(map(traced_value, x.shape)) for x in features]
        image_shapes = [tuple(map(traced_value, each)) for each in image_shapes]
        with untraced():
            blanks = [torch.empty(shape, device="meta") for shape in shapes]
            return setup_scales(blanks, image_shapes, *rest)

    return setup
