"""One model of every torchvision family, and twenty families of timm."""

from __future__ import annotations

from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torchvision import models

from .case import Case, Fields, JoinedBoxes, Recipes, batches, images, pictures, planes, shallow


class Flows(nn.Module):
    """Calls RAFT with a fixed number of updates."""

    def __init__(self, model: nn.Module, updates: int) -> None:
        super().__init__()
        self.model, self.updates = model, updates

    def forward(self, before: Tensor, after: Tensor) -> Any:
        return self.model(before, after, self.updates)


def _of_images(model: nn.Module, size: int, small: bool, repeats: int = 1) -> Case:
    return Case(
        shallow(model, repeats), lambda batch: [pictures(batch, 3, size, size)], batches(small)
    )


def _classifier(name: str, small: bool, sizes: tuple[int, int] = (64, 224), **options: Any) -> Case:
    size = sizes[not small]
    if name == "vit_b_16":
        options["image_size"] = size
    # Swin shifts its windows in every second block.
    case = _of_images(models.get_model(name, **options), size, small, 1 + ("swin" in name))
    # Swin V2 divides a padded key by the larger of its norm and 1e-12, which in float16 is 0.
    case.dtype = torch.bfloat16 if "swin_v2" in name else case.dtype
    return case


def _swin(small: bool) -> Case:
    # A stage shifts its windows only along an axis that has several, so each axis has two cases.
    sides = (48, 64, 80) if small else (128, 224, 448)
    return Case(shallow(models.swin_t(), 2), images, batches(small) | planes(sides, sides))


def _raft(small: bool) -> Case:
    heights, widths = ((128, 136, 152), (128, 144, 160))
    if not small:
        heights, widths = (128, 440, 544), (128, 1024, 1024)
    return Case(
        Flows(models.optical_flow.raft_large(), 1 if small else 2),
        lambda **sizes: [*images(**sizes), *images(**sizes)],
        {"batch": (1, 2, 2 if small else 3)} | planes(heights, widths),
        # Its coordinates are float32 whatever the weights are, so eager fails in 16 bits.
        torch.float32,
        takes=lambda name, size: name == "batch" or size % 8 == 0,
    )


def _densenet(small: bool) -> Case:
    return _of_images(models.DenseNet(32, (2, 3, 3, 2)), 64 if small else 224, small)


def _maxvit(small: bool) -> Case:
    size, window = (64, 2) if small else (224, 7)
    model = models.maxvit.MaxVit((size, size), 64, window, [64, 128, 256, 512], [1] * 4, 32, 0.0)
    return _of_images(model, size, small)


def _segmenter(name: str, small: bool) -> Case:
    model = Fields(
        models.get_model(name, weights_backbone=None), "input" if "lraspp" in name else "x", "out"
    )
    size = 48 if small else 520
    return Case(shallow(model), lambda batch: [pictures(batch, 3, size, size)], batches(small, 2))


def _of_clips(model: nn.Module, small: bool, frames: int, size: int) -> Case:
    return Case(model, lambda batch: [pictures(batch, 3, frames, size, size)], batches(small, 2))


def _video(name: str, small: bool) -> Case:
    model = shallow(models.get_model(name), 1 + ("swin" in name))
    if name == "s3d" and small:
        model.avgpool = nn.AvgPool3d((2, 2, 2), 1)
        return _of_clips(model, small, 16, 64)
    size = 112 if name.endswith("_18") else 224
    return _of_clips(model, small, *((4, 32) if small else (16, size)))


def _mvit(small: bool) -> Case:
    frames, size = (4, 64) if small else (16, 224)
    block = partial(models.video.mvit.MSBlockConfig, kernel_q=[3] * 3, kernel_kv=[3] * 3)
    blocks = [
        block(1, 96, 96, stride_q=[1, 1, 1], stride_kv=[1, 8, 8]),
        block(2, 96, 192, stride_q=[1, 2, 2], stride_kv=[1, 4, 4]),
        block(4, 192, 384, stride_q=[1, 2, 2], stride_kv=[1, 2, 2]),
    ]
    model = models.video.MViT((size, size), frames, blocks, True, False, True, True)
    return _of_clips(model, small, frames, size)


def _detector(name: str, small: bool) -> Case:
    height, width = (96, 128) if small else (800, 1088)
    options = {"min_size": height, "max_size": 2 * height, "num_classes": 11 if small else 91}
    if name.startswith("maskrcnn") and small:
        options |= {"rpn_post_nms_top_n_test": 40, "box_detections_per_img": 12}
    model = shallow(models.get_model(name, weights_backbone=None, **options))

    def inputs() -> list[Any]:
        # The second picture is resized and padded.
        shapes = (height, width), (height * 3 // 4, width * 2 // 3)
        return [[pictures(1, 3, *shape)[0].sigmoid() for shape in shapes]]

    # In 16 bits scores tie, and ties have no defined order.
    return Case(model, inputs, {}, torch.float32, is_detector=True, is_scripted=True)


def _faster_rcnn(small: bool) -> Case:
    options = {"min_size": 96, "max_size": 160, "num_classes": 11} if small else {}
    if small:
        options |= {"rpn_post_nms_top_n_test": 40, "box_detections_per_img": 12}
    model = models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, **options)
    sides = ((40, 60, 128), (40, 80, 128)) if small else ((200, 480, 1080), (200, 640, 1920))
    return Case(
        JoinedBoxes(shallow(model)),
        lambda **sizes: [images(**sizes)[0].sigmoid()],
        # It loops over the pictures in Python, so each batch size is a program.
        {"batch": (1, 1, 2)} | planes(*sides),
        torch.float32,
        is_detector=True,
    )


def _from_timm(name: str, small: bool) -> Case:
    size = 64 if small else timm.get_pretrained_cfg(name).input_size[-1]
    options = {"img_size": size} if name in _TIMM_OF_FIXED_SIZE else {}
    return _of_images(timm.create_model(name, **options), size, small, 1 + ("swin" in name))


_CLASSIFIERS = """
    alexnet convnext_tiny efficientnet_b0 efficientnet_v2_s mnasnet1_0 mobilenet_v2
    mobilenet_v3_large regnet_y_400mf resnet50 resnext50_32x4d shufflenet_v2_x1_0 squeezenet1_1
    swin_v2_t vgg11_bn vit_b_16 wide_resnet50_2
""".split()
_TIMM_OF_FIXED_SIZE = """
    beit_base_patch16_224 cait_xxs24_224 deit3_small_patch16_224 eva02_tiny_patch14_224
    mixer_s16_224 pit_ti_224 swinv2_cr_tiny_224 xcit_nano_12_p16_224
""".split()
_TIMM_OF_ANY_SIZE = """
    convnextv2_atto cspdarknet53 edgenext_xx_small focalnet_tiny_srf ghostnet_100 mobilevit_xxs
    nf_resnet26 poolformer_s12 pvt_v2_b0 repvgg_a0 res2net50_26w_4s resnest14d
""".split()
_SEGMENTERS = "deeplabv3_resnet50", "fcn_resnet50", "lraspp_mobilenet_v3_large"
_WITHOUT_EXTRAS: dict[str, Any] = {"aux_logits": False, "init_weights": False}

_TORCHVISION: Recipes = {
    **{name: partial(_classifier, name) for name in _CLASSIFIERS},
    "densenet": _densenet,
    "googlenet": partial(_classifier, "googlenet", **_WITHOUT_EXTRAS),
    "inception_v3": partial(_classifier, "inception_v3", sizes=(75, 299), **_WITHOUT_EXTRAS),
    "maxvit": _maxvit,
    "swin_t": _swin,
    "raft": _raft,
    **{name: partial(_segmenter, name) for name in _SEGMENTERS},
    **{name: partial(_video, name) for name in "mc3_18 r2plus1d_18 r3d_18 s3d swin3d_t".split()},
    "mvit_v2": _mvit,
    "retinanet": partial(_detector, "retinanet_resnet50_fpn"),
    "fasterrcnn": _faster_rcnn,
    "maskrcnn": partial(_detector, "maskrcnn_resnet50_fpn"),
}
RECIPES: Recipes = {
    **{f"torchvision/{name}": recipe for name, recipe in _TORCHVISION.items()},
    **{f"timm/{n}": partial(_from_timm, n) for n in _TIMM_OF_FIXED_SIZE + _TIMM_OF_ANY_SIZE},
}
