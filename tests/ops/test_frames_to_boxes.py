"""The steps around a detector: resizing bytes, thresholds, and suppression by class."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from whole_modules import check_whole


def frame(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_resized_exactly(mode, antialias, device):
    def resized(x):
        ways = dict(size=(7, 12)), dict(size=(20, 5), align_corners=True), dict(scale_factor=1.5)
        return [F.interpolate(x, mode=mode, antialias=antialias, **way) for way in ways]

    sizes = (11, 17), (7, 12), (1, 1), (2, 33), (40, 3), (14, 24)
    # Eager resizes bytes only on the CPU.
    check_whole(resized, *(frame(1, 3, *each) for each in sizes), device=device, eager_on="cpu")


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_floats_share_the_antialiasing_filter(mode, device):
    calls = (torch.randn(1, 2, *each) for each in ((11, 17), (1, 3), (30, 5)))
    check_whole(
        lambda x: F.interpolate(x, (7, 4), mode=mode, antialias=True), *calls, device=device
    )


def test_a_factor_does_not_touch_an_axis_that_keeps_its_size(device):
    def resized(x):
        return F.interpolate(x, scale_factor=(1.1, 0.5), mode="bilinear", antialias=True)

    check_whole(resized, frame(2, 5, 6, 9), device=device, eager_on="cpu")


def detections(count, most=1.0, reach=60):
    corner = torch.rand(count, 2) * reach - 10
    boxes = torch.cat([corner, corner + 2 + torch.rand(count, 2) * 30], 1)
    return boxes, (torch.randperm(count) + 1) / count * most, torch.randint(4, (count,))


def after_threshold(boxes, scores, labels):
    keep = scores > 0.3
    return boxes[keep][ops.batched_nms(boxes[keep], scores[keep], labels[keep], 0.4)[:2000]]


def test_suppression_by_class_after_a_threshold(device):
    calls = detections(30), detections(30, most=0.2), detections(30, most=0.305), detections(1)
    check_whole(after_threshold, *calls, device=device)


def test_suppression_by_class_of_more_boxes_than_torchvision_takes_at_once(device):
    calls = detections(50), detections(1600, reach=300), detections(9, most=0.1)
    check_whole(after_threshold, *calls, device=device)
    check_whole(lambda *x: ops.batched_nms(*x, 0.5), detections(1100), device=device)


def test_torchvision_is_left_as_it_was():
    code = ops.batched_nms.__code__
    check_whole(after_threshold, detections(5), device="cpu")
    assert ops.batched_nms.__code__ is code and "_kiln_batched_nms" not in vars(ops.boxes)


def test_a_fixed_number_of_rows_for_each_image(device):
    def finish(image, predictions):
        out = predictions.new_zeros(2, 6, 5)
        for k, rows in enumerate(predictions):
            rows = rows[rows[:, 4] > 0.5]
            boxes = rows[:, :4] / torch._shape_as_tensor(image)[2:].max().to(rows)
            keep = ops.nms(boxes, rows[:, 4], 0.5)[:6]
            out[k] = F.pad(rows[keep], (0, 0, 0, 6 - len(keep)))
        return out

    def predictions(most):
        return torch.stack([torch.column_stack(detections(20, most)[:2]) for _ in range(2)])

    calls = itertools.product([torch.ones(2, 3, 4, 8), torch.ones(2, 3, 9, 2)], [1, 0.51, 0.1])
    check_whole(finish, *((image, predictions(most)) for image, most in calls), device=device)
