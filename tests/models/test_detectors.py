"""A two-stage detector, whose sizes all follow from data or from the image's shape."""

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

import torch_kiln
from comparing import assert_same
from whole_modules import check_whole


class Backbone(nn.Module):
    out_channels = 4

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, 4, 3, 2, 1)

    def forward(self, x):
        features = self.fine(x)
        return {"0": features, "1": self.coarse(features)}


def faster_rcnn(**options):
    return detection.FasterRCNN(
        Backbone(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,), (32,)), ((1.0,),) * 2),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 2, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(16, 8),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(8, 3),
        box_detections_per_img=8,
        **options,
    ).eval()


class OfOneImage(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image):
        return self.detector([image])


def test_the_plain_module_is_one_engine_even_without_proposals(device):
    model = OfOneImage(faster_rcnn(rpn_score_thresh=0.1))
    # No anchor of a very bright image is taken for an object.
    model.detector.rpn.head.cls_logits.weight.data.fill_(-1)
    model.detector.rpn.head.conv[0][0].weight.data.normal_(0, 0.05)
    images = torch.rand(3, 60, 80), torch.randn(3, 60, 80) * 1e9
    fast = check_whole(model, *images, device=device)
    assert [len(fast(x.to(device))[0]["boxes"]) for x in images] == [8, 0]


def test_the_plain_module_takes_a_range_of_sizes(device):
    images = (torch.rand(3, *size) for size in ((60, 80), (41, 127), (100, 50), (64, 64)))
    check_whole(OfOneImage(faster_rcnn()), *images, device=device)


@pytest.mark.filterwarnings("ignore:RCNN always returns", "ignore:`torch.jit")
@torch.no_grad()
def test_the_scripted_module_takes_a_range_of_sizes(device):
    script = torch.jit.script(faster_rcnn().to(device))
    image = torch_kiln.Input(min_shape=(3, 40, 40), opt_shape=(3, 60, 80), max_shape=(3, 128, 128))
    fast = torch_kiln.compile(
        script, inputs=[[image]], device=device, require_full_compilation=True
    )
    assert script.roi_heads.box_roi_pool.scales is None
    for size in (60, 80), (41, 127), (100, 50):
        images = [torch.rand(3, *size, device=device)]
        assert_same(fast(images), script(images))
